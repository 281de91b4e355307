"""The name under which a keyed child's memory is filed: never another child's, and the same after it gains nodes."""

import gc
import re
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from weakref import WeakKeyDictionary, ref

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from schemakit.errors import SchemaError, quoted
from schemakit.graph.checkpoints.memory import caller_of, parts_of, pointer_in
from schemakit.graph.definition import Graph, GraphDefinition
from schemakit.graph.execution.task import Task
from schemakit.graph.outline import Outline, nodes_added
from schemakit.schema.layout import MEMORY, Values

_REMEMBERED = 10_000
_MOST_OBJECTS = 50_000


@dataclass
class _Unnamed:
    """What this process knows of one parent's unnamed children."""

    users: dict[tuple[str, ...], ref[object]] = field(default_factory=dict)
    """The child that has used each memory."""
    called: set[Outline] = field(default_factory=set)
    referred_to: set[Outline] | None = None
    """Those that the parent's code refers to, once they have been looked for."""


_unnamed: WeakKeyDictionary[GraphDefinition, _Unnamed] = WeakKeyDictionary()
_named: WeakKeyDictionary[Task, dict[tuple[str, str], object]] = WeakKeyDictionary()
"""The child that a task has called under each name and key."""


def name_for_call(task: Task, graph: Graph, key: str) -> str:
    """The child's name, unless it is also another's.

    A named child may be built anew for each call. An unnamed one could then not be told from its twin.
    """
    parent, mine = task.definition, _identity(graph)
    if graph.name in parent.default_names:
        known = _unnamed.setdefault(parent, _Unnamed())
        known.called.add(Outline.of(graph))
        name, strays = filed_name(parent, task.draft.values, graph, key, caller=str(task.context.node))
        if strays:
            warnings.warn(
                f"an unnamed child starts afresh for the key {key!r}, though the thread has a memory for that key "
                f"under {quoted(strays)}, which no known child has. If it is this child's, from before its state or "
                f"nodes were renamed or removed, give the child that name: compile(name={strays[0]!r}).",
                RuntimeWarning,
                stacklevel=2,
            )
        if len(known.users) > _REMEMBERED:
            known.users.clear()
        memory = (task.run.thread or task.id, task.namespace, name, key)
        clash = known.users.setdefault(memory, ref(mine))() is not mine
    else:
        node = parent.subgraphs.get(name := str(graph.name))
        clash = _named.setdefault(task, {}).setdefault((name, key), mine) is not mine
        clash |= node is not None and _identity(node.graph) is not mine
    if clash:
        raise SchemaError(
            f"two different keyed children are both known as {graph.name!r}, so they would share the memory for "
            f"{key!r}. Give each its own name: compile(name=...) or Agent(name=...)."
        )
    return name


def filed_name(
    parent: GraphDefinition, values: Values, graph: Graph, key: str, caller: str | None = None
) -> tuple[str, list[str]]:
    """The name of an unnamed child's memory and, if it has none, the names of those that no known child has.

    A child that has gained nodes keeps its earlier name, unless another child of the parent has as good a claim.
    """
    outline = Outline.of(graph)
    if pointer_in(values, name := outline.name, key):
        return name, []
    is_unnamed = re.compile(rf"({'|'.join(parent.default_names)})-[0-9a-f]{{8}}").fullmatch
    slots = map(parts_of, values.get(MEMORY.name) or ())
    if not (owners := [owner for owner, found in slots if found == key and is_unnamed(owner)]):
        return name, []
    known = _unnamed.setdefault(parent, _Unnamed())
    if known.referred_to is None:
        known.referred_to = {Outline.of(each) for each in _graphs_near(parent.source)}
    others = (known.referred_to | known.called) - {outline}
    rivals, strays, claims = [other for other in others if other.name not in owners], [], []
    for owner in set(owners) - {name for other in others for name in (other.name, other.kind)}:
        added = nodes_added(outline, owner)
        theirs = min(filter(None, (nodes_added(rival, owner) for rival in rivals)), default=None)
        # Where children are out of sight, only the node that began a memory vouches for it.
        is_vouched = outline in known.referred_to or caller in (None, caller_of(values, owner, key))
        if added and is_vouched and (theirs is None or added < theirs):
            claims.append((added, owner))
        elif theirs is None or (added and added <= theirs):
            strays.append(owner)
    return (min(claims)[1], []) if claims else (name, sorted(strays))


def _identity(graph: Graph) -> object:
    """A graph is the same child when it is compiled again, copied by `with_config`, or adopted by a parent."""
    definition = getattr(graph, "definition", None)
    return definition.source if isinstance(definition, GraphDefinition) else getattr(graph, "builder", graph)


def _graphs_near(root: object) -> Iterator[Graph]:
    """The graphs that an object leads to through attributes, containers, closures and globals, nearest first."""
    queue, seen = deque([root]), {id(root)}
    while queue:
        found = queue.popleft()
        if issubclass(kind := type(found), Pregel):
            yield found  # type: ignore[misc]
        elif len(seen) < _MOST_OBJECTS and not issubclass(kind, type | ModuleType | BaseCheckpointSaver):
            for each in _used_by(found) if type(found) is FunctionType else gc.get_referents(found):
                if gc.is_tracked(each) and id(each) not in seen:
                    seen.add(id(each))
                    queue.append(each)


def _used_by(function: FunctionType) -> Iterator[object]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        for name in code.co_names:
            with suppress(KeyError):
                yield (found := function.__globals__[name])
                if isinstance(found, type | ModuleType):
                    yield from map(vars(found).get, code.co_names)
