"""An instance of a class that no annotation declares. It is stored with the name of its class."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from schemakit.schema.codec.base import Misfit, Shape, tag_of, tagged
from schemakit.schema.codec.classes import classes_named, is_data_class, name_of, serial_of
from schemakit.schema.codec.objects import Held, dump_object, hold, is_holding, load_held, load_object
from schemakit.schema.internals import new_model

INSTANCE = "instance"


def is_undeclared(plain: Any) -> bool:
    """Whether a stored form is one that `Instance` reads."""
    return type(plain) is Held or tag_of(plain) in (INSTANCE, "serialized")


class Instance(Shape):
    """An instance of any model, dataclass, `NamedTuple` or enum below some bases."""

    shape_of: ClassVar[Callable[[type], Shape]]
    """Gives the shape of one class. `infer` sets it, since shapes and their inference each need the other."""

    def __init__(self, *bases: type) -> None:
        self.bases, self.label = bases, " or ".join(base.__name__ for base in bases)

    def dump(self, value: Any) -> Any:
        cls = type(value)
        if not issubclass(cls, self.bases):
            raise self.misfit(value)
        if not is_data_class(cls):
            return dump_object(value)
        # The loading process may not have made `Page[int]` yet, so it is stored in the form of `Page`.
        origin, arguments = (cls, []) if is_holding() else _generic_parts(cls)
        try:
            shape = Instance.shape_of(origin)
        except Misfit as misfit:
            return hold(value, misfit)
        plain = tagged(INSTANCE, shape.dump(value if origin is cls else _as_origin(value, origin)))
        if is_holding():
            return plain | {"class": Held(cls)}
        plain["class"] = name = name_of(origin)
        if (serial := serial_of(origin, name)) is not None:
            plain["serial"] = serial
        return plain | {"of": arguments} if arguments else plain

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        if type(value) is not type(old) or tag_of(old_plain) != INSTANCE or "of" in old_plain:
            return self.dump(value)
        return old_plain | {"v": Instance.shape_of(type(value)).redump(value, old, old_plain["v"])}

    def load(self, plain: Any) -> Any:
        if tag_of(plain) != INSTANCE:
            return load_held(self, Held(load_object(plain)) if tag_of(plain) == "serialized" else plain, self.bases)
        name, first = plain["class"], None
        for cls in [name.value] if type(name) is Held else classes_named(name, plain.get("serial")):
            if issubclass(cls, self.bases) and is_data_class(cls):
                try:
                    value = Instance.shape_of(cls).load(plain["v"])
                    return _specialised(value, plain["of"]) if "of" in plain else value
                except Misfit as misfit:
                    first = first or misfit
        if type(name) is Held:
            raise first or self.misfit(plain)
        below = "" if self.bases == (object,) else f" as a subclass of {self.label}"
        raise first or Misfit(f"the class {name} is not defined{below} in this process; import its module first")


def _generic_parts(cls: type) -> tuple[type, list[str]]:
    about = getattr(cls, "__pydantic_generic_metadata__", {})
    names = [name_of(each) if isinstance(each, type) else repr(each) for each in about.get("args", ())]
    return about.get("origin") or cls, names


def _specialised(value: Any, arguments: list[str]) -> Any:
    """A generic model as the class with these arguments. If that cannot be had, pydantic counts the two as equal."""
    origin = type(value)
    made = [cls for cls in origin.__subclasses__() if _generic_parts(cls) == (origin, arguments)]
    if not made and all(found := [next(classes_named(name), None) for name in arguments if ":" in name]):
        with suppress(TypeError):
            made = [origin[tuple(found)]] if len(found) == len(arguments) else []
    first = None
    for shape in map(Instance.shape_of, reversed(made)):
        try:
            return shape.load(shape.dump(value))
        except Misfit as misfit:
            first = first or misfit
    if first:
        raise first
    return value


def _as_origin(model: Any, origin: type) -> Any:
    return new_model(origin, vars(model), model.model_fields_set, model.model_extra, model.__pydantic_private__)
