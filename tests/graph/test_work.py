"""What a step costs, in calls and in bytes. It follows what the step changed, and not what the state holds."""

import operator
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from threading import Barrier
from typing import Annotated, Any, get_args
from uuid import UUID, uuid4

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.constants import END, START
from langgraph.graph import StateGraph as LangGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Command, Send, interrupt
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from typing_extensions import TypedDict

from schemakit import StateGraph, StateSchema, UpdateError
from schemakit.schema.codec.anything import Anything, Message
from schemakit.schema.codec.containers import changed_places, dump_entries
from schemakit.schema.codec.records import Record
from schemakit.schema.internals import new_model
from schemakit.schema.lending.copies import attributes_of, tree_copy
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.limits import MAX_BYTES
from schemakit.schema.readonly import read_only
from schemakit.schema.validators import checker
from schemakit.storage.format.patches import _diff_lists
from schemakit.storage.format.payloads import dump_payload
from schemakit.writes.live_marks import LiveMarks, parts_in
from tests.graph.support import THREAD, chain, counting_calls, fan, nothing, saved, writes
from tests.storage.support import noise, sql


class Desk(TypedDict, total=False):
    left: int
    messages: Annotated[list, add_messages]
    rows: list[dict[str, Any]]
    index: dict[str, Any]
    files: Annotated[dict[str, Any], operator.or_]


def desk(size):
    rows = [{"at": [at], "text": noise(at)} for at in range(size)]
    index = {str(at): row for at, row in enumerate(rows)}
    messages = [HumanMessage(noise(at), id=str(at)) for at in range(size)]
    return {"messages": messages, "rows": rows, "index": index, "files": index}


def loop(write, kind=StateGraph):
    builder = chain(Desk, kind=kind, step=lambda state: {"left": state["left"] - 1, **write(state)})
    return builder.add_conditional_edges("step", lambda state: "step" if state["left"] else END)


def reply(state):
    return AIMessage("Yes.", id=f"reply {state['left']}")


RESTATING = {
    "a list": lambda state: {"rows": [*state["rows"], {"at": [0]}]},
    "a dict": lambda state: {"index": {**state["index"], f"new {state['left']}": [0]}},
    "a merged dict": lambda state: {"files": {**state["files"], f"new {state['left']}": [0]}},
    "messages": lambda state: {"messages": [*state["messages"], reply(state)]},
    "trimmed messages": lambda s: {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *s["messages"][1:], reply(s)]},
}
restating = pytest.mark.parametrize("write", RESTATING.values(), ids=RESTATING)


@restating
def test_a_write_that_repeats_its_field_checks_only_what_is_new(write):
    def loads(steps):
        with counting_calls(Anything.load, Message.load) as calls:
            result = loop(write).compile().invoke({"left": steps, **desk(50)})
        assert result == loop(write, LangGraph).compile().invoke({"left": steps, **desk(50)})
        return calls.total()

    assert 0 < loads(6) - loads(1) < 50


@pytest.mark.parametrize("name", ["a list", "a dict"])
def test_saving_a_whole_value_converts_only_what_is_new(name):
    def dumps(steps):
        graph = loop(RESTATING[name]).compile(":memory:")
        with counting_calls(Anything.dump) as calls:
            graph.invoke({"left": steps, **desk(50)}, THREAD, durability="sync")
        return calls.total()

    assert 0 < dumps(6) - dumps(1) < 50


def test_a_whole_value_is_converted_and_compared_once_for_its_write_and_its_checkpoint():
    def calls(**update):
        graph = loop(writes(**update)).compile(":memory:")
        with counting_calls(dump_entries, _diff_lists) as calls:
            graph.invoke({"left": 1, "rows": [{"at": 0}]}, THREAD, durability="sync")
        return calls

    assert calls(rows=[{"at": 1}]) - calls() == {"dump_entries": 1, "_diff_lists": 1}


