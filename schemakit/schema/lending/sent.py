"""The objects that a task writes to a plain state and also puts in a `Send`.

In LangGraph they are then the state's own, so the receiver changes the state by changing its argument. Here the state
holds a checked copy, and they serve as the working copy for as long as steps have `Send`s.
"""

from typing import Any

from schemakit.schema.lending.copies import ATOMS
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.lending.replica import Replica
from schemakit.schema.readonly import kind_of


class SentObjects:
    """What one run's tasks may have sent."""

    def __init__(self) -> None:
        self.by_field: dict[str, dict[int, object]] = {}
        """The writers' own objects, each by the id of the state's copy."""
        self._held: list[object] = []
        """The state's copies, so that no other object gets one of those ids."""
        self._borrowed: set[int] = set()

    def note(self, name: str, held: Any, written: Any) -> None:
        """A list's new items are taken to be its last. `Replica.borrow` passes over a pair that is not equal."""
        if type(held) in ATOMS:
            return
        self._held.append(held)
        (own := self.by_field.setdefault(name, {}))[id(held)] = written
        if kind_of(held) is type(written) is list:
            own.update(zip(map(id, reversed(held)), reversed(written), strict=False))
        elif kind_of(held) is type(written) is dict:
            own.update(zip(map(id, map(held.get, written)), written.values(), strict=True))

    def put_in(self, replica: Replica, pool: Replicas) -> None:
        if (own := self.by_field.get(replica.name)) and (taken := replica.borrow(own)):
            self._borrowed.update(map(id, taken))
            self._disown(replica.name, pool)  # They may be a router's copies.

    def release(self, pool: Replicas) -> None:
        """Their writer may hold them still, or have put them in a second field, so later steps get copies."""
        for name in self.by_field if self._borrowed else ():
            self._disown(name, pool)
        self.by_field, self._held, self._borrowed = {}, [], set()

    def _disown(self, name: str, pool: Replicas) -> None:
        for replica in pool.idle.get(name, ()):
            replica.disown(self._borrowed)
