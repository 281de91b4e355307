"""Opening what a thread has stored as its next run would, with nothing run and nothing written."""

import re
from contextlib import suppress

from schemakit.errors import StoredStateError, UpdateError
from schemakit.graph.definition import Graph, Opened
from schemakit.graph.snapshots import StoredGraph
from schemakit.graph.threads.tree import Reached
from schemakit.modes import Mode
from schemakit.storage.backends.store import Store


async def open_stored(mode: Mode, graph: StoredGraph, store: Store, reached: Reached) -> Opened:
    """Raises what a run would raise on reading the checkpoint."""
    where = dict(reached.saved.config["configurable"])
    config = graph.on_thread(store, where["thread_id"], {"configurable": where if reached.caller else {}})
    await (saver := graph.reader(config)).on_get_tuple(mode, config)
    return saver.opened or Opened()


def child_graph(root: StoredGraph, parent: StoredGraph, reached: Reached, name: str | None) -> Graph | None:
    """The child that stored a checkpoint. None for one that only a node's own code knows of."""
    own = re.sub(r"\|\d+$", "", reached.namespace).rpartition("|")[2].partition(":")[0]
    with suppress(StoredStateError, UpdateError):
        return root.reader_of(parent, name or own.partition("~")[0])
    node = parent.nodes.get(own) if name is None else None
    return node.subgraphs[0] if node and len(node.subgraphs) == 1 else None  # type: ignore[return-value]
