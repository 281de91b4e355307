import os
import sqlite3
from contextlib import closing
from typing import Annotated

import pytest

from schemakit import Key, LLMState, MultiAgent, Shared, Update
from schemakit.plugins import Keys
from schemakit.reducers import append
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


class Review(LLMState):
    module: Annotated[str, Key]
    findings: Annotated[list[str], append, Shared] = []


def auditor(path):
    """Each turn names a module, whose reviewer adds a finding and answers with how many it could see."""

    def record(state: Review) -> Update:
        return Update(str(len(state.findings)), findings=[os.urandom(1000).hex()])

    def relay(ask):
        return lambda prompt: prompt[-1].text if prompt[-1].type == "tool" else ask(prompt[-1].text)

    reviewer = scripted(relay(lambda text: call("record")), record, name="r", state=Review)
    script = relay(lambda text: call("r", task="review", module=text))
    return scripted(script, subagents=[reviewer], plugins=[Keys()], checkpointer=path)


@pytest.mark.parametrize(("keys", "rounds"), [(15, 1), (5, 3)])
def test_keyed_children_with_a_shared_list_take_linear_room(tmp_path, keys, rounds):
    def size(keys):
        with auditor(path := tmp_path / f"{keys}.db") as lead:
            seen = [lead.run(str(key), thread="t").output for _ in range(rounds) for key in range(keys)]
            before = stored_bytes(path)
            lead.threads.compact("t")
        assert seen == [str(count) for count in range(keys * rounds)]
        return before, stored_bytes(path)

    assert all(large < 4.6 * small for small, large in zip(size(keys), size(4 * keys), strict=True))


def test_a_memory_that_borrows_reads_back_whole_across_spans_and_compaction(database):
    with auditor(database) as lead:
        for key in "abcd" * 18:
            findings = lead.run(key, thread="t").state.findings
        assert lead.get_state("t", child="r", key="a").findings == findings[:-3]
        lead.threads.compact("t")
        memory = lead.get_state("t", child="r", key="a")
        assert (memory.findings, len(memory.messages)) == (findings[:-3], 4 * 18)
        assert lead.run("a", thread="t").output == "72"
