"""Masking an exception in place, so that it keeps its class and whoever holds it sees no secret."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from langgraph.errors import GraphBubbleUp
from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from schemakit.errors import InvalidModel
from schemakit.writes.mask import Mask

_BUILT_IN_TEXTS = ("strerror", "filename", "filename2", "msg", "text", "reason", "__notes__")
"""What built-in exceptions show beside their `args`."""


def masked_error(error: BaseException, mask: Mask) -> BaseException:
    """The same error with its text and its causes' masked, or a stand-in if its class allows no change."""
    return _masked(error, mask, {}) if mask else error


def _masked(error: BaseException, mask: Mask, done: dict[int, BaseException]) -> BaseException:
    if id(error) in done:
        return done[id(error)]
    done[id(error)] = error
    cause, context = (each and _masked(each, mask, done) for each in (error.__cause__, error.__context__))
    shown = error
    if isinstance(error, BaseExceptionGroup):
        members = [_masked(each, mask, done) for each in error.exceptions]
        if any(new is not old for new, old in zip(members, error.exceptions, strict=True)) or (
            mask(error.message) != error.message
        ):
            shown = BaseExceptionGroup(mask(error.message), members)
    elif not isinstance(error, GraphBubbleUp):  # A pause or a command carries data, and no message.
        shown = _without_text(error, mask)
    if shown is not error or cause is not error.__cause__ or context is not error.__context__:
        hides_context = error.__suppress_context__
        for name, value in (("__cause__", cause), ("__context__", context), ("__suppress_context__", hides_context)):
            _assign(shown, name, value)
    if shown is not error:
        vars(shown).update({name: mask.within(value) for name, value in vars(error).items()})
        done[id(error)] = shown.with_traceback(error.__traceback__)
    return shown


def _without_text(error: BaseException, mask: Mask) -> BaseException:
    if not _shows_secret(error, mask):
        return error
    if isinstance(error, ValidationError):
        plain = _validation_error(error, mask)
        return InvalidModel.of(mask(error.message), plain) if isinstance(error, InvalidModel) else plain
    text, shown = (mask(_shown(show, error)) for show in (str, repr))
    _assign(error, "args", tuple(_masked_argument(argument, mask) for argument in error.args))
    for name in (*_BUILT_IN_TEXTS, *vars(error)):
        with suppress(Exception):  # A property may raise, and a container may hold itself.
            if (masked := mask.within(value := getattr(error, name))) is not value:
                _assign(error, name, masked)
    if _shows_secret(error, mask):  # Its class makes the text from other objects, such as a response.
        with suppress(TypeError):
            _assign(error, "__class__", _class_showing(type(error), text, shown))
    return RuntimeError(f"{type(error).__name__}: {text}") if _shows_secret(error, mask) else error


def _shows_secret(error: BaseException, mask: Mask) -> bool:
    text = "\n".join([_shown(str, error), _shown(repr, error), *map(str, getattr(error, "__notes__", ()))])
    return mask(text) != text


def _masked_argument(argument: object, mask: Mask) -> object:
    with suppress(RecursionError):
        argument = mask.within(argument)
    if isinstance(argument, BaseException):
        return masked_error(argument, mask) if argument.__context__ is None else _without_text(argument, mask)
    texts = [_shown(str, argument), _shown(repr, argument)]
    return argument if all(mask(text) == text for text in texts) else mask(texts[0])


def _class_showing(cls: type[BaseException], text: str, shown: str) -> type:
    """A subclass of the same name whose instances show these texts, and are pickled as the class itself."""

    def reduce(error: BaseException) -> tuple[Any, ...]:
        parts: Any = cls.__reduce__(error)
        return (cls if parts[0] is type(error) else parts[0]), *parts[1:]

    members = {"__str__": lambda _: text, "__repr__": lambda _: shown, "__reduce__": reduce, "__slots__": ()}
    return type(cls.__name__, (cls,), members | {"__module__": cls.__module__, "__qualname__": cls.__qualname__})


def _validation_error(error: ValidationError, mask: Mask) -> ValidationError:
    details = [
        InitErrorDetails(
            type=PydanticCustomError(each["type"], mask(each["msg"])),
            loc=tuple(mask(part) if isinstance(part, str) else part for part in each["loc"]),
            input=_masked_argument(each["input"], mask),
        )
        for each in error.errors()
    ]
    return ValidationError.from_exception_data(error.title, details)


def _shown(show: Callable[[object], str], value: object) -> str:
    try:
        return show(value)
    except Exception:
        return ""


def _assign(error: BaseException, name: str, value: object) -> None:
    """Past the `__setattr__` of a frozen class."""
    with suppress(AttributeError, TypeError):
        BaseException.__setattr__(error, name, value)
