"""The served example on two instances of Aegra, which share PostgreSQL and Redis. `make test-servers` runs this."""

from contextlib import ExitStack
from itertools import cycle

import pytest

from tests.postgres import temporary_server
from tests.servers.desk import PUBLISH, Conversation, asking, review, watched_example
from tests.servers.processes import aegra, redis, wait_for


@pytest.fixture
def folder(tmp_path):
    return watched_example(tmp_path)


@pytest.fixture
def start_instance(folder):
    with ExitStack() as stack:
        database_url = stack.enter_context(temporary_server()).new_database()
        redis_url = stack.enter_context(redis(folder))
        yield lambda: stack.enter_context(aegra(folder, database_url, redis_url))


def test_runs_that_a_killed_instance_had_begun_end_once_on_the_other(start_instance, folder, subtests):
    doomed, reviews, approvals = start_instance(), {}, {}  # It is alone at first, so that it takes every run.
    for point in ("start", "first reply", "child", "last reply", "end"):
        talk = Conversation(doomed.client, folder)
        talk.say("review a")
        reviews[point] = talk, talk.start_until(point, **asking("review a"))
    for point in ("publish", "last reply", "end"):
        talk = Conversation(doomed.client, folder)
        talk.say("publish")
        command = {"resume": talk.approval(), "update": {"published": ["Preface"]}}
        approvals[point] = talk, talk.start_until(point, command=command)
    impatient = Conversation(doomed.client, folder)
    overtaken = impatient.start_until("last reply", **asking("review a"))
    survivor = start_instance()
    doomed.process.kill()

    with subtests.test("a turn that another overtakes while its lease runs out"):
        impatient.client = survivor.client
        impatient.say("review b")
        assert "is not repeated" in impatient.outcome(overtaken)
        assert impatient.transcript == review("a", 1)[:-1] + review("b", 1)

    for point, (talk, run) in reviews.items():
        with subtests.test(f"a turn that was killed at {point!r}"):
            talk.client = survivor.client
            assert talk.outcome(run) == "success"
            assert talk.points.count("start") == 2
            for step in ("first reply", "child", "last reply"):
                assert talk.points.count(step) == (2 if step == point else 1)
            talk.say("review a")
            assert talk.transcript == review("a", 1) + review("a", 2) + review("a", 3)

    for point, (talk, run) in approvals.items():
        with subtests.test(f"an approval that was killed at {point!r}"):
            talk.client = survivor.client
            assert talk.outcome(run) == "success"
            assert talk.points.count("publish") == (2 if point == "publish" else 1)
            assert talk.transcript == PUBLISH
            assert talk.values["published"] == ["Preface", "Report, by anonymous"]


def test_instances_take_turns_on_a_thread_and_never_write_to_it_together(start_instance, folder):
    clients = cycle([start_instance().client, start_instance().client])
    talk = Conversation(next(clients), folder)
    for _ in range(3):
        talk.say("review a")
        talk.client = next(clients)

    first = talk.start_until("child", **asking("review a"))
    for _ in range(6):  # Aegra queues nothing by thread, and hands each of these to any worker of either instance.
        talk.client = next(clients)
        assert "is in use by another run" in talk.outcome(talk.start(**asking("review b")))
    talk.release()
    assert talk.outcome(first) == "success"

    talk.say("review b")
    assert talk.transcript == [*(line for look in (1, 2, 3, 4) for line in review("a", look)), *review("b", 1)]


def test_deleting_runs_and_pruning_lose_no_turn_memory_or_pause(start_instance, folder):
    one, other = start_instance().client, start_instance().client
    talk = Conversation(one, folder, ttl={"strategy": "keep_latest", "ttl": 0.001})

    def prune():
        assert talk.checkpoints > 1
        wait_for(lambda: other.http.post("/threads/prune", json={})["pruned"])
        assert talk.checkpoints == 1

    runs = [talk.say(f"review {module}") for module in "aba"]
    other.runs.delete(talk.thread, runs[0])
    assert {run["run_id"] for run in one.runs.list(talk.thread)} == set(runs[1:])
    prune()
    talk.say("review b")
    talk.say("publish")
    prune()
    talk.client = other
    talk.run(command={"resume": talk.approval()})
    talk.say("review a")

    earlier = review("a", 1) + review("b", 1) + review("a", 2) + review("b", 2)
    assert talk.transcript == earlier + PUBLISH + review("a", 3)
    assert talk.values["published"] == ["Report, by anonymous"]
