"""Each scenario is built on LangGraph's StateGraph and on schemakit's, and both must show the same."""

import asyncio
import dataclasses
import re
from collections import Counter
from typing import Annotated

import pytest
from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph import graph as langgraph
from langgraph.cache.memory import InMemoryCache
from langgraph.config import get_stream_writer
from langgraph.constants import END, START
from langgraph.errors import GraphRecursionError, NodeError
from langgraph.func import task
from langgraph.managed import RemainingSteps
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, StateUpdate, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from schemakit import MessagesState, StateGraph, StateSchema
from schemakit.testing import ScriptedModel, call
from tests.graph.support import THREAD, Plain, State, chain, fan, nothing, saved, writes

INPUT = {"qty": 1, "label": "in", "count": 10, "log": ["in"]}
MODES = ["values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools"]
NOISE = {"timestamp", "created_at", "metadata", "langgraph_checkpoint_ns", "checkpoint_map"}


def comparable(thing):
    """The same data without ids and times."""
    if isinstance(thing, BaseMessage):
        return thing.type, thing.content
    if isinstance(thing, StateSchema):
        return comparable(dict(thing))
    if isinstance(thing, BaseException):
        return comparable(repr(thing))
    if hasattr(thing, "_asdict"):
        return comparable(thing._asdict())
    if dataclasses.is_dataclass(thing):
        return comparable({field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)})
    if isinstance(thing, dict):
        # Before any input, LangGraph shows an empty value for each reducer.
        blank = thing in ({"count": 0, "log": []}, {"messages": []})
        return {} if blank else {key: comparable(value) for key, value in thing.items() if key not in NOISE}
    if isinstance(thing, list | tuple):
        return [comparable(item) for item in thing]
    return re.sub(r"(call_)?[0-9a-f-]{16,}", "ID", thing) if isinstance(thing, str) else thing


def same(observe, theirs=Plain, ours=State):
    expected = comparable(observe(langgraph.StateGraph, theirs))
    assert expected
    assert comparable(observe(StateGraph, ours)) == expected


def sequence(kind, state):
    def talk(state):
        get_stream_writer()({"seen": state["count"]})
        return {"label": "b", "log": ["b"]}

    return chain(state, kind=kind, a=writes(count=1, qty=2), quiet=nothing, b=talk, c=writes(log=Overwrite(["c"])))


def routing(kind, state):
    builder = chain(state, kind=kind, again=writes(count=1))
    builder.add_node("jump", lambda state: Command(update={"log": ["jump"]}, goto="last"), destinations=["last"])
    builder.add_node("last", lambda state: Command(goto=END))
    return builder.add_conditional_edges("again", lambda s: s["count"] < 12, {True: "again", False: "jump"})


def sending(kind, state):
    builder = kind(state).add_node("work", lambda arg: {"log": [arg["item"]]})
    return builder.add_conditional_edges(START, lambda state: [Send("work", {"item": i}) for i in "xyz"], ["work"])


def joining(kind, state):
    builder = fan(state, kind=kind, a=writes(log=["a"]), b=writes(log=["b"]))
    builder.add_node("b2", writes(count=1)).add_edge("b", "b2")
    builder.add_node("join", lambda state: {"label": "".join(state["log"])}).add_edge(["a", "b2"], "join")
    return builder.add_node("late", lambda state: {"qty": len(state["label"])}, defer=True).add_edge("a", "late")


def pausing(kind, state):
    return chain(state, kind=kind, a=writes(count=1), ask=lambda state: {"label": interrupt("name?")})


def calling_tasks(kind, state):
    @task
    def double(number):
        return 2 * number

    def node(state):
        return {"qty": double(state["count"]).result()}

    async def anode(state):
        return {"qty": await double(state["count"])}

    return chain(state, kind=kind, node=RunnableLambda(node, anode))


def retrying(kind, state):
    failures = [ConnectionError("down")]

    def flaky(state):
        if failures:
            raise failures.pop()
        return {"count": 1}

    policy = RetryPolicy(initial_interval=0, jitter=False)
    return kind(state).add_node(flaky, retry_policy=policy).add_edge(START, "flaky")


def handling(kind, state):
    def broken(state):
        raise KeyError("lost")

    def handler(state, error: NodeError):
        return Command(update={"log": [f"{error.node} at {state['count']}"]}, goto="after")

    builder = kind(state).add_node(broken, error_handler=handler).add_edge(START, "broken")
    return builder.add_node("after", writes(count=1))


SCENARIOS = [sequence, routing, sending, joining, pausing, calling_tasks, retrying, handling]


