import sqlite3
from contextlib import closing

import pytest

from schemakit import MultiAgent
from schemakit.plugins import Keys
from schemakit.testing import call
from tests.agent.support import scripted


def wordy(name):
    return scripted(lambda prompt: f"{len(prompt)} {name * 1000}", name=name)


def lead_of_one_key(path):
    def script(prompt):
        return "done" if prompt[-1].type == "tool" else call("a", task="go on")

    return scripted(script, subagents=[wordy("a")], plugins=[Keys(by="name")], checkpointer=path)


def team(path):
    return MultiAgent([wordy("a"), wordy("b")], checkpointer=path)


def team_with_keys(path):
    return MultiAgent([wordy("a"), wordy("b")], plugins=[Keys(by="name")], checkpointer=path)


def stored_bytes(path):
    with closing(sqlite3.connect(path)) as database:
        queries = ("sum(length(checkpoint) + length(metadata)) FROM checkpoints", "total(length(value)) FROM writes")
        return sum(database.execute(f"SELECT {query}").fetchone()[0] for query in queries)


@pytest.mark.parametrize(("build", "turns"), [(lead_of_one_key, 50), (team, 24), (team_with_keys, 24)])
def test_twice_the_turns_take_about_twice_the_room(tmp_path, build, turns):
    sizes = []
    with build(tmp_path / "t.db") as agent:
        for _ in range(2):
            for _ in range(turns // 2):
                agent.run("next", thread="t")
            sizes.append(stored_bytes(tmp_path / "t.db"))
    assert sizes[1] < 2.4 * sizes[0]
