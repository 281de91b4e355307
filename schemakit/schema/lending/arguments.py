"""Copies of the values that the `Send`s of one step share, as when each is given the same documents."""

from functools import cached_property
from typing import Any

from schemakit.schema.lending.copies import ATOMS, clone
from schemakit.schema.lending.loan import Loan, Replicas

_AT_ONCE = 32
"""The most replicas of one value. A plain copy is quicker to make, and more are not likely to be used again."""


class ArgumentCopies:
    """One step's replicas for its tasks' arguments. A task that has ended leaves its own to the next.

    A value is known by its id. It gets a plain copy the first time, since no other task may have been sent it.
    """

    def __init__(self) -> None:
        self._pools: dict[frozenset[str], Replicas] = {}
        self._made: dict[int, int] = {}
        self._shown: set[int] = set()

    def loan(self, *, stored: bool, as_is: frozenset[str] = frozenset()) -> Loan:
        return Loan(self._pools.setdefault(as_is, Replicas(stored=stored, as_is=as_is)))

    def lend(self, loan: Loan, value: Any) -> Any:
        """A copy for one task to change as it likes."""
        if type(value) in ATOMS:
            return value
        if not loan.pool.idle.get(name := str(id(value))):
            made = self._made[id(value)] = self._made.get(id(value), 0) + 1
            if not 1 < made <= _AT_ONCE:
                return clone(value, objects=loan.pool.stored)
        return loan.lend(name, value)

    def show(self, name: object, value: Any) -> Any:
        """A copy for callbacks."""
        if id(value) in self._shown:
            return self._watched.show(str(id(value)), value)
        self._shown.add(id(value))
        return clone(value)

    @cached_property
    def _watched(self) -> Replicas:
        return Replicas()
