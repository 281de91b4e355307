"""Which of LangGraph's namespaces an unkeyed call takes, and whether it continues what is stored there.

LangGraph numbers a task's calls as they start, and after a resume has every child continue whatever it finds. Here a
child's checkpoints carry a receipt for the task and its input, so a task that runs again finds each call's own work.
"""

import asyncio
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import RESUME

from schemakit.errors import UpdateError
from schemakit.graph.calls.spawned import is_spawned
from schemakit.graph.checkpoints.answers import ANSWERS, waiting_at
from schemakit.graph.checkpoints.memory import GIVEN, RECEIPT, before_edits
from schemakit.graph.checkpoints.reader import due_nodes
from schemakit.graph.execution.open_calls import OpenCalls
from schemakit.graph.execution.task import Caller
from schemakit.modes import Mode
from schemakit.storage.format.records import STATE, listed

_PATIENCE = 0.25
"""For how many seconds a call with a new input lets its task's other calls find their own work first."""

_PATIENCE_SIDE_BY_SIDE = 5.0
"""The same for a call on a thread or asyncio task of its own, whose siblings may each wait for a network first."""


class Place(NamedTuple):
    """Where one call is stored."""

    number: int
    given: str | None
    """The fingerprint of the input with which the call began."""
    resuming: bool | None = None
    """None leaves it to LangGraph."""
    checkpoint: str | None = None
    """The one to continue from, if it is not the latest."""


@dataclass
class _Taken:
    """The places of one attempt's calls."""

    numbers: set[int] = field(default_factory=set)
    by_order: set[str | None] = field(default_factory=set)
    """The inputs whose work went to a call with another input."""
    since: float = field(default_factory=time.monotonic)


_taken: WeakKeyDictionary[OpenCalls, _Taken] = WeakKeyDictionary()
_claiming = threading.Lock()


