"""Each private name of LangGraph in schemakit/graph/upstream.py, shown to mean what schemakit takes it to mean."""

import inspect
import json
import pickle
import re
import threading
import weakref
from pathlib import Path
from typing import Annotated

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import LastValue
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.errors import is_invalid_resume
from langgraph.func import task
from langgraph.graph import StateGraph
from langgraph.managed.is_last_step import RemainingStepsManager
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import CachePolicy, Command, Send, interrupt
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


def test_every_name_is_pinned_here():
    source = inspect.getsource(upstream)
    names = [*upstream.__all__, *re.findall(r"^(?:def |class )?([A-Za-z]\w+)(?: = |\(|:$)", source, re.MULTILINE)]
    tests = Path(__file__).read_text()
    assert [name for name in names if not re.search(rf"upstream\.{name}\b", tests)] == []


def test_tasks_holds_the_sends_and_push_marks_their_paths():
    builder = plain(a=lambda state: Command(goto=Send("b", 7))).add_node("b", nothing)
    graph = saved(builder, interrupt_before=["b"])
    graph.invoke({}, THREAD)
    assert graph.checkpointer.get(THREAD)["channel_values"][upstream.TASKS] == [Send("b", 7)]
    assert graph.get_state(THREAD).tasks[0].path[:2] == (upstream.PUSH, 0)


def test_trigger_prefixes_the_channel_that_starts_a_node():
    assert plain(a=nothing).compile().nodes["a"].triggers == [upstream.TRIGGER + "a"]


def test_interrupt_resume_and_no_task_name_the_writes_of_a_pause():
    graph = saved(plain(a=lambda state: [interrupt(1), interrupt(2)]))
    graph.invoke({}, THREAD)
    assert [channel for _, channel, _ in pending(graph)] == [upstream.INTERRUPT]
    graph.invoke(Command(resume="x"), THREAD)
    assert (upstream.NO_TASK, upstream.RESUME, "x") in pending(graph)


