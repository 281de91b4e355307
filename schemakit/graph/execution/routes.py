"""The targets of a `goto` or a router, as they leave the user's code."""

from dataclasses import replace
from typing import Any

from langgraph.types import Send

from schemakit.graph.execution.run import GraphRun
from schemakit.graph.sends import Envelope, sealed, without_live
from schemakit.schema.lending.copies import clone


def detached(targets: Any, run: GraphRun, author: str) -> Any:
    """The same targets, with a copy of each `Send`'s argument that no later change can reach."""
    if type(targets) is str:
        return targets
    if isinstance(targets, list | tuple):
        return type(targets)(detached(target, run, author) for target in targets)
    if not isinstance(targets, Send):
        return targets
    send, stored = sealed(targets, run.definition, author, None), run.saver is not None
    send = run.reported(without_live(send, run.marks) if run.marks else send)
    arg = send.arg.arg if type(send.arg) is Envelope else send.arg
    if (run.layout.is_plain and not stored) or (twin := clone(arg, objects=stored)) is arg:
        return send
    if run.layout.is_plain:  # As in LangGraph, the task is given the very objects.
        run.sent[id(twin)] = twin, arg
    return Send(send.node, replace(send.arg, arg=twin) if type(send.arg) is Envelope else twin, timeout=send.timeout)
