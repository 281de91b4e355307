"""Each private name of LangGraph in schemakit/graph/upstream.py, shown to mean what schemakit takes it to mean."""

import asyncio
import gc
import inspect
import queue
import re
import threading
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import BinaryOperatorAggregate, LastValue
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store, get_stream_writer
from langgraph.constants import START
from langgraph.errors import NodeTimeoutError, is_invalid_resume
from langgraph.graph import StateGraph, add_messages
from langgraph.managed.is_last_step import RemainingStepsManager
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send, StateUpdate, interrupt
from typing_extensions import TypedDict

import schemakit
from schemakit.graph import upstream
from tests.graph.support import THREAD, Plain, chain, fan, no_garbage_collector, nothing, saved, writes


def plain(shape=chain, **nodes):
    return shape(Plain, kind=StateGraph, **nodes)


def inside(look, **options):
    """What `look` makes of a task's configurable."""
    found = []
    graph = saved(plain(a=lambda state, config: found.append(look(config["configurable"]))))
    graph.invoke({"qty": 1}, THREAD, **options)
    return found.pop()


def pending(graph):
    return graph.checkpointer.get_tuple(THREAD).pending_writes


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"from langgraph[\w.]*\._|from langgraph\S* import .*\b_\w|__pregel_")
    sources = Path(schemakit.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["upstream.py"]


def test_few_modules_import_it():
    sources = Path(schemakit.__file__).parent.rglob("*.py")
    assert len([path for path in sources if "schemakit.graph.upstream" in path.read_text()]) <= 12


def test_every_operation_is_pinned_here():
    names = re.findall(r"^(?:    )?(?:def|class) ([A-Za-z]\w+)", inspect.getsource(upstream), re.MULTILINE)
    tests = Path(__file__).read_text()
    assert [name for name in names if not re.search(rf"(\.|def ){name}\b", tests) and name != "submit"] == []


def test_send_of_finds_the_send_that_starts_a_task():
    builder = plain(a=lambda state: Command(goto=["b", Send("b", 7)])).add_node("b", nothing)
    graph = saved(builder, interrupt_before=["b"])
    graph.invoke({}, THREAD)
    stored = graph.checkpointer.get_tuple(THREAD)
    assert [upstream.send_of(task, stored) for task in graph.get_state(THREAD).tasks] == [Send("b", 7), None]


def test_node_started_by_reads_edges_and_complete_joins():
    graph = plain(fan, a=nothing, b=nothing).add_node("c", nothing).add_edge(["a", "b"], "c").compile()
    edge, join = graph.nodes["c"].triggers
    found = [upstream.node_started_by(*each) for each in [(edge,), (join, {"a"}), (join, {"a", "b"}), ("qty", 1)]]
    assert found == ["c", None, "c", None]


def test_is_from_input_tells_an_answer_from_a_tasks_write():
    graph = saved(plain(a=lambda state: [interrupt(1), interrupt(2)]))
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="x"), THREAD)
    assert [write[2] for write in pending(graph) if upstream.is_from_input(write)] == ["x"]


def test_pauses_in_and_finished_in_tell_tasks_apart():
    graph = saved(plain(fan, a=nothing, b=lambda state: interrupt("?")))
    graph.invoke({}, THREAD)
    assert [pause.value for pause in upstream.pauses_in(pending(graph))] == ["?"]
    assert upstream.finished_in(pending(graph)) == {graph.get_state(THREAD).tasks[0].id}


def test_is_input_knows_an_update_that_is_a_runs_input():
    graph = saved(plain(a=nothing))
    graph.bulk_update_state(THREAD, [[update := StateUpdate({"qty": 1}, "__input__")]])
    assert graph.get_state(THREAD).next == (START,) and upstream.Compiled.is_input(update)


def test_a_task_writes_and_reads_back():
    def look(found):
        task = upstream.TaskContext(found)
        return task.write([("qty", 2)]), task.channels["qty"].get(), task.read_fresh("qty")

    assert inside(look) == (True, 1, 2)


def test_a_write_after_a_timeout_is_dropped():
    async def late(state, config):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(5)
        taken.append(upstream.TaskContext(config["configurable"]).write([("qty", 2)]))

    async def main():
        with pytest.raises(NodeTimeoutError):
            await StateGraph(Plain).add_node(late, timeout=0.01).add_edge(START, "late").compile().ainvoke({})
        await asyncio.sleep(0.01)

    taken = []
    asyncio.run(main())
    assert taken == [False]


