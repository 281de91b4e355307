"""`Send(key=)` and `keyed` give a child one lasting memory for each key."""

import operator
import threading
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langgraph import graph as langgraph
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.types import Command, RetryPolicy, interrupt

from schemakit import (
    Agent,
    Engine,
    MessagesState,
    SchemaError,
    Send,
    StateGraph,
    StateSchema,
    StoredStateError,
    Threads,
    UpdateError,
    keyed,
)
from schemakit.testing import ScriptedModel
from tests.graph.support import THREAD, chain, fan, saved

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


class Lead(MessagesState):
    jobs: list[tuple[str, str]] = []
    """Each a key, and what to say."""
    answers: Annotated[list[str], operator.add] = []


def heard(messages):
    return "+".join(message.text for message in messages if message.type == "human")


def recall(state):
    text = state["messages"][-1].text
    answer = f"={interrupt(text)}" if text.endswith("?") else ""
    return {"messages": [("ai", heard(state["messages"]) + answer)]}


def ours(node=recall, **options):
    return chain(MessagesState, recall=node).compile(**options)


def plain(node=recall, **options):
    return chain(langgraph.MessagesState, kind=langgraph.StateGraph, recall=node).compile(**options)


def model():
    return ScriptedModel(lambda prompt: recall({"messages": prompt})["messages"][0][1])


CHILDREN = {
    "ours": ours,
    "plain": plain,
    "agent": lambda: Agent(Engine(model())),
    "create_agent": lambda: create_agent(model()),
}


@pytest.fixture(params=CHILDREN)
def child(request):
    return CHILDREN[request.param]


@pytest.fixture(params=[ours, plain])
def graph_child(request):
    return request.param


def say(text):
    return {"messages": [("user", text)]}


def sender(node, **options):
    builder = StateGraph(Lead).add_node("worker", node, **options)
    return builder.add_conditional_edges(START, lambda s: [Send("worker", say(text), key=key) for key, text in s.jobs])


def calling(child, key=None):
    def node(arg):
        return {"answers": [keyed(child, key).invoke(arg)["messages"][-1].text]}

    async def anode(arg):
        return {"answers": [(await keyed(child, key).ainvoke(arg))["messages"][-1].text]}

    return RunnableLambda(node, anode)


def ask(child, key, text):
    return keyed(child, key).invoke(say(text))["messages"][-1].text


def replies(result):
    return [message.text for message in result["messages"] if message.type == "ai"] + result["answers"]


def turn(graph, config=THREAD, **jobs):
    """The replies of this turn."""
    return replies(graph.invoke({"jobs": list(jobs.items())}, config))[-len(jobs) :]


def pauses(result):
    return {pause.value: pause.id for pause in result["__interrupt__"]}


def as_node(child):
    return child


@pytest.mark.parametrize(
    ("kind", "reach"), [("ours", as_node), ("plain", calling), ("agent", calling), ("create_agent", as_node)]
)
def test_each_key_has_a_memory_that_lasts_and_forks(drive, checkpointer, kind, reach):
    def build():
        return drive(sender(reach(CHILDREN[kind]())).compile(checkpointer))

    assert turn(build(), a="1", b="2") == ["1", "2"]
    early = build().get_state(THREAD).config
    assert turn(build(), b="3", a="4", c="5") == ["2+3", "1+4", "5"]
    late = build().get_state(THREAD).config
    assert turn(build(), early, a="x", c="y") == ["1+x", "y"]
    assert turn(build(), late, a="z") == ["1+4+z"]
    assert turn(build(), {"configurable": {"thread_id": "other"}}, a="new") == ["new"]


@pytest.mark.parametrize(("graph_child", "durability"), [(ours, "exit"), (plain, "async")])
def test_pauses_are_answered_one_at_a_time_in_any_order(drive, checkpointer, graph_child, durability):
    ran = []

    def build():
        child = graph_child(lambda state: ran.append(state["messages"][-1].text) or recall(state))
        return drive(sender(child).compile(checkpointer))

    turn(build(), a="1")
    asked = pauses(build().invoke({"jobs": [("a", "a?"), ("b", "b?"), ("c", "c")]}, THREAD, durability=durability))
    assert list(pauses(build().invoke(Command(resume={asked["b?"]: "B"}), THREAD, durability=durability))) == ["a?"]
    result = build().invoke(Command(resume={asked["a?"]: "A"}), THREAD, durability=durability)
    assert replies(result) == ["1", "1+a?=A", "b?=B", "c"]
    assert ran.count("c") == 1
    assert list(pauses(build().invoke({"jobs": [("a", "again?")]}, THREAD, durability=durability))) == ["again?"]


