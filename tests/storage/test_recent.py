"""A worker remembers the threads that it ran last, and that never shows."""

import pytest

from schemakit import StoredStateError
from tests.storage.support import agent_with, said, sql


def test_workers_that_take_turns_see_each_others_messages(database):
    with agent_with(checkpointer=database) as one, agent_with(checkpointer=database) as two:
        for agent, text in ((one, "a"), (one, "b"), (two, "c"), (one, "d")):
            result = agent.run(text, thread="t")
        assert said(result.state) == said(two.get_state("t")) == ["a", "b", "c", "d"]
        two.delete_thread("t")
        assert said(one.run("e", thread="t").state) == ["e"]


def test_a_change_to_a_result_does_not_reach_the_next_turn(tmp_path):
    with agent_with(checkpointer=tmp_path / "t.db") as agent:
        first = agent.run("a", thread="t").state.messages[0]
        first.content, first.additional_kwargs["note"] = "changed", 1
        again = agent.run("b", thread="t").state.messages[0]
        assert (again.content, again.additional_kwargs) == ("a", {})


def test_no_turn_is_added_to_a_thread_whose_start_has_expired(database):
    with agent_with(checkpointer=database) as agent:
        agent.run("a", thread="t")
        sql(database, "DELETE FROM checkpoints WHERE checkpoint_id = (SELECT min(checkpoint_id) FROM checkpoints)")
        with pytest.raises(StoredStateError, match="is gone"):
            agent.run("b", thread="t")


@pytest.mark.parametrize("lost", range(4), ids=["own first", "own last", "other's first", "other's second"])
def test_no_turn_is_added_after_another_workers_if_a_checkpoint_is_lost(database, lost):
    with agent_with(checkpointer=database) as one, agent_with(checkpointer=database) as two:
        for agent in (one, two, two):
            agent.run("a", thread="t")
        sql(database, "DELETE FROM checkpoints WHERE checkpoint_id = ?", one.history("t")[-1 - lost].checkpoint)
        with pytest.raises(StoredStateError, match="is gone"):
            one.run("b", thread="t")


def test_a_worker_follows_anothers_fork_compaction_and_many_turns(database, monkeypatch):
    monkeypatch.setattr("schemakit.storage.format.records.SPAN", 4)
    with agent_with(checkpointer=database) as one, agent_with(checkpointer=database) as two:
        one.run("a", thread="t")
        after_a = one.history("t")[0].checkpoint
        one.run("b", thread="t")
        two.run("c", thread="t", checkpoint=after_a)
        assert said(one.run("d", thread="t").state) == list("acd")
        two.threads.compact("t")
        two.run("e", thread="t")
        assert said(one.run("f", thread="t").state) == list("acdef")
        for _ in range(40):
            two.run("g", thread="t")
        assert said(one.run("h", thread="t").state) == said(two.get_state("t")) == [*"acdef", *"g" * 40, "h"]
