"""Whether every value that one type stores can be read as another. It mirrors what `Shape.load` does."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from schemakit.schema.codec.constraints import meets, unmet
from schemakit.schema.codec.forms import Form

Problems = Iterator[str]

_ANY = Form(kind="any", label="a value")
_TEXT = Form(kind="text", label="str", native=True)
_ANY_TEXT = ("str", "path", "posix path", "windows path")
_WIDER = {("int", "float"), ("date", "datetime"), ("bytes", "bytearray"), ("bytearray", "bytes")}
_SETS = ("set", "frozenset")


class Compatibility:
    """A comparison of the types that values were stored as with those that will read them."""

    def __init__(self, old: Mapping[str, Form], new: Mapping[str, Form]) -> None:
        """`old` and `new` are the definitions that each side's forms refer to."""
        self._old, self._new = old, new
        self._open: set[tuple[int, int]] = set()
        """The pairs being compared. A form is known by its `parts`, which its copies share."""
        self._within_old = self if old is new else Compatibility(old, old)

    def problems(self, old: Form, new: Form, path: str) -> list[str]:
        """Why some value that was stored as `old` would be refused, or misread, as `new`."""
        return list(dict.fromkeys(self._union(old, new, path)))

    def _fits(self, old: Form, new: Form) -> bool:
        return not list(self._member(old, new, ""))

    def _union(self, old: Form, new: Form, path: str) -> Problems:
        """Every type counts as a union, most of them of one member."""
        (olds, old_values), (news, new_values) = _members(old, self._old), _members(new, self._new)
        for member in olds:
            if member.kind == "choice":
                old_values += [value for value in member.values if meets(value, member.limits)]
            elif len(news) == 1:
                yield from self._member(member, news[0], path)
            else:
                yield from self._among(member, olds, news, path)
            if len(news) == 1 and self._is_marked(member, olds):
                yield f"{path}: a stored {member.label} is marked as a member of its union, and only a union reads it"
        for value in old_values:
            if not _has(new_values, value) and not any(_admits(member, value) for member in news):
                yield f"{path}: the stored value {value!r} is no longer allowed"

    def _is_marked(self, member: Form, union: list[Form]) -> bool:
        """A value is marked with its member if another would read it differently."""
        rivals = (rival for rival in union if rival is not member and not member.native)
        return any(self._within_old._fits(member, rival) or self._within_old._fits(rival, member) for rival in rivals)

    def _among(self, member: Form, olds: list[Form], news: list[Form], path: str) -> Problems:
        known = {each.label for each in olds}
        twin = next((each for each in news if each.label == member.label), None)
        if twin is None:  # It was renamed or widened, unless only a former rival is left to read it.
            heirs = [each for each in news if (member.native or each.label not in known) and self._fits(member, each)]
            if not heirs:
                yield f"{path}: no member of the union reads a stored {member.label}"
                return
            twin = min(heirs, key=lambda each: (each.fields.keys() != member.fields.keys(), not each.native))
        yield from self._member(member, twin, path)
        if member.native or self._is_marked(member, olds):
            return
        tried_first = sorted(news, key=lambda each: not each.native)
        for rival in (
            each for each in news if each is not twin and each.label not in known and self._fits(member, each)
        ):
            if rival.kind == twin.kind == "record":
                is_misread = not twin.fields.keys() == member.fields.keys() != rival.fields.keys()
            else:
                is_misread = tried_first.index(rival) < tried_first.index(twin)
            if is_misread:
                yield f"{path}: a stored {member.label} could be read as a {rival.label}"

    def _member(self, old: Form, new: Form, path: str) -> Problems:
        if (pair := (id(old.parts), id(new.parts))) in self._open:
            return  # A type that contains itself fits if the rest of it does.
        self._open.add(pair)
        yield from self._structure(old, new, path)
        self._open.remove(pair)

    def _structure(self, old: Form, new: Form, path: str) -> Problems:
        match old.kind, new.kind:
            case "choice", _ if all(_admits(new, value) for value in old.values):
                return
            case "custom", "any":
                yield f"{path}: a stored {old.label} can be read only by its own type"
            case _, "any":
                for name, part in (*old.fields.items(), *(("[]", part) for part in old.parts)):
                    yield from self.problems(part, _ANY, _at(path, name))
            case "record", "record":
                yield from self._record(old, new, path)
            case "record", "entries" if not self.problems(_TEXT, new.parts[0], path):
                for name, part in (*old.fields.items(), *([("*", _ANY)] if old.extra else [])):
                    yield from self.problems(part, new.parts[1], _at(path, name))
            case ("items" | "fixed", "items") | ("fixed", "fixed") | ("entries", "entries") if _holds(new, old):
                for before, after in zip_longest(old.parts, new.parts, fillvalue=new.parts[0]):
                    yield from self.problems(before, after, _at(path, "[]"))
            case "message", "message" if set(old.values) <= set(new.values):
                pass
            case ("scalar" | "text" | "custom", "scalar" | "text" | "custom") if _reads(new, old):
                pass
            case _:
                yield f"{path}: a stored {_name(old)} does not fit {_name(new)}"
                return
        if self._loses_hash(old, new):
            yield f"{path}: without its type, a stored key or item would be a list or a dict, which has no hash"
        if limits := unmet(old, new):
            yield f"{path}: a stored value may break {', '.join(limits)}"

    def _loses_hash(self, old: Form, new: Form) -> bool:
        if old.kind != "entries" and new.name not in _SETS:
            return False
        readers = _members(new.parts[0], self._new)[0] if new.parts else [new]
        stored = _members(old.parts[0], self._old)[0]
        return any(each.kind == "any" for each in readers) and any(each.parts or each.fields for each in stored)

    def _record(self, old: Form, new: Form, path: str) -> Problems:
        for name, part in old.fields.items():
            if name in new.fields or new.extra:
                yield from self.problems(part, new.fields.get(name, _ANY), _at(path, name))
            else:
                yield f"{_at(path, name)}: stored values have it, and {new.label} does not"
        for name in new.fields:
            if (name not in old.fields or name in old.optional) and name not in (*new.defaulted, *new.optional):
                yield f"{_at(path, name)}: it is required, and stored values may lack it"
        if old.extra and not new.extra:
            yield f"{path}: stored values may have extra fields, which {new.label} does not allow"


