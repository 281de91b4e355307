"""The plugin protocol. The built-in plugins use nothing else."""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from langchain_core.messages import AIMessage, BaseMessage

from schemakit.engine.tools.tool import Route
from schemakit.engine.usage import Usage
from schemakit.errors import SchemaError, suggest
from schemakit.schema.state import StateSchema

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]


@dataclass(frozen=True)
class Stop:
    """Ends the run with this `stop_reason`, and keeps its state."""

    reason: str
    is_limit: bool = field(default=False, kw_only=True)
    """Whether the run has only used up an allowance, so that `WrapUp` may still ask for its answer."""

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str) or self.reason in ("", "completed", "paused"):
            raise SchemaError(
                f"Stop takes a reason of your own, not {self.reason!r}: a stopped run has no output and no pause."
            )


@dataclass(frozen=True)
class Deny:
    """Refuses a call: the model gets an error result, and code gets `Refused`."""

    reason: str
    skipped: bool = False
    """Marks the result as that of a call which was held back, not of one that failed."""


@dataclass(frozen=True)
class Ask:
    """Pauses the call until a person approves, edits or rejects it."""


@dataclass(frozen=True)
class Remember:
    """Runs a child with its memory for this key. The empty key is the child's single memory."""

    key: str


@dataclass(frozen=True)
class Call:
    """A call whose arguments have passed validation."""

    name: str
    args: Mapping[str, Any]
    id: str
    caller: Literal["model", "code", "child"] = "model"
    """`child` is a descendant's model, calling a tool that this agent has too, or passes on."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


@dataclass(frozen=True)
class ModelCall:
    """A finished call of a model."""

    model: Any
    """The client that answered: the engine's own, or one of its fallbacks.

    For a call that a tool or hook made by itself, a stand-in with the client's `model_name` and `metadata`.
    """
    prompt: Sequence[BaseMessage]
    reply: AIMessage
    usage: Usage


@dataclass(frozen=True)
class Blueprint:
    """An agent as it is being built."""

    name: str
    schema: type[StateSchema]
    tools: Mapping[str, Route]
    """Its tools and children, and the tools that its descendants inherit through it."""
    children: Mapping[str, type[StateSchema]]
    models: Sequence[Any]
    """The models that it and its descendants are known to call."""
    is_team: bool = False
    """A team calls no model of its own, so it has no prompt and no `after_model`."""

    def require_model(self, plugin: Plugin) -> None:
        if self.is_team:
            raise SchemaError(f"team {self.name!r} calls no model, so give {type(plugin).__name__} to its agents.")

    def require_tools(self, plugin: Plugin, names: Collection[str]) -> None:
        self._require(plugin, "tool or child", names, self.tools)

    def require_fields(self, plugin: Plugin, names: Collection[str]) -> None:
        self._require(plugin, "field", names, self.schema.model_fields)

    def _require(self, plugin: Plugin, what: str, names: Collection[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                who = type(plugin).__name__
                raise SchemaError(f"{who} names the {what} {name!r}, which {self.name!r} lacks. {suggest(name, known)}")


class Plugin:
    """Override the hooks that you need. All but `check` may be `async`, and either kind serves both kinds of run.

    An instance is shared by every run, so it holds no state of one. That goes in a nested pydantic model, `State`,
    whose fields are composed into the agent's schema, stored with the thread, and written by this plugin alone.
    """

    State: ClassVar[Any] = None
    instructions: str = ""
    """Added to the end of the system prompt."""
    last_request: str = ""
    """If there is one, a run that a limit stops says this to the model, and takes one more reply as its answer."""

    def check(self, agent: Blueprint) -> None:
        """Raise `SchemaError` if the plugin cannot work on this agent."""

    def before_model(self, state: Any) -> MaybeAwaitable[Mapping[str, Any] | Stop | None]:
        """Update the state, or stop the run, before each model call. In a team, before each round."""

    def after_model(self, state: Any) -> MaybeAwaitable[Mapping[str, Any] | Stop | None]:
        """The same, once the reply is in the state and before any of its calls runs."""

    def allows(self, state: Any, tool: str) -> MaybeAwaitable[bool]:
        """A tool that is not allowed is neither offered nor run, by this agent or by a descendant that has it too."""
        return True

    def before_tool(self, state: Any, call: Call) -> MaybeAwaitable[Deny | Ask | Remember | None]:
        """Judge a call by its final arguments. One `Deny` outweighs anything that other plugins say."""

    def before_write(self, state: Any, call: Call, fields: Collection[str]) -> MaybeAwaitable[Deny | None]:
        """Judge the fields that a tool or child is about to write."""

    def time_limit(self, call: Call) -> MaybeAwaitable[float | None]:
        """The seconds after which a tool's call gives an error result. The shortest that any plugin gives holds."""

    def charge(self, call: ModelCall) -> MaybeAwaitable[Usage]:
        """The usage to count for a model call, this agent's or a descendant's."""
        return call.usage

    def limit(self, spent: Usage) -> MaybeAwaitable[Stop | None]:
        """Stop this agent or a descendant before a model call, given what the run has spent, running children too.

        `spent.model_calls` includes the calls that are under way.
        """
