"""LangChain middleware's `wrap_model_call` and `wrap_tool_call`, chained around the loop's own calls."""

from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain.agents.middleware.types import ExtendedModelResponse
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from schemakit.agent.protocol.plugin import Call
from schemakit.agent.runtime.failures import ending_the_run, is_fatal, masked_result, without_secrets
from schemakit.agent.runtime.handle import ToolHandle
from schemakit.agent.runtime.meter import LimitReached
from schemakit.agent.runtime.model_call import ask_model, is_hidden, storable
from schemakit.agent.runtime.turn import OffTheStream, Turn
from schemakit.agent.tools.dispatcher import Dispatcher, error_result
from schemakit.agent.tools.injection import StateDict, as_langchain, field_for, tool_runtime
from schemakit.agent.tools.outcome import Outcome, outcome_of
from schemakit.agent.tools.permissions import Denied, vet
from schemakit.context import current_config, using
from schemakit.engine.engine import Engine, offer_of
from schemakit.engine.prompts import system_message, with_system
from schemakit.engine.providers.binding import with_offer
from schemakit.engine.tools.sources import as_tool
from schemakit.engine.tools.tool import BadArguments, Tool
from schemakit.errors import RunStopped, SchemaError
from schemakit.events import Discard, Token
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.layout import Values
from schemakit.writes.commands import AnyCommand
from schemakit.writes.draft import MODEL

Middleware = AgentMiddleware[Any, Any]
Handler = Callable[[Mode, Any], Awaitable[Any]]

_NO_FORMAT = "middleware cannot set response_format or structured_response here. Give the engine an output_schema."


def has(middleware: Middleware, method: str) -> bool:
    return getattr(type(middleware), method) is not getattr(AgentMiddleware, method)


def variant(middleware: Middleware, hook: str, mode: Mode) -> str:
    """A hook that is only sync, or only async, serves both kinds of run."""
    return "a" + hook if has(middleware, "a" + hook) and (mode.is_async or not has(middleware, hook)) else hook


async def around_model(
    layers: Sequence[Middleware], turn: Turn, engine: Engine[Any], system: SystemMessage | None, tools: Sequence[Tool]
) -> list[AnyCommand]:
    """Call the model and write its reply. Gives the commands that the middleware added, innermost first."""
    task, run, entries = turn.task, turn.run, turn.run.assembly.entries
    outputs = [tool for tool in tools if tool.route == "parse_output"]
    shown = {tool.name: as_langchain(task, entries[tool.name]) for tool in tools if tool not in outputs}
    commands: list[AnyCommand] = []
    streamed: dict[str, str] = {}  # The text of each reply that the caller has been shown, by its id.
    for_outputs, is_last = offer_of(outputs), bool(turn.values["run_record"].limit)
    output = engine.output if any(tool.name in engine.output.tools for tool in outputs) else None

    def definition(theirs: Any) -> object:
        if isinstance(theirs, dict):
            return theirs
        if (known := shown.get(getattr(theirs, "name", ""))) is not None and known.args_schema is theirs.args_schema:
            return entries[theirs.name].tool.shown_as(theirs)
        return as_tool(theirs).definition

    async def call_model(mode: Mode, request: ModelRequest[Any]) -> ModelResponse[Any]:
        if request.response_format is not None:
            raise SchemaError(_NO_FORMAT)
        withheld = entries.keys() - shown.keys()
        tools = [definition(tool) for tool in request.tools if getattr(tool, "name", None) not in withheld]
        settings = {"tool_choice": None if is_last else request.tool_choice, **for_outputs.settings}
        definitions = [*(() if is_last else tools), *for_outputs.tools]
        offer = engine.offer(definitions, settings | request.model_settings, is_last)
        prompt = with_system(system_message(request.system_message or ""), run.history.sendable(request.messages))
        config = _back_on_the_stream(turn)
        try:
            reply = await ask_model(mode, turn, request.model, with_offer(request.model, offer), prompt, output, config)
        except Exception as error:  # Middleware may make a reply of its text.
            run.mask_error(error)
            raise
        if run.streams and not is_hidden(config):
            streamed[reply.id or ""] = str(reply.text)
        return ModelResponse([reply])

    def unwrapping(inner: Handler) -> Handler:
        async def handler(mode: Mode, request: object) -> object:
            commands.clear()  # An attempt that is made again leaves nothing behind.
            response = await inner(mode, request)
            if isinstance(response, ExtendedModelResponse):
                commands.extend(filter(None, [response.command]))
                return response.model_response
            return ModelResponse([response]) if isinstance(response, AIMessage) else response

        return handler

    handler: Handler = call_model
    for middleware in reversed(layers):
        handler = unwrapping(_around(middleware, "wrap_model_call", handler))
    state: Any = StateDict.of(task)
    request: ModelRequest[Any] = ModelRequest(
        model=engine.model,
        messages=list(state["messages"]),
        system_message=system,
        tools=[*shown.values(), *engine.provider_tools],
        state=state,
        runtime=task.context.runtime,
    )
    kept: dict[str | None, str] = {}
    try:
        response = await handler(turn.mode, request)
        if response.structured_response is not None:
            raise SchemaError(_NO_FORMAT)
        kept = {message.id: message.text for message in response.result}
    except LimitReached:
        await task.in_flight.wait(turn.mode)
        raise
    finally:
        for message_id in [each for each, text in list(streamed.items()) if kept.get(each) != text]:
            del streamed[message_id]
            if message_id in run.shown_replies:
                run.emit(Discard(run.path, message_id))
    for message in response.result:
        if isinstance(message, AIMessage):
            message = storable(message, turn)
            if run.streams and message.text and message.id not in streamed:
                run.emit(Token(run.path, str(message.text), message.id or ""))
        turn.draft.write({"messages": message}, author=MODEL)
    return commands


