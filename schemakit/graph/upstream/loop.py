"""LangGraph's loop, and the ids of the checkpoints that it makes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from langgraph._internal import _constants as keys
from langgraph.checkpoint.base import Checkpoint
from langgraph.pregel import _loop, main

from schemakit.graph.upstream.config import Configurable
from schemakit.storage.clock import id_after

_AFTER = "__schemakit_after__"


def loop_of(configurable: Configurable) -> Any:
    with suppress(AttributeError, KeyError):  # A task with a timeout has no way to it.
        return configurable[keys.CONFIG_KEY_CALL].keywords["schedule_task"].__self__
    return None


class _NoSave:
    """What a loop has to wait for before its first save."""

    def result(self) -> None:
        pass

    def __await__(self) -> Iterator[None]:
        return iter(())


# A child inherits the durability "sync". With `checkpointer=False` it would then fail to find a save to wait for.
_loop.PregelLoop._put_checkpoint_fut = _NoSave()  # type: ignore[assignment]


class PregelLoop:
    """LangGraph's loop, with two ways to make it cheaper, and one to hear that it is being left."""

    def __init__(self, loop: object = None) -> None:
        self._held = getattr(loop, "__dict__", {})

    def save_in_line(self) -> None:
        """Unless its durability is "async", the sync loop hands each save to a thread, only to wait for it."""
        if (in_background := self._held.get("submit")) is None:
            return

        def submit(save: Callable[..., object], *args: object) -> Any:
            done: Future[object] = Future()
            try:
                done.set_result(save(*args))
            except Exception as error:
                done.set_exception(error)
                return in_background(done.result)  # The executor raises it when the run ends, if nobody has before.
            return done

        self._held["submit"] = submit

    def before_exit(self, notify: Callable[[BaseException | None], None]) -> None:
        """Have the loop tell why it ends, before it waits for the tasks that are running."""
        if stack := self._held.get("stack"):
            stack.push(lambda kind, error, traceback: notify(error))

    def let_go(self) -> None:
        """A loop with a saver refers to itself, so all that its run held would wait for the garbage collector."""
        for name in self._held.keys() & {"_checkpointer_put_after_previous", "_put_checkpoint_fut"}:
            self._held[name] = None


def followed_after(checkpoint: Checkpoint, latest: str) -> Checkpoint:
    """The same checkpoint, marked so that those which LangGraph makes from it get ids after `latest`."""
    _heed_marks()
    return {**checkpoint, "versions_seen": {**checkpoint["versions_seen"], _AFTER: {"id": latest}}}


def without_mark(checkpoint: Checkpoint) -> Checkpoint:
    seen = checkpoint["versions_seen"]
    return {**checkpoint, "versions_seen": {n: seen[n] for n in seen if n != _AFTER}} if _AFTER in seen else checkpoint


@cache
def _heed_marks() -> None:
    """LangGraph derives its tasks' ids from a checkpoint's before a saver sees it, so its maker has to be wrapped."""
    create = vars(_loop)["create_checkpoint"]

    def _create_in_order(parent: Checkpoint, *args: object, **options: object) -> Checkpoint:
        made: Checkpoint = create(parent, *args, **options)
        if (mark := parent["versions_seen"].get(_AFTER)) and not options.get("id"):
            made["id"] = max(made["id"], id_after(max(parent["id"], str(mark["id"]))))
        return made

    for module in (_loop, main):
        vars(module)["create_checkpoint"] = _create_in_order
