"""What a graph that was given no name is known by."""

from __future__ import annotations

from functools import lru_cache
from itertools import combinations, islice
from typing import Any, NamedTuple

from langgraph.constants import START
from langgraph.pregel import Pregel

from schemakit.storage.backends.store import digest

_MOST_GUESSES = 20_000


class Outline(NamedTuple):
    """A graph's default name, the name of its state class, and its nodes with the names of their functions."""

    kind: str
    state: str
    nodes: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, graph: Pregel[Any, Any, Any, Any]) -> Outline:
        state = getattr(getattr(graph, "builder", None), "state_schema", None)
        functions = {node: getattr(each.bound, "func", None) for node, each in graph.nodes.items()}
        nodes = sorted((node, getattr(function, "__name__", "")) for node, function in functions.items())
        return cls(str(graph.name), getattr(state, "__name__", ""), tuple(nodes))

    @property
    def name(self) -> str:
        return f"{self.kind}-{digest(self.state, list(self.nodes))[:8]}"


@lru_cache(maxsize=1024)
def nodes_added(outline: Outline, earlier: str) -> int | None:
    """How many nodes the graph has gained since its name was `earlier`. None if it cannot have had that name."""
    nodes = [node for node in outline.nodes if node[0] != START]
    guesses = (added for count in range(len(nodes)) for added in combinations(nodes, count))
    for added in islice(guesses, _MOST_GUESSES):
        if outline._replace(nodes=tuple(node for node in outline.nodes if node not in added)).name == earlier:
            return len(added)
    return None
