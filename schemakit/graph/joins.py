"""Channels for an edge that waits for several nodes.

LangGraph's own go on changing the set that they gave to a checkpoint. One that is saved in the background can then
show a node as finished before it has run, and a resume would start the join without it.
"""

from __future__ import annotations

from typing import Any

from langgraph.channels import NamedBarrierValue, NamedBarrierValueAfterFinish


class Join(NamedBarrierValue[str]):
    def checkpoint(self) -> set[str]:
        return self.seen.copy()


class DeferredJoin(NamedBarrierValueAfterFinish[str]):
    def checkpoint(self) -> tuple[set[str], bool]:
        return self.seen.copy(), self.finished


_SAFE: dict[type, Any] = {NamedBarrierValue: Join, NamedBarrierValueAfterFinish: DeferredJoin}


def with_safe_joins(channels: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _SAFE[type(each)](str, each.names) if type(each) in _SAFE else each for name, each in channels.items()
    }
