"""Every write is validated once, before it is stored, by whichever door it comes."""

import dataclasses
import operator
import socket
from typing import Annotated, Any
from uuid import uuid4

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph import graph as langgraph
from langgraph.constants import END, START
from langgraph.errors import NodeError
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Overwrite, StateUpdate, interrupt
from pydantic import AfterValidator, BaseModel, Field, create_model, field_validator, model_validator
from typing_extensions import TypedDict

from schemakit import MessagesState, Send, StateGraph, StateSchema, ThreadBusy, UpdateError
from tests.graph.support import THREAD, State, chain, fan, nothing, saved, writes


def by_node(make):
    def door(state, box):
        return chain(state, node=lambda _: make(box[0])), lambda graph: graph.invoke({}, THREAD)

    return door


def by_caller(call):
    def door(state, box):
        return chain(state, node=nothing), lambda graph: call(graph, box[0])

    return door


def by_child(kind, make):
    def door(state, box):
        loose = TypedDict("Loose", dict.fromkeys(state.input_model().model_fields, Any), total=False)
        child = chain(state if kind is StateGraph else loose, kind=kind, inner=lambda _: make(box[0])).compile()
        return chain(state, node=child), lambda graph: graph.invoke({}, THREAD)

    return door


def by_handler(state, box):
    def handler(_, error: NodeError):
        return box[0]

    builder = StateGraph(state).add_node("node", lambda _: 1 / 0, error_handler=handler).add_edge(START, "node")
    return builder, lambda graph: graph.invoke({}, THREAD)


def by_send(state, box):
    builder = StateGraph(state).add_node("node", lambda _: box[0])
    builder.add_conditional_edges(START, lambda _: Send("node", "go"))
    return builder, lambda graph: graph.invoke({}, THREAD)


def as_model(update):
    return create_model("Patch", **dict.fromkeys(update, Any))(**update)


def to_parent(update):
    return Command(graph=Command.PARENT, update=update)


DOORS = {
    "a dict": by_node(dict),
    "a command": by_node(lambda update: Command(update=update)),
    "pairs": by_node(lambda update: Command(update=list(update.items()))),
    "a list": by_node(lambda update: [Command(goto=END), update]),
    "a model": by_node(as_model),
    "a dataclass": by_node(lambda update: dataclasses.make_dataclass("Patch", list(update))(**update)),
    "an overwrite": by_node(lambda update: {name: Overwrite(value) for name, value in update.items()}),
    "a sent task": by_send,
    "an error handler": by_handler,
    "a subgraph": by_child(StateGraph, dict),
    "a command for the parent": by_child(StateGraph, to_parent),
    "a plain child's command": by_child(langgraph.StateGraph, to_parent),
    "input": by_caller(lambda graph, update: graph.invoke(update, THREAD)),
    "streamed input": by_caller(lambda graph, update: graph.stream(update, THREAD)),
    "a model as input": by_caller(lambda graph, update: graph.invoke(as_model(update), THREAD)),
    "a command as input": by_caller(lambda graph, update: graph.invoke(Command(update=update, goto="node"), THREAD)),
    "update_state": by_caller(lambda graph, update: graph.update_state(THREAD, update, as_node="node")),
    "update_state as start": by_caller(lambda graph, update: graph.update_state(THREAD, update, as_node=START)),
    "update_state as input": by_caller(
        lambda graph, update: graph.update_state(THREAD, update, as_node="__input__") and graph.invoke(None, THREAD)
    ),
    "bulk_update_state": by_caller(lambda graph, update: graph.bulk_update_state(THREAD, [[(update, "node")]])),
}


class Line(BaseModel):
    price: int


class Order(StateSchema):
    qty: Annotated[int, Field(ge=0)] = 0
    label: str = ""
    path: Annotated[str, AfterValidator(lambda path: "/r/" + path)] = ""
    lines: list[Line] = []
    extra: Any = None
    limit: int = 10

    @model_validator(mode="after")
    def within_limit(self):
        if self.qty > self.limit:
            raise ValueError("qty is over the limit")
        return self