def test_every_kind_of_child_can_pause(drive, child):
    graph = drive(saved(sender(child())))
    graph.invoke({"jobs": [("a", "a?")]}, THREAD)
    assert replies(graph.invoke(Command(resume="A"), THREAD)) == ["a?=A"]
    assert turn(graph, a="2") == ["a?+2"]


def test_any_text_is_a_key():
    keys = ["a", "A", "a:b", "a|b", " ", "0", "é\x00", "__start__", "x" * 2000]
    graph = saved(sender(ours()))
    graph.invoke({"jobs": [(key, str(at)) for at, key in enumerate(keys)]}, THREAD)
    assert turn(graph, **dict.fromkeys(keys, "!")) == [f"{at}+!" for at in range(len(keys))]


@pytest.mark.parametrize("key", ["", 0, b"a"])
def test_a_key_is_a_string_that_is_not_empty(key):
    for make in (lambda: Send("worker", {}, key=key), lambda: keyed(ours(), key)):
        with pytest.raises(UpdateError, match="non-empty string"):
            make()


def test_keyed_says_what_it_needs():
    with pytest.raises(SchemaError, match="compiled graph"):
        keyed(chain(MessagesState, recall=recall), "k")
    with pytest.raises(UpdateError, match="inside"):
        keyed(ours(), "k").invoke(say("1"))
    with pytest.raises(UpdateError, match="needs a key"):
        saved(chain(Lead, a=lambda state: ask(ours(), None, "1"))).invoke({}, THREAD)


def test_an_explicit_key_wins(graph_child):
    graph = saved(sender(calling(graph_child(), "mine")))
    assert [turn(graph, a="1"), turn(graph, b="2")] == [["1"], ["1+2"]]


def test_a_keyed_child_can_be_a_node(child):
    graph = saved(sender(keyed(child(), "mine")))
    assert [turn(graph, a="1"), turn(graph, b="2")] == [["1"], ["1+2"]]


def test_without_a_checkpointer_children_start_fresh(drive, child):
    for node in (child(), calling(child())):
        graph = drive(sender(node).compile())
        assert [turn(graph, None, a="1", b="2"), turn(graph, None, a="3")] == [["1", "2"], ["3"]]


def test_two_nodes_under_one_key_never_share():
    child = ours()

    def to_other(state):
        return Send("other", say("o"), key="a")

    graph = saved(sender(child).add_node("other", child).add_conditional_edges(START, to_other))
    turn(graph, a="1")
    assert sorted(replies(graph.invoke({"jobs": [("a", "2")]}, THREAD))[-2:]) == ["1+2", "o+o"]


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (ours(name="one"), ours(name="two")),
        lambda: (ours(), ours(lambda state: recall(state))),
        lambda: (ours(), create_agent(model())),
    ],
)
def test_two_children_under_one_key_never_share(pair):
    def run(saver):
        one, two = pair()
        node = lambda arg: {"answers": [ask(one, None, "1"), ask(two, None, "2")]}  # noqa: E731
        return sender(node).compile(saver).invoke({"jobs": [("k", "")]}, THREAD)["answers"]

    saver = InMemorySaver()
    run(saver)
    assert run(saver) == ["1", "2", "1+1", "2+2"]


def test_children_that_cannot_be_told_apart_are_refused():
    one, two, named, namesake = ours(), ours(), ours(name="b"), ours(name="b")
    for builder in (
        chain(Lead, a=lambda state: ask(one, "k", "1") and None, b=lambda state: ask(two, "k", "2")),
        chain(Lead, a=lambda state: (ask(named, "k", "1"), ask(namesake, "k", "2"))),
        chain(Lead, a=lambda state: ask(named, "k", "1"), b=namesake),
    ):
        with pytest.raises(SchemaError, match="own name"):
            saved(builder).invoke({}, THREAD)


