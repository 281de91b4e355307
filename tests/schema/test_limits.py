import itertools
from collections import OrderedDict
from functools import reduce
from typing import Annotated, Any

import pytest
from pydantic import BeforeValidator

from schemakit import UpdateError
from tests.schema.threads import Thread, after_writes, state_of


def nested(wrap, depth, leaf=0):
    return reduce(lambda inner, _: wrap(inner), range(depth), leaf)


def itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "x" * (32 * 2**20 + 1), "32 MiB"),
        (lambda: [b"x" * 2**20] * 33, "32 MiB"),
        (lambda: [1 << 2**23] * 33, "32 MiB"),
        (lambda: [0] * 2_000_001, "2,000,000 values"),
        (lambda: range(10**12), "2,000,000 values"),
        (lambda: nested(lambda inner: [inner] * 2000, 50), "2,000,000 values"),
        (lambda: nested(lambda inner: {"a": inner}, 5000), "100 deep"),
        (itself, "contain itself"),
        (itertools.count, "iterator"),
    ],
)
def test_a_write_past_a_limit_is_refused_before_any_validator_sees_it(make, message):
    seen = []
    thread = Thread(state_of(Annotated[Any, BeforeValidator(seen.append)], None))
    with pytest.raises(UpdateError, match=f"x: .*{message}"):
        thread.write({"x": make()})
    assert (seen, thread.reload()) == ([], {"x": None})


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_a_value_at_the_nesting_limit_can_be_stored_and_changed(wrap):
    assert after_writes(Any, None, nested(wrap, 100), nested(wrap, 100, 1)) == nested(wrap, 100, 1)


def test_a_value_whose_stored_form_is_too_deep_is_refused_at_the_write():
    with pytest.raises(UpdateError, match="100 deep"):
        after_writes(Any, None, nested(lambda inner: OrderedDict({(1,): inner}), 90))


def test_a_large_write_within_the_limits_is_stored():
    assert len(after_writes(list[str], [], ["x" * 1000] * 5000)) == 5000
