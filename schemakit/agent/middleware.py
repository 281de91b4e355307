"""The host that runs LangChain's agent middleware, unchanged, inside the loop. Imported only if an agent has any."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain.agents.middleware.types import ExtendedModelResponse, OmitFromSchema
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command
from typing_extensions import get_type_hints

from schemakit.agent.asking import ask_model, storable
from schemakit.agent.dispatch import Denied
from schemakit.agent.frame import Frame
from schemakit.agent.landing import field_for, outcome_of
from schemakit.agent.plugin import Call
from schemakit.agent.running import StateDict, tool_runtime
from schemakit.agent.turn import Turn
from schemakit.engine.engine import Engine, refuse_duplicates
from schemakit.engine.tools import BadArguments, Tool, as_tool
from schemakit.errors import RunStopped, SchemaError
from schemakit.graph.task import Task
from schemakit.graph.upstream import RUNTIME, writes_of
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.fields import FieldSpec, annotated, reducer_in
from schemakit.schema.markers import MIDDLEWARE, Owned, Private
from schemakit.schema.reducers import empty_of
from schemakit.schema.sources import declaration, unqualified

Handler = Callable[[Mode, Any], Awaitable[Any]]

_THE_LOOPS_OWN = ("messages", "jump_to", "structured_response")


class Host:
    def __init__(self, middleware: Sequence[AgentMiddleware[Any, Any]]) -> None:
        refuse_duplicates([each.name for each in middleware], "middleware")
        self.tools = [as_tool(tool) for each in middleware for tool in getattr(each, "tools", ())]
        self.fields: list[FieldSpec] = []
        self.inputs: set[str] = set()
        for each in middleware:
            self._declare(each)
        hooks = ("before_agent", "before_model", "after_model", "after_agent", "wrap_model_call", "wrap_tool_call")
        self._having = {hook: [m for m in middleware if _has(m, hook) or _has(m, "a" + hook)] for hook in hooks}
        self.reviews = bool(self._having["after_model"] or self._having["after_agent"])
        self.wraps_model = bool(self._having["wrap_model_call"])
        self.wraps_tools = bool(self._having["wrap_tool_call"])

    async def before_model(self, turn: Turn) -> str | None:
        if self._having["before_agent"] and not turn.values["run_record"].begun:
            turn.note(begun=True)
            if (jump := await self.run(turn, "before_agent")) and jump != "model":
                return jump
        return await self.run(turn, "before_model")

    async def run(self, turn: Turn, hook: str) -> str | None:
        """Run one hook of each middleware, after-hooks in reverse, until one asks to jump."""
        for middleware in self._having[hook][:: -1 if hook.startswith("after") else 1]:
            method = getattr(middleware, _variant(middleware, hook, turn.mode))
            available = {"runtime": turn.task.configurable[RUNTIME], "config": turn.config}
            wanted = {name: available[name] for name in inspect.signature(method).parameters if name in available}
            update = await turn.mode.call(method, StateDict.of(turn.task), **wanted)
            if jump := _write(turn.task, update, f"middleware {middleware.name!r}"):
                return jump
        return None

    async def wrap_model(self, turn: Turn, engine: Engine[Any], system: str, tools: Sequence[Tool]) -> None:
        task = turn.task
        commands: list[Command[Any]] = []
        outputs = [tool for tool in tools if tool.route == "parse_output"]
        shown = {tool.name: (_as_langchain(task, tool), tool) for tool in tools if tool not in outputs}
        withheld = turn.frame.assembly.entries.keys() - shown.keys()

        def definition(tool: Any) -> Any:
            if isinstance(tool, dict):
                return tool
            known = shown.get(tool.name)
            return (known[1] if known and known[0] is tool else as_tool(tool)).definition

        async def call_model(mode: Mode, request: ModelRequest[Any]) -> ModelResponse[Any]:
            if request.response_format is not None:
                raise SchemaError("middleware cannot set response_format here. Give the engine an output_schema.")
            offer = [definition(t) for t in request.tools if isinstance(t, dict) or t.name not in withheld]
            offer += [tool.definition for tool in outputs]
            settings = request.model_settings
            if offer:
                bound = request.model.bind_tools(offer, tool_choice=request.tool_choice, **settings)
            else:
                bound = request.model.bind(**settings)
            prompt = turn.frame.history.sendable(request.messages)
            if request.system_message and request.system_message.text.strip():
                prompt.insert(0, request.system_message)
            return ModelResponse([await ask_model(mode, turn, request.model, bound, prompt)])

        def unwrapped(response: Any) -> ModelResponse[Any]:
            if isinstance(response, ExtendedModelResponse):
                commands.extend(filter(None, [response.command]))
                return response.model_response
            return ModelResponse([response]) if isinstance(response, AIMessage) else response

        state: Any = StateDict.of(task)
        request: ModelRequest[Any] = ModelRequest(
            model=engine.model,
            messages=state["messages"],
            system_message=SystemMessage(system) if system else None,
            tools=[*(theirs for theirs, _ in shown.values()), *engine.provider_tools],
            state=state,
            runtime=task.configurable[RUNTIME],
        )
        response = await self._chain("wrap_model_call", call_model, unwrapped)(turn.mode, request)
        replies = [storable(m, turn) if isinstance(m, AIMessage) else m for m in response.result]
        turn.draft.write({"messages": replies}, author="the model")
        for command in commands:
            _write(task, command, "middleware")

    async def wrap_tool(self, mode: Mode, task: Task, config: RunnableConfig, call: Call) -> Any:
        """Plugins judge the call inside the innermost handler, so they see it as the middleware left it."""
        dispatcher = Frame.of(task).assembly.dispatcher
        entry = dispatcher.entries.get(call.name)
        theirs = _as_langchain(task, entry.tool) if entry else None

        async def execute(mode: Mode, request: ToolCallRequest) -> Any:
            asked = request.tool_call
            final = Call(asked["name"], asked["args"], call.id)
            brought = as_tool(request.tool) if request.tool is not None and request.tool is not theirs else None
            if brought and brought.name != final.name and brought.name in dispatcher.entries:
                final = Call(brought.name, final.args, call.id)
            try:
                outcome = outcome_of(final, await dispatcher.execute(mode, task, config, final, brought))
            except (Denied, BadArguments, RunStopped) as refusal:  # Retrying these would change nothing.
                return dispatcher.error_result(task, final, refusal)
            if not outcome.updates and not outcome.commands:
                return outcome.result
            await dispatcher.vet(mode, task, final, [field for update in outcome.updates for field in update])
            return _as_commands(outcome.result, outcome.updates, outcome.commands)

        asked: Any = {"type": "tool_call", "name": call.name, "args": dict(call.args), "id": call.id}
        request = ToolCallRequest(asked, theirs, StateDict.of(task), tool_runtime(task, config, call.id))
        return await self._chain("wrap_tool_call", execute, lambda result: result)(mode, request)

    def _chain(self, hook: str, innermost: Handler, normalise: Callable[[Any], Any]) -> Handler:
        """The first middleware is the outermost. One that is only sync, or only async, serves both kinds of run."""

        def around(middleware: AgentMiddleware[Any, Any], inner: Handler) -> Handler:
            async def handler(mode: Mode, request: Any) -> Any:
                name = _variant(middleware, hook, mode)
                go_on = (lambda r: drive(inner(SYNC, r))) if name == hook else (lambda r: inner(ASYNC, r))  # type: ignore[arg-type]
                return normalise(await mode.call(getattr(middleware, name), request, go_on))

            return handler

        for middleware in reversed(self._having[hook]):
            innermost = around(middleware, innermost)
        return innermost

    def _declare(self, middleware: AgentMiddleware[Any, Any]) -> None:
        source = f"middleware {middleware.name!r}"
        for key, hint in get_type_hints(middleware.state_schema, include_extras=True).items():
            if key in _THE_LOOPS_OWN:
                continue
            bare, metadata = unqualified(hint)
            omitted = [item for item in metadata if isinstance(item, OmitFromSchema)]
            marks = [Owned(MIDDLEWARE), *([Private] if any(item.output for item in omitted) else ())]
            default = empty_of(bare) if any(map(reducer_in, metadata)) else None
            annotation = annotated(bare if default is not None else bare | None, *metadata, *marks)
            self.fields.append(declaration(field_for(key), annotation, default, source=source))
            if not any(item.input for item in omitted):
                self.inputs.add(field_for(key))


def _has(middleware: AgentMiddleware[Any, Any], method: str) -> bool:
    return getattr(type(middleware), method) is not getattr(AgentMiddleware, method)


def _variant(middleware: AgentMiddleware[Any, Any], hook: str, mode: Mode) -> str:
    return "a" + hook if _has(middleware, "a" + hook) and (mode.is_async or not _has(middleware, hook)) else hook


def _as_langchain(task: Task, tool: Tool) -> Any:
    return tool.target if tool.route == "langchain_tool" else task.run.live["tool_instances"][tool.name]


def _as_commands(result: ToolMessage, updates: Sequence[Mapping[str, Any]], commands: list[Command[Any]]) -> Any:
    merged: dict[str, Any] = {"messages": [result]}
    rest: list[Command[Any]] = []
    for name, value in (write for update in updates for write in update.items()):
        if name == "messages" and isinstance(value, list):
            merged[name] += value
        elif name in merged:
            rest.append(Command(update={name: value}))
        else:
            merged[name] = value
    return [Command(update=merged), *rest, *commands] if rest or commands else Command(update=merged)


def _write(task: Task, update: Any, author: str) -> str | None:
    """Write what a hook returned, and give the place that it asks to jump to."""
    jump = None
    for key, value in writes_of(update) if isinstance(update, Command) else (update or {}).items():
        if key == "jump_to":
            jump = value
        else:
            task.draft.write({field_for(key): value}, author=author, owner=MIDDLEWARE)
    return jump