def test_error_names_the_write_of_a_failure():
    graph = saved(plain(a=lambda state: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        graph.invoke({}, THREAD)
    assert [channel for _, channel, _ in pending(graph)] == [upstream.ERROR]


def test_read_task_statuses_tells_finished_from_paused():
    graph = saved(plain(fan, a=nothing, b=lambda state: interrupt("?")))
    graph.invoke({}, THREAD)
    statuses = upstream.read_task_statuses(pending(graph)).values()
    assert sorted((each.finished, [p.value for p in each.pending_interrupts]) for each in statuses) == [
        (False, ["?"]),
        (True, []),
    ]


def test_as_input_makes_an_update_a_runs_input():
    graph = saved(plain(a=nothing))
    graph.update_state(THREAD, {"qty": 1}, as_node=upstream.AS_INPUT)
    assert graph.get_state(THREAD).next == (START,)


def test_send_writes_and_read_reads_them_back():
    def look(configurable):
        configurable[upstream.SEND]([("qty", 2)])
        return configurable[upstream.READ]("qty"), configurable[upstream.READ]("qty", True)

    assert inside(look) == (1, 2)


def test_read_state_is_where_a_tool_node_finds_the_state():
    def peek(runtime: ToolRuntime) -> str:
        """Show the state."""
        return runtime.state

    calls = [{"type": "tool_call", "name": "peek", "args": {}, "id": "1"}]
    look = lambda found: ToolNode([peek]).invoke(calls, {"configurable": found | {upstream.READ_STATE: lambda: "mine"}})  # noqa: E731
    assert inside(look)["messages"][0].text == "mine"


def test_task_id_ends_a_tasks_namespace():
    assert inside(lambda found: found["checkpoint_ns"] == f"a:{found[upstream.TASK_ID]}")


def test_checkpointer_durability_and_runtime_are_handed_down():
    found = inside(dict, durability="sync", context="mine")
    assert isinstance(found[upstream.CHECKPOINTER], InMemorySaver)
    assert (found[upstream.DURABILITY], found[upstream.RUNTIME].context) == ("sync", "mine")


def test_scratchpad_gives_managed_values():
    assert inside(lambda found: RemainingStepsManager.get(found[upstream.SCRATCHPAD])) > 0


def test_stream_takes_a_childs_chunks():
    chunks = []
    stream = upstream.StreamProtocol(chunks.append, {"updates"})
    child = plain(a=writes(qty=1)).compile()
    inside(lambda found: child.invoke({}, {"configurable": found | {upstream.STREAM: stream}}))
    assert [chunk[1:] for chunk in chunks] == [("updates", {"a": {"qty": 1}})]


@pytest.mark.parametrize("key", [upstream.RUN, upstream.TASK])
def test_our_own_keys_stay_out_of_streams_and_metadata(key):
    graph = saved(plain(a=nothing))
    chunks = list(graph.stream({}, {"configurable": {"thread_id": "t", key: "hidden"}}, stream_mode="debug"))
    assert "hidden" not in repr([chunks, graph.get_state(THREAD).metadata])


def test_task_parts_finds_a_tasks_channels_writes_and_path():
    found = []

    def node(state, config):
        parts = upstream.TaskParts(config["configurable"])
        parts.writes.append(("count", 1))
        found.append((parts.channels["qty"].get(), parts.was_sent, upstream.was_triggered(parts.stored_path)))

    graph = plain(a=node).add_conditional_edges(START, lambda state: Send("a", {})).compile()
    assert graph.invoke({"qty": 3})["count"] == 2
    assert sorted(found) == [(3, False, True), (3, True, False)]


@pytest.mark.parametrize(("resuming", "expected"), [(False, 2), (True, 1)])
def test_child_keys_pin_the_namespace_and_say_whether_to_resume(resuming, expected):
    child = plain(a=nothing).compile()

    def look(found):
        config = lambda flag: {"configurable": found | upstream.child_keys(found, resuming=flag)}  # noqa: E731
        child.invoke({"count": 1}, config(False))
        return child.invoke({"count": 1}, config(resuming))["count"]

    assert inside(look) == expected


def test_writes_of_gives_a_commands_pairs():
    assert upstream.writes_of(Command(update={"a": 1})) == upstream.writes_of(Command(update=[("a", 1)])) == [("a", 1)]


def test_control_writer_and_write_routes_follow_goto_and_edges_and_write_no_field():
    node = plain(a=nothing, b=nothing).add_node("c", nothing).compile().nodes["a"]
    assert isinstance(node, upstream.PregelNode)
    assert all(isinstance(writer, upstream.ChannelWrite) for writer in node.writers)
    sent = []
    for writer in (upstream.control_writer(node.writers[0]), node.writers[1]):
        upstream.write_routes(writer, Command(update={"qty": 1}, goto="c"), {upstream.SEND: sent.extend})
    assert sent == [(upstream.TRIGGER + "c", None), (upstream.TRIGGER + "b", None)]


def test_a_pregel_node_is_rebuilt_from_its_attributes_and_runs_its_node_property():
    class Replaced(upstream.PregelNode):
        node = RunnableLambda(lambda state, config: config["configurable"][upstream.SEND]([("qty", 5)]))

    graph = plain(a=nothing).compile()
    graph.nodes["a"] = Replaced(**vars(graph.nodes["a"].copy({})))
    assert graph.invoke({})["qty"] == 5


def test_with_reader_changes_what_a_router_sees():
    seen = []
    graph = plain(a=nothing).add_conditional_edges("a", lambda state: 1 / 0).compile()
    path = RunnableLambda(lambda state: seen.append(state) or [])
    upstream.with_reader(graph.nodes["a"].writers[-1], lambda config: "mine", path)
    graph.invoke({})
    assert seen == ["mine"]


def test_runnable_seq_pipes_and_runnable_callable_injects():
    first = upstream.RunnableCallable(lambda number, config: number + config["configurable"]["n"])
    pipe = upstream.RunnableSeq(first, RunnableLambda(str), trace_policy=None)
    assert pipe.invoke(1, {"configurable": {"n": 2}}) == "3"


def test_default_cache_key_is_the_default_and_a_pickle():
    assert CachePolicy().key_func is upstream.default_cache_key
    assert "value" in repr(pickle.loads(upstream.default_cache_key({"a": "value"})))


def test_ensure_config_merges_configurables():
    merged = upstream.ensure_config({"configurable": {"a": 1}}, {"configurable": {"b": 2}})
    assert merged["configurable"] == {"a": 1, "b": 2}


def test_recast_checkpoint_ns_drops_task_ids_and_counters():
    assert upstream.recast_checkpoint_ns("a:1f|2|b~3c|c:4d") == "a|b~3c|c"


def test_missing_is_the_checkpoint_of_an_empty_channel():
    assert LastValue(int).checkpoint() is upstream.MISSING


def test_delta_snapshot_wraps_a_delta_channels_stored_value():
    class Delta(TypedDict):
        xs: Annotated[list, DeltaChannel(lambda old, new: sum(new, old), snapshot_frequency=1)]

    graph = saved(chain(Delta, kind=StateGraph, a=writes(xs=[1])))
    graph.invoke({}, THREAD)
    stored = graph.checkpointer.get(THREAD)["channel_values"]["xs"]
    assert isinstance(stored, upstream.DeltaSnapshot) and stored.value == [1]


def test_mark_invalid_resume_marks_an_error_as_a_refused_answer():
    upstream.mark_invalid_resume(error := ValueError())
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

        def cache_for(self, cache):
            caches.append(cache)
            return cache

        async def amended(self, mode, snapshot, saved, given, recurse):
            return snapshot.values["qty"], saved.checkpoint["channel_values"]["qty"], given, recurse

    theirs = plain(a=writes(qty=1)).compile(cache=InMemoryCache())
    graph = drive(Mine(**{key: value for key, value in vars(theirs).items() if key not in Mine.NOT_COPIED}))
    graph.invoke({}, THREAD)
    assert graph.get_state(THREAD, subgraphs=True) == (1, 1, saver, True)
    assert caches == [theirs.cache]
    assert set(Mine.NOT_COPIED) <= set(vars(theirs))


@pytest.mark.parametrize(("drops", "expected"), [(False, "a, a"), (True, None)])
def test_drop_replayed_answer_keeps_the_first_answer_from_the_second_question(drops, expected):
    def asks(state, config):
        if drops and config["configurable"].get(upstream.RESUME_MAP):
            upstream.drop_replayed_answer(config["configurable"])
        heard.append(f"{interrupt('one')}, {interrupt('two')}")

    heard, graph = [], saved(plain(a=asks))
    answer = Command(resume={graph.invoke({}, THREAD)["__interrupt__"][0].id: "a"})
    graph.invoke(answer, THREAD)
    graph.invoke(answer, THREAD)
    assert next(iter(heard), None) == expected


def test_save_in_line_saves_on_the_callers_thread():
    class Watched(InMemorySaver):
        def put(self, *args):
            savers.append(threading.current_thread())
            return super().put(*args)

    savers = []
    builder = plain(a=lambda state, config: upstream.save_in_line(upstream.loop_of(config["configurable"])))
    builder.compile(Watched()).invoke({}, THREAD, durability="sync")
    assert [thread is threading.current_thread() for thread in savers] == [False, False, True]


@pytest.mark.parametrize("lets_go", [False, True])
def test_let_go_frees_a_finished_loop_without_the_garbage_collector(lets_go):
    loop = inside(upstream.loop_of)
    if lets_go:
        upstream.let_go(loop)
    with no_garbage_collector():
        alive = weakref.ref(loop)
        del loop
        assert (alive() is None) == lets_go


def test_add_answer_finds_the_answer_to_a_question_from_another_namespace():
    def asks(state, config):
        configurable = config["configurable"] | {"checkpoint_ns": "elsewhere:1"}
        upstream.add_answer(configurable)
        return RunnableLambda(lambda _: {"label": interrupt("one") + interrupt("two")}).invoke(
            None, config | {"configurable": configurable}
        )

    graph = saved(plain(a=asks))
    output = graph.invoke({}, THREAD)
    for answer in "ab":
        output = graph.invoke(Command(resume={output["__interrupt__"][0].id: answer}), THREAD)
    assert output["label"] == "ab"


def test_writes_show_their_fields_to_callbacks_and_their_channels_to_the_loop():
    graph = plain(a=lambda state: {"qty": state["qty"] + 1}).compile()
    direct = graph.copy({"input_channels": ["qty", upstream.TRIGGER + "a"]})
    given = upstream.Writes({"shown": 1}, {"qty": 4, upstream.TRIGGER + "a": None})
    assert direct.invoke(given)["qty"] == 5
    assert {name: given[name] for name in given} == {"shown": 1}
    assert dict(given) == pickle.loads(pickle.dumps(given)) == json.loads(json.dumps(given)) == {"shown": 1}


@pytest.mark.parametrize(
    "touch",
    [lambda: plain(a=nothing).compile().invoke({}), lambda: task(lambda: None)().result()],
)
def test_has_numbered_work_once_a_graph_or_a_task_has_run(touch):
    def look(configurable):
        before = upstream.has_numbered_work(configurable)
        touch()
        return before, upstream.has_numbered_work(configurable), upstream.TaskParts(configurable).node

    assert inside(look) == (False, True, "a")
