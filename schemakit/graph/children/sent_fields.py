"""The fields that a `Send` brings a subgraph. A plain parent takes them as the child leaves them, as in LangGraph."""

from collections.abc import Collection, Mapping
from dataclasses import is_dataclass
from itertools import islice

from langgraph.checkpoint.serde.types import TASKS
from pydantic import BaseModel

from schemakit.graph.execution.task import Task
from schemakit.schema.layout import Values
from schemakit.schema.lending.copies import attributes_of
from schemakit.schema.lending.parts import is_same


def sent_fields(task: Task, arg: object, outputs: Collection[str]) -> list[str]:
    """The child's `outputs` for which the `Send` has another value than the parent.

    A field with no reducer is left out if several children were sent it, since their values would clash.
    """
    if not (task.layout.is_plain and task.context.was_sent) or task.key:
        return []
    held, base = task.layout.held, task.draft.base
    return [
        name
        for name, value in _fields_in(arg).items()
        if name in outputs and name in held
        if not (name in base and is_same(base[name], value))
        if held[name].reducer or not _is_sent_to_several(task, name)
    ]


def with_sent_fields(task: Task, updates: list[Values], names: Collection[str], output: Values) -> list[Values]:
    """The child's updates, with its `output` in place of its writes to these fields."""
    last = {name: output[name] for name in names if name in output}
    for name, value in last.items():
        old = task.draft.base.get(name) if task.layout.held[name].reducer else None
        if isinstance(old, list) and isinstance(value, list) and is_same(value[: len(old)], old):  # No item twice.
            last[name] = value[len(old) :]
    return [*({name: value for name, value in update.items() if name not in last} for update in updates), last]


def _is_sent_to_several(task: Task, name: str) -> bool:
    sends = task.context.channels[TASKS].get()
    takers = (send for send in sends if send.node in task.definition.subgraphs and name in _fields_in(send.arg))
    return len(list(islice(takers, 2))) == 2


def _fields_in(arg: object) -> Mapping[str, object]:
    if isinstance(arg, BaseModel):
        return {name: getattr(arg, name) for name in arg.model_fields_set}
    if is_dataclass(arg):
        return attributes_of(arg)
    return arg if isinstance(arg, Mapping) else {}
