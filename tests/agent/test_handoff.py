"""Teams in which the agent that has the conversation keeps it."""

from itertools import groupby
from typing import Annotated, TypedDict

import pytest
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
)
from langchain.agents.middleware.types import AgentState, PrivateStateAttr
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langgraph.graph import START
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import BaseModel

from schemakit import (
    Agent,
    Engine,
    Inherit,
    Key,
    Live,
    LLMState,
    MessagesState,
    MultiAgent,
    PlanAgent,
    SchemaError,
    Shared,
    StateGraph,
    StoredStateError,
    Update,
    UpdateError,
    migration,
)
from schemakit.events import Custom, StateChange, Token, ToolCall, ToolResult
from schemakit.plugins import Approval, Budget, Guard, Keys, LoopGuard, WrapUp
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call, check_agent
from tests.agent.support import ask, briefs, echo, in_another_process, results, scripted, texts

APPROVE = {"type": "approve"}


def to(name):
    return call(f"transfer_to_{name}")


def team_of(*agents, **options):
    return MultiAgent(agents, mode="handoff", **options)


def desk(front, billing, *tools, **options):
    """Two agents with these scripts. Both have the tools."""
    return team_of(scripted(front, *tools, name="front"), scripted(billing, *tools, name="billing"), **options)


def model_of(team, name):
    return next(agent for agent in team.children if agent.name == name).engine.model


def always(reply):
    return lambda prompt: reply


def test_one_transcript_has_every_call_and_says_who_spoke(run):
    front = scripted([to("billing")], name="agent", system="Route.")
    billing = scripted([call("echo", text="paid"), "It is paid."], echo, name="billing", system="Bill.")
    result = run(team_of(front, billing), "Is it paid?")
    assert [(m.type, m.name, m.text) for m in result.state.messages] == [
        ("human", None, "Is it paid?"),
        ("ai", "agent", ""),
        ("tool", "transfer_to_billing", "Transferred to billing."),
        ("ai", "billing", ""),
        ("tool", "echo", "paid"),
        ("ai", "billing", "It is paid."),
    ]
    assert (result.output, result.state.active_agent, result.usage.model_calls) == ("It is paid.", "billing", 3)
    assert texts(billing.engine.model.prompts[0]) == ["Bill.", "Is it paid?", "", "Transferred to billing."]
    assert front.engine.model.offered == [["transfer_to_billing"]]
    assert billing.engine.model.offered[0] == ["echo", "transfer_to_agent"]


def test_the_transcript_is_that_of_langgraph_swarm():
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph_swarm import create_handoff_tool, create_swarm

    def scripts():
        return {"front": [to("billing"), "Bye."], "billing": [call("echo", text="x"), "Done.", to("front")]}

    theirs = [
        create_agent(ScriptedModel(script), [echo, create_handoff_tool(agent_name=other)], name=name)
        for (name, script), other in zip(scripts().items(), ["billing", "front"], strict=True)
    ]
    swarm = create_swarm(theirs, default_active_agent="front").compile(InMemorySaver())
    ours, config = desk(*scripts().values(), echo, checkpointer=":memory:").graph, {"configurable": {"thread_id": "t"}}
    for text in ("one", "two"):
        one, other = (graph.invoke({"messages": [text]}, config) for graph in (swarm, ours))
        assert [(m.type, m.name) for m in one["messages"]] == [(m.type, m.name) for m in other["messages"]]
        assert one["active_agent"] == other["active_agent"]


def later_turn(database):
    with desk([], [briefs], checkpointer=database) as team:
        return team.run("two", thread="t").output


def test_the_agent_keeps_the_conversation_in_another_process(database):
    with desk([to("billing")], ["Hello."], checkpointer=database) as team:
        team.run("one", thread="t")
    assert in_another_process(later_turn, database) == "one+two"


