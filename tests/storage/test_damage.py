"""A damaged row is named, also by a worker that remembers the thread."""

import pytest

from schemakit import StoredStateError
from schemakit.testing import call
from tests.storage.support import agent_with, ask, noise, plain_saver, sql, yes_to

SQLITE = {
    "cut short": "UPDATE checkpoints SET checkpoint = substr(checkpoint, 1, 40)",
    "no checkpoint": "UPDATE checkpoints SET checkpoint = x'80'",
    "null": "UPDATE checkpoints SET checkpoint = NULL",
    "unknown type": "UPDATE checkpoints SET type = 'zip'",
    "metadata": "UPDATE checkpoints SET metadata = x'7b'",
}
POSTGRES = {
    "cut": """UPDATE checkpoints SET checkpoint = jsonb_set(checkpoint, '{channel_values,__state__}', '"gQ=="')""",
    "no record": "UPDATE checkpoints SET checkpoint = checkpoint #- '{channel_values,__state__}'",
    "no checkpoint": "UPDATE checkpoints SET checkpoint = '{}'",
}


@pytest.mark.parametrize("back", [0, 1, 4], ids=["latest", "its parent", "older"])
def test_no_run_succeeds_on_a_thread_with_a_damaged_row(database, drive, back):
    faults = POSTGRES if "://" in database else SQLITE
    with agent_with(checkpointer=database) as agent:
        for thread, statement in (faults | ({"deleted": "DELETE FROM checkpoints"} if back else {})).items():
            for _ in range(3):
                agent.run("hi", thread=thread)
            sql(database, f"{statement} WHERE checkpoint_id = '{agent.history(thread)[back].checkpoint}'")
            with pytest.raises(StoredStateError, match=r"damaged|is gone"):
                drive(agent).run("more", thread=thread)
            with pytest.raises(StoredStateError, match=r"damaged|is gone"):
                drive(agent).get_state(thread)
            with pytest.raises(StoredStateError, match=r"damaged|is gone"):
                drive(agent).history(thread)


def test_a_run_names_a_checkpoint_that_has_lost_its_metadata(tmp_path):
    with agent_with(checkpointer=tmp_path / "t.db") as agent:
        agent.run("hi", thread="t")
        sql(tmp_path / "t.db", "UPDATE checkpoints SET metadata = NULL")
        with pytest.raises(StoredStateError, match="damaged"):
            agent.run("more", thread="t")


@pytest.mark.parametrize("bare", [False, True], ids=["record", "field"])
def test_a_lost_blob_is_not_taken_for_an_empty_thread(postgres_url, bare):
    with plain_saver(postgres_url) as saver, agent_with(checkpointer=saver if bare else postgres_url) as agent:
        agent.run(noise(0) * 10, thread="t")
        sql(postgres_url, "DELETE FROM checkpoint_blobs")
        with pytest.raises(StoredStateError, match="damaged"):
            agent.run("more", thread="t")


@pytest.mark.parametrize("channel", ["__interrupt__", "__state__"])
def test_a_damaged_pending_write_is_named(tmp_path, channel):
    with agent_with(call("ask"), call("absent"), tools=[ask], checkpointer=tmp_path / "t.db") as agent:
        paused = agent.run("hi", thread="t")
        sql(tmp_path / "t.db", "UPDATE writes SET value = substr(value, 1, 9) WHERE channel = ?", channel)
        with pytest.raises(StoredStateError, match="damaged"):
            agent.resume("t", yes_to(paused))
