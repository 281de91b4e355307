from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Annotated

import pytest
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
)
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import StructuredTool, tool
from langgraph.types import interrupt
from pydantic import BaseModel, Field, SecretStr

from schemakit import (
    Agent,
    Engine,
    Inherit,
    Key,
    LLMState,
    MultiAgent,
    PlanAgent,
    Plugin,
    Progress,
    SchemaError,
    Shared,
    Update,
)
from schemakit.engine.providers.history import History
from schemakit.plugins import Approval, BatchCalls, Budget, Guard, Keys, LoopGuard, ReplanTrigger, StallGuard
from schemakit.reducers import add, append
from schemakit.testing import ScriptedModel, check_agent, check_schema


class Note(BaseModel):
    text: str = ""
    tags: list[str] = []


class Bank(LLMState):
    balance: Annotated[int, add, Shared, Progress] = 100
    log: Annotated[list[Note], append, Shared] = []
    pinned: Note = Note()


class Branch(Bank):
    city: Annotated[str, Key]


def withdraw(amount: Annotated[int, Field(gt=0)]) -> Update:
    return Update("ok", balance=-amount)


def record(note: Note) -> Update:
    return Update("ok", log=[note], pinned=note)


def bank(*tools, kind=Agent, **options):
    return kind(Engine(ScriptedModel([]), tools=tools), state=Bank, name="bank", **options)


def failure(agent, *invariant, **options):
    with pytest.raises(AssertionError) as raised:
        check_agent(agent, *invariant, **options)
    return str(raised.value)


def test_a_broken_invariant_is_shown_with_the_smallest_run():
    message = failure(bank(withdraw, record), lambda state: state.balance >= 0, real_tools=[withdraw], input="go")
    assert message.splitlines() == [
        "agent 'bank': the invariant is false.",
        "Smallest example:",
        "  1. run('go')",
        "  2. bank calls withdraw(amount=101)",
        "  3. bank says 'Done.'",
        "State: balance=-1, log=[], pinned=Note(text='', tags=[]), stop_reason='completed'",
    ]


def test_a_race_between_parallel_calls_is_found():
    def careful(amount: Annotated[int, Field(gt=0, le=100, multiple_of=20)], state: Bank) -> Update | str:
        return Update("ok", balance=-amount) if amount <= state.balance else "too much"

    message = failure(bank(careful), lambda state: state.balance >= 0, real_tools=["careful"], input="go")
    assert ") and careful(" in message


def teller(**options):
    engine = Engine(tools=[Inherit("withdraw"), record], output_schema=Note)
    return Agent(engine, name="teller", state=Branch, **options)


def clerk(name):
    return Agent(Engine(tools=[withdraw, record]), name=name, state=Bank, plugins=[Approval(["withdraw"])])


def team(mode, **options):
    return MultiAgent([clerk("a"), clerk("b")], mode=mode, engines=[Engine(ScriptedModel([]))], **options)


AGENTS = {
    "guards": lambda: bank(
        withdraw,
        record,
        plugins=[
            Guard(["withdraw"], when=lambda state: state.balance < 0),
            Guard(writers={"pinned": ["withdraw"]}),
            StallGuard(3),
            LoopGuard(2, 2),
            BatchCalls(),
        ],
    ),
    "keyed children": lambda: bank(
        withdraw,
        subagents=[teller(plugins=[Approval(["record"])])],
        plugins=[Keys(), Approval(["withdraw"]), Budget(calls=9, cost=1, prices={"scripted": (1, 1)})],
    ),
    "plan": lambda: bank(
        withdraw, kind=PlanAgent, subagents=[teller()], plugins=[ReplanTrigger("always"), Approval(["withdraw"])]
    ),
    "sequential": lambda: team("sequential", plugins=[Approval(["b"])]),
    "parallel": lambda: team("parallel", plugins=[Keys(by="name")]),
    "conditional": lambda: team("conditional", route=lambda state: "a" if state.balance > 0 else None, max_steps=3),
    "middleware": lambda: bank(
        withdraw, record, plugins=[TodoListMiddleware(), HumanInTheLoopMiddleware({"withdraw": True})]
    ),
}


@pytest.mark.parametrize("name", AGENTS)
def test_the_built_in_agents_and_plugins_pass(name):
    agent, balances = AGENTS[name](), set()
    check_agent(agent, lambda state: balances.add(state.balance), real_tools=[withdraw, record], max_examples=10)
    assert len(balances) > 1
    check_schema(agent.schema, max_examples=5)


