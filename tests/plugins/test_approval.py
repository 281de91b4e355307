import pytest

from schemakit import Inherit, MultiAgent, Plugin, Refused, SchemaError, UpdateError
from schemakit.plugins import Approval, Ask, Deny
from schemakit.testing import call
from tests.plugins.kit import APPROVE, agent_of, answers, results, statuses, write

WRITE = [call("write", text="draft"), "done"]


def edit(**args):
    return {"type": "edit", "args": args}


def test_a_listed_call_waits_for_approval_in_any_process(drive, checkpointer):
    def build():
        return drive(agent_of(WRITE, Approval(["write"]), checkpointer=checkpointer))

    paused = build().run("go", thread="t")
    assert (paused.stop_reason, paused.state.pages) == ("paused", [])
    assert [pause.value for pause in paused.pending] == [{"tool": "write", "args": {"text": "draft"}}]
    result = build().resume("t", answers(paused))
    assert (result.output, result.state.pages, results(result.state)[0].text) == ("done", ["draft"], "written")


def test_each_call_of_a_turn_gets_its_own_answer_in_any_order(drive, checkpointer):
    script = [[*(call("write", text=text) for text in "abc"), call("read", path="x")], "done"]
    agent = drive(agent_of(script, Approval(["write"]), checkpointer=checkpointer))
    ids = {pause.value["args"]["text"]: pause.id for pause in agent.run("go", thread="t").pending}
    assert len(agent.resume("t", {ids["c"]: edit(text="C")}).pending) == 2
    assert len(agent.resume("t", {ids["b"]: {"type": "reject", "message": "Too long."}}).pending) == 1
    state = agent.resume("t", {ids["a"]: APPROVE}).state
    assert (state.pages, statuses(state)) == (["a", "C"], ["success", "error", "success", "success"])
    assert "Too long." in results(state)[1].text


def test_an_approval_covers_one_call_only(drive):
    agent = drive(agent_of([WRITE[0], *WRITE], Approval(["write"])))
    second = agent.resume("t", answers(agent.run("go", thread="t")))
    assert (second.stop_reason, second.state.pages) == ("paused", ["draft"])


@pytest.mark.parametrize(("tool", "before", "after"), [("write", "text", "final"), ("read", "path", "missing")])
def test_the_model_hears_of_an_edit(drive, tool, before, after):
    agent = agent_of([call(tool, **{before: "draft"}), "done"], Approval([tool]))
    drive(agent).resume("t", answers(drive(agent).run("go", thread="t"), edit(**{before: after})))
    told = agent.engine.model.prompts[-1][-1].text
    assert "edited" in told
    assert f'{{"{before}":"{after}"}}' in told


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize(
    "answer", ["yes", True, None, {}, {"type": "aprove"}, {"type": "edit"}, edit(text=1), {**APPROVE, "args": {}}]
)
def test_a_bad_answer_is_refused_and_the_pause_stays(drive, answer, in_child):
    agent = agent_of(WRITE, Approval(["write"]), name="author")
    agent = drive(agent_of([call("author", task="t"), "done"], subagents=[agent]) if in_child else agent)
    paused = agent.run("go", thread="t")
    with pytest.raises(UpdateError, match="'write' is invalid"):
        agent.resume("t", answers(paused, answer))
    assert agent.resume("t").pending == paused.pending
    assert agent.resume("t", answers(paused)).state.pages == ["draft"]


def test_invalid_arguments_are_not_put_to_the_user(drive):
    result = drive(agent_of([call("write", txt="x"), "done"], Approval(["write"]))).run("go")
    assert (result.output, statuses(result.state)) == ("done", ["error"])


@pytest.mark.parametrize("step", [1, -1])
def test_edited_arguments_are_judged_again_in_either_order(drive, step):
    class NoSecrets(Plugin):
        def before_tool(self, state, call):
            return Deny("no secrets") if call.args["text"] == "secret" else None

    agent = drive(agent_of(WRITE, *[NoSecrets(), Approval(["write"])][::step]))
    state = agent.resume("t", answers(agent.run("go", thread="t"), edit(text="secret"))).state
    assert (state.pages, statuses(state)) == ([], ["error"])


def test_a_rejection_stands_though_no_plugin_asks_any_more(drive, checkpointer):
    paused = drive(agent_of(WRITE, Approval(["write"]), checkpointer=checkpointer)).run("go", thread="t")
    result = drive(agent_of(WRITE, checkpointer=checkpointer)).resume("t", answers(paused, {"type": "reject"}))
    assert (result.state.pages, statuses(result.state)) == ([], ["error"])


def test_an_approval_never_answers_the_tools_own_question(drive):
    careful = [True]

    class WhileCareful(Plugin):
        def before_tool(self, state, call):
            return Ask() if careful else None

    agent = drive(agent_of([call("confirm", question="Which?"), "done"], WhileCareful()))
    paused = agent.run("go", thread="t")
    careful.clear()
    asked = agent.resume("t", answers(paused))
    assert [pause.value for pause in asked.pending] == ["Which?"]
    assert results(agent.resume("t", answers(asked, "blue")).state)[0].text == "blue"


def test_an_edit_of_a_childs_call_lasts_through_the_childs_own_pause(drive, checkpointer):
    def build(*plugins):
        child = agent_of([call("confirm", question="Which?"), "ok"], name="author")
        script = [call("author", task="a novel"), "done"]
        return drive(agent_of(script, *plugins, subagents=[child], checkpointer=checkpointer))

    paused = build(Approval(["author"])).run("go", thread="t")
    asked = build().resume("t", answers(paused, edit(task="a haiku")))
    assert "a haiku" in results(build().resume("t", answers(asked, "blue")).state)[0].text


def test_approval_follows_an_inherited_tool_and_asks_once(drive):
    child = agent_of(WRITE, Approval(["write"]), name="author", tools=[Inherit("write")])
    other = agent_of([call("write", text="note"), "done"], name="critic", tools=[Inherit("write")])
    script = [[call("author", task="t"), call("critic", task="t")], "done"]
    lead = drive(agent_of(script, Approval(["write"]), subagents=[child, other]))
    paused = lead.run("go", thread="t")
    assert [(pause.agent, pause.tool) for pause in paused.pending] == [("author", "write"), ("critic", "write")]
    result = lead.resume("t", answers(paused))
    assert (result.output, result.state.pages) == ("done", ["draft", "note"])


def test_a_call_from_code_is_refused_and_does_not_pause(drive):
    def repl(state) -> str:
        with pytest.raises(Refused, match="needs approval"):
            state.tool_instances["write"].invoke({"text": "x"})
        return "caught"

    result = drive(agent_of([call("repl"), "done"], Approval(["write"]), tools=[repl, write])).run("go")
    assert (result.output, result.state.pages, results(result.state)[0].text) == ("done", [], "caught")


@pytest.mark.parametrize("team", [False, True])
def test_a_childs_edited_brief_reaches_it(drive, team):
    child, plugin = agent_of(["ok"], name="author"), Approval(["author"])
    script = [call("author", task="a novel"), "done"]
    lead = drive(MultiAgent([child], plugins=[plugin]) if team else agent_of(script, plugin, subagents=[child]))
    lead.resume("t", answers(lead.run("a novel", thread="t"), edit(task="a haiku")))
    assert child.engine.model.prompts[0][-1].text == "a haiku"


@pytest.mark.parametrize(("tools", "message"), [(["wrte"], "Did you mean 'write'"), ("write", "list"), (None, "list")])
def test_a_slip_never_turns_approval_off(tools, message):
    with pytest.raises(SchemaError, match=message):
        agent_of([], Approval(tools))
