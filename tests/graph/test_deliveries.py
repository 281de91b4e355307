"""A server gives a dead worker's run to another, with the same run id and the same `Command`."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.types import Command, Send, interrupt

from schemakit import StateGraph, UpdateError


class Log(TypedDict):
    log: Annotated[list[str], operator.add]


def as_run(run_id):
    return {"configurable": {"thread_id": "t", "run_id": run_id}}


def asks(name, times=1):
    return lambda state: {"log": [f"{name}: {interrupt(name)}" for _ in range(times)]}


def dies(times, node=lambda state: {"log": ["survived"]}):
    deaths = iter(range(times))

    def dying(state):
        update = node(state)
        if next(deaths, None) is not None:
            raise ConnectionError
        return update

    return dying


def in_order(checkpointer, **nodes):
    builder = StateGraph(Log).add_sequence(list(nodes.items()))
    return builder.set_entry_point(next(iter(nodes))).compile(checkpointer=checkpointer)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("by_id", [True, False])
def test_a_command_counts_once_however_far_each_try_got(drive, checkpointer, by_id, durability):
    graph = drive(in_order(checkpointer, pay=dies(1, asks("pay")), work=dies(2), ship=asks("ship")))
    (pause,) = graph.invoke({"log": []}, as_run("1"))["__interrupt__"]
    command = Command(resume={pause.id: "yes"} if by_id else "yes", update={"log": ["note"]})
    for _ in range(3):
        with pytest.raises(ConnectionError):
            graph.invoke(command, as_run("2"), durability=durability)
    for _ in range(2):
        result = graph.invoke(command, as_run("2"), durability=durability)
        assert result["log"] == ["note", "pay: yes", "survived"]
        assert [pause.value for pause in result["__interrupt__"]] == ["ship"]
    assert graph.invoke(Command(resume="yes"), as_run("3"))["log"] == ["note", "pay: yes", "survived", "ship: yes"]


def test_a_repeated_answer_does_not_go_to_the_same_nodes_next_question(checkpointer):
    graph = in_order(checkpointer, pay=asks("pay", times=2))
    graph.invoke({"log": []}, as_run("1"))
    first, again = (graph.invoke(Command(resume="yes"), as_run("2"))["__interrupt__"] for _ in range(2))
    assert first == again
    assert graph.invoke(Command(resume="no"), as_run("3"))["log"] == ["pay: yes", "pay: no"]


def test_a_repeated_answer_does_not_go_to_a_childs_next_question(checkpointer):
    graph = in_order(checkpointer, child=in_order(None, pay=asks("pay"), work=dies(1), ship=asks("ship")))
    graph.invoke({"log": []}, as_run("1"))
    with pytest.raises(ConnectionError):
        graph.invoke(Command(resume="yes"), as_run("2"))
    assert [pause.value for pause in graph.invoke(Command(resume="yes"), as_run("2"))["__interrupt__"]] == ["ship"]
    assert graph.invoke(Command(resume="no"), as_run("3"))["log"] == ["pay: yes", "survived", "ship: no"]


def test_only_the_run_that_used_an_answer_may_give_it_again(checkpointer):
    builder = StateGraph(Log).add_node("a", asks("a")).add_node("b", asks("b"))
    graph = builder.set_entry_point("a").set_entry_point("b").compile(checkpointer=checkpointer)
    ids = {pause.value: pause.id for pause in graph.invoke({"log": []}, as_run("1"))["__interrupt__"]}
    for _ in range(2):
        (waiting,) = graph.invoke(Command(resume={ids["a"]: "yes"}), as_run("2"))["__interrupt__"]
        assert waiting.value == "b"
    with pytest.raises(UpdateError, match="not a pending pause"):
        graph.invoke(Command(resume={ids["a"]: "yes"}), as_run("3"))
    assert graph.invoke(Command(resume={ids["b"]: "no"}), as_run("4"))["log"] == ["a: yes", "b: no"]


@pytest.mark.parametrize("is_new", [True, False])
def test_a_repeated_jump_starts_its_task_once(checkpointer, is_new):
    builder = StateGraph(Log).add_node("idle", lambda state: None).add_node("work", dies(1))
    graph = builder.set_entry_point("idle").compile(checkpointer=checkpointer)
    if not is_new:
        graph.invoke({"log": []}, as_run("1"))
    jump = Command(goto=Send("work", {"log": []}), update={"log": ["note"]})
    with pytest.raises(ConnectionError):
        graph.invoke(jump, as_run("2"))
    assert graph.invoke(jump, as_run("2"))["log"] == ["note", "survived"]


def test_a_caller_that_gives_all_its_runs_one_id_can_give_the_same_answer_twice(checkpointer):
    graph = in_order(checkpointer, pay=asks("pay"), ship=asks("ship"))
    graph.invoke({"log": []}, as_run("1"))
    graph.invoke(Command(resume="yes"), as_run("1"))
    assert graph.invoke(Command(resume="yes"), as_run("1"))["log"] == ["pay: yes", "ship: yes"]


def test_a_run_that_another_has_overtaken_is_not_repeated(drive, checkpointer):
    graph = drive(in_order(checkpointer, work=dies(1)))
    with pytest.raises(ConnectionError):
        graph.invoke({"log": ["first"]}, as_run("1"))
    graph.invoke({"log": ["second"]}, as_run("2"))
    with pytest.raises(UpdateError, match=r"run '1' has already written .* run '2' has gone on"):
        graph.invoke({"log": ["first"]}, as_run("1"))
    assert graph.get_state(as_run("3")).values["log"] == ["first", "second", "survived"]


def test_a_run_with_an_earlier_id_and_another_input_is_a_new_run(drive, checkpointer):
    graph = drive(in_order(checkpointer, idle=lambda state: None))
    for run_id, text in [("1", "a"), ("2", "b"), ("1", "c")]:
        result = graph.invoke({"log": [text]}, as_run(run_id))
    assert result["log"] == ["a", "b", "c"]


def test_a_snapshots_metadata_has_the_run_id_and_no_mark(checkpointer):
    graph = in_order(checkpointer, idle=lambda state: None)
    graph.invoke({"log": []}, as_run("1"))
    for snapshot in (graph.get_state(as_run("1")), *graph.get_state_history(as_run("1"))):
        assert snapshot.metadata.keys() == {"source", "step", "parents", "run_id"}
