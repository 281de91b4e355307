from typing import Annotated

import pytest
from langgraph.graph import END, START

from schemakit import Agent, Engine, Key, LLMState, MessagesState, Progress, StateGraph, StateSchema, Update
from schemakit.plugins import Approval, BatchCalls, Budget, Guard, Keys, LoopGuard, StallGuard
from schemakit.reducers import union
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, noise, on, sql


def stored(path):
    sizes = ("total(length(checkpoint) + length(metadata)) FROM checkpoints", "total(length(value)) FROM writes")
    return sum(sql(path, f"SELECT {size}")[0][0] for size in sizes)


def growth(path, half):
    """How much more room the second half of a thread takes than the first. It is 3 if growth is quadratic."""
    half(0)
    first = stored(path)
    half(1)
    return (stored(path) - first) / first


class Reading(LLMState):
    pages: Annotated[set[int], union, Progress] = set()


def read(page: int) -> Update:
    """Read a page."""
    return Update(noise(page), pages={page})


def test_200_turns_of_1_kb_take_at_most_1_2_mb_with_plugins_on(tmp_path):
    model = ScriptedModel([*(call("read", page=page) for page in range(200)), "done"])
    plugins = [StallGuard(), LoopGuard(), Budget(calls=999), Approval(["ask"]), BatchCalls(), Guard(["ask"])]
    engine = Engine(model, tools=[read, ask])
    with Agent(engine, state=Reading, plugins=plugins, checkpointer=tmp_path / "t.db", max_steps=201) as agent:
        assert len(agent.run("Read the book", thread="t").state.pages) == 200
    assert 200_000 < (tmp_path / "t.db").stat().st_size <= 1_200_000


def test_storage_stays_linear_over_50_turns_of_one_key(tmp_path):
    class Book(Reading):
        title: Annotated[str, Key]

    reader = agent_with(call("read", page=1), tools=[read], name="reader", state=Book)
    options = {"subagents": [reader], "plugins": [Keys()], "checkpointer": tmp_path / "t.db"}
    with agent_with(call("reader", task="Read on", title="Emma"), **options) as lead:
        assert growth(tmp_path / "t.db", lambda _: [lead.run("go", thread="t") for _ in range(25)]) < 1.6
        assert len(lead.get_state("t", child="reader", key="Emma").messages) == 200


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_a_node_that_returns_whole_values_stores_only_what_it_added(tmp_path, durability):
    class Draft(StateSchema):
        text: str = ""
        lines: list[str] = []
        index: dict[str, str] = {}

    def write(state):
        line = noise(len(state.lines))
        return {"text": state.text + line, "lines": [line, *state.lines], "index": state.index | {line[:9]: line}}

    builder = StateGraph(Draft).add_node(write).add_edge(START, "write")
    graph = builder.add_conditional_edges("write", lambda s: "write" if len(s.lines) % 25 else END).compile(
        tmp_path / "t.db"
    )
    assert growth(tmp_path / "t.db", lambda _: graph.invoke({}, on("t"), durability=durability)) < 1.2


def test_a_subgraph_does_not_store_the_conversation_again(tmp_path):
    inner = StateGraph(MessagesState).add_node("answer", lambda s: {"messages": [("ai", noise(len(s.messages)))]})
    outer = StateGraph(MessagesState).add_node("inner", inner.add_edge(START, "answer").compile())
    graph = outer.add_edge(START, "inner").compile(tmp_path / "t.db")
    assert growth(tmp_path / "t.db", lambda _: [graph.invoke({"messages": "hi"}, on("t")) for _ in range(10)]) < 1.3


def test_bytes_that_grow_and_a_dict_whose_keys_move_store_only_what_is_new(tmp_path):
    class Call(StateSchema):
        audio: bytes = b""
        recent: dict[int, str] = {}

    def listen(state):
        heard = state.recent | {len(state.recent): noise(len(state.recent))}
        oldest = next(iter(heard))
        heard[oldest] = heard.pop(oldest)
        return {"audio": state.audio + heard[oldest].encode(), "recent": heard}

    builder = StateGraph(Call).add_node(listen).add_edge(START, "listen")
    builder.add_conditional_edges("listen", lambda state: "listen" if len(state.recent) % 25 else END)
    graph = builder.compile(tmp_path / "t.db")
    assert growth(tmp_path / "t.db", lambda _: graph.invoke({}, on("t"))) < 1.2
    assert graph.get_state(on("t")).values == builder.compile().invoke(builder.compile().invoke({}))
