"""Markers that a field carries in `Annotated`, in any order."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Marker:
    """A named flag on a field, such as `Live`."""

    name: str

    def __repr__(self) -> str:
        return self.name


Live = Marker("Live")
"""Supplied for each run through `context=`. Never stored, traced, streamed, dumped or shown."""

Private = Marker("Private")
"""Stored, but neither input nor output, and hidden from parents."""

Shared = Marker("Shared")
"""A child reads its parent's value, and its writes go up."""

Progress = Marker("Progress")
"""A change to this field is progress. `StallGuard` reads it."""

Key = Marker("Key")
"""Each value of this field has its own memory of the child. `Keys` reads it."""

PerRun = Marker("PerRun")
"""An agent sets the field back to its default when a run starts, but not when one resumes."""

Lenient = Marker("Lenient")
"""The field is checked as in a TypedDict state: a value that misses its hint is kept, with a warning."""


@dataclass(frozen=True)
class Tally:
    """A marker for an int that goes up whenever a field with `marker` changes its value."""

    marker: Marker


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
