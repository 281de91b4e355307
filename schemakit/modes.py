"""One body of logic for sync and async callers.

Logic is written once, as a coroutine that awaits only through a `Mode`. Under `ASYNC` an event loop runs it.
Under `SYNC` none of those awaits suspends, so `drive` runs it to its end on the calling thread, with no loop.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Self, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loop_depth: ContextVar[int] = ContextVar("schemakit_loop_depth", default=0)


def drive(body: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only through `SYNC`."""
    try:
        body.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    body.close()
    raise RuntimeError("a synchronous run awaited something that needs an event loop")


class Mode:
    """How a body reaches code that may block. This base class is the synchronous way."""

    is_async = False

    async def method(self, target: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call `target.name`, or its twin `target.aname`."""
        return getattr(target, name)(*args, **kwargs)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, sync or async, that may block."""
        return await self.resolve(function(*args, **kwargs))

    async def run_in(self, context: Context, body: Coroutine[Any, Any, T]) -> T:
        """Run a body in another context."""
        return context.run(drive, body)

    async def resolve(self, value: Any) -> Any:
        """Wait for a value if it is awaitable."""
        if value is None or not isawaitable(value):
            return value
        depth = _loop_depth.get()
        future = asyncio.run_coroutine_threadsafe(settled(value, depth + 1), _background_loop(depth))
        try:
            result, leaving = future.result()
        finally:
            future.cancel()  # Ctrl-C ends the wait, and the work must not go on unseen.
        if leaving:
            raise leaving
        return result


class _Async(Mode):
    """The asynchronous way: what may block goes to a pool of threads."""

    is_async = True

    def __init__(self, threads: int, pool: type[ThreadPoolExecutor] = ThreadPoolExecutor) -> None:
        self._threads = cache(lambda process: pool(threads, thread_name_prefix="schemakit"))
        """By process id, since a forked process has none of its parent's threads."""

    async def method(self, target: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return await getattr(target, "a" + name)(*args, **kwargs)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if iscoroutinefunction(function):
            return await _without_stray_cancel(function(*args, **kwargs))
        work = partial(copy_context().run, _without_stop_iteration, function, *args, **kwargs)
        return await self.resolve(await asyncio.get_running_loop().run_in_executor(self._threads(os.getpid()), work))

    async def run_in(self, context: Context, body: Coroutine[Any, Any, T]) -> T:
        return await asyncio.create_task(body, context=context)

    async def resolve(self, value: Any) -> Any:
        return await value if value is not None and isawaitable(value) else value


SYNC = Mode()
# A loop's default executor has a handful of threads, which would cap how many blocking tools overlap.
ASYNC: Mode = _Async(threads=1024)


class Daemons(ThreadPoolExecutor):
    """An executor with a daemon thread for each job. Python joins a real pool's threads at exit, even a stuck one."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="schemakit-daemon", daemon=True).start()
        return future


ABANDONABLE: Mode = _Async(threads=1, pool=Daemons)
"""`ASYNC` for work that may never end, and must not keep the process alive."""


def one_at_a_time() -> Mode:
    """`ASYNC` on a thread of its own, for calls that would otherwise each take a thread to wait for one lock."""
    return _Async(threads=1)


def _without_stop_iteration(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """A future cannot carry `StopIteration`: its waiter would hang."""
    try:
        return function(*args, **kwargs)
    except StopIteration as error:
        raise RuntimeError("the function raised StopIteration") from error


async def _without_stray_cancel(value: Awaitable[T]) -> T:
    """Code that awaits a cancelled task has failed. Its caller, whom nobody cancelled, must not take it for more."""
    try:
        return await value
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise RuntimeError("something that the function awaited was cancelled") from error


async def settled(value: Awaitable[Any], depth: int | None = None) -> tuple[Any, BaseException | None]:
    """The result, or else one of the two errors that would stop the loop for good if they were raised on it."""
    if depth is not None:
        _loop_depth.set(depth)
    try:
        return await _without_stray_cancel(value), None
    except (KeyboardInterrupt, SystemExit) as leaving:
        return None, leaving


def _background_loop(depth: int) -> asyncio.AbstractEventLoop:
    """The loop on which sync runs await.

    It outlives each call, because async clients stay bound to the loop that first used them. An async tool that
    starts a sync run blocks its loop, so each level of such nesting has its own.
    """
    if depth not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(depth, loop) is loop:
            threading.Thread(target=loop.run_forever, name=f"schemakit-loop-{depth}", daemon=True).start()
        else:  # Parallel calls got here together.
            loop.close()
    return _loops[depth]


if hasattr(os, "register_at_fork"):  # A forked process has none of its parent's threads.
    os.register_at_fork(after_in_child=_loops.clear)


class Closing:
    """An object with connections, whose `close` also serves `aclose`, `with` and `async with`."""

    def close(self) -> None:
        raise NotImplementedError

    async def aclose(self) -> None:
        """The async form of `close`."""
        await ASYNC.call(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
