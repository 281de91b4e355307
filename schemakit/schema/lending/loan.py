"""Lending a run's values: to a task alone, to the tasks of a step together, and to those who only watch."""

import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from schemakit.schema.lending.copies import ATOMS, clone
from schemakit.schema.lending.replica import Replica
from schemakit.schema.readonly import kind_of

Lend = Callable[[str, Any], Any]
"""Gives a copy of a field's value, by the field's name."""


def gift(name: str, value: Any) -> Any:
    """A copy that nobody watches."""
    return clone(value)


class Replicas:
    """The working copies of one run that nobody holds at the moment. `as_is` are the fields that are never copied."""

    def __init__(self, *, stored: bool = False, as_is: frozenset[str] = frozenset()) -> None:
        self.as_is, self.stored = as_is, stored
        self.idle: dict[str, list[Replica]] = {}
        self.children: dict[str, Replicas] = {}
        """By node, those of a subgraph's last run. Its next run copies only what has changed since."""
        self._lock = threading.Lock()

    def take(self, name: str, original: Any, added: list[Any] | None = None) -> Replica:
        """A copy of the value, or of a list with these items `added`."""
        try:
            replica = self.idle[name].pop()
        except LookupError:
            replica = Replica(name, objects=self.stored)
        replica.follow(original) if added is None else replica.follow_joined(original, added)
        return replica

    def give_back(self, replica: Replica) -> None:
        if not replica.is_original:  # It would miss what is changed through another field, and then undo that.
            self.idle.setdefault(replica.name, []).append(replica)

    def show(self, name: str, original: Any) -> Any:
        """A copy to keep. It shares unchanged items with the last that this pool showed, and with nothing else."""
        if type(original) in ATOMS or name in self.as_is:
            return original
        with self._lock:
            for earlier in self.idle.get(name, ()):
                earlier.check()
                earlier.abandon()
            self.give_back(replica := self.take(name, original))
            is_mine = kind_of(original) in (list, dict) and not replica.is_original
            return replica.value.copy() if is_mine else replica.value


class Loan:
    """The copies that one task holds. Nobody else sees what it does to them."""

    is_shared = False
    left: Sequence[Replica] = ()
    """The shared copies that `check` found changed, and left for the last of the running tasks to write."""

    def __init__(self, pool: Replicas) -> None:
        self.pool = pool
        self.held: list[Replica] = []
        self.is_checked = False
        """Whether nothing has run since `check` that could change the copies."""
        self._tails: list[Replica] = []
        self._has_ended = False

    @property
    def is_lent(self) -> bool:
        """Whether the task has anything that it could have changed."""
        return bool(self.held or self._tails)

    def lend(self, name: str, original: Any) -> Any:
        if type(original) in ATOMS or name in self.pool.as_is:
            return original
        if self._has_ended:  # The state was kept, and is read after its task.
            return clone(original, objects=self.pool.stored)
        self.is_checked = False
        for replica in self.held:
            if replica.original is original and replica.name == name:
                return replica.value
        self.held.append(replica := self._take(name, original))
        return replica.value

    def lend_tail(self, name: str, original: list[Any], start: int) -> list[Any]:
        """The last few items of a list, without the cost of the others."""
        if self._has_ended or any(replica.original is original for replica in self.held):
            return self.lend(name, original)[start:]  # type: ignore[no-any-return]
        tail, self.is_checked = original[start:], False
        for replica in self._tails:
            if tail and len(tail) == len(replica.originals) and replica.originals[-1] is tail[-1]:
                return replica.items
        self._tails.append(replica := Replica(name, objects=self.pool.stored))
        replica.follow(tail)
        return replica.items

    def default(self, name: str, make: Callable[[], object]) -> object:
        """The value that stands in for a field which nobody has written."""
        return make()

    def find(self, name: str) -> Replica | None:
        for replica in reversed(self.held):
            if replica.name == name:
                return replica
        return None

    def shares(self, replica: Replica) -> bool:
        """Whether the other tasks of the step hold this copy too."""
        return False

    def is_tail(self, replica: Replica) -> bool:
        return replica in self._tails

    def check(self, exact: Container[int] = ()) -> list[Replica]:
        """The copies that have been changed. In the values with the ids `exact`, a change to an equal value counts."""
        self.is_checked = True
        return [replica for replica in (*self.held, *self._tails) if replica.check(exact)]

    def recheck(self) -> None:
        """Note changes that were made since `check`."""
        for replica in (*self.held, *self._tails):
            replica.check()

    def settling(self) -> AbstractContextManager[object]:
        """Held from `check` until the changes are written."""
        return nullcontext()

    def give_back(self, kept: Mapping[str, object] | None = None) -> None:
        """Return the copies. Changes are undone, unless they were accepted: `kept` has the values that came of them."""
        if not self.is_checked:
            self.recheck()
        for replica in self._tails if kept is None else ():
            replica.undo()
        for replica in self.held:
            replica.undo() if kept is None else replica.abandon()
            self.pool.give_back(replica)
        self.held, self._tails = [], []

    def break_off(self) -> None:
        """The task has failed or paused."""
        self.close()

    def close(self) -> None:
        """The task is over. What it has changed since it last gave its copies back is undone."""
        if self.is_lent:
            self.give_back()
        self._has_ended = True

    def _take(self, name: str, original: object) -> Replica:
        return self.pool.take(name, original)


class LazyValues(dict[str, Any]):
    """A state as a dict. Each value is copied when it is first read, so a reader pays only for what it uses."""

    __slots__ = ("lend", "originals")

    def __init__(self, originals: dict[str, Any], lend: Lend = gift) -> None:
        super().__init__(originals)
        self.originals, self.lend = originals, lend

    def __getitem__(self, name: str) -> Any:
        if (value := super().__getitem__(name)) is self.originals.get(name):
            self[name] = value = self.lend(name, value)
        return value

    def __iter__(self) -> Iterator[str]:
        """`dict(values)` and `{**values}` go through `__getitem__` only if this is overridden."""
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def setdefault(self, name: str, default: Any = None) -> Any:
        return super().setdefault(name, self.get(name, default))

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def items(self) -> Any:
        self.update({name: self[name] for name in self})
        return super().items()

    def values(self) -> Any:
        self.items()
        return super().values()

    def resolved(self, lend: Lend) -> dict[str, Any]:
        """An ordinary dict, with what `lend` makes of each value that has not been read."""
        raw = super().items()
        return {name: lend(name, value) if value is self.originals.get(name) else value for name, value in raw}

    def __copy__(self) -> "LazyValues":
        """LangGraph copies the input of a step's first task for each of the others."""
        (twin := LazyValues(self.originals, self.lend)).update(super().items())
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        return dict, (dict(self),)
