"""Whether every value of one type is a value of another."""

from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Discriminator, Tag
from pydantic.fields import FieldInfo
from typing_inspection.introspection import is_union_origin

from schemakit.schema.codec.constraints import implies, tightest
from schemakit.schema.hints import annotated, flattened, resolved, with_arguments


def is_narrower(narrow: Any, wide: Any) -> bool:
    """True for equal types too. Containers are covariant, which is sound because a state is read-only."""
    (narrow, narrow_rules), (wide, wide_rules) = _split(narrow), _split(wide)
    if is_union_origin(get_origin(narrow)):
        return all(is_narrower(annotated(m, *narrow_rules), annotated(wide, *wide_rules)) for m in get_args(narrow))
    if not all(any(implies(mine, rule) for mine in narrow_rules) for rule in wide_rules):
        return False
    if wide is Any or wide is object or narrow == wide:
        return True
    if get_origin(narrow) is Literal and len(get_args(narrow)) > 1:
        return all(is_narrower(Literal[option], wide) for option in get_args(narrow))
    if is_union_origin(get_origin(wide)):
        return any(is_narrower(annotated(narrow, *narrow_rules), member) for member in get_args(wide))
    if get_origin(narrow) is Literal:
        (option,) = get_args(narrow)
        return option in get_args(wide) if get_origin(wide) is Literal else is_narrower(type(option), wide)
    if _is_alias(narrow) != _is_alias(wide):
        return is_narrower(*(resolved(side) if _is_alias(side) else side for side in (narrow, wide)))
    if hasattr(narrow, "__supertype__"):
        return is_narrower(narrow.__supertype__, wide)
    return _is_subclass(get_origin(narrow) or narrow, get_origin(wide) or wide) and _arguments_fit(narrow, wide)


def is_narrower_type(narrow: Any, wide: Any) -> bool:
    """`is_narrower`, whatever constraints and validators `wide` has inside it."""
    return is_narrower(narrow, _without_rules(wide))


def with_rules_of(narrow: Any, wide: Any) -> Any:
    """A type, with the constraints and validators that a wider one has inside it."""
    if narrow is ... or is_narrower(narrow, wide):
        return narrow
    (bare, own), (wide, rules) = _split(narrow), _split(wide)
    if is_union_origin(get_origin(bare)):
        bare = with_arguments(bare, lambda _, member: with_rules_of(member, wide))
    elif is_union_origin(get_origin(wide)):
        bare = with_rules_of(bare, next(member for member in get_args(wide) if is_narrower_type(bare, member)))
    elif theirs := [arg for arg in get_args(wide) if arg is not ...]:
        bare = with_arguments(bare, lambda at, arg: with_rules_of(arg, theirs[min(at, len(theirs) - 1)]))
    return annotated(bare, *tightest([*own, *rules]))


def _without_rules(annotation: Any) -> Any:
    return with_arguments(_split(annotation)[0], lambda _, arg: _without_rules(arg))


def _split(annotation: Any) -> tuple[Any, list[Any]]:
    if get_origin(annotation) is not Annotated:
        return type(None) if annotation is None else annotation, []
    bare, *metadata = get_args(annotation)
    return bare, [item for item in flattened(metadata) if not isinstance(item, Tag | Discriminator | FieldInfo | str)]


def _is_alias(annotation: Any) -> bool:
    return hasattr(annotation, "__value__") and not get_args(annotation)


def _is_subclass(narrow: Any, wide: Any) -> bool:
    try:
        return narrow is wide or (narrow is int and wide is float) or issubclass(narrow, wide)
    except TypeError:
        return False


def _arguments_fit(narrow: Any, wide: Any) -> bool:
    mine, theirs = get_args(narrow), get_args(wide)
    if not theirs:
        return True
    if get_origin(narrow) is tuple and (theirs[-1] is ... or get_origin(wide) is not tuple):
        return all(is_narrower(item, theirs[0]) for item in mine or (Any,) if item is not ...)
    mine = mine or (Any,) * len(theirs)
    return len(mine) == len(theirs) and all(map(is_narrower, mine, theirs))
