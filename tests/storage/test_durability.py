"""benchmarks/durability.py, at a small size."""

from benchmarks import durability


def test_no_turn_is_lost_or_doubled_by_kills_at_random_points(database, tmp_path):
    assert durability.kills(database, count=4, seed=1, folder=tmp_path).faults == []


def test_no_turn_is_lost_or_doubled_by_four_workers_on_the_same_threads(database):
    assert durability.workers(database, count=4, threads=2, seed=1).faults == []


def test_the_check_notices_a_lost_turn_and_a_doubled_one(tmp_path):
    with durability.build(str(tmp_path / "t.db")) as agent:
        agent.run("one", thread="t")
        assert list(durability.faults_in(agent, "t", ["one"])) == []
        assert list(durability.faults_in(agent, "t", ["one", "two"]))
        agent.run("one", thread="t")
        assert list(durability.faults_in(agent, "t", ["one"]))