def test_a_checkpoint_that_is_saved_beside_its_write_waits_for_what_that_converts(monkeypatch):
    def slow(old, new):
        compared.append(new)
        time.sleep(0.05)
        return _diff_lists(old, new)

    def step(state):
        time.sleep(0.2)  # The checkpoint before it is stored meanwhile.
        return {"rows": [{"at": 1}]}

    compared = []
    monkeypatch.setattr("schemakit.storage.format.patches._diff_lists", slow)
    chain(Desk, step=step).compile(":memory:").invoke({"rows": [{"at": 0}]}, THREAD, durability="async")
    assert compared.count([{"at": 1}]) == 1


@pytest.mark.parametrize("is_reduced", [False, True], ids=["whole", "own reducer"])
def test_a_list_that_is_made_of_its_last_value_is_searched_once_a_step(is_reduced):
    class Log(StateSchema):
        rows: Annotated[list[dict], lambda old, new: old + new] if is_reduced else list[dict] = []
        left: int = 0

    def searches(steps):
        def step(state):
            return {"rows": [*(() if is_reduced else state.rows), {"at": state.left}], "left": state.left - 1}

        builder = chain(Log, step=step).add_conditional_edges("step", lambda state: "step" if state.left else END)
        with counting_calls(changed_places) as calls:
            rows = builder.compile().invoke({"rows": [{"at": 0}], "left": steps})["rows"]
        assert [row["at"] for row in rows] == [0, *range(steps, 0, -1)]
        return calls.total()

    assert searches(5) - searches(2) == 3


def test_an_item_that_is_changed_after_a_write_was_made_of_it_is_copied_afresh():
    first = read_only([{"at": 0}, {"at": 1}], "rows")
    (replica := Replicas().take("rows", first)).check()
    second = replica.sealed(replica.with_originals([*replica.value, {"at": 2}])[0])
    replica.value[0]["at"] = "changed"
    replica.check()
    replica.abandon()
    assert replica.follow(second) == [{"at": 0}, {"at": 1}, {"at": 2}]


