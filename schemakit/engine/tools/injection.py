"""Which of a tool's parameters the runtime fills, and the model never sees."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from langchain_core.runnables import RunnableConfig
from pydantic import BaseModel
from typing_extensions import is_protocol, is_typeddict
from typing_inspection.introspection import is_union_origin


@dataclass(frozen=True)
class Injection:
    """What the runtime fills one parameter with."""

    kind: Literal["state", "injected_state", "runtime", "store", "call_id", "config", "unfilled"]
    annotation: Any = Any
    field: str | None = None
    optional: bool = False


def injection_for(name: str, annotation: Any, *, foreign: bool = False) -> Injection | None:
    """Say what a parameter is filled with, or None if it is an argument for the model.

    A `foreign` tool was written for LangChain, where `state: dict` is an ordinary argument.
    """
    from langchain_core.tools import InjectedToolArg, InjectedToolCallId
    from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime

    bare, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    for mark in marks:
        kind = mark if isinstance(mark, type) else type(mark)
        if issubclass(kind, InjectedState):
            return Injection("injected_state", bare, None if mark is kind else mark.field)
        if issubclass(kind, InjectedStore):
            return Injection("store", optional=type(None) in get_args(bare))
        if issubclass(kind, InjectedToolCallId):
            return Injection("call_id")
        if issubclass(kind, InjectedToolArg):
            return Injection("runtime" if name == "runtime" else "unfilled")
    if is_union_origin(get_origin(bare)):
        found = (injection_for(name, option, foreign=foreign) for option in get_args(bare))
        first = next(filter(None, found), None)
        return first and replace(first, annotation=bare if first.kind == "state" else first.annotation, optional=True)
    if (get_origin(bare) or bare) is ToolRuntime:
        return Injection("runtime")
    if bare is RunnableConfig:
        return Injection("config")
    if name == "state" and (hasattr(bare, "input_model") if foreign else _could_be_state(bare)):
        return Injection("state", bare)
    return None


def _could_be_state(annotation: Any) -> bool:
    """False for the type of an ordinary argument, as in `state: Literal["open", "closed"]`."""
    kind = get_origin(annotation) or annotation
    if hasattr(kind, "__value__"):
        return injection_for("state", kind.__value__) is not None
    if kind in (Any, object) or isinstance(kind, TypeVar):
        return True
    if not isinstance(kind, type):
        return False
    if issubclass(kind, BaseModel) or is_dataclass(kind) or is_typeddict(kind) or is_protocol(kind):
        return True
    return issubclass(kind, Mapping) and get_args(annotation)[1:] in ((), (Any,), (object,))
