"""A callback handler that is shown no live value, though a chain or a plain LangGraph child is given one."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from functools import lru_cache, partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler

from schemakit.schema.lending.loan import LazyValues, Lend
from schemakit.schema.state import StateSchema, lent_from
from schemakit.writes.live_marks import LiveMarks
from schemakit.writes.mask import Mask
from schemakit.writes.masked_errors import masked_error

_EVENTS = {"on_chain_start", "on_chain_end", "on_chain_error", "on_llm_error", "on_tool_error", "on_retriever_error"}
_UNHEARD = [
    method for cls in (BaseCallbackHandler, AsyncCallbackHandler) for method in (cls.on_chain_start, cls.on_chain_end)
]
"""The empty methods that a handler inherits, as one that counts tokens does. No state is searched for their sake."""


class Screen(NamedTuple):
    """What one run keeps from its callbacks."""

    marks: LiveMarks
    new_mask: Callable[[], Mask]
    reported: Callable[[object], object]
    show: Lend
    """Lends the run's own state to callbacks. That holds only what is stored and streamed, and is not searched."""

    def shown(self, value: object) -> object:
        if isinstance(value, BaseException):
            return masked_error(value, self.new_mask())
        lend = lent_from(value) if isinstance(value, StateSchema) else type(value) is LazyValues and value.lend
        return value if lend == self.show else self.reported(self.marks.taken(value)[0])


class ScreenedHandler:
    """A stand-in for a handler. It passes for the handler's class, by which LangChain finds its tracers."""

    def __init__(self, handler: BaseCallbackHandler, screen: Screen) -> None:
        object.__setattr__(self, "parts", (handler, screen))

    def __getattribute__(self, name: str) -> Any:
        handler, screen = object.__getattribute__(self, "parts")
        found = getattr(handler, name)
        if name == "copy_with_metadata_defaults":  # LangChain goes on with a copy of LangSmith's tracer.
            return lambda **options: screened(found(**options), screen)
        if name in _TAPS:
            return partial(_TAPS[name], found, screen)
        if name not in _EVENTS or getattr(found, "__func__", None) in _UNHEARD:
            return found
        return partial(_anotify if iscoroutinefunction(found) else _notify, found, screen)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_handler_in(self), name, value)

    def __eq__(self, other: object) -> bool:
        return _handler_in(self) == _handler_in(other)

    def __hash__(self) -> int:
        return hash(_handler_in(self))


def screened(handler: BaseCallbackHandler, screen: Screen) -> BaseCallbackHandler:
    """LangGraph's own handlers pass on only messages and tools' events, and are left as they are."""
    kind: Any = handler.__class__
    return handler if kind.__module__.startswith("langgraph.") else _class_for(kind)(handler, screen)


@lru_cache(maxsize=64)
def _class_for(kind: type) -> Callable[[BaseCallbackHandler, Screen], BaseCallbackHandler]:
    """LangGraph knows a handler that taps streams by a base of its real type."""
    taps = [base for base in kind.__mro__ if "tap_output_aiter" in vars(base)][-1:]
    is_protocol = bool(taps) and not issubclass(taps[0], BaseCallbackHandler)
    return type(kind.__name__, (ScreenedHandler, *(taps if is_protocol else ())), {})


def _handler_in(value: object) -> object:
    while issubclass(type(value), ScreenedHandler):
        value = object.__getattribute__(value, "parts")[0]
    return value


def _notify(event: Callable[..., Any], screen: Screen, /, *args: object, **details: object) -> Any:
    if "inputs" in details:
        details["inputs"] = screen.shown(details["inputs"])
    return event(*map(screen.shown, args), **details)


async def _anotify(event: Callable[..., Any], screen: Screen, /, *args: object, **details: object) -> object:
    return await _notify(event, screen, *args, **details)


class _Chunks:
    """A stream on its way past a handler. That is shown each chunk screened, and the reader gets the real one."""

    def __init__(self, screen: Screen) -> None:
        self._screen, self._real = screen, deque[object]()

    def shown(self, chunk: object) -> object:
        self._real.append(chunk)
        return self._screen.shown(chunk)

    def real(self, shown: object) -> object:
        return self._real.popleft() if self._real else shown


def _tap(tap: Callable[..., Iterator[object]], screen: Screen, run_id: UUID, output: Iterator[object]) -> object:
    chunks = _Chunks(screen)
    return (chunks.real(each) for each in tap(run_id, map(chunks.shown, output)))


def _atap(
    tap: Callable[..., AsyncIterator[object]], screen: Screen, run_id: UUID, output: AsyncIterator[object]
) -> object:
    chunks = _Chunks(screen)
    return (chunks.real(each) async for each in tap(run_id, (chunks.shown(each) async for each in output)))


_TAPS: dict[str, Callable[..., object]] = {"tap_output_iter": _tap, "tap_output_aiter": _atap}
