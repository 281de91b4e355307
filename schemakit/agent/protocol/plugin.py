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

TRANSFER = "transfer_to_"


class UnknownTransfer(SchemaError):
    """A plugin names a transfer that its agent lacks, and that a hand-off may yet give it."""


@dataclass(frozen=True)
class Stop:
    """A hook's verdict that ends the run, and keeps its state.

    Raises:
        SchemaError: If the reason is empty, `completed` or `paused`.
    """

    reason: str
    """The run's `stop_reason`."""
    is_limit: bool = field(default=False, kw_only=True)
    """Whether the run has only used up an allowance, so that `WrapUp` may still ask for its answer."""

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str) or self.reason in ("", "completed", "paused"):
            raise SchemaError(
                f"Stop takes a reason of your own, not {self.reason!r}: a stopped run has no output and no pause."
            )


@dataclass(frozen=True)
class Deny:
    """A hook's verdict that refuses a call: the model gets an error result, and code gets `Refused`."""

    reason: str
    """What the caller is told."""
    skipped: bool = False
    """Marks the result as that of a call which was held back, not of one that failed."""


@dataclass(frozen=True)
class Ask:
    """A hook's verdict that pauses the call until a person approves, edits or rejects it."""


@dataclass(frozen=True)
class Remember:
    """A hook's verdict that runs a child with its memory for a key."""

    key: str
    """Which memory. The empty key is the child's single memory."""


@dataclass(frozen=True)
class Call:
    """A call of a tool or child, whose arguments have passed validation."""

    name: str
    """The name of the tool or child."""
    args: Mapping[str, Any]
    """The arguments, by name."""
    id: str
    """The call's id."""
    caller: Literal["model", "code", "child"] = "model"
    """Who calls. `child` is a descendant's model, calling a tool that this agent has too, or passes on."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


@dataclass(frozen=True)
class ModelCall:
    """A finished call of a model."""

    model: Any
    """The client that answered: the engine's own, or one of its fallbacks.

    For a call that a tool, hook or pipeline made by itself, a stand-in with the client's attributes.
    """
    prompt: Sequence[BaseMessage]
    """The messages that were sent."""
    reply: AIMessage
    """The model's reply."""
    usage: Usage
    """What the call used."""


@dataclass(frozen=True)
class Blueprint:
    """An agent as it is being built, for `Plugin.check` to examine."""

    name: str
    """The agent's name."""
    schema: type[StateSchema]
    """Its composed state class."""
    tools: Mapping[str, Route]
    """Its tools and children, and the tools that its descendants inherit through it."""
    children: Mapping[str, type[StateSchema]]
    """Each child's state class, by the child's name."""
    models: Sequence[Any]
    """The models that it and its descendants are known to call."""
    is_team: bool = False
    """A team calls no model of its own, so it has no prompt and no `after_model`."""

    def require_model(self, plugin: Plugin) -> None:
        """Check that the agent calls a model of its own.

        Args:
            plugin: The plugin to name in the error.

        Raises:
            SchemaError: If it is a team that calls none.
        """
        if self.is_team:
            raise SchemaError(f"team {self.name!r} calls no model, so give {type(plugin).__name__} to its agents.")

    def require_tools(self, plugin: Plugin, names: Collection[str]) -> None:
        """Check that the agent has these tools or children.

        Args:
            plugin: The plugin to name in the error.
            names: The names to look for.

        Raises:
            SchemaError: If one is missing.
        """
        self._require(plugin, "tool or child", names, self.tools)

    def require_fields(self, plugin: Plugin, names: Collection[str]) -> None:
        """Check that the agent's state has these fields.

        Args:
            plugin: The plugin to name in the error.
            names: The names to look for.

        Raises:
            SchemaError: If one is missing.
        """
        self._require(plugin, "field", names, self.schema.model_fields)

    def _require(self, plugin: Plugin, what: str, names: Collection[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                who = type(plugin).__name__
                error = UnknownTransfer if str(name).startswith(TRANSFER) else SchemaError
                raise error(f"{who} names the {what} {name!r}, which {self.name!r} lacks. {suggest(name, known)}")


class Plugin:
    """The base class of plugins, which add fields to an agent's state and hooks to its loop.

    Override the hooks that you need. All but `check` may be `async`, and either kind serves both kinds of run. An
    instance is shared by every run, so what it keeps of one goes in `State`.
    """

    State: ClassVar[Any] = None
    """A nested pydantic model, whose fields join the agent's schema. Only this plugin writes them."""
    instructions: str = ""
    """Added to the end of the system prompt."""
    last_request: str = ""
    """If there is one, a run that a limit stops says this to the model, and takes one more reply as its answer."""

    def check(self, agent: Blueprint) -> None:
        """Check, when the agent is built, that the plugin can work on it.

        Args:
            agent: The agent's schema, tools, children and models.

        Raises:
            SchemaError: Raise it to refuse the agent.
        """

    def before_model(self, state: Any) -> MaybeAwaitable[Mapping[str, Any] | Stop | None]:
        """Update the state, or stop the run, before each model call. In a team, before each round.

        Args:
            state: The state, with the updates of earlier plugins.

        Returns:
            Writes by field, a `Stop`, or None.
        """

    def after_model(self, state: Any) -> MaybeAwaitable[Mapping[str, Any] | Stop | None]:
        """Update the state, or stop the run, after each reply and before any of its calls runs.

        Args:
            state: The state, with the reply in it.

        Returns:
            Writes by field, a `Stop`, or None.
        """

    def allows(self, state: Any, tool: str) -> MaybeAwaitable[bool]:
        """Decide whether a tool is offered and may run, in this agent and in a descendant that has it too.

        Args:
            state: The agent's state.
            tool: The name of a tool or child.

        Returns:
            False to withhold it.
        """
        return True

    def before_tool(self, state: Any, call: Call) -> MaybeAwaitable[Deny | Ask | Remember | None]:
        """Judge a call before it runs, and again after an edit or a resume.

        Args:
            state: The agent's state.
            call: The call, with its final arguments.

        Returns:
            A verdict, or None to let it run. One `Deny` outweighs anything that other plugins say.
        """

    def before_write(self, state: Any, call: Call, fields: Collection[str]) -> MaybeAwaitable[Deny | None]:
        """Judge the update of a tool or child, after it has run and before the update lands.

        Args:
            state: The agent's state.
            call: The call that made the update.
            fields: The names of the fields that it writes.

        Returns:
            A `Deny` to refuse the whole update, or None.
        """

    def time_limit(self, call: Call) -> MaybeAwaitable[float | None]:
        """Set how long a tool's call may take. The shortest limit that any plugin gives holds.

        Args:
            call: The call that is about to run.

        Returns:
            The seconds after which it gives an error result, or None for no limit.
        """

    def charge(self, call: ModelCall) -> MaybeAwaitable[Usage]:
        """Count or price a model call, this agent's or a descendant's.

        Args:
            call: The finished call.

        Returns:
            The usage to count. By default, `call.usage`.
        """
        return call.usage

    def limit(self, spent: Usage) -> MaybeAwaitable[Stop | None]:
        """Decide whether this agent or a descendant may make another model call.

        Args:
            spent: What the run has used, running children too. `model_calls` includes the calls that are under way.

        Returns:
            A `Stop`, or None to go on.
        """
