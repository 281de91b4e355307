"""Well-formed conversations: drawing one, and saying what is wrong with one that is not."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from hypothesis import strategies as st
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from schemakit.engine.providers.replies import calls_of
from schemakit.testing.scalars import TEXT, WORDS, Strategy

SPEECH = st.text(min_size=1).map(lambda text: text if text.strip() else text + ".")
"""Providers refuse a blank message."""

_CALLS = st.tuples(WORDS, st.dictionaries(WORDS, st.integers() | TEXT, max_size=2), SPEECH, st.booleans())
_TURNS = st.tuples(SPEECH, st.lists(st.lists(_CALLS, min_size=1, max_size=2), max_size=1), st.none() | SPEECH)


def conversations(tags: Strategy, *, least: int = 0) -> Strategy:
    """Turns of a question, perhaps calls with their results, and perhaps an answer. A tag starts each id."""
    return st.builds(_conversation, st.lists(_TURNS, min_size=least, max_size=least + 3), tags)


def _conversation(turns: list[Any], tag: str) -> list[BaseMessage]:
    ids = (f"{tag}{number}" for number in count(1))
    messages: list[BaseMessage] = []
    for question, rounds, answer in turns:
        messages.append(HumanMessage(question, id=next(ids)))
        for drawn in rounds:
            calls = [{"name": name, "args": args, "id": next(ids)} for name, args, _, _ in drawn]
            messages.append(AIMessage("", tool_calls=calls, id=next(ids)))
            for call, (name, _, text, failed) in zip(calls, drawn, strict=True):
                status = "error" if failed else "success"
                messages.append(ToolMessage(text, tool_call_id=call["id"], name=name, status=status, id=next(ids)))
        if answer is not None:
            messages.append(AIMessage(answer, id=next(ids)))
    return messages


def messages_of(cls: type[BaseMessage]) -> Strategy:
    """Lone messages of one class."""
    if cls is BaseMessage:
        return messages_of(HumanMessage) | messages_of(AIMessage)
    required = {name: WORDS for name, info in cls.model_fields.items() if info.is_required()}
    return st.builds(cls, **required | {"content": SPEECH})


def stray_result(messages: Sequence[BaseMessage]) -> str | None:
    """A call may lack its result, as after a stop. A result must always have its call."""
    waiting: set[str] = set()
    for message in messages:
        if isinstance(message, AIMessage):
            waiting = {call["id"] for call in calls_of(message)}
        elif isinstance(message, ToolMessage):
            if message.tool_call_id not in waiting:
                return f"the result {message.text!r:.80} answers no open call of the reply before it"
            waiting.remove(message.tool_call_id)
    return None


def unsendable(prompt: Sequence[BaseMessage]) -> str | None:
    """Why a provider would refuse the prompt. It shares no code with the repairs whose work it judges."""
    if not prompt or isinstance(prompt[-1], AIMessage | SystemMessage):
        return "it does not end with a user's message or a result"
    ids: list[str] = []
    for at, message in enumerate(prompt):
        calls = [call["id"] for call in calls_of(message)] if isinstance(message, AIMessage) else []
        if not calls and isinstance(message.content, str) and not message.content.strip():
            return f"it has a blank {message.type} message"
        if {getattr(result, "tool_call_id", None) for result in prompt[at + 1 : at + 1 + len(calls)]} != set(calls):
            return "a call is not followed by its result"
        ids += calls
    return "two calls have the same id" if len(set(ids)) < len(ids) else stray_result(prompt)