def test_a_named_child_may_be_built_for_each_call():
    graph = saved(chain(Lead, a=lambda state: {"answers": [ask(ours(name="w"), "k", "1")]}))
    graph.invoke({}, THREAD)
    assert graph.invoke({}, THREAD)["answers"] == ["1", "1+1"]


def test_an_unnamed_child_keeps_its_memory_when_it_gains_a_field():
    saver = InMemorySaver()

    class Memory(MessagesState):
        pass

    turn(sender(calling(chain(Memory, recall=recall).compile())).compile(saver), a="1")

    class Memory(MessagesState):
        added: int = 0

    assert turn(sender(calling(chain(Memory, recall=recall).compile())).compile(saver), a="2") == ["1+2"]


def test_keys_nest(drive, checkpointer, graph_child):
    class Team(StateSchema):
        jobs: list[tuple[str, str]] = []
        answers: Annotated[list[str], operator.add] = []

    inner = graph_child(name="inner")
    team = StateGraph(Team).add_node("worker", calling(inner))
    team.add_conditional_edges(START, lambda s: [Send("worker", say(text), key=key) for key, text in s.jobs])
    builder = StateGraph(Lead).add_node("team", team.compile())
    builder.add_conditional_edges(START, lambda s: [Send("team", {"jobs": [("x", t)]}, key=key) for key, t in s.jobs])
    graph = drive(builder.compile(checkpointer))
    turn(graph, a="1", b="2")
    graph.invoke({"jobs": [("b", "3?"), ("a", "4")]}, THREAD)
    assert graph.invoke(Command(resume="!"), THREAD)["answers"] == ["1", "2", "2+3?=!", "1+4"]
    assert heard(graph.get_state(THREAD, child=["team", inner], key=["b", "x"]).values["messages"]) == "2+3?"


def test_one_key_twice_in_a_step_is_refused_before_either_runs(drive, checkpointer):
    ran = []
    graph = drive(sender(ours(lambda state: ran.append(1) or recall(state))).compile(checkpointer))
    with pytest.raises(UpdateError, match="'a' twice"):
        graph.invoke({"jobs": [("a", "1"), ("b", "2"), ("a", "3")]}, THREAD)
    assert not ran
    assert turn(graph, a="4") == ["4"]


def test_one_key_sent_by_two_nodes_is_refused_before_either_runs():
    ran = []
    send = lambda state: Command(goto=Send("worker", say("1"), key="k"))  # noqa: E731
    graph = saved(fan(Lead, a=send, b=send).add_node("worker", ours(ran.append)))
    with pytest.raises(UpdateError, match="'k' twice"):
        graph.invoke({}, THREAD)
    assert not ran


@pytest.mark.parametrize("pause", [False, True])
def test_two_nodes_may_not_call_one_memory_in_one_step(pause):
    child = ours()

    def late(state):
        return {"answers": [ask(child, "k", interrupt("?") if pause else "2")]}

    graph = saved(fan(Lead, a=lambda state: {"answers": [ask(child, "k", "1")]}, b=late))
    with pytest.raises(UpdateError, match="one step"):
        graph.invoke({}, THREAD)
        graph.invoke(Command(resume="2"), THREAD)
    assert len(graph.get_state(THREAD).values["answers"]) < 2


def test_calls_one_after_another_continue_and_are_not_repeated_by_a_resume(checkpointer, graph_child):
    child = graph_child()

    def node(state):
        return {"answers": [ask(child, "k", "1"), ask(child, "k", interrupt("next")), ask(child, "k", "3?")]}

    graph = chain(Lead, node=node).compile(checkpointer)
    graph.invoke({}, THREAD)
    assert list(pauses(graph.invoke(Command(resume="2"), THREAD))) == ["3?"]
    assert graph.invoke(Command(resume="!"), THREAD)["answers"] == ["1", "1+2", "1+2+3?=!"]


def test_a_resume_does_not_depend_on_the_order_in_which_children_start(graph_child):
    child, order = graph_child(), ["a", "b"]

    def node(state):
        return {"answers": sorted(ask(child, key, "b?" if key == "b" else key) for key in order)}

    graph = saved(chain(Lead, node=node))
    graph.invoke({}, THREAD)
    order.reverse()
    assert graph.invoke(Command(resume="!"), THREAD)["answers"] == ["a", "b?=!"]


