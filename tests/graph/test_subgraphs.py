"""A graph that is a node hands back its writes, whether it is schemakit's or LangGraph's own."""

import operator
from typing import Annotated, Any

import pytest
from langchain_core.messages import RemoveMessage
from langgraph import graph as langgraph
from langgraph.constants import START
from langgraph.errors import ParentCommand
from langgraph.func import entrypoint
from langgraph.types import Command, Overwrite, RetryPolicy, interrupt
from pydantic import AfterValidator, Field, create_model
from typing_extensions import TypedDict

from schemakit import MessagesState, Send, StateGraph, StateSchema, UpdateError, keyed
from tests.graph.support import THREAD, Plain, State, chain, fan, nothing, saved, writes


@pytest.fixture(params=[StateGraph, langgraph.StateGraph], ids=["ours", "plain"])
def kind(request):
    return request.param


@pytest.fixture
def child(kind):
    return lambda shape=chain, **nodes: shape(State if kind is StateGraph else Plain, kind=kind, **nodes).compile()


def to_parent(goto=(), **update):
    return lambda state: Command(graph=Command.PARENT, update=update, goto=goto)


def test_a_subgraph_that_adds_one_to_an_inherited_ten_gives_eleven(drive, child):
    inner = child(add=writes(count=1), look=lambda state: {"log": [f"saw {state['count']}"]})
    graph = drive(saved(chain(State, inner=inner)))
    assert graph.invoke({"count": 10, "log": ["in"]}, THREAD) == {
        "qty": 0,
        "label": "",
        "count": 11,
        "log": ["in", "saw 11"],
    }
    assert graph.invoke({}, THREAD)["count"] == 12


def test_parallel_subgraphs_that_write_different_fields_both_land(drive, child):
    graph = fan(State, a=child(a=writes(qty=1, count=1)), b=child(b=writes(label="b", count=1))).compile()
    assert drive(graph).invoke({"count": 10, "label": "in"}) == {"qty": 1, "label": "b", "count": 12, "log": []}


def test_a_write_of_the_inherited_value_is_still_a_write(child):
    with pytest.raises(UpdateError, match="'label'"):
        fan(State, a=child(a=writes(label="in")), b=writes(label="b")).compile().invoke({"label": "in"})


def test_writes_go_up_through_several_levels(child):
    middle = chain(State, inner=child(add=writes(count=1)), add=writes(count=1)).compile()
    assert chain(State, middle=middle).compile().invoke({"count": 10})["count"] == 12


def test_an_overwrite_goes_up_as_one(child):
    graph = chain(State, inner=child(a=writes(log=Overwrite(["a"])), b=writes(log=["b"]))).compile()
    assert graph.invoke({"log": ["in"]})["log"] == ["a", "b"]


def test_parallel_children_write_through_a_custom_reducer(kind):
    def join(old, new):
        return old + new

    class Ours(StateSchema):
        xs: Annotated[list[int], join] = []

    class Theirs(TypedDict):
        xs: Annotated[list[int], join]

    inner = chain(Ours if kind is StateGraph else Theirs, kind=kind, a=writes(xs=[1])).compile()
    builder = fan(Ours, a=inner, b=inner).add_conditional_edges(START, lambda state: Send("a", {"xs": [7]}))
    assert builder.compile().invoke({"xs": [0]}) == {"xs": [0, 1, 1, 1]}


def test_a_childs_input_and_output_schemas_are_kept(kind):
    class Label(TypedDict):
        label: str

    class Count(TypedDict):
        count: Annotated[int, operator.add]

    state = State if kind is StateGraph else Plain
    inner = kind(state, input_schema=Label, output_schema=Count)
    inner.add_node("a", lambda s: {"count": s["count"] + len(s["label"]), "qty": 9}).add_edge(START, "a")
    result = chain(State, inner=inner.compile()).compile().invoke({"count": 10, "label": "abc"})
    assert (result["count"], result["qty"]) == (13, 0)


def test_a_field_that_only_the_child_reduces_goes_up_whole(child):
    class Parent(StateSchema):
        count: int = 0

    assert chain(Parent, inner=child(a=writes(count=1), b=writes(count=1))).compile().invoke({"count": 10}) == {
        "count": 12
    }