def test_a_default_that_the_gate_has_filled_in_is_what_a_reload_gives():
    class Note(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    class Notes(StateSchema):
        notes: list[Note] = []

    def write(state):
        del (note := Note()).id
        return {"notes": [note]}

    graph = saved(chain(Notes, write=write))
    assert graph.invoke({}, THREAD, durability="sync")["notes"] == graph.get_state(THREAD).values["notes"]


@restating
def test_a_write_that_repeats_its_field_stores_only_what_is_new(write, tmp_path):
    graph = loop(write).compile(tmp_path / "t.db")
    graph.invoke({"left": 3, **desk(50)}, THREAD, durability="sync")
    sizes = sql(
        tmp_path / "t.db", "SELECT length(value) FROM writes WHERE channel = '__state__' ORDER BY checkpoint_id"
    )
    assert max(size for (size,) in sizes[-3:]) < 500


@restating
def test_such_a_write_outlasts_a_sibling_that_fails(write, tmp_path):
    def flaky(state):
        if failures:
            raise failures.pop()

    failures, start = [ConnectionError()], {"left": 1, **desk(5)}
    with pytest.raises(ConnectionError):
        fan(Desk, a=write, b=flaky).compile(tmp_path / "t.db").invoke(start, THREAD | {"max_concurrency": 1})
    resumed = fan(Desk, a=lambda state: pytest.fail("It ran again."), b=flaky).compile(tmp_path / "t.db")
    assert resumed.invoke(None, THREAD) == fan(Desk, kind=LangGraph, a=write).compile().invoke(start)


def test_a_repeated_message_that_was_changed_is_checked_again():
    def spoil(state):
        state["messages"][1].additional_kwargs["client"] = object()
        return {"messages": [*state["messages"], reply(state)]}

    with pytest.raises(UpdateError, match=r"messages\[1\]"):
        loop(spoil).compile(":memory:").invoke({"left": 1, **desk(5)}, THREAD)


@pytest.mark.parametrize("hint", [list[float], list[int], list[str], list, Any])
def test_a_list_of_numbers_or_words_takes_no_call_for_each(hint):
    def calls_for(size):
        kind = (*get_args(hint), float)[0]
        vector = list(map(kind, range(size)))
        graph = chain(TypedDict("Index", {"vectors": list[hint]}), a=writes(vectors=[vector]), b=nothing).compile()
        graph.invoke({})
        with counting_calls() as calls:
            assert graph.invoke({}) == {"vectors": [vector]}
        return calls.total()

    assert calls_for(2000) < calls_for(10) + 100


REWRITTEN = {
    "a set that grows": (set[str], lambda size: set(map(str, range(size))), lambda old: old | {"new"}),
    "other numbers": (list[float], lambda size: [at / 2 for at in range(size)], lambda old: [x + 0.1 for x in old]),
    "numbers in reverse": (list[float], lambda size: [at / 2 for at in range(size)], lambda old: old[::-1]),
    "other scores": (
        dict[str, float],
        lambda size: {str(at): at / 2 for at in range(size)},
        lambda old: {key: x + 0.1 for key, x in old.items()},
    ),
}


@pytest.mark.parametrize(("hint", "first", "rewrite"), REWRITTEN.values(), ids=REWRITTEN)
def test_rewriting_numbers_or_a_set_of_words_takes_no_call_for_each(hint, first, rewrite):
    def calls_for(size):
        builder = chain(TypedDict("Index", {"held": hint}), a=lambda state: {"held": rewrite(state["held"])})
        graph = builder.compile(":memory:", interrupt_before=["a"])
        graph.invoke({"held": first(size)}, THREAD)
        with counting_calls() as calls:
            graph.invoke(None, THREAD, durability="sync")
        assert graph.get_state(THREAD).values == {"held": rewrite(first(size))}
        return calls.total()

    assert calls_for(3000) < calls_for(300) + 500


def test_a_window_of_numbers_stores_only_what_is_new(tmp_path):
    builder = chain(TypedDict("Series", {"held": list[float]}), a=lambda state: {"held": [*state["held"][3:], 0.25]})
    builder.compile(tmp_path / "t.db").invoke({"held": [at / 2 for at in range(2000)]}, THREAD, durability="sync")
    rows = sql(tmp_path / "t.db", "SELECT length(value) FROM writes WHERE channel = '__state__' ORDER BY checkpoint_id")
    assert rows[-1][0] < 200


@pytest.mark.parametrize(("added", "kept"), [(-1, None), ("x", None), ("7", 7), (7, 7)])
def test_what_is_added_to_a_set_is_validated(added, kept):
    class Ids(StateSchema):
        ids: set[Annotated[int, Field(ge=0)]]

    graph = saved(chain(Ids, a=lambda state: {"ids": {*state.ids, added} - {1}}))
    with pytest.raises(UpdateError, match="ids") if kept is None else nullcontext():
        graph.invoke({"ids": {1, 2}}, THREAD)
    assert graph.get_state(THREAD).values["ids"] == ({1, 2} if kept is None else {2, kept})


@pytest.mark.parametrize("items", [[1, 2**70], [-(2**63) - 1], ["a", "\ud800"], [0.5, 2**70], [True, 1]], ids=ascii)
def test_items_that_are_not_their_own_stored_form_come_back(items):
    graph = saved(chain(TypedDict("Index", {"items": list}), a=writes(items=items)))
    graph.invoke({}, THREAD)
    assert repr(graph.get_state(THREAD).values["items"]) == repr(items)


def test_the_state_is_searched_for_secrets_only_for_a_handler_that_is_shown_it():
    class Account(Desk):
        key: SecretStr

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **details):
            pass

    def searches(handler):
        graph = chain(Account, a=nothing).compile()
        with counting_calls(LiveMarks.taken) as calls:
            graph.invoke(desk(5), {"callbacks": [handler]}, context={"key": "sk-live-4242"})
        return calls.total()

    assert searches(BaseCallbackHandler()) == 0 < searches(Listener())


