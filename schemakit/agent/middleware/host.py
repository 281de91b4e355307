"""The host that runs LangChain's agent middleware, unchanged, inside the loop."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Annotated, Any, Literal, cast

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.middleware.types import OmitFromSchema
from langchain_core.messages import SystemMessage
from langgraph.errors import GraphInterrupt
from langgraph.types import Command
from pydantic import SerializeAsAny, with_config
from typing_extensions import TypedDict, get_type_hints, is_typeddict

from schemakit.agent.middleware.gates import Gates
from schemakit.agent.middleware.redaction import Redaction
from schemakit.agent.middleware.wrappers import Middleware, around_model, around_tool, has, variant
from schemakit.agent.protocol.plugin import Call
from schemakit.agent.runtime.pauses import REVIEW
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.agent.tools.injection import SET_TO_NONE, StateDict, field_for, field_named
from schemakit.engine.engine import Engine, refuse_duplicates
from schemakit.engine.providers.replies import open_calls
from schemakit.engine.tools.sources import as_tool
from schemakit.engine.tools.tool import Tool
from schemakit.errors import SchemaError, UpdateError
from schemakit.schema.compose.sources import declaration, unqualified
from schemakit.schema.fields import FieldSpec, annotated, reducer_in
from schemakit.schema.markers import MIDDLEWARE, Lenient, Owned, Private
from schemakit.schema.reducers import empty_of, union
from schemakit.signatures import signature_of
from schemakit.writes.commands import writes_of

_STATE_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
_HOOKS = (*_STATE_HOOKS, "wrap_model_call", "wrap_tool_call")
_THE_LOOPS_OWN = ("messages", "jump_to", "structured_response")
_NONES = Annotated[set[str], union, Private, Owned(MIDDLEWARE)]


class MiddlewareHost:
    """An agent's middleware, sorted by hook, with the fields and tools that it brings."""

    def __init__(self, middleware: Sequence[Middleware], shared: Sequence[Any] = (), member: str | None = None) -> None:
        """The `shared` middleware is a team's. It begins and ends with the run, and not with each member's part.

        What the rest keeps private, such as a count of calls, is the `member`'s alone.
        """
        self._shared = shared
        refuse_duplicates([each.name for each in middleware if each not in shared], "middleware")
        self.tools = [as_tool(tool) for each in middleware for tool in getattr(each, "tools", ())]
        self.redact = Redaction(middleware) or None
        self.fields: list[FieldSpec] = []
        self.inputs: set[str] = set()
        common = {key for each in shared for key in get_type_hints(each.state_schema)}
        for each in middleware:
            _refuse_unsupported(each)
            self._declare(each, member, common)
        if self.fields:
            self.fields.append(declaration(SET_TO_NONE, _NONES, set(), source="the middleware"))
        self._having = {hook: [m for m in middleware if has(m, hook) or has(m, "a" + hook)] for hook in _HOOKS}
        self._parameters = {
            (id(each), name): list(signature_of(getattr(each, name)).parameters)
            for hook in _STATE_HOOKS
            for each, name in product(self._having[hook], (hook, "a" + hook))
        }
        self.gates = Gates(middleware)
        self.reviews = bool(self._having["after_model"] or self._having["after_agent"])
        self.wraps_model = bool(self._having["wrap_model_call"])
        self.wraps_tools = bool(self._having["wrap_tool_call"])

    async def before_model(self, turn: Turn) -> str | None:
        if self._having["before_agent"] and not turn.values["run_record"].begun:
            turn.note(begun=True)
            jump = await self.run(turn, "before_agent", only="own" if turn.values["step_count"] else None)
            if jump and jump != "model":
                return jump
        return await self.run(turn, "before_model")

    async def run(self, turn: Turn, hook: str, *, only: Literal["own", "shared"] | None = None) -> str | None:
        """Run one hook of each middleware, after-hooks in reverse, until one asks to jump."""
        for middleware in self._having[hook][:: -1 if hook.startswith("after") else 1]:
            if only and only != ("shared" if middleware in self._shared else "own"):
                continue
            if jump := await self._call(turn, middleware, hook):
                return jump
        return None

    async def ask_humans(self, turn: Turn) -> str:
        """Show each human in the loop the calls that a hook has jumped to, and give the place to go on to."""
        for gate in reversed(self.gates):
            if (jump := await self._call(turn, gate, "after_model")) and jump != "tools":
                return jump
        return "tools"

    async def _call(self, turn: Turn, middleware: Middleware, hook: str) -> str | None:
        runtime = turn.task.context.runtime
        available = {"runtime": runtime, "config": turn.config, "store": runtime.store, "writer": runtime.stream_writer}
        method = getattr(middleware, chosen := variant(middleware, hook, turn.mode))
        wanted = {name: available[name] for name in self._parameters[id(middleware), chosen] if name in available}
        gate = middleware if hook == "after_model" and isinstance(middleware, HumanInTheLoopMiddleware) else None
        try:
            update = await turn.mode.call(method, StateDict.of(turn.task), **wanted)
        except GraphInterrupt:
            turn.task.asked += [REVIEW] if gate else []
            raise
        except (KeyError, TypeError, ValueError) as error:
            if gate:  # These are how it refuses a malformed decision.
                turn.task.refuse_answer(error)
            raise
        jump = _write(turn.task, update, f"middleware {middleware.name!r}")
        if gate:
            self.gates.note_review(turn, gate)
        return jump

    async def wrap_model(
        self, turn: Turn, engine: Engine[Any], system: SystemMessage | None, tools: Sequence[Tool]
    ) -> None:
        commands = await around_model(self._having["wrap_model_call"], turn, engine, system, tools)
        for command in commands or [Command()]:
            _write(turn.task, command, "middleware")

    async def wrap_tool(self, dispatcher: Dispatcher, turn: Turn, call: Call) -> object:
        self.gates.refuse_unseen(turn, call)
        return await around_tool(self._having["wrap_tool_call"], dispatcher, turn, call)

    def _declare(self, middleware: Middleware, member: str | None, common: Container[str]) -> None:
        source = f"middleware {middleware.name!r}"
        for key, hint in get_type_hints(middleware.state_schema, include_extras=True).items():
            if key in _THE_LOOPS_OWN:
                continue
            bare, metadata = unqualified(hint)
            omitted = [item for item in metadata if isinstance(item, OmitFromSchema)]
            marks: list[object] = [Owned(MIDDLEWARE), *([Private] if any(item.output for item in omitted) else ())]
            if is_typeddict(bare):
                bare = _opened(bare)
                marks += [Lenient, SerializeAsAny()]  # type: ignore[type-arg]
            default = empty_of(bare) if any(map(reducer_in, metadata)) else None
            annotation = annotated(bare if default is not None else bare | None, *metadata, *marks)
            is_own = key not in common and any(item.input and item.output for item in omitted)
            name = field_named(key, member if is_own else None)
            self.fields.append(declaration(name, annotation, default, source=source))
            if not any(item.input for item in omitted):
                self.inputs.add(name)


