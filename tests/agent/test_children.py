from datetime import date
from enum import Enum
from typing import Annotated, Any

import pytest
from langgraph.config import get_stream_writer
from pydantic import AfterValidator, BaseModel, Field

from schemakit import (
    Agent,
    Engine,
    Inherit,
    Live,
    LLMState,
    MultiAgent,
    Private,
    SchemaError,
    Shared,
    Update,
    UpdateError,
)
from schemakit.events import Custom, Token, ToolResult
from schemakit.reducers import add, append
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, ask, briefs, echo, in_another_process, results, scripted, texts


class Counted(LLMState):
    count: Annotated[int, add, Shared] = 0


class Verdict(BaseModel):
    ok: bool


def bump(state: Counted) -> Update:
    return Update(f"saw {state.count}", count=1)


def counter(name, **options):
    return scripted(after_calling(call("bump")), bump, name=name, state=Counted, **options)


def lead_of(*children, **options):
    calls = [call(child.name, task=f"to {child.name}") for child in children]
    return scripted(after_calling(*calls), name="lead", subagents=children, **options)


def test_a_child_is_a_tool_with_its_brief_and_its_required_fields(run):
    class Job(LLMState):
        size: Annotated[int, Field(gt=0, description="How many.")]
        path: Annotated[str, AfterValidator(lambda path: "/r/" + path)]
        optional: int = 0

    child = scripted(
        lambda prompt: repr(texts(prompt)), name="job", state=Job, system="{size} {path}", description="Work."
    )
    calls = [call("job", task="do {it}", size=size, path="a") for size in (2, 0)]
    lead = scripted([calls, "done"], subagents=[child])
    state = run(lead, "secret").state
    good, bad = results(state)
    assert good.text == "['2 /r/a', 'do {it}']" and (bad.status, "size" in bad.text) == ("error", True)
    about = state.tool_metadata["job"]
    assert (about.description, list(about.args_schema["properties"])) == ("Work.", ["task", "size", "path"])
    assert lead.engine.model.offered[0] == ["job"] and "size" not in lead.schema.model_fields


def test_the_brief_does_not_land_in_an_optional_field_named_task():
    class Busy(LLMState):
        task: int = 7

    result = lead_of(scripted(briefs, name="a", state=Busy)).run("go")
    assert (result.output, result.state.agent_states) == ("to a", {"a": {"task": 7}})


def test_an_answer_is_verbatim_or_json_and_stays_typed_in_the_state(drive, checkpointer):
    children = scripted([" a\n"], name="prose"), scripted([Verdict(ok=True)], name="typed", output_schema=Verdict)
    with lead_of(*children, checkpointer=checkpointer) as lead:
        assert drive(lead).run("go", thread="t").output == ' a\n | {"ok":true}'
        assert drive(lead).get_state("t").agent_outputs == {"prose": " a\n", "typed": Verdict(ok=True)}


def test_without_keys_every_call_starts_fresh(drive):
    lead = scripted(after_calling(*[call("a", task="x")] * 2), subagents=[scripted(briefs, name="a")])
    assert [drive(lead).run("go", thread="t").output for _ in range(2)] == ["x | x"] * 2


class Colour(Enum):
    RED = "red"


def test_agent_states_holds_each_childs_own_fields_with_their_types(tmp_path):
    class One(Counted):
        value: str = "red"
        anything: Any = {"a": (1, 2)}
        user_id: Annotated[int, Field(alias="userId", ge=1)] = 1
        hidden: Annotated[str, Private] = "h"

    class Two(LLMState):
        value: Colour = Colour.RED
        when: date | None = date(2020, 1, 1)

    class Three(LLMState):
        value: Verdict = Verdict(ok=True)

    class Four(LLMState):
        value: dict[str, bool] = {"ok": True}

    children = [scripted(briefs, name=kind.__name__, state=kind) for kind in (One, Two, Three, Four, LLMState)]
    with lead_of(*children, checkpointer=tmp_path / "t.db") as lead:
        for state in (lead.run("go", thread="t").state, lead.get_state("t")):
            assert state.agent_states == {
                "One": {"value": "red", "anything": {"a": (1, 2)}, "user_id": 1},
                "Two": {"value": Colour.RED, "when": date(2020, 1, 1)},
                "Three": {"value": Verdict(ok=True)},
                "Four": {"value": {"ok": True}},
                "LLMState": {},
            }


def test_a_thread_opens_after_a_child_is_changed_or_replaced(tmp_path):
    class Old(LLMState):
        size: int = 1

    class New(LLMState):
        size: list[str] = []

    before = scripted([Verdict(ok=True)], name="a", state=Old, output_schema=Verdict)
    same = scripted(briefs, name="same", state=Old)
    lead_of(before, same, checkpointer=tmp_path / "t.db").run("go", thread="t")
    for name in "ab":
        lead = lead_of(scripted(briefs, name=name, state=New), same, checkpointer=tmp_path / "t.db")
        stored = lead.get_state("t")
        assert (stored.agent_states["same"], stored.agent_outputs["same"]) == ({"size": 1}, "to same")
        assert lead.run("go", thread="t").state.agent_states[name] == {"size": []}