def test_the_audit_example_passes(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    lead, reviewed = import_module("audit").build(), set()
    check_schema(lead.children[0].schema, max_examples=5)
    options = {"real_tools": ["list_modules", "tally", "read_module", "record"], "context": {"files": {}}}
    check_agent(lead, lambda state: reviewed.update(state.reviews), max_examples=12, **options)
    assert reviewed


def test_the_model_makes_every_kind_of_move_and_runs_pause_and_restart():
    seen = Counter()

    class Spy(Plugin):
        def after_model(self, state):
            calls = [(each["name"], each["args"]) for each in state.last_ai_message.tool_calls]
            earlier = [(c["name"], c["args"]) for m in state.messages[:-1] for c in getattr(m, "tool_calls", ())]
            seen.update(parallel=len(calls) > 1, repeated=any(each in earlier for each in calls))
            seen[id(state.engines["main"].model)] += 1

    def look(state):
        for word in ("invalid arguments", "no tool", "rejected", "ok"):
            seen[word] += any(word in message.text for message in state.messages if message.type == "tool")

    check_agent(bank(withdraw, plugins=[Spy(), Approval(["withdraw"])]), look, real_tools=[withdraw], max_examples=40)
    assert all(seen.values()), seen
    assert len([key for key in seen if not isinstance(key, str)]) == 2


def test_nothing_real_is_used_unless_it_is_named(tmp_path):
    ran, model = [], ScriptedModel([])

    def spying(name):
        return StructuredTool.from_function(lambda: ran.append(name), name=name, description=name)

    def plain(n: int) -> str:
        ran.append("plain")

    class Classy(BaseModel):
        def __call__(self):
            ran.append("classy")

    async def remote(**args):
        ran.append("remote")

    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": "#"}}}
    mcp = StructuredTool(name="remote", description="d", args_schema=schema, coroutine=remote)

    class Swapping(AgentMiddleware):
        tools = [spying("bundled")]

        def wrap_model_call(self, request, handler):
            return handler(request.override(model=model))

        def wrap_tool_call(self, request, handler):
            swap = request.tool_call["name"] == "direct"
            return handler(request.override(tool=spying("direct")) if swap else request)

    child = Agent(Engine(model, tools=[plain, spying("named")]), name="child", checkpointer=tmp_path / "child.db")
    middleware = [Swapping(), ModelFallbackMiddleware(model), SummarizationMiddleware(model, trigger=("messages", 6))]
    engine = Engine(model, tools=[plain, Classy, mcp, spying("direct")])
    agent = Agent(engine, subagents=[child], plugins=middleware, checkpointer=tmp_path / "real.db")
    check_agent(agent, real_tools=["named"], max_examples=25)
    assert (set(ran), model.prompts, list(tmp_path.glob("*.db*"))) == ({"named"}, [], [])


def test_a_real_model_that_cannot_be_replaced_is_stopped():
    model = ScriptedModel(["hi"])

    class Judge(Plugin):
        def before_model(self, state):
            model.invoke("is this fine?")

    with pytest.raises(SchemaError, match="stopped a call of the real model"):
        check_agent(bank(plugins=[Judge()]))
    assert model.prompts == []


def test_required_fields_live_values_and_answers_are_drawn():
    class Locked(Branch):
        key: SecretStr

    def confirm(state: Locked) -> Update:
        return Update(state.key.get_secret_value(), pinned=Note(text=interrupt("sure?")))

    agent, texts = Agent(Engine(tools=[confirm]), state=Locked), set()
    check_agent(agent, lambda state: texts.add(state.pinned.text), real_tools=[confirm], answers="yes", max_examples=8)
    assert texts == {"", "yes"}


def test_a_run_that_raises_fails():
    class Fragile(Plugin):
        def after_model(self, state):
            return {"balance": 1 // len(state.pending_tool_calls)}

    assert "raised ZeroDivisionError" in failure(bank(plugins=[Fragile()]))


@pytest.mark.parametrize("field", ["pinned", "log"])
def test_a_tool_that_changes_the_state_in_place_fails(field):
    def tag(state: Bank) -> str:
        (state.pinned.tags if field == "pinned" else state.log).append("x")
        return "ok"

    message = failure(bank(tag), real_tools=[tag])
    assert "tool 'tag'" in message and f"state.{field}" in message and "in place" in message


def test_a_hook_that_changes_the_state_in_place_fails():
    class Meddling(Plugin):
        def after_model(self, state):
            state.pinned.tags.append("x")

    assert "plugin Meddling changed state.pinned in place" in failure(bank(plugins=[Meddling()]))


def test_a_history_with_a_stray_result_fails():
    class Trimming(Plugin):
        def before_model(self, state):
            return {"messages": [RemoveMessage(id=m.id) for m in state.messages if isinstance(m, AIMessage)]}

    assert "state.messages is not sendable" in failure(bank(withdraw, plugins=[Trimming()]))


def test_a_prompt_that_a_provider_would_refuse_fails(monkeypatch):
    monkeypatch.setattr(History, "sendable", lambda self, messages: [m for m in messages if m.type != "tool"])
    assert "sent to the model of 'bank' is not sendable" in failure(bank(withdraw))


@pytest.mark.parametrize(
    ("plugin", "hook", "problem"),
    [
        (Guard(["withdraw"]), "allows", "'withdraw' ran, though a Guard denies it"),
        (Guard(writers={"balance": []}), "before_write", "'withdraw' wrote 'balance'"),
        (Approval(["withdraw"]), "before_tool", "'withdraw' ran without the approval"),
    ],
)
def test_a_guard_that_does_not_hold_fails(monkeypatch, plugin, hook, problem):
    monkeypatch.setattr(type(plugin), hook, getattr(Plugin, hook))
    assert problem in failure(bank(withdraw, plugins=[plugin]), real_tools=[withdraw])


def test_a_real_tool_that_raises_is_a_result_for_the_model_and_logs_nothing(caplog):
    calls = []

    @tool
    def flaky() -> str:
        """Fail."""
        calls.append(1)
        raise OSError("down")

    check_agent(bank(flaky, plugins=[TodoListMiddleware()]), real_tools=[flaky], max_examples=5)
    assert calls and not caplog.records


def test_a_real_tool_that_the_agent_lacks_is_refused():
    with pytest.raises(SchemaError, match="Did you mean 'withdraw'"):
        check_agent(bank(withdraw), real_tools=["withdrw"])