def failing_once(on):
    failed = threading.Event()

    def node(state):
        if state["messages"][-1].text == on and not failed.is_set():
            failed.set()
            raise ConnectionError("down")
        return recall(state)

    return node


@pytest.mark.parametrize(("graph_child", "reach"), [(ours, calling), (plain, as_node)])
def test_a_child_that_is_retried_or_resumed_takes_its_input_once(drive, checkpointer, graph_child, reach):
    graph = drive(sender(reach(graph_child(failing_once("2"))), retry_policy=AT_ONCE).compile(checkpointer))
    assert [turn(graph, a=text) for text in "12"] == [["1"], ["1+2"]]
    graph = drive(sender(reach(graph_child(failing_once("3")))).compile(checkpointer))
    with pytest.raises(ConnectionError):
        turn(graph, a="3")
    assert replies(graph.invoke(None, THREAD))[-1] == "1+2+3"


def test_a_child_that_finished_is_not_run_again_by_its_callers_retry(graph_child):
    ran, failures = [], [ConnectionError()]
    child = graph_child(lambda state: ran.append(1) or recall(state))

    def node(arg):
        answer = ask(child, None, "1")
        if failures:
            raise failures.pop()
        return {"answers": [answer]}

    assert turn(saved(sender(node, retry_policy=AT_ONCE)), a="") == ["1"]
    assert len(ran) == 1


def test_a_child_whose_failure_is_caught_remembers_what_it_had_stored(graph_child):
    child = graph_child(failing_once("2"))

    def node(arg):
        try:
            return calling(child).invoke(arg)
        except ConnectionError:
            return {"answers": ["failed"]}

    graph = saved(sender(node))
    assert [turn(graph, a=text)[0] for text in "123"] == ["1", "failed", "1+2+3"]


@pytest.mark.parametrize(("graph_child", "reach"), [(ours, calling), (plain, as_node)])
def test_a_child_that_leaves_by_a_command_keeps_its_memory(drive, checkpointer, graph_child, reach):
    def leave(state):
        return Command(graph=Command.PARENT, update={"answers": [heard(state["messages"])]}, goto="after")

    builder = sender(reach(graph_child(leave))).add_node("after", lambda state: {"answers": ["after"]})
    graph = drive(builder.compile(checkpointer))
    turn(graph, a="1", b="2")
    assert graph.invoke({"jobs": [("a", "3")]}, THREAD)["answers"] == ["1", "2", "after", "1+3", "after"]


def test_a_memory_is_read_as_of_any_checkpoint_and_goes_with_its_thread(drive, child):
    saver, called = InMemorySaver(), child()
    for node, name in ((called, "worker"), (calling(called), called)):
        graph = drive(sender(node).compile(saver))
        turn(graph, a="1", b="2")
        early = graph.get_state(THREAD).config
        turn(graph, a="3")
        assert heard(graph.get_state(THREAD, child=name, key="a").values["messages"]) == "1+3"
        assert heard(graph.get_state(early, child=name, key="a").values["messages"]) == "1"
        saver.delete_thread("t")
        assert not list(saver.list(None))
        with pytest.raises(StoredStateError, match="no memory"):
            graph.get_state(THREAD, child=name, key="a")


def test_reading_a_memory_says_what_is_wrong():
    graph = saved(sender(ours()))
    with pytest.raises(StoredStateError, match="Did you mean 'worker'"):
        graph.get_state(THREAD, child="wroker", key="a")
    with pytest.raises(UpdateError, match="child="):
        graph.get_state(THREAD, key="a")


def test_a_paused_child_is_shown_in_its_task_and_can_be_edited(drive, checkpointer, graph_child):
    graph = drive(sender(graph_child()).compile(checkpointer))
    turn(graph, a="1")
    graph.invoke({"jobs": [("a", "a?"), ("b", "b?")]}, THREAD)
    tasks = graph.get_state(THREAD, subgraphs=True).tasks
    assert [(heard(t.state.values["messages"]), t.state.next) for t in tasks] == [
        ("1+a?", ("recall",)),
        ("b?", ("recall",)),
    ]
    assert graph.get_state(graph.get_state(THREAD).tasks[1].state).values == tasks[1].state.values
    graph.update_state(tasks[0].state.config, say("edited"), as_node=START)
    assert replies(graph.invoke(Command(resume={tasks[1].interrupts[0].id: "B"}), THREAD))[1:] == [
        "1+a?+edited",
        "b?=B",
    ]


