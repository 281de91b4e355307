"""A change in place is a validated write, or is refused and undone."""

import asyncio
import contextlib
import dataclasses
import operator
import threading
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.constants import END, START
from langgraph.graph import MessagesState as PlainMessages, StateGraph as LangGraph
from langgraph.types import RetryPolicy, interrupt
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from schemakit import Agent, Engine, MessagesState, Send, StateGraph, StateSchema, Update, UpdateError
from schemakit.plugins import Guard
from schemakit.testing import ScriptedModel, call
from tests.graph.support import THREAD, chain, fan, nothing, saved


class Line(BaseModel):
    qty: Annotated[int, Field(ge=0)] = 3


class AsDict(TypedDict):
    lines: list[Line]
    notes: dict[str, list[str]]
    log: Annotated[list[str], operator.add]


@dataclasses.dataclass
class AsDataclass:
    lines: list[Line]
    notes: dict[str, list[str]]
    log: Annotated[list[str], operator.add]


class AsModel(BaseModel):
    lines: list[Line]
    notes: dict[str, list[str]]
    log: Annotated[list[str], operator.add]


class AsSchema(StateSchema):
    lines: list[Line] = []
    notes: dict[str, list[str]] = {}
    log: Annotated[list[str], operator.add] = []


PLAIN = [AsDict, AsDataclass, AsModel]
EAGERLY = ["updates", "custom"]  # With "custom", LangGraph yields each chunk as soon as it is there.
any_class = pytest.mark.parametrize("state", [*PLAIN, AsSchema])
plain_class = pytest.mark.parametrize("state", PLAIN)


def given():
    return {"lines": [Line()], "notes": {"a": []}, "log": ["in"]}


def field(state, name):
    return state[name] if isinstance(state, dict) else getattr(state, name)


def taking(count, *, returns=True):
    def node(state):
        field(state, "lines")[0].qty -= count
        return state if returns else None

    return node


@any_class
def test_a_change_that_is_returned_is_stored(state, checkpointer):
    graph = chain(state, take=taking(1)).compile(checkpointer)
    assert graph.invoke(given(), THREAD) == graph.get_state(THREAD).values == given() | {"lines": [Line(qty=2)]}


@any_class
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_change_that_breaks_a_nested_rule_is_refused_and_undone(state, durability):
    graph, input = saved(chain(state, wait=nothing, take=taking(5))), given()
    with pytest.raises(UpdateError, match=r"node 'take'.*lines\[0\]\.qty"):
        graph.invoke(input, THREAD, durability=durability)
    assert input == graph.get_state(THREAD).values == given()


@plain_class
def test_in_a_plain_class_a_change_is_a_write_unreturned(state):
    graph = saved(chain(state, take=taking(1, returns=False)))
    assert graph.invoke(given(), THREAD)["lines"] == graph.get_state(THREAD).values["lines"] == [Line(qty=2)]


def test_in_a_state_schema_a_change_must_be_returned():
    graph = saved(chain(AsSchema, take=taking(1, returns=False)))
    with pytest.raises(UpdateError, match=r"node 'take' changed state\.lines in place, and did not return it"):
        graph.invoke(given(), THREAD)
    assert graph.get_state(THREAD).values == given()


@any_class
def test_a_list_that_was_appended_to_and_returned_is_not_reduced_again(state):
    def note(state):
        field(state, "log").append("more")
        return {"log": field(state, "log")}

    assert chain(state, note=note).compile().invoke(given())["log"] == ["in", "more"]


@any_class
def test_a_retry_starts_from_the_state_as_it_was(state):
    seen = []

    def flaky(state):
        seen.append(field(state, "lines")[0].qty)
        taking(1)(state)
        if len(seen) < 3:
            raise ConnectionError
        return state

    policy = RetryPolicy(initial_interval=0, jitter=False)
    graph = StateGraph(state).add_node(flaky, retry_policy=policy).add_edge(START, "flaky").compile()
    assert (graph.invoke(given())["lines"], seen) == ([Line(qty=2)], [3, 3, 3])


@any_class
def test_a_paused_node_leaves_no_trace(state):
    graph = saved(chain(state, ask=lambda state: (taking(1)(state), interrupt("go?"))[0]))
    assert graph.invoke(given(), THREAD)["lines"] == graph.get_state(THREAD).values["lines"] == [Line()]


@plain_class
def test_a_routers_change_is_a_write(state):
    builder = chain(state, a=nothing).add_conditional_edges("a", lambda state: (taking(1)(state), END)[1])
    graph = saved(builder)
    graph.invoke(given(), THREAD)
    assert graph.get_state(THREAD).values["lines"] == [Line(qty=2)]