BAD = [
    ({"qty": -4}, "qty"),
    ({"qty": "many"}, "qty"),
    ({"lable": "x"}, "Did you mean 'label'"),
    ({"lines": [{"price": 1}, {"price": "free"}]}, r"lines\[1\]\.price"),
    ({"label": "good", "qty": 11}, "over the limit"),
    ({"extra": object()}, "extra.*Live"),
]


@pytest.mark.parametrize("door", DOORS)
def test_a_bad_write_is_refused_and_the_next_good_one_is_validated_once(drive, door):
    box = [None]
    builder, write = DOORS[door](Order, box)
    graph = drive(saved(builder))
    graph.update_state(THREAD, {"qty": 1}, as_node="node")
    before = graph.get_state(THREAD).values
    for box[0], message in BAD:
        with pytest.raises(UpdateError, match=message):
            write(graph)
        assert graph.get_state(THREAD).values == before
    box[0] = {"qty": "3", "path": "a", "lines": [{"price": 2}]}
    write(graph)
    assert graph.get_state(THREAD).values == before | {"qty": 3, "path": "/r/a", "lines": [Line(price=2)]}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_refusal_names_the_node_and_a_resume_runs_it_again(drive, checkpointer, durability):
    answers = [4, -4]
    builder = chain(State, first=writes(count=1), order=lambda state: {"qty": answers.pop()})
    graph = drive(builder.compile(checkpointer))
    with pytest.raises(UpdateError, match=r"node 'order'.*qty"):
        graph.invoke({}, THREAD, durability=durability)
    assert graph.get_state(THREAD).next == ("order",)
    assert graph.invoke(None, THREAD, durability=durability) == {"qty": 4, "label": "", "count": 1, "log": []}


@pytest.mark.parametrize("build", [saved, lambda builder: builder.compile()])
def test_a_command_starts_a_thread_with_its_update_applied_once(drive, build):
    graph = drive(build(chain(State, a=nothing).add_node("b", lambda arg: {"log": [arg]})))
    result = graph.invoke(Command(update={"count": 1}, goto=Send("b", "sent", key="k")), THREAD)
    assert (result["count"], result["log"]) == (1, ["sent"])


def test_an_edit_keeps_the_update_of_a_command_whose_step_has_not_ended(drive, checkpointer):
    graph = drive(chain(State, a=lambda state: [interrupt(1), interrupt(2)]).compile(checkpointer))
    graph.invoke({}, THREAD)
    graph.invoke(Command(update={"count": 1}, resume="one"), THREAD)
    graph.update_state(THREAD, {"count": 10})
    assert graph.get_state(THREAD).values["count"] == 11


def test_a_thread_has_one_writer_at_a_time(checkpointer):
    graph = chain(State, a=writes(count=1), b=writes(count=1)).compile(checkpointer)
    running = graph.stream({}, THREAD)
    next(running)
    for write in (graph.invoke, lambda update, config: graph.update_state(config, update)):
        with pytest.raises(ThreadBusy):
            write({"count": 10}, THREAD)
    list(running)
    assert graph.invoke({}, THREAD)["count"] == 4


def test_a_callback_can_print_a_command():
    printed = []

    class Printer(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **more):
            printed.append(repr(inputs))

        def on_chain_end(self, outputs, **more):
            printed.append(repr(outputs))

    graph = chain(State, a=lambda state: Command(update={"qty": "2"})).compile()
    graph.invoke(Command(update={"qty": 1}), {"callbacks": [Printer()]})
    assert "{'qty': 1}" in printed[0] and "Command(update={'qty': 2})" in printed


