"""Databases that earlier versions saved. If one of these fails, change the code and never the file."""

import shutil
from decimal import Decimal

import pytest
from langgraph.types import Command

from schemakit import migration
from schemakit.storage.format.records import SPAN
from tests.storage.fixtures import make
from tests.storage.support import on, said

FORMATS = sorted({int(file.name.split("-")[1]) for file in make.FOLDER.glob("format-*.sqlite")})


@pytest.fixture(params=FORMATS, ids="format {}".format)
def copy_of(request, tmp_path):
    return lambda name: shutil.copy(make.FOLDER / f"format-{request.param}-{name}.sqlite", tmp_path)


def test_a_finished_thread_opens_continues_and_forks(copy_of, drive):
    turns = range(make.TURNS)
    with make.auditor(copy_of("finished")) as agent:
        state, history = drive(agent).get_state("audit"), drive(agent).history("audit")
        assert state.findings == [make.finding(n) for n in turns]
        assert (state.files, state.total) == ({f"{n}.py" for n in range(5)}, sum(turns))
        assert state.costs == dict.fromkeys(turns, Decimal("1.10"))
        assert (state.latest, state.loose) == (make.finding(turns[-1]), make.loose(turns[-1]))
        assert (state.usage.model_calls, state.final_output) == (2 * len(turns), "done")
        assert len(history) > SPAN
        assert [len(snapshot.state.messages) for snapshot in history] == list(range(4 * len(turns), 0, -1))

        drive(agent).run("20", thread="audit")
        assert agent.get_state("audit").findings == [*state.findings, make.finding(20)]
        drive(agent).run("21", thread="audit", checkpoint=history[-4].checkpoint)
        assert said(agent.get_state("audit")) == ["0", "21"]


def test_a_paused_thread_resumes_with_its_childrens_memories(copy_of, drive):
    with make.lead(copy_of("paused")) as agent:
        (pause,) = drive(agent).resume("audit").pending
        assert pause.value == {"tool": "publish", "args": {}}
        assert drive(agent).resume("audit", {pause.id: {"type": "approve"}}).output == "done"
        assert drive(agent).run("a5", thread="audit").state.findings == [make.finding(n) for n in range(1, 6)]
        a, b = (agent.get_state("audit", child="reviewer", key=key) for key in "ab")
    assert (said(a), a.total) == (["a1", "a3", "a5"], 9)
    assert (said(b, "tool"), b.total) == (["recorded", "recorded", "published"], 6)


@pytest.mark.parametrize("name", ["format-1-paused", "format-2-approval"])
def test_an_approval_has_the_schema_of_its_answers_whether_or_not_that_was_stored(name, tmp_path):
    with make.lead(shutil.copy(make.FOLDER / f"{name}.sqlite", tmp_path)) as agent:
        (pause,) = agent.graph.get_state(on("audit")).interrupts
        assert pause.response_schema["discriminator"]["mapping"].keys() == {"approve", "edit", "reject"}
        assert agent.resume("audit", {pause.id: {"type": "approve"}}).output == "done"


def test_a_paused_subgraph_resumes_with_its_parents_conversation(copy_of, drive):
    values = drive(make.nested(copy_of("paused"))).invoke(Command(resume="Yes: "), on("nested"))
    assert [message.content for message in values["messages"]] == [make.BRIEF, "Yes: " + make.BRIEF]


@pytest.mark.parametrize(
    "file", [None, *sorted(make.FOLDER.glob("*-standalone.sqlite"))], ids=lambda file: file and file.name
)
def test_a_standalone_thread_resumes_under_a_later_version(file, tmp_path):
    class Doubled(make.Ledger, version=2):
        @migration(to=2)
        def doubled(cls, old):
            return old | {"peak": old["peak"] * 2, "notes": [note.upper() for note in old["notes"]]}

    path = tmp_path / "t.db"
    shutil.copy(file, path) if file else make.standalone(path)
    graph = make.ledger(path, Doubled)
    answers = {pause.id: "yes" for pause in graph.get_state(on("ledger")).interrupts}
    values = graph.invoke(Command(resume=answers), on("ledger"))
    assert values == {"brief": make.BRIEF, "notes": ["NOTED", "yes", "yes 10"], "peak": 18, "currency": "EUR"}


@pytest.mark.parametrize("file", sorted(make.FOLDER.glob("*-plain.sqlite")), ids=lambda file: file.name)
def test_a_typed_dicts_thread_resumes_with_its_values_and_its_change_in_place(file, tmp_path):
    values = make.moved(shutil.copy(file, tmp_path)).invoke(Command(resume="yes"), on("plain"))
    expected = make.unusual() | {"events": ["begun", "yes"]}
    expected["anything"]["edited"] = True
    assert repr(values) == repr(expected)


@pytest.mark.parametrize("file", sorted(make.FOLDER.glob("*-compacted.sqlite")), ids=lambda file: file.name)
def test_a_compacted_thread_goes_on_and_unwritten_defaults_stay(file, tmp_path):
    with make.lead(path := shutil.copy(file, tmp_path)) as agent:
        findings = agent.run("a4", thread="audit").state.findings
        assert findings == [make.finding(n) for n in (*(n % 28 for n in range(100)), 1, 2, 3, 4)]
        assert said(agent.get_state("audit", child="reviewer", key="a")) == ["[erased]", "a2", "a4"]
        assert len(agent.get_state("audit", child="reviewer", key="b").findings) == 102
    graph = make.ledger(path, make.Settings)
    answers = {pause.id: "yes" for pause in graph.get_state(on("ledger")).interrupts}
    values = graph.invoke(Command(resume=answers), on("ledger"))
    assert values == {"brief": "", "notes": ["noted", "yes", "yes 5"], "peak": 9, "currency": "EUR", **make.SETTINGS}