def test_children_read_a_shared_value_and_hand_up_only_their_writes(run):
    result = run(lead_of(counter("a"), counter("b")), {"messages": "go", "count": 10})
    assert (result.output, result.state.count) == ("saw 10 | saw 10", 12)


def test_shared_writes_pass_up_through_a_child_that_does_not_declare_them(run):
    middle = scripted(after_calling(call("a", task="x")), name="middle", subagents=[counter("a")])
    assert run(lead_of(middle, counter("b")), {"messages": "go", "count": 10}).state.count == 12


def test_a_parent_and_its_child_may_have_one_state_class(run):
    assert run(lead_of(counter("a"), counter("b"), state=Counted), {"messages": "go", "count": 10}).state.count == 12


def test_shared_fields_that_conflict_and_repeated_names_are_refused():
    class Listed(LLMState):
        count: Annotated[list[int], append, Shared] = []

    with pytest.raises(SchemaError, match=r"'count' is int in child 'a' and is list\[int\] in child 'b'"):
        lead_of(counter("a"), scripted([], name="b", state=Listed))
    with pytest.raises(SchemaError, match="named 'a'"):
        lead_of(counter("a"), counter("a"))


@pytest.mark.parametrize(("then", "why"), [(OSError("down"), "OSError: down"), (call("echo", text=""), "max_steps")])
def test_a_failed_child_is_reported_keeps_its_work_and_harms_no_sibling(run, then, why):
    failing = scripted([call("bump"), then], bump, echo, name="bad", state=Counted, max_steps=2)
    result = run(lead_of(failing, counter("good")), "go")
    state = result.state
    assert [(m.status, why in m.text) for m in results(state)] == [("error", True), ("success", False)]
    assert why in state.agent_errors["bad"] and list(state.agent_outputs) == ["good"] and state.count == 2
    assert result.usage.model_calls == 4 + (2 if why == "max_steps" else 1)


def test_a_success_clears_the_childs_error():
    lead = lead_of(scripted([OSError(), "fine"], name="a"))
    assert [list(lead.run("go", thread="t").state.agent_errors) for _ in range(2)] == [["a"], []]


def test_models_are_handed_down_and_one_child_serves_two_parents():
    leaf = Agent(Engine(Inherit("fast")), name="leaf")
    child = Agent(Engine(), name="child", subagents=[leaf])
    for word in ("one", "two"):
        main = ScriptedModel([call("child", task="x"), call("leaf", task="y"), "child done", "lead done"])
        fast = ScriptedModel([word])
        lead = Agent(Engine(main), engines=[Engine(fast, name="fast")], subagents=[child])
        assert lead.run("go").output == "lead done" and main.prompts[2][-1].text == word


def test_a_bare_name_finds_the_agents_own_engine_and_then_its_ancestors():
    def look(state) -> dict:
        return {name: engine.model.model_name for name, engine in state.engines.items()}

    def engine(model_name, name):
        return Engine(ScriptedModel(model_name=model_name), name=name)

    child = scripted(after_calling(call("look")), look, name="c", engines=[engine("own", "fast")])
    result = lead_of(child, engines=[engine("lead's", "fast"), engine("lead's", "slow")]).run("go")
    assert result.output == '{"main":"scripted","fast":"own","slow":"lead\'s"}'
    assert list(result.state.engines) == ["main", "fast", "slow", "c.main", "c.fast"]


def test_tools_move_only_when_asked_for(run):
    children = [
        scripted(after_calling(call("echo", text="hi")), *tools, name=name)
        for name, tools in (("asks", [Inherit("echo")]), ("mute", []))
    ]
    lead = scripted(after_calling(call("asks", task="x"), call("mute", task="x")), echo, subagents=children)
    assert run(lead, "go").output.startswith("hi | Error: there is no tool 'echo'")


@pytest.mark.parametrize("engine", [Engine(Inherit("fast")), Engine(ScriptedModel(), tools=[Inherit("fast")])])
def test_what_cannot_be_inherited_is_refused_with_the_parent_or_before_the_first_step(engine):
    child = Agent(engine, name="child")
    team = MultiAgent([child])
    for parent_of in (child, team):
        with pytest.raises(SchemaError, match="'fast'"):
            lead_of(parent_of, engines=[Engine(name="helper")])
        with pytest.raises(SchemaError, match="'fast'"):
            parent_of.run("go")


def test_context_reaches_every_descendant_and_is_checked_before_the_first_step(run):
    class Connected(LLMState):
        client: Annotated[object, Live]

    def use(state: Connected) -> str:
        return state.client

    leaf = scripted(after_calling(call("use")), use, name="leaf", state=Connected)
    lead = lead_of(MultiAgent([leaf]))
    with pytest.raises(UpdateError, match="live value 'client'"):
        run(lead, "go")
    assert lead.engine.model.prompts == [] and run(lead, "go", context={"client": "c"}).output == "c"


