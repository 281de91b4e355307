"""The list, dict and set of a state that you make, or that a run holds. A copy of one is an ordinary container."""

from typing import Any, NoReturn

from schemakit.errors import UpdateError


def mutation_refused(field: str, what: str) -> UpdateError:
    return UpdateError(
        f"{what}: the change would never be stored. "
        f"Return an update, such as {{{field!r}: ...}} from a node or Update(content, {field}=...) from a tool."
    )


def refuse_mutation(field: str) -> NoReturn:
    raise mutation_refused(field, f"state.{field} cannot be changed in place")


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    refuse_mutation(getattr(self, "field", "field"))


class Positions(dict[Any, int]):
    """The place at which each key was first seen in any version of a list. Parallel tasks share it without a lock."""

    def __init__(self, first: dict[Any, int]) -> None:
        super().__init__(first)
        self._others: dict[Any, list[int]] = {}

    def of(self, key: object) -> tuple[int, ...]:
        return (self[key], *self._others.get(key, ())) if key in self else ()

    def add(self, key: object, at: int) -> None:
        if self.setdefault(key, at) != at and at not in self.of(key):
            self._others.setdefault(key, []).append(at)


class ReadOnlyList(list[Any]):
    """A list that refuses to be changed."""

    __slots__ = ("field", "positions")
    field: str
    positions: Positions
    """Kept by keyed reducers: where to look for the item of each key in the list."""

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.copy(),)


class ReadOnlyDict(dict[Any, Any]):
    """A dict that refuses to be changed."""

    __slots__ = ("field",)
    field: str

    update = setdefault = pop = popitem = clear = __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)


class ReadOnlySet(set[Any]):
    """A set that refuses to be changed."""

    __slots__ = ("field",)
    field: str

    add = discard = remove = pop = clear = update = _refuse
    difference_update = intersection_update = symmetric_difference_update = _refuse
    __ior__ = __iand__ = __isub__ = __ixor__ = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return set, (list(self),)

    def __repr__(self) -> str:
        return repr(set(self))


_READ_ONLY: dict[type, Any] = {list: ReadOnlyList, dict: ReadOnlyDict, set: ReadOnlySet}
_ORDINARY: dict[type, type] = {twin: kind for kind, twin in _READ_ONLY.items()}


def read_only(value: Any, field: str) -> Any:
    if twin := _READ_ONLY.get(type(value)):
        value = twin(value)
    elif type(value) not in _ORDINARY or hasattr(value, "field"):
        return value
    value.field = field
    return value


def kind_of(value: Any) -> type:
    """`type(value)`, with a read-only container counted as the ordinary one."""
    return _ORDINARY.get(type(value), type(value))


def writable(value: Any) -> Any:
    return value.copy() if type(value) in _ORDINARY else value
