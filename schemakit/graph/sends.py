"""`Send`, and what is done to one before it is stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from operator import is_
from typing import Any

from langgraph import types
from langgraph.checkpoint.serde.base import SerializerProtocol

from schemakit.errors import UpdateError
from schemakit.graph.definition import GraphDefinition
from schemakit.schema.codec.anything import Anything
from schemakit.schema.codec.base import Misfit, Shape
from schemakit.schema.codec.objects import keeping
from schemakit.schema.codec.records import DictRecord, Record
from schemakit.schema.limits import check_size
from schemakit.schema.state import StateSchema, layout_of
from schemakit.writes.live_marks import LiveMarks, Mark, with_parts
from schemakit.writes.secrets import is_declared


class Send(types.Send):
    """LangGraph's `Send`, which runs a node on an input of its own, with an optional key for the child's memory.

    Args:
        node: The name of the node to run.
        arg: Its input.
        key: The child that it reaches keeps one memory for each key.
        timeout: LangGraph's time limit for this task.

    Raises:
        UpdateError: If `key` is empty or is not a string.
    """

    __slots__ = ("key",)

    def __init__(
        self,
        /,
        node: str,
        arg: object,
        key: str | None = None,
        *,
        timeout: float | timedelta | types.TimeoutPolicy | None = None,
    ) -> None:
        super().__init__(node, arg, timeout=timeout)
        self.key = None if key is None else checked_key(key)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.key == getattr(other, "key", None)

    def __hash__(self) -> int:
        return super().__hash__() if self.key is None else hash((super().__hash__(), self.key))

    def __repr__(self) -> str:
        return super().__repr__() if self.key is None else f"{super().__repr__()[:-1]}, key={self.key!r})"


@dataclass(frozen=True)
class Envelope:
    """A `Send`'s argument with its key, since LangGraph gives a node only the argument."""

    arg: object
    key: str | None
    live: list[str | Mark]
    """The live values that were taken out of the argument and are put back on arrival, by name or by place."""


def checked_key(key: object) -> str:
    if not isinstance(key, str) or not key:
        raise UpdateError(f"a key must be a non-empty string, not {key!r}.")
    return key


def sealed(send: types.Send, definition: GraphDefinition, author: str) -> types.Send:
    """The same `Send` with no live value in it."""
    definition.check_node(send.node, author)
    arg, key = send.arg, getattr(send, "key", None)
    if isinstance(arg, Envelope):
        return send
    live: list[str | Mark] = [name for name in definition.layout.live if name in arg] if type(arg) is dict else []
    if live:
        arg = {name: value for name, value in arg.items() if name not in live}
    elif isinstance(arg, StateSchema):
        arg = with_live(arg, {})
    elif type(arg) in definition.schemas and (names := _given_in(arg, definition)):
        arg, live = with_parts(arg, dict.fromkeys(names)), [[[name], [name]] for name in names]
    if arg is send.arg and type(send) is types.Send:
        return send
    return types.Send(send.node, Envelope(arg, key, live) if key or live else arg, timeout=send.timeout)


def without_live(send: types.Send, marks: LiveMarks) -> types.Send:
    """A sealed `Send` without the live values that lie deeper in its argument, or go by another name."""
    envelope = send.arg if type(send.arg) is Envelope else Envelope(send.arg, None, [])
    arg, found = marks.taken(envelope.arg, spares=is_declared)  # A stray `SecretStr` is refused.
    if not found:
        return send
    return types.Send(send.node, Envelope(arg, envelope.key, [*envelope.live, *found]), timeout=send.timeout)


def arrived(arg: Any, taken: Sequence[str | Mark], live: Mapping[str, object], marks: LiveMarks) -> Any:
    """A `Send`'s argument with this run's live values."""
    if names := [name for name in taken if isinstance(name, str)]:
        arg = arg | {name: live[name] for name in names if name in live}
    elif isinstance(arg, StateSchema):
        arg = with_live(arg, live)
    return marks.restored(arg, (mark for mark in taken if not isinstance(mark, str)))


def sealed_all(targets: Any, definition: GraphDefinition, author: str) -> Any:
    """The same target, or targets, with no live value in any `Send`."""
    if isinstance(targets, list | tuple):
        return type(targets)(sealed_all(target, definition, author) for target in targets)
    return sealed(targets, definition, author) if isinstance(targets, types.Send) else targets


def _given_in(state: object, definition: GraphDefinition) -> list[str]:
    return [name for name, spec in definition.layout.live.items() if not spec.owner and hasattr(state, name)]


def refuse_unstorable(
    sends: Iterable[types.Send], definition: GraphDefinition, author: str, serde: SerializerProtocol
) -> None:
    """Each argument must come back from storage. What one shares with the one before it is converted once."""
    last: object = None
    for send in sends:
        arg = definition.without_untracked(send.arg.arg if type(send.arg) is Envelope else send.arg)
        if type(arg) is str:
            continue
        (shape, fresh), last = _not_shared(arg, last, definition.payloads), arg
        try:
            check_size(arg)
            with keeping(serde):
                shape.load(shape.dump(fresh))
        except Misfit as misfit:
            raise UpdateError(f"{author} sent {send.node!r} an argument that cannot be stored: {misfit}.") from None


def _not_shared(arg: Any, last: Any, payloads: Anything, depth: int = 2) -> tuple[Shape, object]:
    """The fields of an argument that the last one did not have, and their shape."""
    record = payloads.known.get(type(arg))
    if type(arg) is not type(last) or not (type(arg) is dict or isinstance(record, Record)):
        return payloads, arg
    shape: Shape = payloads
    if isinstance(record, Record):
        shape = DictRecord(dict, record.fields, optional=frozenset(record.fields), extra=payloads)
        arg, last = record.parts(arg), record.parts(last)
    fresh = {name: value for name, value in arg.items() if not _is_shared(value, last.get(name, last))}
    if shape is payloads and depth:
        inner = (name for name, value in fresh.items() if type(value) is type(last.get(name)) is dict)
        fresh |= {name: _not_shared(fresh[name], last[name], payloads, depth - 1)[1] for name in inner}
    return shape, fresh


def _is_shared(value: Any, last: Any) -> bool:
    is_list = type(value) is type(last) is list and len(value) == len(last)
    return value is last or (is_list and all(map(is_, value, last)))


def with_live(state: StateSchema, live: Mapping[str, object]) -> StateSchema:
    return state.model_copy(update={name: live.get(name) for name in layout_of(type(state)).live})


def refuse_repeated_keys(sends: Iterable[types.Send]) -> None:
    seen = set()
    for send in sends:
        if isinstance(send.arg, Envelope) and send.arg.key:
            if (send.node, send.arg.key) in seen:
                raise UpdateError(
                    f"{send.node!r} was sent the key {send.arg.key!r} twice in one step, so both would write one "
                    "memory. Send them in different steps, or join them into one."
                )
            seen.add((send.node, send.arg.key))
