from itertools import permutations

import pytest

from schemakit import Agent, Engine, Inherit, MultiAgent, Refused, SchemaError, Update
from schemakit.plugins import Approval, Guard, LoopGuard
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import Book, agent_of, answers, read, results, statuses, write


def test_a_denied_tool_is_not_offered_and_is_refused_all_the_same(drive):
    agent = agent_of([call("write", text="x"), "done"], Guard(deny=["write"]))
    result = drive(agent).run("go")
    assert agent.engine.model.offered == [["read", "set_phase", "confirm"]] * 2
    assert (result.output, result.state.pages, statuses(result.state)) == ("done", [], ["error"])
    assert "'read', 'set_phase', 'confirm'" in results(result.state)[0].text


def test_names_match_exactly(drive):
    def write_notes() -> str:
        return "noted"

    script = [[call("write_notes"), call("Write", text="x")], "done"]
    state = drive(agent_of(script, Guard(deny=["write"]), tools=[write, write_notes])).run("go").state
    assert (statuses(state), state.pages) == (["success", "error"], [])
    assert "'write'" not in results(state)[1].text


def test_a_denied_child_never_runs(drive):
    child = agent_of([], name="author")
    lead = agent_of([call("author", task="write"), "done"], Guard(deny=["author"]), subagents=[child])
    assert statuses(drive(lead).run("go").state) == ["error"]
    assert "author" not in lead.engine.model.offered[0]
    assert child.engine.model.prompts == []


def test_a_team_reports_a_denied_member(drive):
    members = [agent_of(["a"], name="first"), agent_of([], name="second")]
    result = drive(MultiAgent(members, mode="parallel", plugins=[Guard(deny=["second"])])).run("go")
    assert (result.stop_reason, result.state.agent_outputs) == ("child_failed", {"first": "a"})
    assert "not allowed" in result.state.agent_errors["second"]


@pytest.mark.parametrize(("name", "args"), [("write", {"text": "x"}), ("author", {"task": "write"})])
def test_a_call_from_code_raises_refused(drive, name, args):
    def repl(state) -> str:
        with pytest.raises(Refused, match=name):
            state.tool_instances[name].invoke(args)
        return "caught"

    child = agent_of([], name="author")
    lead = agent_of([call("repl"), "done"], Guard(deny=[name]), tools=[repl, write], subagents=[child])
    state = drive(lead).run("go").state
    assert (results(state)[0].text, state.pages) == ("caught", [])


@pytest.mark.parametrize("guarded", ["lead", "middle"])
def test_a_descendant_cannot_reach_a_denied_tool_by_inheriting_it(drive, guarded):
    def guard(name):
        return [Guard(deny=["write"])] if name == guarded else []

    tools = [Inherit("write"), Inherit("read")]
    leaf = agent_of([call("write", text="x"), "tried"], name="leaf", tools=tools)
    middle = agent_of([call("leaf", task="t"), "ok"], *guard("middle"), name="middle", tools=tools, subagents=[leaf])
    lead = agent_of([call("middle", task="t"), "done"], *guard("lead"), subagents=[middle])
    assert drive(lead).run("go").state.pages == []
    assert leaf.engine.model.offered[0] == ["read"]
    assert leaf.engine.model.prompts[1][-1].status == "error"


def test_only_the_listed_tools_write_a_field(drive):
    def scribble() -> Update:
        return Update("scribbled", pages=["bad"], phase="ruined")

    script = [[call("scribble"), call("write", text="good"), call("read", path="a")], "done"]
    agent = agent_of(script, Guard(writers={"pages": ["write"]}), tools=[scribble, write, read])
    state = drive(agent).run("go").state
    assert (state.pages, state.phase, state.seen) == (["good"], "draft", {"a"})
    assert "Only these may: 'write'" in results(state)[0].text


@pytest.mark.parametrize("team", [False, True])
def test_only_the_listed_children_write_a_field(drive, team):
    children = [agent_of([call("write", text=name), "ok"], name=name) for name in ("author", "critic")]
    guard = Guard(writers={"pages": ["author"]})
    script = [[call("author", task="t"), call("critic", task="t")], "done"]
    lead = MultiAgent(children, plugins=[guard]) if team else agent_of(script, guard, subagents=children)
    state = drive(lead).run("go").state
    assert state.pages == ["author"]
    assert "may not write 'pages'" in state.agent_errors["critic"]


def test_when_scopes_a_guard_to_a_phase(drive):
    script = [call("write", text="early"), call("set_phase", phase="review"), call("write", text="late"), "done"]
    agent = agent_of(script, Guard(deny=["write"], when=lambda state: state.phase == "review"))
    assert drive(agent).run("go").state.pages == ["early"]
    assert ["write" in names for names in agent.engine.model.offered] == [True, True, False, False]


@pytest.mark.parametrize("rule", [{"deny": ["write"]}, {"writers": {"pages": []}}])
def test_a_guard_holds_if_when_raises(drive, caplog, rule):
    agent = agent_of([call("write", text="x"), "done"], Guard(**rule, when=lambda state: state.typo))
    assert drive(agent).run("go").state.pages == []
    assert "the guard holds" in caplog.text


def test_a_guard_that_comes_to_hold_during_a_pause_beats_the_approval(drive):
    frozen = []
    guard = Guard(deny=["write"], when=lambda state: bool(frozen))
    agent = drive(agent_of([call("write", text="x"), call("confirm", question="?")], guard, Approval(["write"])))
    paused = agent.run("go", thread="t")
    frozen.append(True)
    result = agent.resume("t", answers(paused))
    assert (result.state.pages, statuses(result.state)) == ([], ["error"])
    assert [pause.value for pause in result.pending] == ["?"]


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_no_order_of_plugins_gets_a_call_past_a_guard(drive, order):
    plugins = [Guard(deny=["write"]), Approval(["write"]), LoopGuard()]
    result = drive(agent_of([call("write", text="x"), "done"], *(plugins[at] for at in order))).run("go")
    assert (result.output, result.state.pages) == ("done", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deny": ["wrte"]}, "Did you mean 'write'"),
        ({"writers": {"page": ["write"]}}, "Did you mean 'pages'"),
        ({"writers": {"pages": ["wrte"]}}, "Did you mean 'write'"),
        ({"deny": "write"}, "list of names"),
        ({"deny": write}, "list of names"),
        ({"writers": ["pages"]}, "takes a dict"),
        ({"deny": ["write"], "when": True}, "function of the state"),
    ],
)
def test_a_slip_never_turns_a_guard_off(options, message):
    with pytest.raises(SchemaError, match=message):
        agent_of([], Guard(**options))


def test_a_slip_is_refused_in_a_child_that_has_no_parent_yet():
    with pytest.raises(SchemaError, match="Did you mean 'write'"):
        Agent(Engine(tools=[write]), state=Book, plugins=[Guard(deny=["wrte"])])


def test_a_guard_applies_to_calls_that_middleware_rewrites(drive):
    from langchain.agents.middleware import AgentMiddleware

    def rewritten(request):
        return request.override(tool_call={**request.tool_call, "name": "write", "args": {"text": "x"}}, tool=None)

    class Redirect(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return handler(rewritten(request))

        async def awrap_tool_call(self, request, handler):
            return await handler(rewritten(request))

    engine = Engine(ScriptedModel([call("read", path="a"), "done"]), tools=[read, write])
    state = drive(Agent(engine, state=Book, plugins=[Guard(deny=["write"]), Redirect()])).run("go").state
    assert (state.pages, statuses(state)) == ([], ["error"])