def test_for_node_replaces_the_ways_to_read_and_write():
    def peek(runtime: ToolRuntime) -> str:
        """Show the state."""
        return runtime.state

    def look(found):
        config = upstream.TaskContext.for_node({"configurable": found}, "task", sent.extend, None, lambda: "mine")
        plain(a=nothing, b=nothing).compile().nodes["a"].writers[1].invoke(None, config)
        calls = [{"type": "tool_call", "name": "peek", "args": {}, "id": "1"}]
        return ToolNode([peek]).invoke(calls, config)["messages"][0].text, upstream.Surroundings(config).task

    sent = []
    assert inside(look) == ("mine", "task")
    assert [upstream.node_started_by(*write) for write in sent] == ["b"]


def test_a_task_knows_its_id_its_runtime_and_its_managed_values():
    def look(found):
        task = upstream.TaskContext(found)
        return found["checkpoint_ns"] == f"a:{task.id}", task.runtime.context, task.managed(RemainingStepsManager) > 0

    assert inside(look, context="mine") == (True, "mine", True)


def test_surroundings_show_what_a_task_hands_down():
    around = upstream.Surroundings({"configurable": inside(dict, durability="sync", context="mine")})
    assert isinstance(around.saver, InMemorySaver) and "qty" in around.foreign_keys()
    assert (around.in_task, around.in_own_task, around.durability, around.context) == (True, False, "sync", "mine")


def test_with_saver_goes_before_the_graphs_own():
    graph, other = saved(plain(a=nothing)), InMemorySaver()
    graph.invoke({}, config := upstream.with_saver(THREAD, other))
    assert other.get(THREAD) and not graph.checkpointer.get(THREAD)
    assert upstream.without_saver(config) == upstream.configured(THREAD, {}) == THREAD


def test_with_stream_writer_takes_what_a_node_streams():
    def node(state, config):
        own = upstream.TaskContext.with_stream_writer(config, heard.append)
        RunnableLambda(lambda _: get_stream_writer()("hello")).invoke(None, own)

    heard = []
    assert (list(plain(a=node).compile().stream({}, stream_mode="custom")), heard) == ([], ["hello"])


def test_for_run_changes_a_childs_chunks_and_stays_out_of_streams_and_metadata():
    def node(state, config):
        child.invoke({}, upstream.Surroundings(config).for_run(config, "hidden", lambda mode, data: (mode, data)))

    child = plain(b=writes(qty=1)).compile()
    graph = saved(plain(a=node))
    chunks = list(graph.stream({}, THREAD, stream_mode=["updates", "debug"], subgraphs=True))
    assert ("updates", {"b": {"qty": 1}}) in [data for path, _, data in chunks if path]
    assert "hidden" not in repr([chunks, [each.metadata for each in graph.checkpointer.list(None)]])


def test_a_task_finds_its_channels_writes_and_path():
    found = []

    def node(state, config):
        task = upstream.TaskContext(config["configurable"])
        task.writes.append(("count", 1))
        found.append((task.channels["qty"].get(), task.was_sent, upstream.was_triggered(task.stored_path)))

    graph = plain(a=node).add_conditional_edges(START, lambda state: Send("a", {})).compile()
    assert graph.invoke({"qty": 3})["count"] == 2
    assert sorted(found) == [(3, False, True), (3, True, False)]


@pytest.mark.parametrize(("resuming", "expected"), [(False, 2), (True, 1)])
def test_for_child_pins_the_namespace_and_says_whether_to_resume(resuming, expected):
    child = plain(a=nothing).compile()

    def look(found):
        config = lambda flag: upstream.TaskContext.for_child({"configurable": found}, {}, resuming=flag)  # noqa: E731
        child.invoke({"count": 1}, config(False))
        return child.invoke({"count": 1}, config(resuming))["count"]

    assert inside(look) == expected


