"""The copies that the tasks of a step share, as they share a plain state's objects in LangGraph.

Nobody can tell which of two running tasks made a change. So changes are written by a task that ends alone. One that
ends beside others writes only what it returns, which is all that LangGraph would keep if the step then broke off.
The same goes for a field that a task may have changed before it failed or paused, until that task runs again.
"""

import logging
import threading
from collections.abc import Callable, Container, Hashable, Mapping
from itertools import filterfalse
from typing import Any

from schemakit.errors import quoted
from schemakit.schema.lending.copies import ATOMS
from schemakit.schema.lending.loan import Loan, Replicas
from schemakit.schema.lending.parts import parts_of
from schemakit.schema.lending.replica import Replica
from schemakit.schema.lending.sent import SentObjects

log = logging.getLogger("schemakit")


class Commons:
    """What one step's tasks share. `edited` has the fields that tasks of this step have changed in place."""

    def __init__(
        self, pool: Replicas, sent: SentObjects, base: dict[str, object], edited: dict[str, object], edits: int
    ) -> None:
        self.pool, self.sent, self.base, self.edited, self.edits = pool, sent, base, edited, edits
        self.lock = threading.RLock()
        self.replicas: dict[str, Replica] = {}
        self.holders: dict[Hashable, Loan] = {}
        self.defaults: dict[str, object] = {}
        self.left: list[str] = []
        """The fields with changes that a task has left behind as it ended."""
        self.disputed: dict[Hashable, list[str]] = {}
        """For each task that has failed or paused beside others, the fields that had been changed by then."""
        self.mixed: set[str] = set()
        """The fields with changes that several tasks could have made."""

    def replica_of(self, name: str) -> Replica:
        original = self.edited.get(name, self.base.get(name, self.defaults.get(name)))
        if (replica := self.replicas.get(name)) is None:
            replica = self.replicas[name] = self.pool.take(name, original)
            self.sent.put_in(replica, self.pool)
        else:
            replica.follow(original)
        return replica

    def object_ids(self) -> set[int]:
        """Of all that the step shares, at any depth."""
        with self.lock:
            seen = set[int]()
            parts = parts_of([replica.value for replica in self.replicas.values()], objects=False, seen=seen)
            return seen.union(map(id, parts[1:]))

    def is_disputed(self, name: str) -> bool:
        return any(name in names for names in self.disputed.values())

    def next_edit(self) -> int:
        self.edits += 1
        return self.edits

    def close(self) -> None:
        if self.left:
            log.warning("a step broke off, and stores no unreturned change in place to %s", quoted(self.left))
        for replica in self.replicas.values():
            self.pool.give_back(replica)
        self.replicas = {}


class SharedLoan(Loan):
    """One task's hold on what its step shares. A field that the task has written is its own."""

    is_shared = True
    _exact: Container[int] = ()

    def __init__(self, commons: Commons, task: Hashable, *, was_sent: bool) -> None:
        super().__init__(commons.pool)
        self.commons, self._task = commons, task
        self._may_hold = was_sent
        """Whether the task could have changed a copy that it was not lent itself."""
        with commons.lock:
            commons.holders[task] = self
            if disputed := commons.disputed.pop(task, None):
                log.warning("a task is retried, and finds %s changed in place, by itself or another", quoted(disputed))
            for name in commons.base.keys() & {*commons.pool.idle, *commons.sent.by_field} if was_sent else ():
                commons.replica_of(name)  # The argument of a `Send` may hold what a router was lent.

    @property
    def is_alone(self) -> bool:
        return len(self.commons.holders) == 1 and self.commons.holders.get(self._task) is self

    def lend(self, name: str, original: Any) -> Any:
        if type(original) in ATOMS:
            return original
        with self.commons.lock:
            return super().lend(name, original)

    def default(self, name: str, make: Callable[[], object]) -> object:
        defaults = self.commons.defaults
        return defaults[name] if name in defaults else defaults.setdefault(name, make())

    def find(self, name: str) -> Replica | None:
        return super().find(name) or self.commons.replicas.get(name)

    @property
    def is_lent(self) -> bool:
        return bool(self.held or self._may_hold or self.commons.left)

    def shares(self, replica: Replica) -> bool:
        return self.commons.replicas.get(replica.name) is replica

    def unshared(self) -> dict[str, object]:
        """The task's copies of what it has written."""
        return {each.name: each.value for each in filterfalse(self.shares, self.held)}

    def settling(self) -> Any:
        return self.commons.lock

    def check(self, exact: Container[int] = ()) -> list[Replica]:
        commons, self.is_checked, self._exact = self.commons, True, exact
        mine, self.left = list[Replica](), []
        for name, replica in commons.replicas.items():
            if replica.check(exact):
                (mine if self.is_alone and not commons.is_disputed(name) else self.left).append(replica)
        if self.left:
            commons.left = [replica.name for replica in self.left]
            commons.mixed.update(commons.left)
        for replica in self.held:
            if not self.shares(replica) and replica.check(exact):
                mine.append(replica)
        return mine

    def give_back(self, kept: Mapping[str, object] | None = None) -> None:
        commons = self.commons
        with commons.lock:
            if self.is_alone:
                self._settle(kept)
            elif not self.is_checked:
                commons.mixed.update(name for name, replica in commons.replicas.items() if replica.check())
            self.held = list(filterfalse(self.shares, self.held))
            super().give_back(kept)
            self.is_checked = self._may_hold = False

    def break_off(self) -> None:
        with self.commons.lock:
            self.close()
            self.commons.disputed[self._task] = [name for name, each in self.commons.replicas.items() if each.check()]

    def close(self) -> None:
        with self.commons.lock:
            if self.is_lent:
                self.give_back()
            if self.commons.holders.get(self._task) is self:
                del self.commons.holders[self._task]
        self._has_ended = True

    def _settle(self, kept: Mapping[str, object] | None) -> None:
        """Undo the shared changes, or take on what was made of them. A task that has failed undoes only its own."""
        commons, has_failed = self.commons, kept is None and not self.is_checked
        for name, replica in commons.replicas.items():
            if not self.is_checked:
                replica.check(self._exact)
            elif name in (kept or ()):
                replica.check_again()
            if replica in self.left or (has_failed and name in commons.mixed):
                continue
            commons.mixed.discard(name)
            if kept is None:
                replica.undo()
            elif name in kept:
                replica.adopt(kept[name])
            else:  # An object that was written as it is may hold what was changed.
                replica.renew()
        commons.edited |= kept or {}
        commons.left = [name for name in commons.left if name in commons.mixed] if commons.left else []

    def _take(self, name: str, original: object) -> Replica:
        commons = self.commons
        for values in (commons.base, commons.edited, commons.defaults):
            if values.get(name, self) is original:
                return commons.replica_of(name)
        if self.is_alone and not commons.left and name in commons.replicas:  # It is nearly the copy that is needed.
            self.pool.give_back(commons.replicas.pop(name))
        return self.pool.take(name, original)