@pytest.mark.parametrize("hint", [defaultdict, defaultdict[str, Any], dict[str, list[int]]], ids=str)
def test_a_typed_dicts_bare_hint_builds_no_validator(hint):
    groups = defaultdict(list, odd=[1])
    graph = saved(chain(TypedDict("Sorted", {"groups": hint}), a=writes(groups=groups)))
    with counting_calls(checker) as calls:
        assert graph.invoke({"groups": defaultdict(list)}, THREAD) == {"groups": groups}
    assert (calls.total(), graph.get_state(THREAD).values) == (0, {"groups": groups})


def test_an_unchanged_dataclass_is_compared_without_a_copy():
    @dataclass
    class Row:
        at: int

    def copies(steps):
        graph = chain(TypedDict("Table", {"rows": list[Row]}), **dict.fromkeys("abcdef"[:steps], nothing)).compile()
        with counting_calls(attributes_of) as calls:
            graph.invoke({"rows": [Row(at) for at in range(20)]})
        return calls.total()

    assert 0 < copies(1) == copies(6)


def sending(arguments, work):
    builder = StateGraph(Desk).add_node("work", work)
    return saved(builder.add_conditional_edges(START, lambda state: [Send("work", each) for each in arguments(state)]))


def test_what_sends_share_is_checked_and_converted_once():
    def conversions(tasks):
        graph = sending(lambda state: [{**state, "left": at} for at in range(tasks)], nothing)
        with counting_calls(Anything.dump, Anything.load) as calls:
            graph.invoke({"rows": desk(50)["rows"]}, THREAD, durability="sync")
        return calls.total()

    assert 0 < conversions(20) < 2 * conversions(2)


def test_sends_that_share_a_value_each_resume_with_their_own_argument():
    shared, seen = [{"at": [0]}], []
    arguments = [{"rows": shared, "n": 1}, {"rows": shared, "n": True}, {"rows": [*shared, 2]}, {"n": 1.0}, [shared]]

    def work(argument):
        interrupt("Go on?")
        seen.append(repr(argument))

    graph = sending(lambda state: arguments, work)
    pauses = graph.invoke({"left": 0}, THREAD)["__interrupt__"]
    graph.invoke(Command(resume={pause.id: "yes" for pause in pauses}), THREAD)
    assert sorted(seen) == sorted(map(repr, arguments))


@dataclass
class Undeclared:
    at: int
    rows: list


def test_what_sends_of_an_undeclared_class_share_comes_back_with_each():
    def work(job):
        interrupt("Go on?")
        seen.append(job)

    seen, rows = [], [Undeclared(0, [])]
    jobs = [Undeclared(1, rows), Undeclared(2, rows), Undeclared(3, [*rows, 4])]
    graph = sending(lambda state: jobs, work)
    pauses = graph.invoke({"left": 0}, THREAD)["__interrupt__"]
    graph.invoke(Command(resume={pause.id: "yes" for pause in pauses}), THREAD)
    assert sorted(seen, key=lambda job: job.at) == jobs


def test_a_send_is_converted_once_for_its_write_and_its_checkpoint():
    builder = chain(Desk, send=nothing).add_node("work", nothing)
    graph = saved(builder.add_conditional_edges("send", lambda state: [Send("work", {"left": at}) for at in range(3)]))
    with counting_calls(dump_payload) as calls:
        graph.invoke({"left": 0}, THREAD, durability="sync", interrupt_before=["work"])
    assert calls.total() == 3