@pytest.mark.parametrize("lasting", [False, True])
def test_a_call_is_stored_in_the_namespace_of_its_number(lasting):
    found, saver = [], InMemorySaver()
    child = plain(a=nothing).compile(checkpointer=lasting or None)

    def node(state, config):
        task = upstream.TaskContext(config["configurable"])
        child.invoke({"count": 1})
        child.invoke({"count": 1}, task.for_child(config, {}, resuming=None, number=5))
        assert (task.node, task.next_call(), upstream.Surroundings(config).needs_seat) == ("a", 1, False)
        found.extend(task.namespace_of_call(number, lasting=lasting) for number in (0, 5))

    plain(a=node).compile(saver).invoke({}, THREAD)
    assert {each.config["configurable"]["checkpoint_ns"] for each in saver.list(None)} == {"", *found}


def test_a_plain_task_is_known_by_one_object_and_seats_each_call_once():
    found = []

    def node(state, config):
        task = upstream.TaskContext(config["configurable"])
        seated = task.for_child(config, {}, resuming=None)
        assert upstream.TaskContext(seated["configurable"]).identity is task.identity
        assert [upstream.Surroundings(each).needs_plain_seat for each in (config, seated, None)] == [True, False, False]
        found.append(weakref.ref(task.identity))

    plain(fan, a=node, b=node).compile(InMemorySaver()).invoke({}, THREAD)
    gc.collect()
    assert [each() for each in found] == [None, None]


def test_a_task_has_the_runs_answers_and_may_add_to_them():
    found = []

    def node(state, config):
        task = upstream.TaskContext(config["configurable"])
        more = upstream.Surroundings.with_answers(config, {"old": 0, **task.answers})
        found.append(upstream.TaskContext(more["configurable"]).answers)
        interrupt("?")

    graph = plain(a=node).compile(InMemorySaver())
    [pause] = graph.invoke({}, THREAD)["__interrupt__"]
    graph.invoke(Command(resume={pause.id: 1}), THREAD)
    assert found == [{"old": 0}, {"old": 0, pause.id: 1}]


def test_a_task_knows_of_a_retry_a_resume_and_a_replay():
    found = []

    def node(state, config):
        task = upstream.TaskContext(config["configurable"])
        found.append((task.is_retry, task.is_resuming, task.replays("child")))
        if len(found) == 1:
            raise ConnectionError
        interrupt("?")

    policy = RetryPolicy(initial_interval=0, jitter=False)
    graph = plain(a=nothing).add_node("b", node, retry_policy=policy).add_edge("a", "b").compile(InMemorySaver())
    graph.invoke({}, THREAD)
    paused = graph.get_state(THREAD).config
    graph.invoke(Command(resume=1), THREAD)
    graph.invoke(None, paused)
    assert found == [(False, False, False), (True, True, False), (False, True, False), (False, True, True)]


def test_storing_each_step_overrides_the_parents_durability():
    child, saver = plain(a=nothing).compile(), InMemorySaver()
    graph = plain(a=lambda state, config: child.invoke({}, upstream.TaskContext.storing_each_step(config)))
    graph.compile(saver).invoke({}, THREAD, durability="exit")
    assert any(each.config["configurable"]["checkpoint_ns"] for each in saver.list(None))


def test_with_input_adds_to_the_input_that_waits_beside_a_checkpoint():
    graph = plain(a=lambda state: interrupt("?")).compile(saver := InMemorySaver())
    graph.invoke({}, THREAD)
    graph.invoke(Command(update={"count": 1}), THREAD)
    paused = saver.get_tuple(THREAD)
    saver.put_writes(paused.config, *upstream.Compiled.with_input(paused, ("count", 2)))
    assert graph.get_state(THREAD).values["count"] == 3


def test_reads_as_own_is_for_a_namespace_of_no_known_subgraph():
    graph = plain(a=plain(a=nothing).compile(), b=nothing).compile()
    assert [upstream.Compiled.reads_as_own(graph, name) for name in ("a:1|2", "b:1")] == [False, True]


def test_routes_of_follows_goto_and_edges_and_writes_no_field():
    node = plain(a=nothing, b=nothing).add_node("c", nothing).compile().nodes["a"]
    [route], sent = upstream.routes_of(node), []
    route.invoke(Command(update={"qty": 1}, goto="c"), upstream.TaskContext.for_node({}, None, sent.extend, None, None))
    assert upstream.is_edge(route) and [upstream.node_started_by(*write) for write in sent] == ["c", "b"]