def in_any_order(chunks):
    return sorted(repr(in_key_order(comparable(chunk))) for chunk in chunks)


def in_key_order(thing):
    if isinstance(thing, dict):
        return sorted((key, in_key_order(value)) for key, value in thing.items())
    return [in_key_order(item) for item in thing] if isinstance(thing, list) else thing


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_stream_mode_shows_the_same(drive, scenario, version):
    def observe(kind, state):
        chunks = drive(saved(scenario(kind, state))).stream(INPUT, THREAD, stream_mode=MODES, version=version)
        return in_any_order(chunks) if scenario in (sending, joining, calling_tasks) else chunks

    same(observe)


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("mode", [None, "values", "updates", "tasks", "debug", ["tasks"], ("updates", "tasks")])
def test_chunks_have_the_same_shape(mode, subgraphs):
    same(lambda *on: list(saved(sequence(*on)).stream(INPUT, THREAD, stream_mode=mode, subgraphs=subgraphs)))


@pytest.mark.parametrize("keys", ["label", ["label", "count"]])
def test_output_keys_select_the_same(keys):
    same(lambda *on: sequence(*on).compile().invoke(INPUT, output_keys=keys))
    same(lambda *on: list(sequence(*on).compile().stream(INPUT, output_keys=keys)))


@pytest.mark.parametrize("wanted", ["sync", "async", "exit"])
@pytest.mark.parametrize("scenario", [routing, sending, joining, pausing, handling])
def test_results_and_history_are_the_same(drive, scenario, wanted):
    def observe(kind, state):
        # What LangGraph saves of a join in the background depends on a race. test_joins.py covers ours.
        races = (kind, scenario, wanted) == (langgraph.StateGraph, joining, "async")
        graph, durability = drive(saved(scenario(kind, state))), "sync" if races else wanted
        seen = [graph.invoke(INPUT, THREAD, durability=durability), graph.get_state(THREAD)]
        if scenario is pausing:
            seen.append(graph.invoke(Command(resume="Ada"), THREAD, durability=durability, version="v2"))
        seen.append(graph.invoke({"count": 5}, THREAD, durability=durability))
        return seen, graph.get_state_history(THREAD)

    same(observe)


@pytest.mark.parametrize("scenario", [sequence, routing, pausing])
def test_astream_events_shows_the_same(scenario):
    async def events(kind, state):
        found = saved(scenario(kind, state)).astream_events(INPUT, THREAD, version="v2")
        return [(event["event"], event["name"], event["data"]) async for event in found]

    same(lambda *on: asyncio.run(events(*on)))


@pytest.mark.filterwarnings("ignore:.*v3")
def test_the_third_version_of_events_shows_the_same():
    same(lambda *on: list(sequence(*on).compile().stream_events(INPUT, version="v3").values))


EDITS = {
    "inferred": lambda graph: graph.update_state(THREAD, {"count": 5}),
    "as a node": lambda graph: graph.update_state(THREAD, {"label": "skipped"}, as_node="ask"),
    "as start": lambda graph: graph.update_state(THREAD, {"log": ["again"]}, as_node=START),
    "as input": lambda graph: graph.update_state(THREAD, {"log": ["again"]}, as_node="__input__"),
    "nothing": lambda graph: graph.update_state(THREAD, None),
    "cleared": lambda graph: graph.update_state(THREAD, None, as_node=END),
    "copied": lambda graph: graph.update_state(THREAD, None, as_node="__copy__"),
    "copied and written": lambda graph: graph.update_state(THREAD, [({"count": 2}, "ask")], as_node="__copy__"),
    "overwritten": lambda graph: graph.update_state(THREAD, {"log": Overwrite([])}),
    "a command": lambda graph: graph.update_state(THREAD, Command(update={"qty": 7}, goto="a"), as_node="ask"),
    "in bulk": lambda graph: graph.bulk_update_state(
        THREAD, [[StateUpdate({"count": 1}, "a"), StateUpdate({"count": 2}, "ask")], [StateUpdate({"qty": 3}, "a")]]
    ),
    "a fork": lambda graph: graph.update_state(graph.get_state(THREAD).parent_config, {"count": 100}),
    "a replay": lambda graph: graph.invoke(None, graph.get_state(THREAD).parent_config),
    "a command as input": lambda graph: graph.invoke(Command(update={"count": 3}, resume="Ada"), THREAD),
    "a jump as input": lambda graph: graph.invoke(Command(goto="a"), THREAD),
}