def test_the_limit_on_a_send_counts_what_it_shares_with_the_one_before():
    half = "x" * (MAX_BYTES // 2 + 1)
    graph = sending(lambda state: [{"texts": {"a": half}}, {"texts": {"a": half, "b": half}}], nothing)
    with pytest.raises(UpdateError, match="at most 32 MiB"):
        graph.invoke({"left": 0}, THREAD)


def test_a_later_send_is_refused_for_what_it_alone_holds():
    graph = sending(lambda state: [{**state, "left": 1}, {**state, "left": object()}], nothing)
    with pytest.raises(UpdateError, match="cannot be stored: left"):
        graph.invoke(desk(2), THREAD)


def test_a_router_copies_no_field_for_a_handler_that_reads_none():
    with counting_calls(Replicas.show) as calls:
        loop(lambda state: {}).compile().invoke({"left": 4, **desk(5)}, {"callbacks": [BaseCallbackHandler()]})
    assert calls.total() < 12


@pytest.mark.parametrize("base", [TypedDict, StateSchema], ids=["TypedDict", "StateSchema"])
def test_a_state_that_callbacks_are_shown_is_not_searched_for_live_values(base):
    class Account(base):
        rows: list[dict[str, Any]]
        key: SecretStr

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **details):
            seen.append(repr(dict(inputs)))

    def searches(size):
        graph = chain(Account, a=nothing, b=nothing).compile()
        with counting_calls(parts_in) as calls:
            graph.invoke({"rows": desk(size)["rows"]}, {"callbacks": [Listener()]}, context={"key": "sk-live-4242"})
        return calls.total()

    seen = []
    assert searches(50) == searches(5)
    assert len(seen) == 6
    assert not any("sk-live" in each or "SecretStr" in each for each in seen)


@restating
@pytest.mark.parametrize("checkpointer", [None, ":memory:"])
def test_a_subgraph_that_runs_again_copies_only_what_has_changed(write, checkpointer):
    inner = chain(Desk, step=lambda state: {"left": state["left"] - 1, **write(state)}).compile()
    builder = chain(Desk, outer=chain(Desk, inner=inner).compile())
    builder.add_conditional_edges("outer", lambda state: "outer" if state["left"] else END)

    def copies(steps):
        with counting_calls(tree_copy) as calls:
            result = builder.compile(checkpointer).invoke({"left": steps, **desk(100)}, THREAD)
        assert result == loop(write, LangGraph).compile().invoke({"left": steps, **desk(100)})
        return calls.total()

    assert 0 < copies(6) - copies(2) < 100


def test_a_subgraph_that_runs_again_starts_from_its_parents_values():
    class Left(TypedDict):
        left: int

    def scribble(state):
        seen.append([row["at"].copy() for row in state["rows"]])
        state["rows"][0]["at"].append("child")
        state["rows"].append({"at": ["child"]})
        return {"left": state["left"] - 1}

    def edit(state):
        state["rows"][1]["at"].append("parent")

    seen, child = [], StateGraph(Desk, output_schema=Left).add_node(scribble).add_edge(START, "scribble").compile()
    builder = chain(Desk, child=child, edit=edit).add_conditional_edges("edit", lambda s: "child" if s["left"] else END)
    builder.compile().invoke({"left": 3, **desk(2)})
    assert seen == [[[0], [1]], [[0], [1, "parent"]], [[0], [1, "parent", "parent"]]]


@restating
def test_what_a_subgraph_hands_up_is_not_converted_again(write):
    child = chain(Desk, step=lambda state: {"left": state["left"] - 1, **write(state)}).compile()
    builder = chain(Desk, child=child).add_conditional_edges("child", lambda state: "child" if state["left"] else END)

    def conversions(steps):
        with counting_calls(Anything.dump, Anything.load, Message.dump, Message.load) as calls:
            builder.compile().invoke({"left": steps, **desk(100)})
        return calls.total()

    assert 0 < conversions(6) - conversions(2) < 100


def test_a_subgraph_keeps_only_its_last_whole_write_for_its_parent(tmp_path):
    def largest_checkpoint(steps):
        graph = chain(Desk, child=loop(RESTATING["a list"]).compile()).compile(path := tmp_path / f"{steps}.db")
        result = graph.invoke({"left": steps, **desk(20)}, THREAD, durability="sync")
        assert result == graph.get_state(THREAD).values and len(result["rows"]) == 20 + steps
        return sql(path, "SELECT max(length(checkpoint)) FROM checkpoints")[0][0]

    assert largest_checkpoint(70) < largest_checkpoint(2) * 1.5