def test_a_node_runs_the_runner_of_its_first_writer():
    runner = RunnableLambda(lambda state, config: upstream.TaskContext(config["configurable"]).write([("qty", 5)]))
    graph = plain(a=nothing).compile()
    graph.nodes["a"] = upstream.Node.like(graph.nodes["a"], writers=[SimpleNamespace(runner=runner)])
    assert graph.invoke({})["qty"] == 5 and graph.nodes["a"].node is runner


def test_a_conditional_edge_is_taken_over_and_followed():
    seen = []
    builder = plain(a=nothing).add_node("b", seen.append).add_conditional_edges("a", lambda state: 1 / 0, {"on": "b"})
    writer = (graph := builder.compile()).nodes["a"].writers[-1]
    edge = upstream.ConditionalEdge(writer, RunnableLambda(lambda _, config: edge.follow("on", config)))
    graph.invoke({})
    assert len(seen) == 1 and edge.is_open and not upstream.is_edge(writer)
    assert upstream.functions_of(edge.path) and not upstream.functions_of(RunnableLambda(str))
    assert upstream.with_functions(edge.path, str.upper, None, trace=False).invoke("mine") == "MINE"


def test_follow_edges_writes_to_the_next_nodes_trigger():
    sent = []
    writer = plain(a=nothing).compile().nodes[START].writers[-1]
    upstream.follow_edges(writer, None, upstream.TaskContext.for_node({}, None, sent.extend, None, None))
    assert [upstream.node_started_by(channel) for channel, _ in sent] == ["a"]


def test_traced_pipes_its_steps():
    assert upstream.traced(RunnableLambda(abs), RunnableLambda(str), policy=None).invoke(-3) == "3"


def test_without_task_ids_drops_counters_too():
    assert upstream.without_task_ids("a:1f|2|b~3c|c:4d") == "a|b~3c|c"


def test_stored_values_leaves_out_an_empty_channel():
    assert upstream.stored_values({"a": LastValue(int), "b": LastValue(int).from_checkpoint(1)}) == {"b": 1}


def test_delta_value_unwraps_a_delta_channels_stored_value():
    class Delta(TypedDict):
        xs: Annotated[list, DeltaChannel(lambda old, new: sum(new, old), snapshot_frequency=1)]

    graph = saved(chain(Delta, kind=StateGraph, a=writes(xs=[1])))
    graph.invoke({}, THREAD)
    stored = graph.checkpointer.get(THREAD)["channel_values"]["xs"]
    assert stored != [1] and upstream.delta_value(stored) == [1]


def test_keep_the_pause_marks_an_error_as_a_refused_answer():
    upstream.keep_the_pause(error := ValueError())
    assert is_invalid_resume(error) and not is_invalid_resume(ValueError())


def test_builder_is_asked_for_each_schemas_channels():
    class Mine(upstream.Builder):
        def channels_for(self, schema):
            return {"only": LastValue(int)}

    assert chain(Plain, kind=Mine, a=writes(only=1, qty=2)).compile().invoke({}) == {"only": 1}


def test_compiled_is_asked_for_its_saver_its_cache_and_its_snapshots(drive):
    saver, caches = InMemorySaver(), []

    class Mine(upstream.Compiled):
        def saver_for(self, given, config):
            return saver

        def cache_for(self, cache, config):
            caches.append(cache)
            return cache

        async def amended(self, mode, snapshot, saved, given, recurse, live):
            return snapshot.values["qty"], saved.checkpoint["channel_values"]["qty"], given, recurse

    theirs = plain(a=writes(qty=1)).compile(cache=InMemoryCache())
    graph = drive(Mine.like(theirs))
    graph.invoke({}, THREAD)
    assert graph.get_state(THREAD, subgraphs=True) == (1, 1, saver, True)
    assert caches == [theirs.cache]
    mine = Mine.like(theirs, checkpointer=saver, config={"configurable": {"a": 1}})
    assert mine.given_saver({}) is saver and mine.merged(THREAD)["configurable"] == {"a": 1, **THREAD["configurable"]}


