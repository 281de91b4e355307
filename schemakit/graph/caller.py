"""What one of schemakit's own callers tells a run, and how it reaches the run afterwards."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from schemakit.modes import Mode
from schemakit.schema.layout import Layout, Values

if TYPE_CHECKING:
    from schemakit.graph.execution.run import Run


@dataclass
class Caller:
    parent: Layout | None = None
    inherited: Values = field(default_factory=dict)
    """The parent's values that the child starts from."""
    hand_up: Collection[str] = ()
    """The fields whose writes the parent wants back."""
    answers: Mapping[str, Any] | None = None
    """Set for a resume, which must find its thread and each pause that it answers."""
    direct: bool = False
    """Whether the run may skip LangGraph's step for the input, which only its own streams show."""
    scratch: bool = False
    """Whether the thread is worth storing only if it pauses."""
    may_hop: bool = False
    """Whether the caller reads nothing that LangGraph says of each step."""
    goes_on: Callable[[Mode], Awaitable[bool]] | None = None
    """Asked before each hop, if the caller may want to stop between two steps."""
    frame: Any = None
    """Left for the agent runtime."""
    run: Run | None = None