def test_a_childs_write_meets_its_parents_rules():
    graph = saved(chain(State, inner=chain(Plain, kind=langgraph.StateGraph, a=writes(qty=-4)).compile()))
    with pytest.raises(UpdateError, match=r"node 'inner'.*qty"):
        graph.invoke({}, THREAD)
    assert graph.get_state(THREAD).values["qty"] == 0


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_writes_from_before_a_pause_go_up_once(drive, child, checkpointer, durability):
    def build():
        inner = child(a=writes(count=1), ask=lambda state: {"log": [interrupt("?")]}, b=writes(count=1))
        return drive(chain(State, inner=inner).compile(checkpointer))

    build().invoke({"count": 10}, THREAD, durability=durability)
    result = build().invoke(Command(resume="yes"), THREAD, durability=durability)
    assert (result["count"], result["log"]) == (12, ["yes"])


def test_a_retried_child_hands_back_each_write_once(child):
    failures = [ConnectionError()]

    def flaky(state):
        if failures:
            raise failures.pop()

    policy = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(State).add_node("inner", child(a=writes(count=1), flaky=flaky), retry_policy=policy)
    assert saved(builder.add_edge(START, "inner")).invoke({"count": 10}, THREAD)["count"] == 11


def test_a_child_with_a_checkpointer_of_its_own_hands_back_only_this_turns_writes(kind):
    inner = chain(State if kind is StateGraph else Plain, kind=kind, a=writes(count=1)).compile(checkpointer=True)
    graph = saved(chain(State, inner=inner))
    assert [graph.invoke({}, THREAD)["count"] for _ in range(3)] == [1, 2, 3]


def test_a_child_adds_and_removes_messages(kind):
    def trim(state):
        return {"messages": [RemoveMessage(message.id) for message in state["messages"][:2]]}

    state = MessagesState if kind is StateGraph else langgraph.MessagesState
    inner = chain(state, kind=kind, a=writes(messages=[("ai", "a"), ("ai", "b")]), trim=trim).compile()
    graph = chain(MessagesState, inner=inner).compile()
    assert [message.text for message in graph.invoke({"messages": ["hi"]})["messages"]] == ["b"]


def test_three_parallel_commands_for_the_parent_all_land(drive, child):
    inner = child(fan, **{name: to_parent(name, log=[name], count=1) for name in "abc"})
    builder = chain(State, inner=inner)
    for name in "abc":
        builder.add_node(name, writes(count=10))
    result = drive(saved(builder)).invoke({}, THREAD)
    assert (result["log"], result["count"]) == (["a", "b", "c"], 33)


def test_three_commands_for_the_parent_from_one_node_all_land(drive, child):
    inner = child(a=lambda state: [to_parent(log=[name])(state) for name in "abc"])
    assert drive(chain(State, inner=inner).compile()).invoke({})["log"] == ["a", "b", "c"]


def test_commands_for_the_parent_all_land_from_a_child_that_a_node_calls(child):
    inner = child(fan, **{name: to_parent(log=[name]) for name in "abc"})
    assert saved(chain(State, a=lambda state: keyed(inner, "k").invoke({}))).invoke({}, THREAD)["log"] == [
        "a",
        "b",
        "c",
    ]


def test_commands_for_the_parent_all_land_in_a_plain_parent():
    def raising(state):
        raise ParentCommand(to_parent(log=["c"])(state))

    inner = fan(State, a=to_parent(log=["a"]), b=to_parent(log=["b"]), c=raising).compile()
    assert chain(Plain, kind=langgraph.StateGraph, inner=inner).compile().invoke({})["log"] == ["a", "b", "c"]


@pytest.mark.parametrize("update", [{"label": "x"}, {"log": Overwrite([])}])
def test_commands_for_the_parent_that_clash_are_refused(child, update):
    graph = saved(chain(State, inner=child(fan, **dict.fromkeys("abc", to_parent(**update)))))
    with pytest.raises(UpdateError, match=f"{next(iter(update))}.*lost"):
        graph.invoke({"log": ["in"]}, THREAD)
    assert graph.get_state(THREAD).values["log"] == ["in"]


