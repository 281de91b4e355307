"""States to subclass. Each adds to the one before it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from langchain_core.messages import AIMessage, AnyMessage, ToolCall, ToolMessage
from langgraph.graph.message import add_messages

from schemakit.engine.providers.replies import last_exchange, open_calls
from schemakit.engine.tools.tool import Route
from schemakit.engine.usage import Usage
from schemakit.schema.lending.loan import Loan
from schemakit.schema.markers import Live, PerRun
from schemakit.schema.readonly import ReadOnlyList
from schemakit.schema.reducers import add, merge
from schemakit.schema.state import ByRuntime, StateSchema, lent_from


class MessagesState(StateSchema):
    """A state with a conversation."""

    messages: Annotated[list[AnyMessage], add_messages] = []
    """The conversation. A written message is appended, or replaces the one that has its id."""

    @property
    def last_message(self) -> AnyMessage | None:
        """The newest message, or None if there is none."""
        return tail[-1] if (tail := self._last_exchange()) else None

    @property
    def last_ai_message(self) -> AIMessage | None:
        """The model's newest reply, or None if there is none."""
        return last_exchange(self._last_exchange())[0]

    @property
    def last_tool_results(self) -> list[ToolMessage]:
        """The results that follow the last AI message."""
        return last_exchange(self._last_exchange())[1]

    @property
    def pending_tool_calls(self) -> list[ToolCall]:
        """The calls of the last AI message that have no result yet."""
        return [call for call in open_calls(self._last_exchange()) if isinstance(call["args"], dict)]

    def _last_exchange(self) -> list[AnyMessage]:
        """The messages from the last AI message on. A task that reads no others is lent only these."""
        loan, held = getattr(lent_from(self), "__self__", None), self.__peek__()["messages"]
        if not isinstance(loan, Loan) or "messages" in self.__validated__ or not isinstance(held, ReadOnlyList):
            return self.messages
        start = next((at for at in range(len(held) - 1, -1, -1) if isinstance(held[at], AIMessage)), len(held) - 1)
        return loan.lend_tail("messages", held, max(start, 0))


@dataclass(frozen=True)
class ToolMetadata:
    """A description of one tool or child."""

    description: str
    """What the model is told of it."""
    engine: str
    """The name of the engine that has it."""
    args_schema: dict[str, Any]
    """The JSON schema of the arguments."""
    parse: Callable[[Mapping[str, Any]], dict[str, Any]] = field(repr=False, compare=False)
    """Validates a model's arguments, and raises `ValueError` if they do not fit."""
    keys: tuple[str, ...] = ()
    """For a child, its `Key` fields."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


class ToolState(MessagesState):
    """A state with a conversation and the tools on offer."""

    tools: Annotated[Sequence[Any], Live, ByRuntime] = []
    """The tools, as LangChain tools. A call of one is validated, and judged by plugins, like the model's."""
    tool_instances: Annotated[Mapping[str, Any], Live, ByRuntime] = {}
    """The same tools, by name."""
    tool_routes: Annotated[Mapping[str, Route], Live, ByRuntime] = {}
    """Each tool's kind: `function`, `langchain_tool`, `pydantic_tool`, `parse_output` or `agent`."""
    tool_metadata: Annotated[Mapping[str, ToolMetadata], Live, ByRuntime] = {}
    """Each tool's description, engine and argument schema."""


class LLMState(ToolState):
    """A state that also counts what its model calls use."""

    usage: Annotated[Usage, add, ByRuntime] = Usage()
    """What the whole thread has used."""


class ReactAgentState(LLMState):
    """The state of an agent that calls tools until it has an answer."""

    step_count: Annotated[int, PerRun, ByRuntime] = 0
    """The model calls of the current run."""
    stop_reason: Annotated[str | None, PerRun, ByRuntime] = None
    """Why the last run ended. None until it has."""
    final_output: Annotated[Any, PerRun, ByRuntime] = None
    """The run's answer, which `Result.output` gives."""


def merge_or_clear(old: dict[str, str], new: Mapping[str, str | None]) -> dict[str, str]:
    return {name: text for name, text in {**old, **new}.items() if text is not None}


class MultiAgentState(LLMState):
    """The state of a team, with each member's state, output and error."""

    agents: Annotated[Mapping[str, Any], Live, ByRuntime] = {}
    """The children, by name."""
    agent_states: Annotated[dict[str, Any], merge, ByRuntime] = {}
    """Each child's latest own fields, by its name or `"child:key"`."""
    agent_outputs: Annotated[dict[str, Any], merge, ByRuntime] = {}
    """Each child's latest output. A later failure leaves it as it was."""
    agent_errors: Annotated[dict[str, str], merge_or_clear, ByRuntime] = {}
    """Why a child's latest call failed. A success clears it."""