def test_a_descendants_events_reach_the_root_with_its_path(drive):
    def work() -> str:
        get_stream_writer()("halfway")
        return "worked"

    leaf = scripted(after_calling(call("work")), work, name="leaf")
    *events, _ = drive(lead_of(MultiAgent([leaf]))).stream("go")
    seen = [(type(e), "/".join(e.path)) for e in events if isinstance(e, Custom | ToolResult | Token)]
    deep = "lead/team/leaf"
    assert seen == [(Custom, deep), (ToolResult, deep), (Token, deep), (ToolResult, "lead"), (Token, "lead")]


def twice(question: str) -> Update:
    return Update(f"{ask(question + '1')},{ask(question + '2')}", count=1)


def asking_lead(checkpointer):
    def asker(name):
        return scripted(after_calling(call("twice", question=name)), twice, name=name, state=Counted)

    middle = scripted(
        after_calling(call("b", task="x"), call("d", task="x")), name="m", subagents=[asker("b"), counter("d")]
    )
    return lead_of(asker("a"), middle, counter("c"), checkpointer=checkpointer)


def test_each_answer_reaches_the_call_that_asked_in_any_order(drive, checkpointer):
    with asking_lead(checkpointer) as lead:
        result = drive(lead).run("go", thread="t")
        assert [pause.path for pause in result.pending] == [("lead", "a"), ("lead", "m", "b")]
        assert (result.usage.model_calls, result.state.count) == (8, 1)
        for name in "baab":
            assert result.usage.model_calls >= 8 and result.state == drive(lead).get_state("t")
            pause = next(pause for pause in result.pending if pause.agent == name)
            result = drive(lead).resume("t", {pause.id: pause.value.upper()})
    assert result.output == "a1=A1,a2=A2 | b1=B1,b2=B2 | saw 0 | saw 0"
    assert (result.usage.model_calls, result.usage.tool_calls, result.state.count) == (12, 9, 4)


def answer_elsewhere(database, pause, answer):
    with asking_lead(database) as lead:
        return [(pause.id, pause.value) for pause in lead.resume("t", {pause: answer}).pending]


def test_an_answer_may_come_from_another_process(database):
    with asking_lead(database) as lead:
        second = lead.run("go", thread="t").pending[1]
        pending = in_another_process(answer_elsewhere, database, second.id, "far")
        assert [value for _, value in pending] == ["a1", "b2"]
        (last,) = lead.resume("t", {pause: "near" for pause, _ in pending}).pending
        assert lead.resume("t", {last.id: "last"}).output.startswith("a1=near,a2=last | b1=far,b2=near")


def test_children_that_code_calls_in_turn_each_pause_and_run_once(drive):
    def both(state) -> list:
        return [state.tool_instances["a"].invoke({"task": "x"}) for _ in range(2)]

    child = scripted(after_calling(call("twice", question="q")), twice, name="a", state=Counted)
    lead = drive(scripted(after_calling(call("both")), both, subagents=[child]))
    result, spent = lead.run("go", thread="t"), []
    for answer in range(4):
        spent.append(result.usage.model_calls)
        result = lead.resume("t", {result.pending[0].id: answer})
    assert (result.output, result.state.count) == ('["q1=0,q2=1","q1=2,q2=3"]', 2)
    assert [*spent, result.usage.model_calls] == [2, 2, 4, 4, 6] and len(child.engine.model.prompts) == 4


def test_what_a_paused_child_used_is_counted_when_new_input_drops_it(drive):
    child = scripted(after_calling(call("ask", question="q")), ask, name="a")
    lead = drive(scripted([call("a", task="x"), "moved on"], subagents=[child]))
    assert lead.run("go", thread="t").usage.model_calls == 2
    result = lead.run("never mind", thread="t")
    assert (result.usage.model_calls, result.state.usage.model_calls) == (1, 3)


def test_what_a_childs_tool_shared_reaches_the_parent_though_the_childs_next_model_call_fails():
    class Notes(LLMState):
        notes: Annotated[list[str], append, Shared] = []

    def note() -> Update:
        """Take a note."""
        return Update("Noted.", notes=["kept"])

    worker = scripted(lambda prompt: 1 / 0 if prompt[-1].type == "tool" else call("note"), note, state=Notes, name="w")
    state = scripted(after_calling(call("w", task="go")), subagents=[worker]).run("go").state
    assert state.notes == ["kept"]
    assert "ZeroDivisionError" in state.agent_errors["w"]


def test_a_finished_child_is_not_run_again_when_its_sibling_is_resumed_on_an_unnamed_thread():
    asked = []
    quick = scripted(lambda prompt: asked.append(1) or "quick", name="quick")
    slow = scripted(after_calling(call("ask", question="q")), ask, name="slow")
    agent = scripted(after_calling(call("quick", task="go"), call("slow", task="go")), subagents=[quick, slow])
    paused = agent.run("go")
    assert agent.history(paused.thread)[0].pending == paused.pending
    assert agent.resume(paused.thread, {paused.pending[0].id: "a"}).output == "quick | q=a"
    assert asked == [1]
    assert [snapshot.pending for snapshot in agent.history(paused.thread) if snapshot.pending] == []