WITHIN_A_PAUSE = ("inferred", "nothing", "overwritten")
"""These keep a question's pause, which LangGraph drops. At a breakpoint they do as it does."""


@pytest.mark.parametrize("edit", WITHIN_A_PAUSE)
def test_an_edit_within_a_pause_ends_in_the_same_state(drive, edit):
    def observe(kind, state):
        graph = drive(saved(pausing(kind, state)))
        graph.invoke(INPUT, THREAD)
        EDITS[edit](graph)
        edited = graph.get_state(THREAD)
        return edited.values, edited.next, graph.invoke(Command(resume="Ada"), THREAD)

    same(observe)


@pytest.mark.parametrize("edit", EDITS)
def test_edits_and_time_travel_do_the_same(drive, edit):
    def observe(kind, state):
        stop = {"interrupt_before": ["ask"]} if edit in WITHIN_A_PAUSE else {}
        graph = drive(saved(pausing(kind, state), **stop))
        graph.invoke(INPUT, THREAD)
        return EDITS[edit](graph), graph.get_state(THREAD), graph.invoke(None, THREAD), graph.get_state_history(THREAD)

    same(observe)


def test_an_edit_starts_a_thread_and_is_seen_by_routers(drive):
    def observe(kind, state):
        graph = drive(saved(routing(kind, state)))
        graph.update_state(THREAD, INPUT | {"count": 50}, as_node="again")
        return graph.get_state(THREAD), graph.invoke(None, THREAD)

    same(observe)


@pytest.mark.parametrize("option", ["interrupt_before", "interrupt_after"])
def test_static_interrupts_stop_at_the_same_place(drive, option):
    def observe(kind, state):
        graph = drive(saved(sequence(kind, state), **{option: ["b"]}))
        return graph.stream(INPUT, THREAD), graph.get_state(THREAD), graph.invoke(None, THREAD)

    same(observe)


def test_parallel_pauses_are_answered_by_id_and_a_finished_sibling_stays_finished(drive):
    def observe(kind, state):
        ran = []
        nodes = {name: lambda state, name=name: {"log": [interrupt(name)]} for name in "ab"}
        graph = drive(saved(fan(state, kind=kind, done=lambda state: ran.append(1) or {"count": 1}, **nodes)))
        pauses = {pause.value: pause.id for pause in graph.invoke(INPUT, THREAD)["__interrupt__"]}
        return [graph.invoke(Command(resume={pauses[name]: name.upper()}), THREAD) for name in "ba"], ran

    same(observe)


def test_a_cached_node_runs_once_for_each_input(drive):
    def observe(kind, state):
        ran = []
        builder = kind(state).add_node("a", lambda state: ran.append(1) or {"count": 1}, cache_policy=CachePolicy())
        graph = drive(builder.add_edge(START, "a").compile(cache=InMemoryCache()))
        seen = [graph.stream(INPUT | {"qty": qty}, stream_mode=["updates", "values"]) for qty in (1, 1, 2)]
        graph.clear_cache()
        return seen, graph.invoke(INPUT), ran

    same(observe)


def test_a_node_that_times_out_reaches_its_handler():
    async def stuck(state):
        await asyncio.Event().wait()

    async def quick(state):
        return {"count": 1}

    async def handler(state, error: NodeError):
        return {"label": type(error.error).__name__}

    def observe(kind, state):
        builder = kind(state).add_node(quick, timeout=60).add_node(stuck, timeout=0.01, error_handler=handler)
        return asyncio.run(saved(builder.add_edge(START, "quick").add_edge("quick", "stuck")).ainvoke(INPUT, THREAD))

    same(observe)


def test_node_defaults_apply():
    def observe(kind, state):
        builder = chain(state, kind=kind, a=lambda state: 1 / 0)
        return builder.set_node_defaults(error_handler=writes(label="handled")).compile().invoke(INPUT)

    same(observe)


class Question(TypedDict):
    label: str


class Answer(BaseModel):
    qty: int
    note: str = ""


@dataclasses.dataclass
class Scratch:
    label: str
    draft: str


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_input_output_and_node_schemas_see_the_same(drive, version):
    def first(state: Question) -> Scratch:
        return {"draft": repr(dict(state))}

    def second(state: Scratch):
        return Answer(qty=len(state.draft), note=state.draft)

    def route(state: Question):
        return "second" if list(state) == ["label"] else END

    def observe(kind, state):
        builder = kind(state, input_schema=Question, output_schema=Answer).add_node(first).add_node(second)
        graph = builder.add_edge(START, "first").add_conditional_edges("first", route).compile()
        fields = [
            list(schema["properties"]) for schema in (graph.get_input_jsonschema(), graph.get_output_jsonschema())
        ]
        return drive(graph).invoke({"label": "q"}, version=version), fields

    same(observe)