@cache
def _opened(hint: Any) -> Any:
    """The TypedDict with any of its keys and any others, since hooks and clients each write those that they know."""
    keys = {key: unqualified(each) for key, each in get_type_hints(hint, include_extras=True).items()}
    hints = {key: annotated(bare, *metadata) for key, (bare, metadata) in keys.items()}
    return with_config(extra="allow")(cast(Any, TypedDict)(hint.__name__, hints, total=False))


def _refuse_unsupported(middleware: Middleware) -> None:
    who = f"middleware {middleware.name!r}"
    if not is_typeddict(middleware.state_schema):
        raise SchemaError(f"the state_schema of {who} is not a TypedDict. Subclass LangChain's AgentState.")
    # LangChain's own transformers only repeat, for a deprecated stream, what its hooks do.
    modules = [getattr(each, "func", each).__module__ for each in middleware.transformers]
    if any(module.partition(".")[0] != "langchain" for module in modules):
        raise SchemaError(f"{who} has stream transformers, which would never run. Do their work in a hook.")


def _write(task: AgentTask, update: object, author: str) -> str | None:
    """Write what a hook has returned or changed in place, and give the place that it asks to jump to."""
    draft, jump, updates = task.draft, None, []
    for key, value in _writes_in(update, author):
        name = field_for(key, task)
        spec = draft.layout.fields.get(name)
        if key == "jump_to":
            jump = value
        elif key != "structured_response" or value != draft.values["final_output"]:
            updates.append({name: value})
            if (
                value is None
                and spec
                and spec.owner == MIDDLEWARE
                and spec.stored
                and name not in draft.values[SET_TO_NONE]
            ):
                updates.append({SET_TO_NONE: {name}})
    if updates or task.loan.is_lent:
        task.write(updates, author, MIDDLEWARE, keeps=True)
    if jump not in (None, "model", "tools", "end"):
        raise UpdateError(f"{author} jumps to {jump!r}. Choose from: 'model', 'tools', 'end'.")
    return None if jump == "tools" and not open_calls(draft.values["messages"]) else jump


def _writes_in(update: object, author: str) -> Iterable[tuple[str, Any]]:
    if isinstance(update, Command):
        if update.goto or update.graph or update.resume is not None:
            raise UpdateError(f"{author} gave a Command that does more than update. To move on, write 'jump_to'.")
        return writes_of(update)
    if not isinstance(update, Mapping | None):
        raise UpdateError(f"{author} gave a {type(update).__name__}. A hook returns a dict, a Command or None.")
    return (update or {}).items()