def _members(form: Form, definitions: Mapping[str, Form]) -> tuple[list[Form], list[Any]]:
    """A type's alternatives, each with the constraints around it, and the lone values that it admits too."""
    if form.kind not in ("named", "union"):
        return [form], []
    members, values = [], list(form.values)
    for part in [definitions[form.name]] if form.kind == "named" else form.parts:
        inner, more = _members(part, definitions)
        members += [m.model_copy(update={"limits": m.limits | form.limits}) if form.limits else m for m in inner]
        values += more
    return members, values


def _has(values: list[Any], value: Any) -> bool:
    return any(type(each) is type(value) and each == value for each in values)


def _admits(form: Form, value: Any) -> bool:
    if form.kind == "choice":
        return _has(form.values, value) and meets(value, form.limits)
    readers = {str: _ANY_TEXT, int: ("int", "float"), float: ("float",)}.get(type(value), ())
    return form.kind == "any" or (form.label in readers and meets(value, form.limits))


def _holds(new: Form, old: Form) -> bool:
    """Whether one container reads another, whatever is in them."""
    if new.kind == "fixed":
        return len(old.parts) == len(new.parts)
    if old.name in ("deque", "defaultdict"):  # These are stored with their length or factory.
        return new.name == old.name
    return new.name not in _SETS or old.name in _SETS


def _reads(new: Form, old: Form) -> bool:
    return old.label == new.label or (old.label, new.label) in _WIDER or (old.kind == "text" and new.label in _ANY_TEXT)


def _name(form: Form) -> str:
    return {"any": "value of any type", "message": "message"}.get(form.kind, form.label)


def _at(path: str, step: str) -> str:
    return path + step if step == "[]" else f"{path}.{step}"