def test_an_input_or_an_edit_chooses_the_agent(drive):
    team = drive(desk(["front"], ["billing"]))
    assert team.run({"messages": "hi", "active_agent": "billing"}, thread="t").output == "billing"
    with pytest.raises(UpdateError, match=r"no agent 'frnt'. Did you mean 'front'"):
        team.update_state("t", {"active_agent": "frnt"})
    with pytest.raises(UpdateError, match="no agent 'nobody'"):
        team.run({"messages": "hi", "active_agent": "nobody"}, thread="t")
    team.update_state("t", {"active_agent": "front"})
    assert team.run("hi", thread="t").output == "front"


def test_a_tool_of_your_own_transfers():
    def escalate() -> Update:
        return Update("Escalated.", active_agent="billing")

    assert desk([call("escalate")], ["Here."], escalate).run("hi").output == "Here."


def test_the_first_agent_takes_over_from_one_that_is_gone(database, caplog):
    with desk([to("billing")], ["Hello."], checkpointer=database) as team:
        team.run("one", thread="t")
    with team_of(scripted([briefs], name="front"), checkpointer=database) as team:
        assert team.get_state("t").active_agent == "billing"
        result = team.run("two", thread="t")
    assert (result.output, result.state.active_agent, len(result.state.messages)) == ("one+two", "front", 6)
    assert "no agent 'billing' any more" in caplog.text


def test_a_pause_waits_for_an_agent_that_is_gone(database):
    with desk(
        [to("billing")], [call("ask", question="ok"), lambda prompt: prompt[-1].text], ask, checkpointer=database
    ) as team:
        (pause,) = team.run("one", thread="t").pending
        with pytest.raises(StoredStateError, match="paused in 'billing', which 'team' no longer has"):
            team.with_options(agents=team.children[:1]).resume("t", {pause.id: "no"})
        assert team.resume("t", {pause.id: "yes"}).output == "ok=yes"


def test_calls_beside_a_transfer_are_answered_first(drive):
    front = scripted([[to("billing"), call("ask", question="id"), call("echo", text="a")]], ask, echo, name="front")
    billing = scripted(["Done."], name="billing")
    team = drive(team_of(front, billing))
    (pause,) = team.run("hi", thread="t").pending
    assert (pause.path, team.pending("t"), billing.engine.model.prompts) == (("team", "front"), [pause], [])
    assert team.resume("t", {pause.id: 7}).output == "Done."
    assert texts(billing.engine.model.prompts[0][2:]) == ["Transferred to billing.", "id=7", "a"]


def test_the_first_of_two_transfers_is_made(run):
    agents = [scripted([[to("b"), to("c"), to("b")]], name="a"), scripted(["B"], name="b"), scripted([], name="c")]
    result = run(team_of(*agents), "hi")
    assert [(m.status, "only the first transfer" in m.text) for m in results(result.state)] == [
        ("success", False),
        *[("error", True)] * 2,
    ]
    assert result.output == "B"


class Receipt(BaseModel):
    amount: int


def test_each_agent_has_its_own_output_and_tools_of_the_same_name(database):
    def look(order: int) -> str:
        return f"order {order}"

    look.__name__ = "echo"
    front = scripted([call("echo", text="a"), to("billing"), "Bye."], echo, name="front")
    script = [call("echo", order=1), "prose", [call("Receipt", amount=3), to("front")]]
    with team_of(front, scripted(script, look, name="billing", output_schema=Receipt), checkpointer=database) as team:
        result = team.run("hi", thread="t")
        assert result.output == team.get_state("t").final_output == Receipt(amount=3)
        assert texts(results(result.state))[:3] == ["a", "Transferred to billing.", "order 1"]
        assert team.run("thanks", thread="t").output == "Bye."


