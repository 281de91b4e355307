"""Looking for the smallest example that fails a check."""

from collections.abc import Callable, Mapping
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from pydantic import BaseModel

from schemakit.plugins import options
from schemakit.schema.readonly import kind_of
from schemakit.testing.scalars import Strategy

_MAX_SHRINKS = 400


class Finding(AssertionError):
    """What a check raises about one example."""


class _SmallEnough(BaseException):
    """The signal to stop shrinking, which Hypothesis would go on with for up to five minutes."""


def search(examples: Strategy, check: Callable[[Any], None], max_examples: int, seed: int) -> None:
    """Raise the `Finding` of the smallest failing example. The caller's Hypothesis profile plays no part."""
    smallest: Finding | None = None
    shrinks = 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=options.count("max_examples", max_examples, 1),
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(examples)
    def attempt(example: Any) -> None:
        nonlocal smallest, shrinks
        if smallest and (shrinks := shrinks + 1) > _MAX_SHRINKS:
            raise _SmallEnough
        try:
            check(example)
        except Finding as finding:
            smallest = finding
            raise

    try:
        attempt()
    except (Exception, _SmallEnough):  # A finding that does not repeat is wrapped by Hypothesis, and still counts.
        if smallest is None:
            raise
    if smallest:
        raise AssertionError(str(smallest)) from smallest.__cause__


def same(first: Any, second: Any) -> bool:
    """Equal, and of the same types all the way down. NaN is the same as NaN."""
    if kind_of(first) is not kind_of(second):
        return False
    if isinstance(first, BaseModel):
        return same(dict(first), dict(second)) and same(first.__pydantic_private__, second.__pydantic_private__)
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(same(item, second[key]) for key, item in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return bool(first == second or (first != first and second != second))