def test_a_command_as_the_server_builds_it_answers_a_pause():
    graph = saved(chain(State, a=lambda state: {"qty": interrupt("?")}))
    graph.invoke({}, THREAD)
    assert graph.invoke(Command(resume=1, goto=None, update=None), THREAD)["qty"] == 1


def test_refused_input_leaves_no_thread(drive):
    graph = drive(saved(chain(State, a=nothing)))
    with pytest.raises(UpdateError):
        graph.invoke({"qty": -1}, THREAD)
    assert graph.get_state_history(THREAD) == []


def test_a_reducer_starts_from_the_default_wherever_it_stands_in_the_annotation():
    class Account(StateSchema):
        budget: Annotated[int, operator.add] = 100
        xs: Annotated[list[int], operator.add, Field(max_length=2)] = []

    graph = chain(Account, a=writes(budget=-10, xs=[1]), b=writes(xs=[2])).compile()
    assert graph.invoke({}) == {"budget": 90, "xs": [1, 2]}
    with pytest.raises(UpdateError, match=r"node 'b'.*xs"):
        graph.invoke({"xs": [0]})


@pytest.mark.parametrize("start", ["input", "edit", "jump"])
def test_a_default_factory_runs_once_for_a_thread(checkpointer, start):
    class Job(State):
        id: str = Field(default_factory=lambda: uuid4().hex)

    note = lambda state: {"log": [state.id]}  # noqa: E731
    graph = fan(Job, a=note, b=note).compile(checkpointer)
    if start == "edit":
        graph.update_state(THREAD, None, as_node=START)
    graph.invoke({"input": {}, "edit": None, "jump": Command(goto=["a", "b"])}[start], THREAD)
    result = graph.invoke({}, THREAD)
    assert set(result["log"]) == {result["id"]} == {graph.get_state(THREAD).values["id"]}
    assert graph.invoke({}, {"configurable": {"thread_id": "other"}})["id"] != result["id"]


@pytest.mark.parametrize("input", [{}, Command(goto="a"), Command(update={"qty": 1}, goto="a")])
def test_a_run_does_not_start_without_its_required_fields(input):
    class Job(State):
        topic: str

    with pytest.raises(UpdateError, match="lacks 'topic'"):
        saved(chain(Job, a=nothing)).invoke(input, THREAD)


def test_a_model_as_input_writes_only_the_fields_that_were_set():
    graph = saved(chain(State, a=nothing))
    graph.invoke(State(qty=2, label="kept"), THREAD)
    assert graph.invoke(State(qty=0), THREAD) == {"qty": 0, "label": "kept", "count": 0, "log": []}


def test_an_alias_works_by_every_door():
    class Session(StateSchema):
        user_id: str = Field("nobody", alias="userId")

    graph = saved(chain(Session, a=lambda state: {"userId": state.user_id + "!"}))
    assert graph.invoke({"userId": "ada"}, THREAD) == {"user_id": "ada!"}
    graph.update_state(THREAD, {"userId": "bob"})
    assert graph.get_state(THREAD).values == {"user_id": "bob"}


class Routed(State):
    path: str = ""

    @field_validator("path")
    @classmethod
    def prefixed(cls, path):
        return "/r/" + path


def test_a_node_that_returns_a_state_writes_only_what_it_changed():
    edit = lambda state: state.model_copy(update={"log": [*state.log, "b"]})  # noqa: E731
    graph = chain(Routed, a=lambda state: state, b=edit, c=lambda state: Command(update=state)).compile()
    input = {"path": "a", "count": 10, "log": ["in"]}
    assert graph.invoke(input) == {"qty": 0, "label": "", "count": 10, "log": ["in", "b"], "path": "/r/a"}
    assert [chunk for chunk in graph.stream(input) if all(chunk.values())] == [{"b": {"log": Overwrite(["in", "b"])}}]


def test_a_changed_copy_of_the_state_meets_the_gate():
    with pytest.raises(UpdateError, match="qty"):
        chain(State, a=lambda state: state.model_copy(update={"qty": -1})).compile().invoke({})


