"""A team's conversation as one member is given it: as it is now, with the calls that the member remembers making."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from zlib import crc32

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from schemakit.graph import Inheritance
from schemakit.schema.layout import Values
from schemakit.schema.markers import RUNTIME
from schemakit.schema.readonly import read_only
from schemakit.storage.backends.store import digest
from schemakit.writes.draft import Draft

ANSWERED_BY = "answered_by"
"""In the metadata of an answer in a team's conversation, the label of the member that gave it."""

_WORK = "answered_after"
"""Beside that, the ids of the first and last message that led to the answer, and a checksum of its text."""

Messages = Sequence[BaseMessage]


@dataclass(frozen=True, kw_only=True)
class Conversation(Inheritance):
    """What a member starts from. The messages are inherited and not written, so no limit on a write applies."""

    messages: Messages
    tail: Messages
    """What only this member is told after them."""
    label: str
    has_memory: bool
    progress: Values | None
    """For a team or a planner that has failed, how far it had got."""

    def write_to(self, draft: Draft) -> None:
        super().write_to(draft)
        memory, record, redact = draft.values["messages"], draft.values["run_record"], draft.workspace.redact
        if memory and (count := self._count_heard(memory, record.heard)) is not None:
            transcript = [*memory, *(each for each in self.messages[count:] if not self._is_own(each))]
        else:
            transcript = list(self._retold(memory))
        by_id = {message.id: message for message in (*transcript, *self.tail)}
        if redact:
            held = set(map(id, memory))
            by_id = {at: message if id(message) in held else redact(message) for at, message in by_id.items()}
        messages = read_only(list(by_id.values()), "messages")
        Inheritance(self.layout, {"messages": messages}, self.hand_up).write_to(draft)
        if self.has_memory:
            heard = len(self.messages), _fingerprint(self.messages)
            draft.record(run_record=record.model_copy(update={"heard": heard}))

    def work_in(self, transcript: Messages) -> Messages:
        """The member's own messages since the conversation. Nothing, if its summary has left no place to start from."""
        known = {message.id for message in self.messages}
        known.update(work[1] for message in self.messages if (work := message.response_metadata.get(_WORK)))
        last = next((at for at in reversed(range(len(transcript))) if transcript[at].id in known), None)
        return () if last is None else transcript[last + 1 :]

    def answer(self, name: str, text: str, transcript: Messages) -> AIMessage:
        """The member's answer as the team keeps it."""
        about: dict[str, object] = {ANSWERED_BY: self.label}
        if self.has_memory and (work := self.work_in(transcript)):
            about[_WORK] = [work[0].id, work[-1].id, _checksum(text)]
        return AIMessage(text, name=name, response_metadata=about)

    def _count_heard(self, memory: Messages, heard: tuple[int, str] | None) -> int | None:
        """How much of the conversation the memory holds or has summarised. None if that part has changed since."""
        if heard:
            return heard[0] if _fingerprint(self.messages[: heard[0]]) == heard[1] else None
        # A memory that was stored without the count is compared message by message.
        places = {(each.id, each.text): at for at, each in enumerate(self.messages, 1)}
        told = (each for each in memory if isinstance(each, HumanMessage) or ANSWERED_BY in each.response_metadata)
        found = [places.get((each.id, each.text), 0) for each in told]
        return max(found) if found and all(found) else None

    def _retold(self, memory: Messages) -> Iterator[BaseMessage]:
        """The conversation, in which each answer of the member's that still stands gives way to the work behind it."""
        places = {message.id: at for at, message in enumerate(memory)}
        for message in self.messages:
            first, last, checksum = message.response_metadata.get(_WORK) or ("", "", None)
            if first in places and last in places and checksum == _checksum(str(message.text)):
                yield from memory[places[first] : places[last] + 1]
            else:
                yield message

    def _is_own(self, message: BaseMessage) -> bool:
        return bool(message.response_metadata.get(ANSWERED_BY) == self.label)


def restore_progress(inheritance: Inheritance, draft: Draft) -> bool:
    """In the first step of a member that its team asks again, write how far it had got. Gives whether it did."""
    if draft.values["step_count"] or not (isinstance(inheritance, Conversation) and inheritance.progress):
        return False
    draft.write(inheritance.progress, owner=RUNTIME)
    return True


def _fingerprint(messages: Messages) -> str:
    return digest([(each.id, each.content, getattr(each, "tool_calls", None)) for each in messages])


def _checksum(text: str) -> int:
    return crc32(text.encode(errors="replace"))