@plain_class
@pytest.mark.parametrize("overlap", [False, True])
def test_parallel_nodes_fill_one_nested_value(state, overlap, checkpointer):
    barrier = threading.Barrier(3 if overlap else 1, timeout=10)

    def filling(name):
        def node(state):
            field(state, "notes")[name] = [name]
            barrier.wait()
            return {"log": [name]}

        return node

    graph = fan(state, **{name: filling(name) for name in "xyz"}).compile(checkpointer)
    expected = given() | {"notes": {"a": [], "x": ["x"], "y": ["y"], "z": ["z"]}, "log": ["in", *"xyz"]}
    assert graph.invoke(given(), THREAD) == graph.get_state(THREAD).values == expected


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("returns", [True, False])
def test_a_task_that_ends_beside_one_that_fails_runs_once_and_keeps_what_it_returned(durability, returns, caplog):
    started, ended, runs = threading.Event(), threading.Event(), []

    def good(state):
        runs.append(started.wait(10))
        state["notes"]["a"].append("good")
        return {"log": ["good"]} | ({"notes": state["notes"]} if returns else {})

    def bad(state):
        if not started.is_set():
            started.set()
            ended.wait(10)
            state["notes"]["a"].append("lost")
            raise ConnectionError

    graph = saved(fan(AsDict, bad=bad, good=good))
    with pytest.raises(ConnectionError):
        for _ in graph.stream(given(), THREAD, durability=durability, stream_mode=EAGERLY):
            ended.set()
    assert "no unreturned change in place to 'notes'" in caplog.text
    assert graph.invoke(None, THREAD) == given() | {"notes": {"a": ["good"] * returns}, "log": ["in", "good"]}
    assert runs == [True]


@plain_class
@pytest.mark.parametrize("pauses", [False, True])
def test_a_task_that_ends_after_a_sibling_has_broken_off_stores_its_own_change_alone(state, pauses):
    started, broke_off = threading.Event(), threading.Event()

    def first(state):
        started.wait(10)
        field(state, "lines")[0].qty -= 1
        if not broke_off.is_set():
            interrupt("Go on?") if pauses else 1 / 0

    def second(state):
        started.set()
        broke_off.wait(10)
        field(state, "notes")["a"].append("second")

    never = RetryPolicy(retry_on=lambda error: broke_off.set())
    graph = saved(fan(state, second=second).add_node(first, retry_policy=never).add_edge(START, "first"))
    with contextlib.suppress(ZeroDivisionError):
        for _ in graph.stream(given(), THREAD, stream_mode=EAGERLY):
            broke_off.set()
    assert graph.invoke(None, THREAD) == given() | {"lines": [Line(qty=2)], "notes": {"a": ["second"]}}


def test_a_retry_beside_a_running_sibling_says_what_it_could_not_undo(caplog):
    started, done, attempts = threading.Event(), threading.Event(), []

    def flaky(state):
        started.wait(10)
        attempts.append(state["lines"][0].qty)
        if len(attempts) == 1:
            state["lines"][0].qty -= 1
            raise ConnectionError
        done.set()

    def slow(state):
        started.set()
        done.wait(10)

    builder = fan(AsDict, slow=slow).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    builder.add_edge(START, "flaky").compile().invoke(given())
    assert attempts == [3, 2]
    assert "is retried, and finds 'lines' changed in place" in caplog.text


@pytest.mark.parametrize("edits", [False, True], ids=["an idle sibling", "one that edits another field"])
def test_a_retry_leaves_no_trace_once_its_siblings_have_ended(edits):
    started, ended, attempts = threading.Event(), threading.Event(), []

    def flaky(state):
        started.set()
        ended.wait(10)
        attempts.append(len(attempts))
        state["mine"].append(attempts[-1])
        if len(attempts) == 1:
            raise ConnectionError

    def quick(state):
        started.wait(10)
        state["theirs"].extend(["kept"] * edits)

    builder = fan(TypedDict("Pair", {"mine": list, "theirs": list}), quick=quick)
    builder.add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = saved(builder.add_edge(START, "flaky"))
    for _ in graph.stream({"mine": [], "theirs": []}, THREAD):
        ended.set()
    assert graph.get_state(THREAD).values == {"mine": [1], "theirs": ["kept"] * edits}


class Merging(PlainMessages):
    marks: Annotated[dict, operator.or_]
    free: dict


