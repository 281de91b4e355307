"""What a run spends on models, counted with its ancestors, and the limits that plugins set on it."""

from __future__ import annotations

import threading
from dataclasses import replace

from schemakit.agent.protocol.hooks import Hooks, owner_of
from schemakit.agent.protocol.plugin import ModelCall, Stop
from schemakit.engine.usage import Usage
from schemakit.errors import UpdateError
from schemakit.modes import Mode

_lock = threading.RLock()


class LimitReached(BaseException):
    """Raised in place of a model call that a limit forbids. Like a cancel, it passes code that retries any error."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(f"the run has reached a limit ({stop.reason}), so the model was not called")
        self.stop = stop


class Meter:
    """One run's spending, with that of its running children.

    Whoever calls a model picks any object as its `ticket`, and passes that to `reserve` before the call, to `settle`
    after it, and to `release` whatever happened. A call that was not reserved can be settled too.
    """

    def __init__(self, hooks: Hooks, above: Meter | None, *, is_exempt: bool = False) -> None:
        self.hooks = hooks
        self.lineage: tuple[Meter, ...] = (self, *(above.lineage if above else ()))
        self._limited_by: tuple[Meter, ...] = (self, *(above._limited_by if above and not is_exempt else ()))
        """A run that gives an ancestor's last answer is exempt from the limits above it."""
        self.is_on: bool = bool(hooks.limit or hooks.charge or (above and above.is_on))
        """Whether any plugin, here or above, reads it."""
        self.spent = Usage()
        self.exempt: dict[int, Usage] = {}
        """By a plugin's `id`, the spending that its limit does not count."""
        self._under_way: set[object] = set()

    async def reserve(self, mode: Mode, ticket: object) -> Stop | None:
        """Ask the limits. From then on the call counts, so that two which start together cannot both be the last."""
        for meter in self._limited_by:
            with _lock:
                spent = meter._committed()
                meter._under_way.add(ticket)
            if stop := await meter._stop_at(mode, spent):
                self.release(ticket)
                return stop
        return None

    async def demand(self, mode: Mode, ticket: object) -> None:
        """Reserve a call unless that is done, or raise `LimitReached`."""
        if ticket not in self._under_way and (stop := await self.reserve(mode, ticket)):
            raise LimitReached(stop)

    def hand_over(self, ticket: object, heir: object) -> None:
        """Move a reservation to another ticket, if there still is one."""
        with _lock:
            for meter in self.lineage:
                if ticket in meter._under_way:
                    meter._under_way.remove(ticket)
                    meter._under_way.add(heir)

    def release(self, ticket: object) -> None:
        with _lock:
            for meter in self.lineage:
                meter._under_way.discard(ticket)

    async def price(self, mode: Mode, call: ModelCall) -> Usage:
        """The usage of a finished call, as the plugins count it."""
        for plugin in (plugin for meter in self.lineage for plugin in meter.hooks.charge):
            if not isinstance(usage := await mode.resolve(plugin.charge(call)), Usage):
                raise UpdateError(f"charge of {owner_of(plugin)} must return a Usage, such as call.usage.")
            call = replace(call, usage=usage)
        return call.usage

    def settle(self, ticket: object, usage: Usage) -> None:
        """Count usage in the place of its reservation."""
        with _lock:
            self.release(ticket)
            self.add(usage)

    async def over_limit(self, mode: Mode) -> Stop | None:
        """Ask the limits, for no call in particular."""
        for meter in self._limited_by:
            if stop := await meter._stop_at(mode, meter._committed()):
                return stop
        return None

    def add(self, usage: Usage, levels: int | None = None) -> None:
        """Count usage here and above. With `levels`, only in that many meters, this being the first."""
        with _lock:
            for meter in self.lineage[:levels]:
                meter.spent += usage

    def _committed(self) -> Usage:
        with _lock:
            return self.spent + Usage(model_calls=len(self._under_way)) if self._under_way else self.spent

    async def _stop_at(self, mode: Mode, spent: Usage) -> Stop | None:
        for plugin in self.hooks.limit:
            counted = spent - self.exempt[id(plugin)] if id(plugin) in self.exempt else spent
            if isinstance(stop := await mode.resolve(plugin.limit(counted)), Stop):
                return replace(stop, is_limit=True)
            if stop is not None:
                raise UpdateError(f"limit of {owner_of(plugin)} must return a Stop or None.")
        return None