@dataclass
class Places:
    """The namespaces that one task has for a child. A child that `lasts` has `checkpointer=True`."""

    mode: Mode
    task: Caller
    lasts: bool

    @property
    def may_have_begun(self) -> bool:
        return self.task.context.is_resuming and (self.task.is_resumed is not False or self.task.context.is_retry)

    async def only(self) -> Place:
        """The place of a child that is the task's node."""
        if not self.lasts or not self.task.context.is_resuming or self._is_replayed(0):
            return Place(0, "")
        return (await self.begun(0, "") if self.may_have_begun else None) or Place(0, "", False)

    async def take(self, given: str | None) -> Place:
        """The place of one of several calls. With nothing `given`, the input says itself what to continue."""
        context = self.task.context
        if given is None or not context.is_resuming or self._is_replayed(0):
            return Place(context.next_call(), given)
        if not self.may_have_begun:
            return Place(context.next_call(), given, False)
        taken = _taken.setdefault(self.task.open_calls, _Taken())
        # LangGraph goes on counting in a retry, so a child runs anew. One that lasts must return to its memory.
        order = 0 if self.lasts and context.is_retry else context.next_call()
        if self._is_replayed(order):
            return Place(order, given)
        first = await self.begun(order, given)
        if first and first.given == given and self._claim(taken, first):
            return first
        begun = {order: first} if first else {}
        if self.task.is_resumed is not None or first or order:  # Otherwise the task has made no call before.
            begun = await self._all_begun(given, order if context.is_retry else 0) | begun
        for _, place in sorted(begun.items()):
            if place.given == given and self._claim(taken, place):
                return place
        if given in taken.by_order:
            raise UpdateError(
                f"{self.task.author} called its children in another order than before it was resumed, and one "
                "call got another's result. Make the calls in the same order, or give each a key with keyed()."
            )
        return await self._by_order(taken, begun, order, given)

    async def begun(self, number: int, given: str | None) -> Place | None:
        """The call that this task had begun in a namespace, if any."""
        where = self._where(number)
        if (latest := await self._read(where)) is None:
            return None
        metadata = (await before_edits(self.mode, self.task.storage, latest)).metadata
        place = Place(number, metadata.get(GIVEN), True)  # type: ignore[arg-type]
        called_at = metadata.get("parents", {}).get(self.task.namespace)
        if not self.lasts or (
            metadata.get(RECEIPT) == self.task.context.id if GIVEN in metadata else called_at == self.task.checkpoint
        ):
            return place
        if found := await self._receipts(where, limit=1):  # Another task has called the child since.
            return Place(number, str(found[0].metadata.get(GIVEN)), True, found[0].checkpoint["id"])
        is_unfinished = place.given in (None, given) and due_nodes(latest.checkpoint["channel_values"].items())
        return place if is_unfinished and await self._is_edit_of(called_at) else None

    async def leave_answers(self) -> None:
        """Store each answer with the call that waits for it, if that has not begun. A plain graph would forget it."""
        answers, taken = self.task.context.answers, _taken.get(self.task.open_calls)
        for number in (await self._all_begun("", 0)).keys() - taken.numbers if answers and taken else ():
            if (saved := await self._read(self._where(number))) and (left := waiting_at(saved, answers)):
                await self.mode.method(self.task.storage, "put_writes", saved.config, [(RESUME, left)], ANSWERS, "")

    async def predates_keys(self) -> bool:
        """Whether the task is in the middle of a call that was stored without its key."""
        if not self.may_have_begun or not await self.begun(0, None):
            return False
        saved = await self._read(self._where(0))
        return saved is not None and STATE in saved.checkpoint["channel_values"]

    async def _by_order(self, taken: _Taken, begun: dict[int, Place], order: int, given: str) -> Place:
        """For a new call, or one whose input is never the same twice."""
        context, patience = self.task.context, _PATIENCE_SIDE_BY_SIDE if is_spawned() else _PATIENCE
        while (place := begun.get(order)) and place.given and order not in taken.numbers:
            if time.monotonic() > taken.since + patience:
                break
            await (asyncio.sleep(0.005) if self.mode.is_async else self.mode.call(time.sleep, 0.005))
        if place and self._claim(taken, place):
            taken.by_order.add(place.given)
            return place
        number = context.next_call() if self.lasts and context.is_retry else order
        while number in begun or not self._claim(taken, Place(number, given)):
            number = number + 1 if number in begun and not context.is_retry else context.next_call()
        return Place(number, given, False)

    async def _all_begun(self, given: str, lowest: int) -> dict[int, Place]:
        stem = self._where(0)["checkpoint_ns"]
        found = await self._receipts({"thread_id": self.task.thread})
        namespaces = {saved.config["configurable"]["checkpoint_ns"] for saved in found}
        ends = ("0" if each == stem else each.removeprefix(f"{stem}|") for each in namespaces)
        places = [await self.begun(int(end), given) for end in ends if end.isdigit() and int(end) >= lowest]
        return {place.number: place for place in places if place}

    async def _is_edit_of(self, checkpoint: str | None) -> bool:
        """Whether only edits and forks lie between a checkpoint of the parent and the task's. They change its id."""
        where = {"thread_id": self.task.thread, "checkpoint_ns": self.task.namespace}
        saved = await self._read(where | {"checkpoint_id": self.task.checkpoint})
        origin = saved and await before_edits(self.mode, self.task.storage, saved, ("update", "fork"))
        return origin is not None and origin is not saved and origin.checkpoint["id"] == checkpoint

    def _claim(self, taken: _Taken, place: Place) -> bool:
        with _claiming:
            is_free = place.number not in taken.numbers
            taken.numbers.add(place.number)
        return is_free

    def _is_replayed(self, number: int) -> bool:
        return self.task.context.replays(self._where(number)["checkpoint_ns"])

    def _where(self, number: int) -> dict[str, str]:
        namespace = self.task.context.namespace_of_call(number, lasting=self.lasts)
        return {"thread_id": self.task.thread, "checkpoint_ns": namespace}

    async def _read(self, where: dict[str, str]) -> CheckpointTuple | None:
        saved: CheckpointTuple | None = await self.mode.method(self.task.storage, "get_tuple", {"configurable": where})
        return saved

    async def _receipts(self, where: dict[str, str], limit: int | None = None) -> list[CheckpointTuple]:
        receipt = {RECEIPT: self.task.context.id}
        return await listed(self.mode, self.task.storage, {"configurable": where}, filter=receipt, limit=limit)