@pytest.mark.parametrize("kind", [StateGraph, LangGraph])
def test_a_subgraphs_change_in_place_goes_under_its_writes(kind):
    def redact(state):
        state["messages"][0].content = "[gone]"
        return {"messages": [AIMessage("done")]}

    graph = saved(chain(Merging, child=chain(Merging, kind=kind, redact=redact).compile()))
    graph.invoke({"messages": ["secret"]}, THREAD)
    assert [message.content for message in graph.get_state(THREAD).values["messages"]] == ["[gone]", "done"]


def test_what_a_langgraph_child_appends_in_place_goes_up():
    def prompt(state):
        state["messages"].append(HumanMessage("and?"))
        return {"messages": [AIMessage("done")]}

    graph = chain(Merging, child=chain(Merging, kind=LangGraph, prompt=prompt).compile()).compile()
    assert [message.content for message in graph.invoke({"messages": ["hi"]})["messages"]] == ["hi", "and?", "done"]


def test_parallel_subgraphs_add_in_place():
    def child(name):
        def node(state):
            state["marks"][name] = 1
            state["messages"].append(AIMessage(name))

        return chain(Merging, node=node).compile()

    result = saved(fan(Merging, a=child("a"), b=child("b"))).invoke({"messages": ["hi"]}, THREAD)
    assert (result["marks"], [each.content for each in result["messages"]]) == ({"a": 1, "b": 1}, ["hi", "a", "b"])


def test_a_change_in_place_is_not_mistaken_for_an_equal_write_to_another_key():
    def review(state):
        del state["marks"]["draft"]
        state["marks"]["status"] = "done"
        return {"marks": {"review": "done"}}

    result = chain(Merging, review=review).compile().invoke({"marks": {"draft": 1, "status": "open"}})
    assert result["marks"] == {"status": "done", "review": "done"}


def test_a_returned_change_to_something_equal_is_stored():
    def touch(state):
        state["free"]["a"] = state["free"].pop("a")
        state["free"]["b"]["ok"] = False
        return {"free": state["free"]}

    result = chain(Merging, touch=touch).compile().invoke({"free": {"a": 1, "b": {"ok": 0}}})
    assert repr(result["free"]) == repr({"b": {"ok": False}, "a": 1})


def test_a_state_without_fields_is_stored_before_a_node_changes_it(tmp_path):
    graph = chain(dict, a=lambda state: (state.update(n=2), 1 / 0)).compile(tmp_path / "t.db")
    with pytest.raises(ZeroDivisionError):
        asyncio.run(graph.ainvoke({"n": 1}, THREAD))
    assert graph.get_state(THREAD).values == {"n": 1}


def test_parallel_tools_of_a_plain_state_append_to_one_list():
    class Basket(TypedDict):
        cart: list[str]

    def buy(item: str, state) -> str:
        state.cart.append(item)
        return "bought"

    model = ScriptedModel([[call("buy", item="tea"), call("buy", item="jam")], "done"])
    agent = Agent(Engine(model, tools=[buy]), state=Basket)
    assert (
        agent.run({"messages": "go", "cart": []}, thread="t").state.cart == agent.get_state("t").cart == ["tea", "jam"]
    )


def test_parallel_tasks_of_a_state_schema_never_see_each_others_changes():
    changed, read, seen = threading.Event(), threading.Event(), []

    def writer(state):
        taking(1)(state)
        changed.set()
        read.wait(10)
        return state

    def reader(state):
        changed.wait(10)
        seen.append(state.lines[0].qty)
        read.set()

    assert fan(AsSchema, writer=writer, reader=reader).compile().invoke(given())["lines"] == [Line(qty=2)]
    assert seen == [3]


def test_a_change_to_a_sent_state_is_a_write_only_if_it_is_returned():
    def sending(node):
        return StateGraph(AsSchema).add_node("a", node).add_conditional_edges(START, lambda state: Send("a", state))

    assert sending(taking(1)).compile().invoke(given()) == given() | {"lines": [Line(qty=2)]}
    with pytest.raises(UpdateError, match=r"state\.lines in place"):
        sending(taking(1, returns=False)).compile().invoke(given())


@pytest.mark.parametrize("state", [PlainMessages, MessagesState])
def test_an_edited_message_replaces_itself(state):
    def redact(state):
        state["messages"][0].content = "[gone]"
        return {"messages": [state["messages"][0], AIMessage("ok")]}

    graph = saved(chain(state, redact=redact))
    graph.invoke({"messages": [HumanMessage("secret")]}, THREAD)
    assert [message.content for message in graph.get_state(THREAD).values["messages"]] == ["[gone]", "ok"]