def test_handoffs_limit_the_transfers():
    agents = [scripted([to("c"), to("b")], name="a"), scripted(["B"], name="b"), scripted([], name="c")]
    result = team_of(*agents, handoffs={"a": ["b"]}).run("hi")
    assert [agent.engine.model.offered[0] for agent in agents[:2]] == [["transfer_to_b"], []]
    assert ([m.status for m in results(result.state)], result.output) == (["error", "success"], "B")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"handoffs": {"front": ["biling"]}}, "has 'biling'.*Did you mean 'billing'"),
        ({"handoffs": {"frnt": ["billing"]}}, "has 'frnt'.*Did you mean 'front'"),
        ({"handoffs": {"front": "billing"}}, r"Write 'front': \['billing'\]"),
        ({"handoffs": {"front": [scripted([], name="billing")]}}, "Did you mean 'billing'"),
        ({"handoffs": {"front": ["front"]}}, "to itself"),
        ({"handoffs": ["billing"]}, "takes a dict, not a list"),
        ({"handoffs": {}, "mode": "parallel"}, "Did you mean mode='handoff'"),
        ({"plugins": [Approval(["ehco"])]}, "Did you mean 'echo'"),
        ({"agents": [MultiAgent([scripted([])], name="inner")]}, "'inner' is a team.*subagents="),
        ({"agents": [scripted([], plugins=[LoopGuard()])], "plugins": [LoopGuard()]}, "also has the plugins of 'team'"),
        ({"agents": [scripted([], store=InMemoryStore())], "store": InMemoryStore()}, "share one store"),
        ({"agents": [scripted([], name=n, subagents=[scripted([], name="x")]) for n in "ab"]}, "named 'x'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SchemaError, match=message):
        desk([], [], echo).with_options(**options)


def test_agents_cannot_pass_the_user_back_and_forth_forever(drive):
    def passing(other):
        return lambda prompt: "Here." if prompt[-1].text == "stop" else to(other)

    team = drive(desk(passing("billing"), passing("front")))
    result = team.run("hi", thread="t")
    assert (result.stop_reason, result.usage.model_calls, len(results(result.state))) == ("max_steps", 50, 50)
    assert team.run("stop", thread="t").output == "Here."


def test_the_teams_loop_guard_and_wrap_up_end_it_sooner():
    def passing(other):
        return lambda prompt: "Sorry." if prompt[-1].type == "human" and len(prompt) > 1 else to(other)

    result = desk(passing("billing"), passing("front"), plugins=[LoopGuard(1, 0), WrapUp()]).run("hi")
    assert (result.stop_reason, result.output, result.usage.model_calls) == ("degenerate_loop", "Sorry.", 4)


@pytest.mark.parametrize(
    ("options", "reason"), [({"plugins": [Budget(calls=3)]}, "budget_exhausted"), ({"max_steps": 3}, "max_steps")]
)
def test_a_members_limit_counts_its_own_calls_over_the_whole_run(drive, options, reason):
    work = call("echo", text="x")
    front = scripted(
        [work, work, work, to("billing"), call("ask", question="?"), to("billing")], echo, ask, name="front"
    )
    billing = scripted([work, to("front"), work, "Next turn."], echo, name="billing", **options)
    team = drive(team_of(front, billing))
    (pause,) = team.run("hi", thread="t").pending
    result = team.resume("t", {pause.id: "!"})
    assert (result.stop_reason, result.usage.model_calls) == (reason, 9)
    assert team.run("more", thread="t").output == "Next turn."


def test_the_teams_budget_counts_everyone(run):
    result = run(desk(always(to("billing")), always(to("front")), plugins=[Budget(calls=3)]), "hi")
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 3)


def test_the_teams_guard_holds_for_all_and_a_members_for_itself():
    front = scripted([[call("echo", text="a"), call("ask", question="?")], to("billing")], echo, ask, name="front")
    billing = scripted([[call("echo", text="b"), to("front")], "Done."], echo, ask, name="billing")
    guarded = front.with_options(plugins=[Guard(deny=["echo"])])
    result = team_of(guarded, billing, plugins=[Guard(deny=["ask", "transfer_to_front"])]).run("hi")
    assert [m.status for m in results(result.state)] == ["error", "error", "success", "success", "error"]
    assert billing.engine.model.offered[0] == ["echo"]


