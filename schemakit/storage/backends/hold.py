"""A claim on a thread, which Ctrl-C cannot leave half taken or half freed."""

from collections.abc import Callable


class Hold:
    """The steps that free a thread. Each is added before the step that it undoes, and does no harm if it is repeated.

    Ctrl-C may cut a release short at any point, even before its first line, so a hold is released twice:
    `with hold, hold:`. One that is dropped all the same is released when it is collected.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def on_release(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def release(self) -> None:
        while self._steps:
            try:
                self._steps[-1]()
            except Exception:
                self._steps.pop()
                self.release()
                raise
            self._steps.pop()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()

    def __del__(self) -> None:
        if getattr(self, "_steps", None):
            self.release()
