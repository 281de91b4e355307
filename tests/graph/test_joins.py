"""An edge that waits for several nodes, on a saver that lags behind the run."""

import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from tests.graph.support import THREAD, State, fan, nothing


@pytest.mark.parametrize("defer", [False, True])
def test_a_late_save_does_not_show_a_node_as_finished_before_it_ran(defer):
    class Lagging(InMemorySaver):
        def put(self, *args):
            assert joined.wait(30)
            return super().put(*args)

    joined, saver = threading.Event(), Lagging()
    builder = fan(State, a=nothing, b=nothing).add_node("b2", nothing).add_edge("b", "b2")
    builder.add_node("join", lambda state: joined.set(), defer=defer).add_edge(["a", "b2"], "join")
    graph = builder.compile(saver)
    graph.invoke({}, THREAD)
    (before_b2,) = [snapshot for snapshot in graph.get_state_history(THREAD) if "b2" in snapshot.next]
    assert before_b2.next == ("b2",)
    stored = graph.saver_for(saver, THREAD).get_tuple(before_b2.config).checkpoint["channel_values"]["join:a+b2:join"]
    assert (stored[0] if defer else stored) == {"a"}