def test_a_child_that_leaves_by_a_command_keeps_its_earlier_writes_and_its_siblings(drive, kind):
    inner = chain(State if kind is StateGraph else Plain, kind=kind, a=writes(log=["a"]), b=to_parent("end", log=["b"]))
    inner.add_node("beside", writes(count=1, label="beside")).add_edge("a", "beside")
    graph = chain(State, inner=inner.compile()).add_node("end", writes(log=["end"])).compile()
    assert drive(graph).invoke({"count": 10}) == {"qty": 0, "label": "beside", "count": 11, "log": ["a", "b", "end"]}


def test_a_child_that_leaves_after_a_pause_keeps_the_writes_of_a_sibling_that_finished_before(child):
    inner = child(fan, done=writes(count=1), leave=lambda state: to_parent(log=[interrupt("?")])(state))
    graph = saved(chain(State, inner=inner))
    graph.invoke({}, THREAD)
    result = graph.invoke(Command(resume="yes"), THREAD)
    assert (result["count"], result["log"]) == (1, ["yes"])


def test_a_grandchilds_command_reaches_its_own_parent(child):
    inner = child(grandchild=child(a=to_parent(count=1)), after=writes(count=1))
    assert chain(State, inner=inner).compile().invoke({"count": 10})["count"] == 12


def test_a_plain_child_is_left_as_it_was():
    inner = chain(Plain, kind=langgraph.StateGraph, a=writes(count=1)).compile()
    before = list(inner.channels), list(inner.nodes["a"].writers)
    chain(State, inner=inner).compile().invoke({})
    assert (list(inner.channels), list(inner.nodes["a"].writers)) == before


def test_an_entrypoint_can_be_a_node():
    @entrypoint()
    def flow(state):
        return {"qty": state["count"] + 1}

    assert saved(chain(State, flow=flow)).invoke({"count": 1}, THREAD)["qty"] == 2


def test_under_a_plain_parent_the_gate_still_holds():
    class Parent(TypedDict):
        qty: int
        other: str

    graph = saved(chain(Parent, kind=langgraph.StateGraph, inner=chain(State, a=nothing).compile()))
    assert graph.invoke({"qty": "2", "other": "kept"}, THREAD) == {"qty": 2, "other": "kept"}
    with pytest.raises(UpdateError, match="qty"):
        graph.invoke({"qty": -1}, THREAD)


def holding(hint, **config):
    return create_model("Holder", __base__=StateSchema, __cls_kwargs__=config, held=(hint, None))


STRICTER = {
    "a bound": (holding(int), holding(Annotated[int, Field(ge=0)]), -1),
    "a validator": (holding(str), holding(Annotated[str, AfterValidator(int)]), "x"),
    "its items": (holding(list[int]), holding(list[Annotated[int, Field(ge=0)]]), [-1]),
    "its config": (holding(str), holding(str, str_max_length=1), "xy"),
    "a loose hint": (TypedDict("Loose", {"held": int}), holding(int), "x"),
}


@pytest.mark.filterwarnings("ignore::schemakit.SchemaWarning")
@pytest.mark.parametrize(("below", "above", "value"), STRICTER.values(), ids=STRICTER)
def test_a_stricter_parent_checks_what_its_child_has_taken(below, above, value):
    inner = chain(below, write=writes(held=value)).compile()
    assert inner.invoke({})["held"] == value
    with pytest.raises(UpdateError, match="'inner' wrote an invalid value to held"):
        chain(above, inner=inner).compile().invoke({})


@pytest.mark.filterwarnings("ignore::schemakit.SchemaWarning")
@pytest.mark.parametrize(("above", "below", "value"), STRICTER.values(), ids=STRICTER)
def test_a_stricter_child_checks_what_its_parent_has_taken(above, below, value):
    inner = chain(below, read=lambda state: pytest.fail("It ran.")).compile()
    with pytest.raises(UpdateError, match="invalid value to held"):
        saved(chain(above, inner=inner)).invoke({"held": value}, THREAD)


def test_a_stored_parent_refuses_an_object_that_its_unstored_child_could_hold():
    state = holding(Any)
    inner = chain(state, write=writes(held=object())).compile(checkpointer=False)
    with pytest.raises(UpdateError, match=r"'inner' wrote an invalid value to held.* cannot be stored"):
        saved(chain(state, inner=inner)).invoke({}, THREAD)