async def around_tool(layers: Sequence[Middleware], dispatcher: Dispatcher, turn: Turn, call: Call) -> object:
    """Plugins judge the call inside the innermost handler, so they see it as the middleware left it."""
    task, entry = turn.task, turn.run.assembly.entries.get(call.name)
    if entry and entry.tool.route == "parse_output":  # As in `create_agent`, the answer is no tool to middleware.
        return await dispatcher.execute(turn, call)
    raised: list[Exception] = []

    async def execute(mode: Mode, request: ToolCallRequest) -> object:
        final, brought = _as_asked(dispatcher, turn, call, request)
        config = _back_on_the_stream(turn)
        if isinstance(request.tool, ToolHandle):
            config["tags"] = [*config["tags"], *(request.tool.tags or ())]
        try:
            with using(config):
                value = await dispatcher.execute(Turn(mode, task, config), final, brought)
                outcome = outcome_of(final, value)
                await vet(mode, task, final, (field_for(key, task) for update in outcome.updates for key in update))
            return value if isinstance(value, Command) else _as_commands(outcome)
        except (Denied, BadArguments, RunStopped) as refusal:  # Retrying these would change nothing.
            return error_result(task, final, refusal)
        except Exception as error:
            raised.append(error)
            without_secrets(error, task)  # Middleware may log it, or make a result of its text.
            raise

    handler: Handler = execute
    for middleware in reversed(layers):
        handler = _around(middleware, "wrap_tool_call", handler)
    asked: Any = {"type": "tool_call", "name": call.name, "args": deepcopy(call.args), "id": call.id}
    runtime = tool_runtime(task, turn.config, call.id)
    theirs = next((tool for tool in runtime.tools if tool.name == call.name), None)
    try:
        with turn.off_the_stream():
            value = await handler(turn.mode, ToolCallRequest(asked, theirs, runtime.state, runtime))
    except Exception as error:
        if error not in raised or any(getattr(each, "on_failure", None) == "error" for each in layers):
            ending_the_run(error)
        raise
    for failure in raised:
        if is_fatal(failure, task):  # Middleware that catches every exception must not swallow a pause.
            raise failure
    if raised and isinstance(value, ToolMessage):
        return masked_result(value, task)
    return value


def _around(middleware: Middleware, hook: str, inner: Handler) -> Handler:
    async def handler(mode: Mode, request: object) -> object:
        name = variant(middleware, hook, mode)

        def go_on(request: object) -> object:
            work: Any = inner(SYNC if name == hook else ASYNC, request)
            return drive(work) if name == hook else work

        return await mode.call(getattr(middleware, name), request, go_on)

    return handler


def _back_on_the_stream(turn: Turn) -> RunnableConfig:
    """The config as the middleware left it, without the one tag that hides the middleware's own model calls."""
    config = current_config() or turn.config
    inherited = set(turn.config.get("tags") or ())
    tags = [tag for tag in config.get("tags") or () if not isinstance(tag, OffTheStream) or tag in inherited]
    return {**config, "tags": tags}


def _as_asked(dispatcher: Dispatcher, turn: Turn, call: Call, request: ToolCallRequest) -> tuple[Call, Tool | None]:
    """The call under the name of the tool that will run, and that tool if it is not one of the agent's own."""
    entries, theirs = turn.run.assembly.entries, request.tool
    name, args = request.tool_call["name"], request.tool_call["args"]
    if theirs is not None and theirs.name in entries:
        name = theirs.name
    entry, brought = entries.get(name), None
    is_own = isinstance(theirs, ToolHandle) or (entry and theirs is entry.tool.target)
    if theirs is not None and not is_own and (entry is None or name in dispatcher.on_offer(turn.task)):
        brought = as_tool(theirs)
        if call.name not in entries:
            args = brought.portable.restore(args)
    return Call(name, args, call.id), brought


def _as_commands(outcome: Outcome) -> ToolMessage | AnyCommand | list[AnyCommand]:
    """What the tool would have returned had it been written for LangChain."""
    if not outcome.updates and not outcome.commands:
        return outcome.result
    merged: Values = {"messages": [outcome.result]}
    rest: list[AnyCommand] = []
    for name, value in (write for update in outcome.updates for write in update.items()):
        if name == "messages" and isinstance(value, list):
            merged[name] += value
        elif name in merged:
            rest.append(Command(update={name: value}))
        else:
            merged[name] = value
    return [Command(update=merged), *rest, *outcome.commands] if rest or outcome.commands else Command(update=merged)