def test_a_paused_child_that_a_node_calls_is_shown_in_its_task(graph_child):
    child = graph_child()
    graph = saved(sender(lambda arg: keyed(child).invoke(arg)))
    graph.invoke({"jobs": [("a", "a?")]}, THREAD)
    assert heard(graph.get_state(THREAD, subgraphs=True).tasks[0].state.values["messages"]) == "a?"


def test_an_edit_that_no_call_would_see_is_refused():
    graph = saved(sender(ours()))
    graph.invoke({}, THREAD)
    before = graph.get_state(THREAD).config
    turn(graph, a="1")
    memory = graph.get_state(THREAD, child="worker", key="a").config
    graph.invoke({"jobs": []}, before)
    with pytest.raises(UpdateError, match="no call would see"):
        graph.update_state(memory, say("edited"))


@pytest.mark.parametrize(("graph_child", "reach"), [(ours, calling), (plain, as_node)])
def test_an_idle_memory_is_edited_by_key_or_by_its_config(drive, checkpointer, graph_child, reach):
    child = graph_child()
    graph, name = drive(sender(reach(child)).compile(checkpointer)), child if reach is calling else "worker"
    turn(graph, a="1", b="2")
    early = graph.get_state(THREAD).config
    assert graph.update_state(THREAD, say("x"), child=name, key="a") == graph.get_state(THREAD).config
    graph.update_state(graph.update_state(graph.get_state(THREAD, child=name, key="a").config, say("y")), say("z"))
    assert turn(graph, a="3", b="4") == ["1+x+y+z+3", "2+4"]
    assert heard(graph.get_state(early, child=name, key="a").values["messages"]) == "1"
    with pytest.raises(StoredStateError, match="no memory"):
        graph.update_state(THREAD, say("x"), child=name, key="c")


def test_a_refused_edit_leaves_the_memory_as_it_was():
    graph = saved(sender(ours()))
    turn(graph, a="1")
    with pytest.raises(UpdateError, match="messages"):
        graph.update_state(THREAD, {"messages": [3.5]}, child="worker", key="a")
    assert turn(graph, a="2") == ["1+2"]


def test_an_edit_keeps_the_parents_pauses_and_finished_tasks(checkpointer):
    ran = []
    graph = sender(ours(lambda state: ran.append(state["messages"][-1].text) or recall(state))).compile(checkpointer)
    turn(graph, idle="1", done="2", paused="3")
    asked = pauses(graph.invoke({"jobs": [("done", "4"), ("paused", "p?"), ("new", "n?")]}, THREAD))
    for key, text in [("idle", "x"), ("done", "y"), ("done", "z")]:
        graph.update_state(THREAD, say(text), child="worker", key=key)
    graph.update_state(THREAD, say("e"), START, child="worker", key="paused")
    assert replies(graph.invoke(Command(resume={asked["n?"]: "N"}), THREAD))[-3:] == ["2+4", "3+p?+e", "n?=N"]
    assert ran.count("4") == 1
    assert turn(graph, idle="5", done="6", paused="7") == ["1+x+5", "2+4+y+z+6", "3+p?+e+7"]


def test_a_memory_inside_a_memory_is_edited(checkpointer):
    builder = StateGraph(Lead).add_node("team", sender(ours()).compile())
    builder.add_conditional_edges(START, lambda s: [Send("team", {"jobs": [("x", t)]}, key=key) for key, t in s.jobs])
    graph, path = builder.compile(checkpointer), {"child": ["team", "worker"], "key": ["a", "x"]}
    turn(graph, a="1")
    graph.update_state(THREAD, say("2"), **path)
    graph.update_state(graph.get_state(THREAD, **path).config, say("3"))
    assert turn(graph, a="4") == ["1+2+3+4"]


def invoking(child, config=None):
    def node(arg):
        return {"answers": [child.invoke(arg, config)["messages"][-1].text]}

    async def anode(arg):
        *_, last = [chunk async for chunk in child.astream(arg, config, stream_mode="values")]
        return {"answers": [last["messages"][-1].text]}

    return RunnableLambda(node, anode)