@pytest.mark.parametrize("make", [create_model, TypedDict, dataclasses.make_dataclass])
def test_a_node_that_returns_its_own_kind_of_state_writes_only_what_it_changed(make):
    fields = {"count": int, "path": str, "label": str}
    view = make("View", **fields) if make is create_model else make("View", list(fields.items()))

    def relabel(state):
        (state if isinstance(state, dict) else vars(state))["label"] = "new"
        return state

    graph = StateGraph(Routed).add_node(relabel, input_schema=view).add_edge(START, "relabel").compile()
    assert graph.invoke({"count": 10, "path": "a"}) == {
        "qty": 0,
        "label": "new",
        "count": 10,
        "log": [],
        "path": "/r/a",
    }


@pytest.mark.parametrize("mutate", [lambda s: s.log.append("x"), lambda s: setattr(s, "qty", 1)])
@pytest.mark.parametrize("where", ["node", "router", "sent"])
def test_mutation_is_refused_and_the_callers_input_is_never_changed(mutate, where):
    builder = StateGraph(State).add_node("a", nothing if where == "router" else mutate)
    routes = {"node": lambda state: "a", "router": mutate, "sent": lambda state: Send("a", state)}
    graph, input = saved(builder.add_conditional_edges(START, routes[where])), {"log": ["in"]}
    with pytest.raises(UpdateError, match=r"(?i)return"):
        graph.invoke(input, THREAD)
    assert input == {"log": ["in"]}


def test_a_value_that_a_node_keeps_changing_is_stored_as_it_was_written():
    mine = [Line(price=1)]

    def tamper(state):
        mine[0].price = -1

    assert chain(Order, a=writes(lines=mine), b=tamper).compile().invoke({})["lines"] == [Line(price=1)]


def test_a_custom_reducer_may_change_its_old_value():
    def extend(old, new):
        old.extend(new)
        return old

    class Notes(StateSchema):
        xs: Annotated[list[int], extend] = []

    graph = saved(fan(Notes, a=writes(xs=[1]), b=writes(xs=[2])).add_conditional_edges("a", lambda state: END))
    assert graph.invoke({"xs": [0]}, THREAD) == {"xs": [0, 1, 2]}
    assert [each.values.get("xs") for each in graph.get_state_history(THREAD)] == [[0, 1, 2], [0], []]


def test_a_client_is_refused_only_where_it_would_be_stored():
    class Connected(StateSchema):
        client: socket.socket | None = None

    with socket.socket() as client:
        builder = chain(Connected, a=writes(client=client))
        assert builder.compile().invoke({})["client"] is client
        with pytest.raises(UpdateError, match=r"client.*socket.*Live"):
            saved(builder).invoke({}, THREAD)


@pytest.mark.parametrize("output", ["text", 3, [{"qty": 1}], Command(update="text"), Command(update=[1, 2])])
def test_what_is_not_an_update_is_refused(output):
    with pytest.raises(UpdateError, match="node 'a' gave a"):
        chain(State, a=lambda state: output).compile().invoke({})


@pytest.mark.parametrize("target", ["lsat", Send("lsat", {})])
def test_a_jump_to_no_node_is_refused(target):
    graph = saved(chain(State, a=lambda state: Command(update={"count": 1}, goto=target), last=nothing))
    for input in ({}, Command(goto=target)):
        with pytest.raises(UpdateError, match="Did you mean 'last'"):
            graph.invoke(input, THREAD)
    assert graph.get_state(THREAD).values["count"] == 0


class Stock(State):
    left: Annotated[int, operator.add, Field(ge=0)] = 5

    @model_validator(mode="after")
    def unlabelled_if_many(self):
        assert not (self.label and self.qty > 5), "many cannot have a label"
        return self