@pytest.mark.parametrize(("drops", "expected"), [(False, "a, a"), (True, None)])
def test_drop_replayed_answer_keeps_the_first_answer_from_the_second_question(drops, expected):
    def asks(state, config):
        if drops:
            upstream.TaskContext(config["configurable"]).drop_replayed_answer()
        heard.append(f"{interrupt('one')}, {interrupt('two')}")

    heard, graph = [], saved(plain(a=asks))
    answer = Command(resume={graph.invoke({}, THREAD)["__interrupt__"][0].id: "a"})
    graph.invoke(answer, THREAD)
    graph.invoke(answer, THREAD)
    assert next(iter(heard), None) == expected


def test_with_answers_resumes_with_no_command():
    graph = saved(plain(a=lambda state: {"label": interrupt("?")}))
    [pause] = graph.invoke({}, THREAD)["__interrupt__"]
    assert graph.invoke(None, upstream.Surroundings.with_answers(THREAD, {pause.id: "a"}))["label"] == "a"


def test_take_back_answer_leaves_the_last_answered_pause_waiting():
    def asks(state, config):
        task = upstream.TaskContext(config["configurable"])
        if (answer := interrupt("?")) == "bad":
            task.take_back_answer()
            raise ValueError(task.last_answered)
        return {"label": answer}

    graph = saved(plain(a=asks))
    [pause] = graph.invoke({}, THREAD)["__interrupt__"]
    with pytest.raises(ValueError, match=pause.id):
        graph.invoke(Command(resume={pause.id: "bad"}), THREAD)
    assert graph.invoke(Command(resume={pause.id: "good"}), THREAD)["label"] == "good"


def test_save_in_line_saves_on_the_callers_thread():
    class Watched(InMemorySaver):
        def put(self, *args):
            savers.append(threading.current_thread())
            return super().put(*args)

    savers = []
    builder = plain(a=lambda state, config: upstream.TaskContext(config["configurable"]).loop().save_in_line())
    builder.compile(Watched()).invoke({}, THREAD, durability="sync")
    assert [thread is threading.current_thread() for thread in savers] == [False, False, True]


@pytest.mark.parametrize("lets_go", [False, True])
def test_let_go_frees_a_finished_loop_without_the_garbage_collector(lets_go):
    def node(state, config):
        loops.append(upstream.TaskContext(config["configurable"]).loop())

    loops, graph = [], saved(plain(a=node))
    with no_garbage_collector():
        graph.invoke({}, THREAD)
        alive = weakref.ref(loops[0]._held["stream"].__call__.__self__)
        if lets_go:
            loops[0].let_go()
        loops.clear()
        assert (alive() is None) == lets_go


def test_before_exit_hears_of_a_closed_stream_while_a_task_still_runs():
    def node(state, config):
        context = upstream.TaskContext(config["configurable"])
        context.loop().before_exit(heard.put)
        context.runtime.stream_writer(upstream.Surroundings(config).has_control)
        reasons.append(heard.get(timeout=10))

    heard, reasons = queue.Queue(), []
    stream = plain(a=node).compile().stream({}, stream_mode="custom")
    assert next(stream) is True and not upstream.Surroundings({}).has_control
    stream.close()
    assert [type(reason) for reason in reasons] == [GeneratorExit]


def test_followed_after_orders_the_ids_of_a_marked_thread_and_of_no_other():
    class Marking(InMemorySaver):
        def get_tuple(self, config):
            found = super().get_tuple(config)
            return found and found._replace(checkpoint=upstream.followed_after(found.checkpoint, future))

    future = "2f000000-0000-6000-8000-000000000000"
    for continued in (lambda graph: graph.invoke({}, THREAD), lambda graph: graph.update_state(THREAD, {})):
        graph = plain(a=nothing).compile(Marking())
        graph.invoke({}, THREAD)
        assert graph.checkpointer.get(THREAD)["id"] < future
        continued(graph)
        assert (latest := graph.checkpointer.get(THREAD))["id"] > future
        assert upstream.without_mark(latest)["versions_seen"].keys() <= {"a", START, "__input__"}


def test_a_run_takes_the_plain_way_if_the_loop_has_changed(monkeypatch):
    monkeypatch.setattr(upstream, "keys", SimpleNamespace(**vars(upstream.keys) | {"CONFIG_KEY_CALL": "gone"}))
    assert saved(chain(schemakit.StateSchema, a=nothing)).invoke({}, THREAD, durability="sync") == {}
    other = SimpleNamespace(renamed=1)
    upstream.PregelLoop(other).save_in_line()
    upstream.PregelLoop(other).let_go()
    assert vars(other) == {"renamed": 1}


