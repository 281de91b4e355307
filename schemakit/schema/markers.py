"""Markers that a field carries in `Annotated`, in any order."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Marker:
    """A named flag on a field, such as `Live`."""

    name: str

    def __repr__(self) -> str:
        return self.name


Live = Marker("Live")
"""Marks a field that each run gets through `context=`. It is never stored, traced, streamed, dumped or shown."""

Private = Marker("Private")
"""Marks a field that is stored, but is neither input nor output, and is hidden from parents."""

Shared = Marker("Shared")
"""Marks a child's field that starts from its parent's value, and whose writes go up to the parent."""

Progress = Marker("Progress")
"""Marks a field whose changes count as progress, for `StallGuard`."""

Key = Marker("Key")
"""Marks a child's field that selects its memory: with `Keys`, the child has one for each value."""

PerRun = Marker("PerRun")
"""Marks a field that an agent sets back to its default when a run starts, but not when one resumes."""

Lenient = Marker("Lenient")
"""The field is checked as in a TypedDict state: a value that misses its hint is kept, with a warning."""


@dataclass(frozen=True)
class Tally:
    """A marker for an int that goes up whenever a field with `marker` changes its value."""

    marker: Marker
    """The marker of the fields to watch, such as `Progress`."""


@dataclass(frozen=True)
class Owned:
    """A marker for a field that only the runtime, or one plugin, writes."""

    by: str


@dataclass(frozen=True)
class Source:
    """A marker that says where a composed field was declared."""

    names: tuple[str, ...]


RUNTIME = "the runtime"
MIDDLEWARE = "LangChain middleware"
