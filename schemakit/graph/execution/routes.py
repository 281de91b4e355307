"""The targets of a `goto` or a router, as they leave the user's code."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from langgraph.types import Send

from schemakit.graph.execution.arguments import Copies, copy_of
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.sends import Envelope, sealed, without_live
from schemakit.writes.live_marks import parts_in, with_parts


def detached(targets: Any, run: GraphRun, author: str, copies: Copies | None = None) -> Any:
    """The same targets, with a copy of each `Send`'s argument that no later change can reach."""
    if type(targets) is str:
        return targets
    copies = {} if copies is None else copies
    if isinstance(targets, list | tuple):
        return type(targets)(detached(target, run, author, copies) for target in targets)
    if not isinstance(targets, Send):
        return targets
    send, stored = sealed(targets, run.definition, author), run.saver is not None
    send = run.reported(without_live(send, run.marks) if run.marks else send)
    arg = send.arg.arg if type(send.arg) is Envelope else send.arg
    if (run.layout.is_plain and not stored) or (twin := copy_of(arg, copies, objects=stored)) is arg:
        return send
    if run.layout.is_plain:  # As in LangGraph, the task is given the very objects.
        run.sent[id(twin)] = twin, arg
    return Send(send.node, replace(send.arg, arg=twin) if type(send.arg) is Envelope else twin, timeout=send.timeout)


def has_sends(targets: object) -> bool:
    return any(map(has_sends, targets)) if isinstance(targets, list | tuple) else isinstance(targets, Send)


def relinked(copy: object, given: object, shared: Container[int]) -> object:
    """A retry's argument: a fresh copy, but for the parts of the one first `given` that the step's state shares."""
    if id(given) in shared:
        return given
    first = dict(parts_in(given))
    parts = {at: relinked(part, first[at], shared) for at, part in parts_in(copy) if at in first}
    return with_parts(copy, parts) if parts else copy
