import pytest

from schemakit import MultiAgent, StoredStateError
from schemakit.plugins import Keys
from schemakit.testing import call
from tests.cli import test_diff
from tests.cli.test_diff import X, first_of_x, state
from tests.storage.support import agent_with, ask

diff = test_diff.diff


def desk(schema, tools=(), plugins=(), **options):
    kid = agent_with(*(call(tool.__name__) for tool in tools), tools=tools, name="kid", state=schema)
    member = agent_with(call("kid", task="t"), name="member", subagents=[kid])
    return MultiAgent([member], mode="handoff", plugins=list(plugins), **options)


@pytest.mark.parametrize("how", [{"tools": [ask]}, {"plugins": [Keys(by="name")]}], ids=["paused", "remembered"])
def test_the_subagents_of_a_hand_offs_members_are_opened(diff, how):
    with desk(state(x=X), checkpointer="t.db", **how) as old:
        old.run("hi", thread="t")
    same = diff(old, desk(state(x=X), **how), "--db", "t.db", "--json").json
    assert same["threads"] == {"opened": 1, "failed": {}, "unchecked": []}
    broken = diff(old, desk(state(2, [(2, first_of_x)], x=(int, 0)), **how), "--db", "t.db")
    assert (broken.code, broken.row("kid", "IndexError")) == (1, True)


def test_a_thread_that_is_paused_in_a_subagent_which_its_member_has_lost_does_not_open(diff):
    with desk(state(x=X), [ask], checkpointer="t.db") as old:
        old.run("hi", thread="t")
    with MultiAgent([agent_with(name="member")], mode="handoff", checkpointer="t.db") as new:
        with pytest.raises(StoredStateError, match="paused in 'kid'") as refusal:
            new.resume("t")
        report = diff(old, new, "--db", "t.db", "--json")
    assert (report.code, report.json["threads"]["failed"]) == (1, {"t": str(refusal.value)})