CLASHES = {
    "one plain field": ({"label": "a"}, {"label": "b"}, "'label'.*reducer"),
    "two overwrites": ({"log": Overwrite(["a"])}, {"log": Overwrite(["b"])}, "'log'"),
    "a constraint": ({"left": -3}, {"left": -3}, "left"),
    "a rule": ({"label": "a"}, {"qty": 6}, "many cannot"),
}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("clash", CLASHES)
def test_parallel_writes_that_clash_are_refused_and_a_resume_runs_the_step_again(drive, tmp_path, clash, durability):
    one, other, message = CLASHES[clash]
    pending = {"b": [{"count": 10}, one], "c": [{"count": 100}, other]}
    builder = chain(Stock, first=writes(count=1)).add_node("last", writes(log=["last"]))
    builder.add_node("a", nothing).add_edge("first", "a").add_edge("a", "last")
    builder.add_node("b", lambda state: pending["b"].pop()).add_edge(["first"], "b")
    builder.add_node("c", lambda arg: pending["c"].pop()).add_conditional_edges("first", lambda state: Send("c", 0))
    graph = drive(builder.compile(str(tmp_path / "threads.db")))
    with pytest.raises(UpdateError, match=message):
        graph.invoke({}, THREAD, durability=durability)
    state = graph.get_state(THREAD)
    assert (state.values["count"], state.values["label"]) == (1, "")
    assert {"b", "c"} <= set(state.next) and "last" not in state.next
    result = graph.invoke(None, THREAD, durability=durability)
    assert (result["count"], result["log"]) == (111, ["last"])


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_parallel_write_must_be_valid_alone(order):
    graph = fan(Stock, **dict(zip(order, [writes(left=10), writes(left=-6)], strict=True))).compile()
    with pytest.raises(UpdateError, match=f"node '{order[1]}'.*left"):
        graph.invoke({})


def test_edits_that_clash_store_nothing_and_a_finished_sibling_stays_finished(drive):
    graph = drive(saved(fan(State, done=writes(count=1), a=lambda state: interrupt("?"))))
    graph.invoke({}, THREAD)
    before = graph.get_state(THREAD)
    with pytest.raises(UpdateError, match="label"):
        graph.bulk_update_state(THREAD, [[StateUpdate({"label": "x"}, "a"), StateUpdate({"label": "y"}, "a")]])
    assert graph.get_state(THREAD) == before


@pytest.mark.parametrize("update", [{"label": "x"}, {"log": Overwrite([])}])
def test_two_commands_of_one_node_may_not_both_set_a_field(update):
    with pytest.raises(UpdateError, match="more than once"):
        chain(State, a=lambda state: [Command(update=update), Command(update=update)]).compile().invoke({})


def test_the_tools_of_a_tool_node_write_in_parallel():
    class Chat(MessagesState, State):
        pass

    @tool
    def put(update: dict, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Write."""
        return Command(update=update | {"messages": [ToolMessage("ok", tool_call_id=call_id)]})

    def twice(update):
        calls = [{"name": "put", "args": {"update": update}, "id": id} for id in "12"]
        return chain(Chat, tools=ToolNode([put])).compile().invoke({"messages": [AIMessage("", tool_calls=calls)]})

    assert twice({"count": 1})["count"] == 2
    with pytest.raises(UpdateError, match=r"'label'.*reducer"):
        twice({"label": "x"})


def test_a_write_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(UpdateError, match="nested at most"):
        chain(Order, a=writes(extra=loop)).compile().invoke({})


def test_streams_and_snapshots_hold_plain_dicts_of_typed_values():
    graph = saved(chain(Order, a=writes(lines=[{"price": "2"}])))
    chunks = dict(graph.stream({}, THREAD, stream_mode=["updates", "tasks"]))
    from_history = list(graph.get_state_history(THREAD))[1].tasks[0].result
    for update in (chunks["updates"]["a"], chunks["tasks"]["result"], from_history):
        assert (type(update), update) == (dict, {"lines": [Line(price=2)]})