@pytest.mark.parametrize("owner", ["team", "member"])
def test_an_approval_applies(drive, owner):
    plugins = {owner: [Approval(["echo"])]}
    billing = scripted(after_billing, echo, name="billing", plugins=plugins.get("member", []))
    team = drive(team_of(scripted([to("billing")], name="front"), billing, plugins=plugins.get("team", [])))
    paused = team.run("hi", thread="t")
    (pause,) = paused.pending
    assert (pause.agent, pause.tool, paused.state.pending_tool_calls[0]["name"]) == ("billing", "echo", "echo")
    with pytest.raises(UpdateError, match="is invalid"):
        team.resume("t", {pause.id: {"type": "edit", "args": {}}})
    reply = paused.state.messages[-1].model_copy(deep=True)
    reply.tool_calls[0]["args"] = {"text": "other"}
    with pytest.raises(UpdateError, match="put up for approval"):
        team.update_state("t", {"messages": [reply]})
    assert team.resume("t", {pause.id: APPROVE}).output == "refunded"


def after_billing(prompt):
    return prompt[-1].text if prompt[-1].name == "echo" else call("echo", text="refunded")


def test_a_rejected_transfer_is_not_made():
    team = desk([to("billing"), "Still me."], [], plugins=[Approval(["transfer_to_billing"])])
    (pause,) = team.run("hi", thread="t").pending
    result = team.resume("t", {pause.id: {"type": "reject"}})
    assert (result.output, result.state.active_agent) == ("Still me.", "front")


def test_a_paused_call_is_finished_by_its_own_agent_though_another_was_chosen():
    team = team_of(scripted([call("ask", question="id")], ask, name="front"), scripted(["Mine."], name="billing"))
    (pause,) = team.run("hi", thread="t").pending
    team.update_state("t", {"active_agent": "billing"})
    result = team.resume("t", {pause.id: 7})
    assert (texts(results(result.state)), result.output) == (["id=7"], "Mine.")


def test_resume_after_a_providers_error_asks_the_same_agent(drive):
    team = drive(desk([to("billing")], [ConnectionError("503"), "Fine."]))
    with pytest.raises(ConnectionError):
        team.run("hi", thread="t")
    assert team.resume("t").output == "Fine."


def test_events_say_which_agent_speaks(drive):
    def note(runtime: ToolRuntime) -> str:
        runtime.stream_writer("noted")
        return "ok"

    team = desk([[call("note"), to("billing")]], [call("note"), "Paid."], note)
    *events, result = drive(team).stream("hi", config={"max_concurrency": 1})
    assert [(type(event), event.path[1]) for event in events] == [
        *((kind, "front") for kind in (ToolCall, ToolCall, Custom, ToolResult, ToolResult, StateChange)),
        *((kind, "billing") for kind in (ToolCall, Custom, ToolResult, Token)),
    ]
    assert events[5].update == {"active_agent": "billing"}
    assert events[-1].message_id == result.state.messages[-1].id


def test_the_graph_streams_messages_under_the_speakers_name():
    chunks = desk([to("billing")], ["Paid."]).graph.stream({"messages": ["hi"]}, stream_mode="messages")
    assert {about["lc_agent_name"] for message, about in chunks if message.text == "Paid."} == {"billing"}


def test_a_fork_goes_to_the_agent_that_had_the_conversation_then():
    team = desk(["one", to("billing"), "again"], ["two"])
    team.run("1", thread="t")
    point = team.history("t")[0]
    team.run("2", thread="t")
    assert [name for name, _ in groupby(s.state.active_agent for s in team.history("t"))] == ["billing", "front"]
    assert team.run("3", thread="t", checkpoint=point.checkpoint).output == "again"


def test_one_summary_serves_all_members():
    summariser = ScriptedModel(always("THE GIST"))
    middleware = SummarizationMiddleware(summariser, trigger=("messages", 6), keep=("messages", 2))
    team = desk(["a", "b", to("billing")], ["c"], plugins=[middleware])
    for text in ("first", "second", "third"):
        result = team.run(text, thread="t")
    seen = texts(model_of(team, "billing").prompts[0])
    assert "THE GIST" in seen[0] and "first" not in seen and len(summariser.prompts) == 1
    assert texts(result.state.messages) == [*seen, "c"]