class Row(BaseModel):
    name: Annotated[str, AfterValidator(str.upper)] = ""


class Batch(BaseModel):
    at: Annotated[int, Field(ge=0)] = 0
    rows: list[Row] = []
    seen: Annotated[list[str], operator.add] = []


class BatchState(Batch, StateSchema):
    pass


def sending_copies(state_class, places, work):
    def send(state):
        assert state.rows
        return [Send("work", state.model_copy(update={"at": at})) for at in places]

    return StateGraph(state_class).add_node("work", work).add_conditional_edges(START, send)


@pytest.mark.parametrize("checkpointer", [None, ":memory:"])
@pytest.mark.parametrize("state", [Batch, BatchState])
def test_copies_of_a_state_that_are_sent_pay_once_for_what_they_share(state, checkpointer):
    def calls_for(tasks):
        graph = sending_copies(state, range(tasks), lambda state: {"seen": [str(state.at)]}).compile(checkpointer)
        with counting_calls(Record.dump_fields, Record.load, new_model) as calls:
            steps = graph.stream({"rows": [Row() for _ in range(200)]}, THREAD, durability=checkpointer and "sync")
            assert len(list(steps)) == tasks
        return calls.total()

    # One pass over the rows may fall to a background thread, which is not counted.
    assert calls_for(12) - calls_for(2) < 2 * 200


def test_a_task_copies_no_field_of_a_sent_state_that_it_does_not_read():
    def copies(work):
        graph = sending_copies(BatchState, [0], work).compile()
        with counting_calls(tree_copy) as calls:
            graph.invoke({"rows": [Row() for _ in range(200)]})
        return calls.total()

    assert copies(lambda state: {"at": len(state.rows)}) - copies(lambda state: {"at": state.at}) >= 200


@pytest.mark.parametrize("checkpointer", [None, ":memory:"])
def test_sent_states_that_share_a_field_never_see_each_others_changes(checkpointer):
    def work(state):
        state.rows[0].name += str(state.at)
        seen = state.rows[0].name
        state.rows[0].name = "A"
        both_ran.wait(5)
        return {"seen": [seen]}

    both_ran, graph = Barrier(2), sending_copies(BatchState, [1, 2], work).compile(checkpointer)
    assert graph.invoke({"rows": [Row(name="a")]}, THREAD)["seen"] == ["A1", "A2"]


def sending_rows(work, tasks):
    def send(state):
        return [Send("work", {"at": at, "rows": state.rows}) for at in range(tasks)]

    return StateGraph(BatchState).add_node("work", work).add_conditional_edges(START, send)


class Job(BaseModel):
    at: int
    rows: list[Row]


FORMS = {
    "a dict": lambda at, rows: {"at": at, "rows": rows},
    "a nested dict": lambda at, rows: {"job": {"at": at, "rows": rows}},
    "a model": lambda at, rows: Job(at=at, rows=rows),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_rows_that_many_tasks_are_sent_are_copied_for_each_and_for_nothing_else(form, monkeypatch):
    def work(job: Job):
        return {"seen": ["done"]}

    def models_made(tasks):
        made = []
        for module in ("lending.copies", "codec.records"):
            monkeypatch.setattr(f"schemakit.schema.{module}.new_model", lambda *a: made.append(a) or new_model(*a))
        builder = StateGraph(BatchState).add_node(work)
        builder.add_conditional_edges(START, lambda state: [Send("work", form(at, state.rows)) for at in range(tasks)])
        assert saved(builder).invoke({"rows": [Row() for _ in range(200)]}, THREAD)["seen"] == ["done"] * tasks
        return len(made)

    assert 10 * 200 <= models_made(12) - models_made(2) < 11 * 200


def test_a_later_argument_is_refused_for_what_it_alone_holds_deep_inside():
    rows = [{"at": 1}]
    sends = [Send("work", {"job": {"rows": rows, "more": {"at": at}}}) for at in (1, object())]
    graph = saved(StateGraph(BatchState).add_node("work", nothing).add_conditional_edges(START, lambda state: sends))
    with pytest.raises(UpdateError, match=r"cannot be stored: job.more.at"):
        graph.invoke({}, THREAD)


@dataclass
class Failure(Exception):
    code: int


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: {"error": it}, lambda it: {"errors": [it]}])
def test_an_argument_may_hold_an_exception_that_is_a_dataclass(wrap):
    builder, given = StateGraph(BatchState).add_node("work", lambda sent: given.append(sent)), []
    builder.add_conditional_edges(START, lambda state: Send("work", wrap(Failure(3)))).compile().invoke({})
    assert given == [wrap(Failure(3))]