@pytest.mark.parametrize("kind", ["ours", "agent"])
def test_a_graph_that_a_keyed_task_invokes_has_the_memory_that_keyed_gives(drive, kind):
    saver, child = InMemorySaver(), CHILDREN[kind]()
    graph = drive(sender(invoking(getattr(child, "graph", child))).compile(saver))
    assert turn(graph, a="1", b="2") == ["1", "2"]
    graph.invoke({"jobs": [("a", "a?")]}, THREAD)
    assert replies(graph.invoke(Command(resume="A"), THREAD))[-1] == "1+a?=A"
    assert turn(sender(calling(child)).compile(saver), a="3", b="4") == ["1+a?+3", "2+4"]


def test_a_graph_with_no_checkpointer_a_thread_of_its_own_or_further_down_takes_no_key():
    inner = ours()
    outer = ours(lambda state: {"messages": inner.invoke(say(state["messages"][-1].text))["messages"][-1:]})
    for node in (invoking(ours(checkpointer=False)), invoking(ours(), THREAD), invoking(outer)):
        graph = saved(sender(node))
        assert [turn(graph, a="1"), turn(graph, a="2")] == [["1"], ["2"]]


def growing(*extra):
    return chain(MessagesState, recall=recall, **dict.fromkeys(extra, lambda state: None)).compile()


def test_an_unnamed_child_keeps_its_memory_when_it_gains_nodes():
    saver = InMemorySaver()
    for text, extra, expected in [("1", "", "1"), ("2", "xy", "1+2"), ("3", "xyz", "1+2+3")]:
        child = growing(*extra)
        graph = sender(calling(child)).compile(saver)
        assert turn(graph, a=text) == [expected]
        assert heard(graph.get_state(THREAD, child=child, key="a").values["messages"]) == expected


def test_a_larger_child_does_not_take_the_memory_of_one_that_is_in_use():
    def build(children):
        def node(arg):
            return {"answers": [ask(children[arg["messages"][0][1]], None, arg["messages"][0][1])]}

        return sender(node).compile(saver)

    saver = InMemorySaver()
    turn(build({"s": growing()}), a="s")
    graph = build({"s": growing(), "l": growing("x")})
    assert [turn(graph, a=text)[0] for text in "lsl"] == ["l", "s+s", "l+l"]
    graph = build({"s": growing("y"), "l": growing("x", "z")})
    assert [turn(graph, a=text)[0] for text in "ls"] == ["l+l+l", "s+s+s"]


def test_an_unnamed_child_that_cannot_find_its_memory_says_how_to_get_it_back():
    saver = InMemorySaver()
    turn(sender(calling(growing("x"))).compile(saver), a="1")
    with pytest.warns(RuntimeWarning, match="starts afresh") as caught:
        assert turn(sender(calling(growing("renamed"))).compile(saver), a="2") == ["2"]
    name = str(caught[0].message).split("name='")[1].partition("'")[0]
    assert turn(sender(calling(ours(name=name))).compile(saver), a="3") == ["1+3"]


def test_streams_show_the_argument_of_a_keyed_send_and_no_pointer():
    graph = saved(sender(calling(ours())))
    chunks = list(graph.stream({"jobs": [("a", "1")]}, THREAD, stream_mode=["tasks", "values", "updates"]))
    assert [data["input"] for _, data in chunks if "input" in data] == [say("1")]
    assert "$memory" not in repr(chunks)


def test_storage_is_linear_in_the_turns_of_one_key():
    class Quiet(StateSchema):
        jobs: list[tuple[str, str]] = []

    saver = InMemorySaver()
    builder = StateGraph(Quiet).add_node("worker", ours(lambda state: {"messages": [("ai", "y" * 1000)]}))
    builder.add_conditional_edges(START, lambda state: Send("worker", say("x"), key="k"))
    graph = builder.compile(Threads(saver))
    sizes = []
    for _ in range(50):
        graph.invoke({}, THREAD)
        sizes.append(sum(len(blob) for _, blob in saver.blobs.values()))
    assert sizes[49] < 3 * sizes[24]