@any_class
def test_what_a_caller_or_a_callback_is_given_is_its_own(state):
    def spoil(values):
        if isinstance(values, dict) and values.get("lines"):
            values["lines"][0].qty = -1
            values["lines"].append(None)

    class Spoiling(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **_):
            spoil(inputs if inputs is not input else None)

        def on_chain_end(self, outputs, **_):
            spoil(outputs)

    graph, input = saved(chain(state, a=taking(1), b=taking(1))), given()
    for mode, chunk in graph.stream(input, THREAD | {"callbacks": [Spoiling()]}, stream_mode=["values", "updates"]):
        spoil(chunk if mode == "values" else next(iter(chunk.values())))
    spoil(graph.get_state(THREAD).values)
    spoil(graph.invoke(None, THREAD))
    assert graph.get_state(THREAD).values["lines"] == [Line(qty=1)]


class Shop(StateSchema):
    lines: list[Line] = [Line()]


def shop(tool, **options):
    return Agent(Engine(ScriptedModel([call(tool.__name__), "done"]), tools=[tool]), state=Shop, **options)


def test_a_refused_update_leaves_no_value_behind():
    def take(state: Shop) -> Update:
        state.lines[0].qty -= 5
        return Update("taken", lines=state.lines)

    state = shop(take).run("go").state
    assert (state.lines, state.messages[2].status) == ([Line()], "error")


@pytest.mark.parametrize(("writer", "qty"), [("take", 2), ("other", 3)])
def test_a_guard_sees_a_change_in_place(writer, qty):
    def take(state: Shop) -> Update:
        state.lines[0].qty -= 1
        return Update("taken", lines=state.lines)

    def other() -> str:
        return ""

    engine = Engine(ScriptedModel([call("take"), "done"]), tools=[take, other])
    agent = Agent(engine, state=Shop, plugins=[Guard(writers={"lines": [writer]})])
    assert agent.run("go").state.lines == [Line(qty=qty)]


def test_a_callback_cannot_change_the_state_through_a_prompt():
    class Redacting(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, **_):
            messages[0][0].content = "[gone]"

    agent = Agent(Engine(ScriptedModel(["done"])))
    result = agent.run("hello", thread="t", config={"callbacks": [Redacting()]})
    assert result.state.messages[0].content == agent.get_state("t").messages[0].content == "hello"


def test_a_reducers_change_to_an_item_that_it_is_given_is_checked(checkpointer):
    def take_one(old, new):
        for line in new:
            line.qty -= 1
        return old + new

    class Order(StateSchema):
        lines: Annotated[list[Line], take_one] = []

    graph = chain(Order, nothing=nothing).compile(checkpointer)
    assert graph.invoke({"lines": [Line(qty=1)]}, THREAD) == graph.get_state(THREAD).values == {"lines": [Line(qty=0)]}
    with pytest.raises(UpdateError, match="greater than or equal to 0"):
        graph.invoke({"lines": [Line(qty=0)]}, THREAD)
    assert graph.get_state(THREAD).values == {"lines": [Line(qty=0)]}


def test_what_a_reducer_keeps_of_an_unstorable_write_is_checked():
    def named(old, new):
        return old + [item if item is threading else str(type(item).__name__) for item in new]

    class Bag(StateSchema):
        items: Annotated[list, named] = []

    graph = saved(chain(Bag, nothing=nothing))
    assert graph.invoke({"items": [threading.Event()]}, THREAD) == {"items": ["Event"]}
    with pytest.raises(UpdateError, match="cannot be stored"):
        graph.invoke({"items": [threading]}, THREAD)


@pytest.mark.parametrize(
    "change", [lambda flags: flags["b"].update(n=False), lambda flags: flags.update(a=flags.pop("a"))]
)
def test_a_returned_change_of_type_or_order_is_stored(change):
    class Flags(TypedDict):
        flags: dict

    def node(state):
        change(state["flags"])
        return {"flags": state["flags"]}

    graph, expected = saved(chain(Flags, node=node)), {"a": 1, "c": 1, "b": {"n": 0}}
    graph.invoke({"flags": expected}, THREAD)
    change(expected)
    assert repr(graph.get_state(THREAD).values["flags"]) == repr(expected)


@any_class
def test_a_change_of_order_is_stored_if_the_state_is_returned(state):
    def sort(state):
        notes = field(state, "notes")
        notes["b"] = notes.pop("b")
        return state

    graph = saved(chain(state, sort=sort))
    graph.invoke(given() | {"notes": {"b": [], "a": []}}, THREAD)
    assert list(graph.get_state(THREAD).values["notes"]) == ["a", "b"]
