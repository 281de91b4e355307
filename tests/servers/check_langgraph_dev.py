"""The served example on `langgraph dev`, where deleting a run deletes its checkpoints."""

import pytest

from tests.servers.desk import PUBLISH, Conversation, asking, review, watched_example
from tests.servers.processes import langgraph_dev


@pytest.fixture
def talk(tmp_path):
    folder = watched_example(tmp_path)
    with langgraph_dev(folder) as instance:
        yield Conversation(instance.client, folder)


def test_deleting_old_runs_loses_no_turn_or_pause(talk):
    first, only_look_at_b, _ = (talk.say(f"review {module}") for module in "aba")
    talk.say("publish")
    for run in (first, only_look_at_b):
        before = talk.checkpoints
        talk.client.runs.delete(talk.thread, run)
        assert talk.checkpoints < before

    talk.run(command={"resume": talk.approval()})
    talk.say("review a")
    talk.say("review b")  # That child's memory went with its run.
    earlier = review("a", 1) + review("b", 1) + review("a", 2)
    assert talk.transcript == earlier + PUBLISH + review("a", 3) + review("b", 1)
    assert talk.values["published"] == ["Report, by anonymous"]


def test_a_run_that_is_rolled_back_leaves_nothing_and_one_that_is_queued_follows(talk):
    talk.say("review a")
    run = talk.start_until("last reply", **asking("review a"))
    talk.client.runs.cancel(talk.thread, run, action="rollback", wait=True)
    talk.release()
    assert talk.transcript == review("a", 1)

    held = talk.start_until("child", **asking("review a"))
    queued = talk.start(**asking("review a"), multitask_strategy="enqueue")
    talk.release()
    assert (talk.outcome(held), talk.outcome(queued)) == ("success", "success")
    assert talk.transcript == review("a", 1) + review("a", 2) + review("a", 3)