def test_the_teams_middleware_spans_the_run_and_a_members_its_part():
    log = []

    def logging(name):
        hooks = {
            h: lambda self, state, runtime, h=h: log.append(f"{name} {h}") for h in ("before_agent", "after_agent")
        }
        return type(name, (AgentMiddleware,), hooks)()

    front = scripted([to("billing")], name="front", plugins=[logging("front")])
    billing = scripted(["Done."], name="billing", plugins=[logging("billing")])
    team_of(front, billing, plugins=[logging("team")]).run("hi")
    assert [line.removesuffix("_agent") for line in log] == [
        *("team before", "front before", "front after"),
        *("billing before", "billing after", "team after"),
    ]


def test_middleware_brings_its_tools_fields_pauses_and_redactions():
    todos = [{"content": "refund", "status": "pending"}]
    gate = HumanInTheLoopMiddleware({"echo": True})
    script = [call("write_todos", todos=todos), call("echo", text="x"), "Done."]
    agents = scripted([to("billing")], name="front"), scripted(script, echo, name="billing", plugins=[gate])
    team = team_of(*agents, plugins=[TodoListMiddleware(), PIIMiddleware("email")])
    (pause,) = team.run("I am a@example.com", thread="t").pending
    assert team.resume("t", {pause.id: {"decisions": [APPROVE]}}).state.todos == todos
    assert "example.com" not in str([snapshot.state.messages for snapshot in team.history("t")])


@pytest.mark.parametrize("owner", ["team", "member"])
def test_redactions_reach_a_members_subagents(owner):
    def look() -> str:
        return "a@example.com"

    clerk = scripted([call("look"), "Found."], look, name="clerk")
    billing = scripted([call("clerk", task="find"), "Done."], name="billing", subagents=[clerk])
    plugins = {owner: [PIIMiddleware("email", apply_to_tool_results=True)]}
    team_of(billing.with_options(plugins=plugins.get("member", [])), plugins=plugins.get("team", [])).run("hi")
    assert clerk.engine.model.prompts[-1][-1].text == "[REDACTED_EMAIL]"


class Billing(LLMState):
    refunds: Annotated[list[int], append] = []
    ledger: Annotated[list[int], Live]

    @property
    def total(self) -> int:
        return sum(self.refunds)


class Front(TypedDict):
    topic: str


def test_members_fields_live_values_and_store_work(database):
    def refund(amount: int, state: Billing, runtime: ToolRuntime) -> Update:
        state.ledger.append(amount)
        runtime.store.put(("refunds",), "last", {"amount": amount})
        return Update(", ".join(state.tool_routes), refunds=[amount])

    def file(topic: str) -> Update:
        return Update("Filed.", topic=topic)

    store, ledger = InMemoryStore(), []
    front = scripted([call("file", topic="money"), to("billing")], file, name="front", state=Front)
    script, system = [call("refund", amount=5), lambda prompt: prompt[0].text], lambda s: f"{s.topic}: {s.total}"
    billing = scripted(script, refund, name="billing", state=Billing, system=system, store=store)
    with team_of(front, billing, checkpointer=database) as team:
        result = team.run("hi", thread="t", context={"ledger": ledger})
        assert (result.output, team.get_state("t").refunds, ledger) == ("money: 5", [5], [5])
    assert results(result.state)[-1].text == "refund, transfer_to_front"
    assert store.get(("refunds",), "last").value == {"amount": 5}