@dataclasses.dataclass
class Context:
    user: str


def test_context_store_and_config_reach_nodes_and_survive_copies(drive):
    def node(state, config, runtime: Runtime[Context]):
        runtime.store.put(("users",), runtime.context.user, {"tag": config["configurable"]["tag"]})
        return {"log": [f"{item.key}={item.value['tag']}" for item in runtime.store.search(("users",))]}

    def observe(kind, state):
        builder = kind[state, Context](state, Context).add_node(node).add_edge(START, "node")
        graph = saved(builder, store=InMemoryStore()).with_config(configurable={"tag": "x", "thread_id": "t"}).copy()
        results = [drive(graph).invoke(INPUT, context=context) for context in ({"user": "a"}, Context("b"))]
        return (
            results,
            drive(graph).get_state({"configurable": {"thread_id": "t"}}).values,
            graph.get_context_jsonschema(),
        )

    same(observe)


def test_managed_values_and_the_recursion_limit_count_the_same():
    class Theirs(Plain):
        left: RemainingSteps

    class Ours(State):
        left: RemainingSteps

    def observe(kind, state):
        builder = chain(state, kind=kind, a=lambda state: {"log": [str(state["left"])]})
        graph = builder.add_conditional_edges("a", lambda s: "a" if s["left"] > 2 or not s["qty"] else END).compile()
        with pytest.raises(GraphRecursionError):
            graph.invoke(INPUT | {"qty": 0}, {"recursion_limit": 6})
        return graph.invoke(INPUT, {"recursion_limit": 6})

    same(observe, Theirs, Ours)


def test_tool_node_and_tools_condition_run_and_stream_the_same(drive):
    @tool
    def count(word: str, state: Annotated[object, InjectedState]) -> str:
        """Count the messages."""
        return f"{word} {len(state['messages'])}"

    def observe(kind, state):
        model = ScriptedModel([call("count", word="saw"), "all done"])
        builder = chain(state, kind=kind, model=lambda state: {"messages": [model.invoke(state["messages"])]})
        builder.add_node(ToolNode([count])).add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        input = {"messages": [HumanMessage("hi")]}
        chunks = drive(builder.compile()).stream(input, stream_mode=["values", "updates", "messages", "tools"])
        return [(mode, data[0] if mode == "messages" else data) for mode, data in chunks]

    same(observe, langgraph.MessagesState, MessagesState)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_drawings_are_the_same(scenario):
    def observe(kind, state):
        parent = chain(state, kind=kind, a=nothing, child=scenario(kind, state).compile()).compile()
        return Counter(parent.get_graph(xray=True).draw_mermaid().splitlines())

    same(observe)


@pytest.mark.parametrize("child_kind", [langgraph.StateGraph, StateGraph])
@pytest.mark.parametrize("parent_kind", [langgraph.StateGraph, StateGraph])
def test_a_paused_subgraph_is_streamed_read_edited_and_resumed_the_same(drive, parent_kind, child_kind):
    class Theirs(TypedDict):
        label: str

    class Ours(StateSchema):
        label: str

    def observe(parent_kind, child_kind):
        states = {langgraph.StateGraph: Theirs, StateGraph: Ours}
        ask = lambda state: {"label": state["label"] + interrupt("more?")}  # noqa: E731
        child = chain(states[child_kind], kind=child_kind, a=writes(label="a"), ask=ask).compile()
        graph = drive(saved(chain(states[parent_kind], kind=parent_kind, child=child)))
        chunks = graph.stream({"label": ""}, THREAD, stream_mode=["values", "updates", "tasks"], subgraphs=True)
        paused = graph.get_state(THREAD, subgraphs=True)
        graph.update_state(paused.tasks[0].state.config, {"label": "edited"}, as_node="a")
        history = graph.get_state_history(graph.get_state(THREAD).tasks[0].state)
        return comparable([chunks, paused, history, graph.invoke(Command(resume="!"), THREAD)])

    assert observe(parent_kind, child_kind) == observe(langgraph.StateGraph, langgraph.StateGraph)


def test_a_deprecated_version_of_events_is_reported_at_its_caller():
    graph = chain(TypedDict("Empty", {"n": int}), a=nothing).compile()
    with pytest.warns(DeprecationWarning, match="v3") as caught:
        graph.astream_events({}, version="v3").close()
    assert [warning.filename for warning in caught] == [__file__]
