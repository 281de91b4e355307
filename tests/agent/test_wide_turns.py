"""A turn with many calls does no work for each pair of them."""

from langgraph.checkpoint.memory import InMemorySaver

from schemakit.plugins import Approval
from schemakit.reducers import upsert
from schemakit.testing import call
from tests.agent.support import after_calling, echo, scripted


def test_a_resume_does_not_store_again_the_pauses_that_still_wait():
    stored = []

    class Counting(InMemorySaver):
        def put_writes(self, config, writes, *args):
            stored.extend(channel for channel, _ in writes)
            super().put_writes(config, writes, *args)

    script = after_calling(*(call("echo", text=str(number)) for number in range(5)))
    agent = scripted(script, echo, plugins=[Approval(["echo"])], checkpointer=Counting())
    first, *others = agent.run("go", thread="t").pending
    assert agent.resume("t", {first.id: {"type": "approve"}}).pending == agent.pending("t") == others
    assert stored.count("__interrupt__") == 5


def test_items_that_parallel_tasks_add_are_combined_without_a_scan():
    looked_up = []
    reducer = upsert(lambda item: looked_up.append(item) or item)
    combined = base = reducer.reduce([], ["first"])
    for item in range(200):
        reducer.reduce(base, [item])
    for item in [*range(200), 7]:
        combined = reducer.reduce(combined, [item])
    assert (combined, len(looked_up) < 1000) == (["first", *range(200)], True)