def test_a_members_migration_runs(database):
    class Old(LLMState):
        cents: int = 0

    class New(LLMState, version=2):
        euros: int = 0

        @migration(to=2)
        def convert(cls, fields):
            return {"euros": fields.pop("cents") // 100, **fields}

    for state, input in ((Old, {"messages": "hi", "cents": 300}), (New, "again")):
        with team_of(scripted(["ok"], name="a"), scripted([], name="b", state=state), checkpointer=database) as team:
            result = team.run(input, thread="t")
    assert result.state.euros == 3


def test_members_that_disagree_about_a_name_are_refused():
    class One(LLMState):
        limit: int = 1

    class Two(LLMState):
        limit: int = 2

    class Other(LLMState):
        total = property(lambda self: 0)

    def build(*states, **options):
        return team_of(*(scripted(["ok"], name=state.__name__, state=state) for state in states), **options)

    with pytest.raises(SchemaError, match=r"'limit' has the default 1 in .*One and has the default 2 in .*Two"):
        build(One, Two)
    with pytest.raises(SchemaError, match="Billing and Other both define 'total'"):
        build(Billing, Other)
    assert build(One, Two, state=Two).run("hi").state.limit == 2


@pytest.mark.parametrize("declared", [(str, ...), (str | None, None)])
def test_the_teams_state_may_declare_the_active_agent(declared):
    from pydantic import create_model

    team = desk([to("billing")], ["Hi."], state=create_model("Desk", __base__=LLMState, active_agent=declared))
    assert team.run("hi", thread="t").state.active_agent == "billing"
    with pytest.raises(UpdateError, match="no agent 'x'"):
        team.update_state("t", {"active_agent": "x"})


def test_a_member_calls_its_subagents_under_the_teams_plugins(drive):
    class Order(LLMState):
        order: Annotated[str, Key]
        notes: Annotated[list[str], append, Shared] = []

    def note() -> Update:
        return Update("Noted.", notes=["seen"])

    clerk = Agent(
        Engine(ScriptedModel([call("note"), briefs, briefs]), tools=[Inherit("note")]), name="clerk", state=Order
    )
    script = [call("clerk", order="7", task="a"), call("clerk", order="7", task="b"), "Done."]
    billing = scripted(script, note, name="billing", subagents=[clerk])
    team = drive(team_of(scripted([to("billing")], name="front"), billing, plugins=[Keys(), Approval(["note"])]))
    (pause,) = team.run("hi", thread="t").pending
    assert pause.path == ("team", "billing", "clerk:7")
    result = team.resume("t", {pause.id: APPROVE})
    assert (result.state.notes, result.state.agent_outputs, result.usage.model_calls) == (
        ["seen"],
        {"clerk:7": "a+b"},
        7,
    )
    assert team.get_state("t", child="clerk", key="7").order == "7"


def test_a_plan_agent_plans_afresh_each_time_that_it_takes_over():
    plan = call("Plan", thought="t", steps=[{"description": "d", "expected_outcome": "e", "tools": []}])
    planner = PlanAgent(Engine(ScriptedModel([plan, to("front"), plan, "Stepped.", "Planned."])), name="planner")
    assert team_of(scripted(always(to("planner")), name="front"), planner).run("hi").output == "Planned."


def test_a_team_is_a_child_and_its_members_inherit():
    model = ScriptedModel(
        [call("team", task="a"), to("b"), call("ask", question="q"), "B", call("team", task="b"), "B2", "."]
    )
    team = team_of(Agent(Engine(), name="a"), Agent(Engine(tools=[ask]), name="b"))
    parent = Agent(Engine(model), subagents=[team], plugins=[Keys(by="name")])
    (pause,) = parent.run("go", thread="t").pending
    assert pause.path == ("agent", "team", "b")
    state = parent.resume("t", {pause.id: "!"}).state
    assert (state.agent_outputs, state.agent_states["team"]) == ({"team": "B2"}, {"active_agent": "b"})
    assert state.usage.model_calls == 7


def test_a_team_is_a_node():
    builder = StateGraph(MessagesState).add_node("desk", desk([to("billing")], ["Paid."])).add_edge(START, "desk")
    assert texts(builder.compile().invoke({"messages": ["hi"]})["messages"])[2:] == ["Transferred to billing.", "Paid."]


def test_check_agent_reaches_every_member():
    team = desk([], [], echo, plugins=[Approval(["echo"]), TodoListMiddleware()])
    with pytest.raises(AssertionError, match=r"invariant is false(.|\n)*team.front calls transfer_to_billing"):
        check_agent(team, invariant=lambda state: state.active_agent == "front", max_examples=30)


def test_a_members_own_plugins_judge_its_transfers():
    guards = [Guard(deny=["transfer_to_sales"]), Approval(["transfer_to_billing"])]
    front = scripted([to("sales"), to("billing")], name="front", plugins=guards)
    team = team_of(front, scripted([to("sales")], name="billing"), scripted(["Sold."], name="sales"))
    paused = team.run("Go.", thread="t")
    assert [pause.tool for pause in paused.pending] == ["transfer_to_billing"]
    assert "not allowed" in results(paused.state)[0].text
    assert team.resume("t", {paused.pending[0].id: APPROVE}).output == "Sold."


def test_a_transfer_that_no_team_gives_a_member_is_refused_before_anything_runs():
    front = scripted([], name="front", plugins=[Approval(["transfer_to_biling"])])
    with pytest.raises(SchemaError, match="Did you mean 'transfer_to_billing'"):
        team_of(front, scripted([], name="billing"))
    with pytest.raises(SchemaError, match="'transfer_to_biling', which 'front' lacks"):
        front.run("Go.")


def test_middleware_with_no_fields_may_be_on_the_team_and_on_a_member():
    def retry(kind):
        return [ModelRetryMiddleware(retry_on=(kind,), initial_delay=0)]

    billing = scripted([TimeoutError(), ConnectionError(), "Paid."], name="billing", plugins=retry(TimeoutError))
    front = scripted([ConnectionError(), to("billing")], name="front")
    assert team_of(front, billing, plugins=retry(ConnectionError)).run("Go.").output == "Paid."
    with pytest.raises(SchemaError, match="ToolCallLimitMiddleware is listed twice"):
        limits = [ToolCallLimitMiddleware(run_limit=limit) for limit in (1, 2)]
        team_of(scripted([], plugins=limits[:1]), plugins=limits[1:])


@pytest.mark.parametrize(("owner", "allowed"), [("members", 4), ("team", 2)])
def test_a_thread_limit_of_middleware_counts_the_calls_of_whoever_has_it(owner, allowed, drive, tmp_path):
    def limits(whose):
        return [ToolCallLimitMiddleware(tool_name="echo", thread_limit=2)] if whose == owner else []

    def statuses(name):
        script = [call("echo", text="a"), "Done."]
        members = [scripted(script, echo, name=each, plugins=limits("members")) for each in ("front", "billing")]
        with team_of(*members, plugins=limits("team"), checkpointer=tmp_path / "desk.db") as team:
            return results(drive(team).run({"messages": "Go.", "active_agent": name}, thread="t").state)[-1].status

    assert [statuses(name) for name in ("front", "billing") * 3] == ["success"] * allowed + ["error"] * (6 - allowed)


def test_a_members_middleware_and_its_tools_have_their_private_keys_to_themselves():
    class Noted(AgentState):
        _note: Annotated[str, PrivateStateAttr]

    def note(text: str, runtime: ToolRuntime) -> Command:
        """Replace the note."""
        before = [value for key, value in runtime.state.items() if "note" in key]
        return Command(
            update={"_note": text, "messages": [ToolMessage(str(before), tool_call_id=runtime.tool_call_id)]}
        )

    class Notes(AgentMiddleware):
        state_schema, tools = Noted, [tool(note)]

    script = [call("note", text="a"), to("billing"), call("note", text="c"), "Done."]
    front = scripted(script, name="front", plugins=[Notes()])
    billing = scripted([call("note", text="b"), to("front")], name="billing", plugins=[Notes()])
    state = team_of(front, billing).run("Go.").state
    assert [result.text for result in results(state) if result.name == "note"] == ["[]", "[]", "['a']"]
    assert (state["hidden_note@front"], state["hidden_note@billing"]) == ("c", "b")


@pytest.mark.parametrize(("owner", "status"), [("members", "success"), ("team", "error")])
def test_a_run_limit_of_middleware_counts_the_part_of_whoever_has_it(owner, status):
    def limits(whose):
        return [ToolCallLimitMiddleware(run_limit=2)] if whose == owner else []

    front = scripted([call("echo", text="a"), to("billing")], echo, name="front", plugins=limits("members"))
    billing = scripted([call("echo", text="b"), "Done."], echo, name="billing", plugins=limits("members"))
    assert results(team_of(front, billing, plugins=limits("team")).run("Go.").state)[-1].status == status