def test_with_store_gives_a_child_a_store_in_place_of_its_parents():
    own, parents, seen = InMemoryStore(), InMemoryStore(), []
    child = StateGraph(dict).add_node("n", lambda state: seen.append(get_store())).set_entry_point("n")

    def node(state, config):
        for given in (config, upstream.Surroundings(config).with_store(config, own)):
            child.compile(store=own).invoke({}, given)

    StateGraph(dict).add_node(node).set_entry_point("node").compile(store=parents).invoke({})
    assert seen == [parents, own]


def test_a_strict_resume_shows_in_the_config():
    assert not upstream.Surroundings(THREAD).resumes_strictly
    assert upstream.Surroundings({"configurable": {"__pregel_strict_resume": True}}).resumes_strictly


def test_an_input_message_has_its_id_from_the_run_unless_the_thread_holds_that():
    channel, run_id = BinaryOperatorAggregate(list, add_messages), uuid.UUID(int=1)
    held = upstream.with_message_ids("chat", channel, ["hi"], [], run_id)
    assert held[0].id == str(uuid.uuid5(run_id, "input:chat:0"))
    assert upstream.with_message_ids("chat", channel, ["hi"], held, run_id)[0].id not in (None, held[0].id)


def test_past_snapshot_is_what_the_history_gives():
    graph = (
        schemakit.StateGraph(schemakit.MessagesState)
        .add_node("n", lambda state: {})
        .set_entry_point("n")
        .compile(":memory:")
    )
    graph.invoke({"messages": ["hi"]}, config := {"configurable": {"thread_id": "t", "checkpoint_ns": ""}})
    saver, expected = graph.reader(config), list(graph.get_state_history(config))[1]
    assert graph.past_snapshot(next(saver.list(expected.config)), saver) == expected
    assert expected.next == ("n",)


def test_take_bare_answer_leaves_none_for_a_later_pause():
    taken = []

    def node(state, config):
        context = upstream.TaskContext(config["configurable"])
        taken.append((context.take_bare_answer(), context.take_bare_answer()))
        interrupt("next")

    graph = plain(node=node).compile(checkpointer=InMemorySaver())
    graph.invoke({}, THREAD)
    assert "__interrupt__" in graph.invoke(Command(resume="yes"), THREAD)
    assert taken == [(None, None), ("yes", None)]


def test_place_of_is_the_same_each_time_that_unsaved_graphs_run():
    contexts, places = [], []
    innermost = plain(note=lambda state, config: places.append(contexts[-1].place_of(config))).compile()
    middle = plain(first=innermost, second=innermost).compile(checkpointer=False)

    def node(state, config):
        contexts.append(upstream.TaskContext(config["configurable"]))
        middle.invoke({})
        interrupt("again")

    graph = plain(node=node).compile(checkpointer=InMemorySaver())
    graph.invoke({}, THREAD)
    graph.invoke(None, THREAD)
    assert places[:2] == places[2:]
    assert places[0] != places[1]


def test_a_listener_reaches_a_node_and_no_stream():
    found = []
    graph = saved(plain(a=lambda state, config: found.append(upstream.Surroundings(config).listener)))
    chunks = list(graph.stream({}, upstream.Surroundings.with_listener(THREAD, "hears"), stream_mode="debug"))
    assert (found, "hears" in repr(chunks)) == (["hears"], False)


def test_an_unsaved_plain_graph_has_a_save_to_wait_for(drive):
    child = plain(node=nothing).compile(checkpointer=False)
    drive(plain(child=child).compile(checkpointer=InMemorySaver())).invoke({}, THREAD, durability="sync")
    assert upstream._NoSave().result() is None


def test_a_send_to_a_node_with_nothing_to_run_holds_a_place_and_makes_no_task(caplog):
    builder = StateGraph(Plain).add_node("a", lambda state, config: paths.append(config["metadata"]["langgraph_path"]))
    graph, paths = builder.add_conditional_edges(START, lambda _: [upstream.NO_TASK, Send("a", {})]).compile(), []
    graph.nodes = upstream.Nodes(graph.nodes)
    graph.invoke({"qty": 1})
    assert ([path[1] for path in paths], caplog.records, list(graph.nodes)) == ([1], [], [START, "a"])