def test_a_callback_is_shown_each_argument_in_a_copy_of_its_own():
    class Spoiling(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, *, name, **about):
            if name == "work":
                shown.append(inputs["rows"][0].name)
                inputs["rows"][0].name = "spoilt"

    shown, config = [], {"callbacks": [Spoiling()], "max_concurrency": 1}
    sending_rows(nothing, 4).compile().invoke({"rows": [Row(name="a")]}, config)
    assert shown == ["A"] * 4


def test_an_argument_that_contains_itself_still_does():
    ring = {"name": "ring"}
    ring["next"] = ring
    builder = StateGraph(BatchState).add_node("work", lambda sent: {"at": int(sent["ring"]["next"] is sent["ring"])})
    assert builder.add_conditional_edges(START, lambda _: Send("work", {"ring": ring})).compile().invoke({})["at"] == 1


def test_what_a_task_has_kept_of_its_argument_is_not_changed_by_a_later_one():
    def work(argument):
        kept.append(row := argument["rows"][0])
        if argument["at"] == 4:
            row.name = "changed"

    kept = []
    sending_rows(work, 6).compile().invoke({"rows": [Row(name="a")]}, {"max_concurrency": 1})
    assert [row.name for row in kept] == ["A", "A", "A", "A", "changed", "A"]


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize("checkpointer", [None, ":memory:"])
def test_no_task_sees_what_another_has_done_to_the_rows_that_both_were_sent(checkpointer, at_once):
    def work(argument):
        rows, at = argument["rows"], argument["at"]
        seen = "".join(row.name for row in rows)
        rows[at % 3].name = "changed"
        rows.reverse() if at % 2 else rows.pop()
        return {"seen": [seen]}

    graph = sending_rows(work, 40).compile(checkpointer)
    output = graph.invoke({"rows": [Row(name=name) for name in "abc"]}, THREAD | {"max_concurrency": at_once})
    assert (output["seen"], [row.name for row in output["rows"]]) == (["ABC"] * 40, list("ABC"))


def test_a_sent_state_that_is_changed_and_returned_is_validated_again():
    class Names(StateSchema):
        names: list[Annotated[str, AfterValidator(str.upper)]] = []

    def work(state):
        state.names.append("b")
        return state

    builder = StateGraph(Names).add_node(work).add_conditional_edges(START, lambda state: Send("work", state))
    assert builder.compile().invoke({"names": ["a"]}) == {"names": ["A", "B"]}


@pytest.mark.parametrize("state", [Batch, BatchState])
def test_a_later_copy_of_a_state_is_refused_for_what_it_alone_holds(state):
    graph = saved(sending_copies(state, [1, object()], nothing))
    with pytest.raises(UpdateError, match="an argument that cannot be stored: at"):
        graph.invoke({"rows": [Row()]}, THREAD)


@pytest.mark.parametrize("state", [Batch, BatchState])
def test_copies_of_a_state_that_are_sent_each_resume_with_their_own(state):
    builder = sending_copies(state, [1, 2], lambda state: {"seen": [f"{state.rows[0].name}{state.at}"]})
    graph = saved(builder, interrupt_before=["work"])
    graph.invoke({"rows": [Row(name="a")]}, THREAD)
    assert graph.invoke(None, THREAD)["seen"] == ["A1", "A2"]
