"""Engines, tools and live values in hand-built graphs."""

from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from schemakit import (
    Agent,
    Engine,
    Live,
    LLMState,
    SchemaComposer,
    SchemaError,
    Send,
    StateGraph,
    Update,
    UpdateError,
    keyed,
)
from schemakit.testing import ScriptedModel, call
from tests.graph.support import THREAD, State, chain, nothing, saved


class Desk(LLMState, State):
    pass


def note(text: str, state: Desk) -> Update:
    """Take a note."""
    return Update(f"note {len(state.log) + 1} by {sorted(state.engines)}", log=[text])


def echo():
    return ScriptedModel(lambda prompt: " / ".join(message.text for message in prompt))


def test_a_node_calls_an_engine_with_its_prompt(drive):
    async def atalk(state):
        return {"messages": [await state.engines["main"].ainvoke(state)]}

    talk = RunnableLambda(lambda state: {"messages": [state.engines["main"].invoke(state)]}, atalk)
    graph = chain(Desk, talk=talk).compile(engines=[Engine(echo(), system="Be {label}.")])
    assert drive(graph).invoke({"label": "brief", "messages": ["hi"]})["messages"][-1].text == "Be brief. / hi"
    tokens = drive(graph).stream({"label": "brief", "messages": ["hi"]}, stream_mode="messages")
    assert "".join(token.text for token, _ in tokens) == "Be brief. / hi"


def test_the_fields_are_filled_in_nodes_routers_and_sent_tasks_after_a_resume(drive, checkpointer):
    seen = []

    def look(state):
        about = state.tool_metadata["note"]
        seen.append((list(state.engines), [t.name for t in state.tools], dict(state.tool_routes), about.engine))

    def build():
        builder = chain(Desk, ask=lambda state: {"label": interrupt("?")}, look=look).add_node("sent", look)
        builder.add_conditional_edges("look", lambda state: look(state) or Send("sent", state))
        return drive(builder.compile(checkpointer, engines=[Engine(echo(), name="clerk", tools=[note])]))

    build().invoke({}, THREAD)
    build().invoke(Command(resume="go"), THREAD)
    assert seen == [(["clerk"], ["note"], {"note": "function"}, "clerk")] * 3


def test_a_composed_schema_brings_its_engines():
    schema = SchemaComposer("Composed").add_fields_from_engine(Engine(echo(), name="writer")).build()
    graph = chain(schema, a=lambda state: {"messages": [state.engines["writer"].invoke(state)]}).compile()
    assert graph.invoke({"messages": ["hi"]})["messages"][-1].text == "hi"


def test_a_subgraph_has_its_own_engines_and_those_of_its_parent():
    inner = chain(Desk, a=lambda state: {"log": sorted(state.engines)}).compile(engines=[Engine(echo(), name="own")])
    assert chain(Desk, inner=inner).compile(engines=[Engine(echo())]).invoke({})["log"] == ["main", "own"]


def test_a_tool_that_a_node_calls_writes_with_the_node():
    def node(state):
        return {"label": state.tool_instances["note"].invoke({"text": "a"})}

    result = chain(Desk, node=node).compile(engines=[Engine(echo(), tools=[note])]).invoke({})
    assert (result["log"], result["label"]) == (["a"], "note 1 by ['main']")


def test_a_loop_of_an_engine_and_a_tool_node_runs(drive):
    engine = Engine(ScriptedModel([[call("note", text="a"), call("note", text="b")], "done"]), tools=[note])
    builder = chain(Desk, model=lambda state: {"messages": [state.engines["main"].invoke(state)]})
    builder.add_node("tools", lambda state: ToolNode(state.tools).invoke(state)).add_edge("tools", "model")
    result = drive(saved(builder.add_conditional_edges("model", tools_condition), engines=[engine])).invoke(
        {"messages": ["go"]}, THREAD
    )
    assert (sorted(result["log"]), result["messages"][-1].text) == (["a", "b"], "done")


def test_an_agent_is_a_node_that_inherits_the_model_and_counts_its_usage(drive):
    agents = [Agent(Engine(), name="one"), Agent(Engine(), name="two")]
    graph = StateGraph(Desk).add_sequence(agents).add_edge(START, "one").compile(engines=[Engine(echo())])
    result = drive(graph).invoke({"messages": ["hi"]})
    assert [message.type for message in result["messages"]] == ["human", "ai", "ai"]
    assert result["usage"].model_calls == 2


def test_a_keyed_agent_inherits_the_model_and_gives_a_result():
    agent = Agent(Engine(), name="helper")
    graph = saved(chain(Desk, a=lambda s: {"log": [keyed(agent, "k").run(s.label).output]}), engines=[Engine(echo())])
    graph.invoke({"label": "1"}, THREAD)
    result = graph.invoke({"label": "2"}, THREAD)
    assert (result["log"], result["usage"].model_calls) == (["1", "1 / 1 / 2"], 2)


@pytest.mark.parametrize(
    ("builder", "engines", "message"),
    [
        (chain(Desk, a=nothing), [Engine(echo()), Engine(echo())], "two engines"),
        (chain(Desk, a=nothing), [Engine(echo(), system="{lable}")], "lable"),
        (chain(LLMState, a=nothing), [Engine(echo(), tools=[note])], "lacks"),
        (chain(Desk, a=Agent(Engine())), [], "inherits"),
    ],
)
def test_what_cannot_work_is_refused_by_compile(builder, engines, message):
    with pytest.raises(SchemaError, match=message):
        builder.compile(engines=engines)


class Secret(Desk):
    token: Annotated[str, Live]


@pytest.mark.parametrize("door", ["context", "input"])
def test_a_live_value_reaches_nodes_and_children_and_nothing_else(drive, door):
    shown, seen = [], []

    class Tracer(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **more):
            shown.append((inputs, getattr(inputs, "__dict__", None), more))

        def on_chain_end(self, outputs, **more):
            shown.append(outputs)

    look = lambda state: seen.append(state["token"]) or state  # noqa: E731
    builder = chain(Secret, a=look, child=chain(Secret, b=look).compile())
    builder.add_node("sent", lambda arg: seen.append(arg["token"]))
    builder.add_node("jump", lambda s: Command(update={"qty": 1}, goto=Send("sent", {"token": s.token})))
    builder.add_conditional_edges("child", lambda s: [Send("sent", s), Send("sent", {"token": s.token}), "jump"])
    saver, live = InMemorySaver(), {"token": "hunter2"}
    chunks = drive(builder.compile(saver)).stream(
        live if door == "input" else {},
        {**THREAD, "callbacks": [Tracer()]},
        context=live if door == "context" else None,
        stream_mode=["values", "updates", "debug"],
        subgraphs=True,
    )
    assert seen == ["hunter2"] * 5
    assert "hunter2" not in repr([chunks, shown, saver.storage, saver.writes, saver.blobs])


def test_a_live_value_in_a_send_arrives_and_is_not_stored():
    builder = StateGraph(Secret).add_node("sent", lambda arg: {"qty": len(arg["token"])})
    graph = saved(builder.add_conditional_edges(START, lambda state: Send("sent", {"token": state.token})))
    assert graph.invoke({}, THREAD, context={"token": "hunter2"})["qty"] == 7
    assert "hunter2" not in repr(vars(graph.checkpointer))


def test_a_live_field_must_be_supplied_and_cannot_be_written():
    with pytest.raises(UpdateError, match=r"'token'.*context="):
        chain(Secret, a=nothing).compile().invoke({})
    with pytest.raises(UpdateError, match=r"'engines'.*Live"):
        chain(Desk, a=lambda state: {"engines": {}}).compile().invoke({})
