"""The results of a turn in which a tool hands over to the parent graph, with `Command(graph=Command.PARENT)`."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.types import Overwrite

from schemakit.engine.providers.replies import last_exchange
from schemakit.schema.reducers import as_messages
from schemakit.writes.commands import AnyCommand, writes_of

Messages = Sequence[BaseMessage]


def result_in(command: AnyCommand, call_id: str) -> ToolMessage | None:
    """The result that a tool has written for its own call."""
    results = (each for each in _messages_in(command) if isinstance(each, ToolMessage))
    return next((each for each in results if each.tool_call_id == call_id), None)


def with_results(command: AnyCommand, transcript: Messages, *, are_handed_up: bool) -> AnyCommand:
    """The command such that, if it holds a result of the last reply, the parent gets each of them once.

    They `are_handed_up` if the parent adds them to its messages anyway. Any other gets nothing but the command.
    """
    reply, results = last_exchange(transcript)
    calls, given = {result.tool_call_id for result in results}, list(_messages_in(command))
    answered = {each.tool_call_id for each in given if isinstance(each, ToolMessage)} & calls
    if reply is None or not answered:
        return command
    lacks_reply = answered != calls and all(each.id != reply.id for each in given)
    exchange = [] if are_handed_up else [*([reply] if lacks_reply else ()), *results]

    def completed(messages: Messages) -> Messages:
        if (at := next((at for at, each in enumerate(messages) if _answers(each, calls)), None)) is None:
            return messages
        inserted, exchange[:] = exchange.copy(), ()
        return [*messages[:at], *inserted, *(each for each in messages[at:] if not _answers(each, calls))]

    return _rewritten(command, completed)


def _answers(message: BaseMessage, calls: Container[str]) -> bool:
    return isinstance(message, ToolMessage) and message.tool_call_id in calls


def _messages_in(command: AnyCommand) -> Iterator[BaseMessage]:
    for name, value in writes_of(command):
        if name == "messages":
            yield from as_messages(value.value if isinstance(value, Overwrite) else value)


def _rewritten(command: AnyCommand, change: Callable[[Messages], Messages]) -> AnyCommand:
    def written(value: object) -> object:
        return Overwrite(written(value.value)) if isinstance(value, Overwrite) else change(as_messages(value))

    writes = [(name, written(value) if name == "messages" else value) for name, value in writes_of(command)]
    return replace(command, update=dict(writes) if len(dict(writes)) == len(writes) else writes)
