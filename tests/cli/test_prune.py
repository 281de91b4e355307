"""`prune`, and the filters of `threads`."""

from pathlib import Path

import pytest

from schemakit.modes import SYNC, drive
from schemakit.storage.backends.hold import Hold
from schemakit.testing import call
from tests.cli.shop import orders, shop
from tests.storage.support import raw_bytes, sql


@pytest.fixture
def agent(database):
    with shop.with_options(checkpointer=database) as agent:
        agent.run("an old secret", thread="old", config={"metadata": {"user": "ann", "rank": 1}})
        agent.run(orders(call("refund", amount=1)), thread="waiting", config={"metadata": {"user": "42"}})
        agent.run("hi", thread="new", config={"metadata": {"user": "ann"}})
        yield agent


def listed(cli, database, *flags):
    return [each["thread"] for each in cli("threads", database, "--json", *flags).json]


def test_threads_are_filtered_and_no_index_is_made(cli, agent, database):
    newest = cli("threads", database, "--json").json[0]
    assert (
        listed(cli, database, "--status", "paused") == listed(cli, database, "--metadata", 'user="42"') == ["waiting"]
    )
    assert listed(cli, database, "--metadata", "user=ann") == ["new", "old"]
    assert listed(cli, database, "--metadata", "user=ann", "--metadata", "rank=1") == ["old"]
    assert listed(cli, database, "--before", newest["updated"], "--limit", 1) == ["waiting"]
    assert listed(cli, database, "--before", "1h") == []
    assert cli("threads", database).row("old", "user=ann", "rank=1")
    indexes = "SELECT indexname FROM pg_indexes" if "://" in database else "SELECT name FROM sqlite_master"
    assert not [name for (name,) in sql(database, indexes) if "schemakit" in name]


def test_prune_only_reports_until_it_is_told_to_delete(cli, agent, database):
    cutoff, before = cli("threads", database, "--json").json[0]["updated"], raw_bytes(database)
    for flags in ([], ["--compact"]):
        shown = cli("prune", database, "--before", cutoff, *flags)
        assert (shown.code, shown.row("Would", "2 threads", "--delete"), shown.row("waiting")) == (0, True, True)
    assert raw_bytes(database) == before
    done = cli("prune", database, "--older-than", cutoff, "--delete")
    assert (done.code, done.row("Expired 2 threads"), "2/2" in done.err) == (0, True, True)
    assert listed(cli, database) == ["new"]
    assert b"an old secret" not in raw_bytes(database)


def test_prune_compacts_what_it_can_and_names_the_rest(cli, agent, database):
    sql(database, "DELETE FROM checkpoints WHERE checkpoint_id = (SELECT min(checkpoint_id) FROM checkpoints)")
    drive(agent.threads.store.take(SYNC, "new", hold := Hold()))
    done = cli("prune", database, "--before", "0s", "--compact", "--delete", "--json")
    hold.release()
    assert (done.code, done.json["threads"], done.json["skipped"]) == (1, ["waiting"], ["new"])
    assert "is gone" in done.json["failed"]["old"]
    assert (len(agent.history("waiting")), len(agent.history("new"))) == (1, 2)
    assert cli("inspect", database, "waiting").row("refund")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["prune", "t.db", "--delete"], "--before"),
        (["prune", "t.db", "--before", "30", "--delete"], "neither an age"),
        (["prune", "t.db", "--before", "30d", "--delete"], "no database"),
        (["threads", "t.db", "--metadata", "ann"], "KEY=VALUE"),
    ],
)
def test_bad_input_is_refused_and_makes_no_database(cli, args, message):
    assert message in cli(*args).error
    assert not list(Path().iterdir())