def test_a_child_hands_up_a_list_that_contains_itself():
    class Nested(TypedDict):
        log: Annotated[list, operator.add]

    (ring := []).append(ring)
    inner = chain(Nested, write=writes(log=[ring])).compile()
    first, last = chain(Nested, inner=inner).compile().invoke({"log": ["in"]})["log"]
    assert first == "in" and last[0][0] is last[0]


def paused_in_child(kind, lasts, **nodes):
    """The child writes "first", and then asks beside these nodes."""
    child = chain(Plain, kind=kind, first=writes(log=["first"]))
    for name, node in {"ask": lambda state: {"log": [interrupt("?")]}, **nodes}.items():
        child.add_node(name, node).add_edge("first", name)
    graph = saved(chain(Plain, kind=kind, child=child.compile(checkpointer=lasts)))
    graph.invoke({"log": []}, THREAD)
    return graph, lambda: graph.get_state(THREAD, subgraphs=True).tasks[0].state


@pytest.mark.parametrize(("kind", "lasts"), [(StateGraph, True), (StateGraph, None), (langgraph.StateGraph, True)])
def test_an_edit_of_a_paused_child_outlasts_a_run_from_that_edit(kind, lasts, drive):
    graph, child = paused_in_child(kind, lasts)
    drive(graph).invoke(None, graph.update_state(child().config, {"log": ["edit"]}, as_node="first"))
    assert graph.invoke(Command(resume="yes"), THREAD)["log"] == ["first", "edit", "yes"]


@pytest.mark.parametrize(("depth", "lasts"), [(1, None), (2, None), (2, True)])
def test_a_run_from_an_edit_at_a_childs_breakpoint_goes_on_from_there(kind, depth, lasts, checkpointer):
    inner = chain(Plain, kind=kind, first=writes(log=["first"]), last=writes(log=["last"]))
    inner = inner.compile(lasts, interrupt_before=["last"])
    inner = chain(Plain, middle=inner).compile() if depth == 2 else inner
    graph = chain(Plain, child=inner).compile(checkpointer)
    graph.invoke({"log": []}, THREAD)
    paused = graph.get_state(THREAD, subgraphs=True)
    for _ in range(depth):
        paused = paused.tasks[0].state
    edited = graph.update_state(paused.config, {"log": ["edit"]}, as_node="first")
    assert graph.invoke(None, edited)["log"] == graph.get_state(THREAD).values["log"] == ["first", "edit", "last"]


@pytest.mark.parametrize("how", ["read again", "bound", "with an update"])
def test_the_config_of_a_childs_edit_keeps_that_edit_however_it_is_used(how):
    graph, child = paused_in_child(StateGraph, None)
    edited = graph.update_state(child().config, {"log": ["edit"]}, as_node=None if how == "read again" else "first")
    if how == "bound":
        graph.with_config(edited).invoke(None)
    else:
        graph.invoke(*((None, child().config) if how == "read again" else (Command(update={"qty": 1}), edited)))
    assert graph.invoke(Command(resume="yes"), THREAD)["log"] == ["first", "edit", "yes"]


def test_a_fork_that_would_drop_an_edit_of_a_child_is_refused_and_an_answer_keeps_it():
    graph, child = paused_in_child(StateGraph, None)
    earlier = child().config
    graph.invoke(Command(resume="yes"), THREAD)
    edited = graph.update_state(earlier, {"log": ["edit"]}, as_node="first")
    with pytest.raises(UpdateError, match="moved on from this edit of 'child'"):
        graph.invoke(None, edited)
    assert graph.invoke(Command(resume="no"), edited)["log"] == ["first", "edit", "no"]


@pytest.mark.parametrize("lasts", [None, True])
def test_each_fork_at_a_childs_latest_checkpoint_keeps_what_it_has_made(lasts):
    made = []
    graph, child = paused_in_child(StateGraph, lasts, count=lambda state: made.append(1) or {"qty": len(made)})
    for forks in (1, 2, 3):
        graph.invoke(None, child().config)
        assert child().values["qty"] == len(made) == forks + 1
    assert graph.invoke(Command(resume="yes"), THREAD)["qty"] == 4
