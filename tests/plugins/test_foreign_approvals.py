"""Approvals for the calls of a `create_agent` or a `ToolNode` that a tool runs."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated

import pytest
from langchain.agents import create_agent, middleware as lc
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from schemakit import UpdateError
from schemakit.events import ToolResult
from schemakit.plugins import Approval, Deny, Guard, Plugin, Timeout
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, in_another_process, scripted
from tests.plugins.kit import APPROVE, answers
from tests.storage.support import raw_bytes

REJECT = {"type": "reject", "message": "Too much."}
KINDS = ["create_agent", "unsaved", "lasting", "graph", "unsaved graph", "ToolNode", "nested", "nested unsaved"]
_ids = count()


class Bank:
    def __init__(self):
        self.paid = []

        def pay(amount: int) -> str:
            """Pay."""
            time.sleep(0.02)
            self.paid.append(amount)
            return f"paid {amount}"

        self.pay = pay
        self.tool = StructuredTool.from_function(pay, name="wire")

    def agent(self, inner, *, plugins=None, config=None, **options):
        """Its one tool runs `inner`, in the mode of the run."""

        def work() -> str:
            return said(inner.invoke({"messages": ["go"]}, config))

        async def awork() -> str:
            return said(await inner.ainvoke({"messages": ["go"]}, config))

        tool = StructuredTool.from_function(work, awork, description="Work.")
        plugins = [Approval(["pay"])] if plugins is None else plugins
        return scripted(after_calling(call("work")), tool, self.pay, plugins=plugins, **options)


@pytest.fixture
def bank():
    return Bank()


def said(state):
    return ", ".join(message.text for message in state["messages"] if message.type == "tool")


def wires(amounts):
    return [call("wire", amount=amount) | {"id": f"call-{next(_ids)}"} for amount in amounts]


def paying(*turns):
    """A model that makes each turn's payments, under ids that are new each time."""

    def script(prompt):
        turn = sum(message.type == "ai" for message in prompt)
        return wires(turns[turn]) if turn < len(turns) else "done"

    return ScriptedModel(script)


def inner(kind, tool, *turns):
    saver = False if "unsaved" in kind else True if kind == "lasting" else None
    if kind in ("create_agent", "unsaved", "lasting"):
        return create_agent(paying(*turns), [tool], checkpointer=saver)
    if kind == "ToolNode":
        steps = [
            (lambda state, turn=turn: {"messages": [AIMessage("", tool_calls=wires(turn))]}) | ToolNode([tool])
            for turn in turns
        ]
        return joined(steps)
    graph, last = StateGraph(MessagesState), START
    for at, turn in enumerate(turns):
        if "nested" in kind:
            child = inner("create_agent", tool, turn)
            graph.add_node(f"t{at}", lambda state, child=child: child.invoke({"messages": ["go"]}))
            graph.add_edge(last, last := f"t{at}")
            continue
        graph.add_node(f"m{at}", lambda state, turn=turn: {"messages": [AIMessage("", tool_calls=wires(turn))]})
        graph.add_node(f"t{at}", ToolNode([tool])).add_edge(last, f"m{at}").add_edge(f"m{at}", last := f"t{at}")
    return graph.compile(checkpointer=saver)


def joined(steps):
    def run(state):
        return {"messages": [message for step in steps for message in step.invoke(state)["messages"]]}

    async def arun(state):
        return {"messages": [message for step in steps for message in (await step.ainvoke(state))["messages"]]}

    return RunnableLambda(run, arun)


def amounts(result):
    return sorted(pause.value["args"]["amount"] for pause in result.pending)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("answer", "paid", "told"),
    [
        (APPROVE, [5], "paid 5"),
        (REJECT, [], "Error: the user rejected this call of 'wire'. Too much."),
        ({"type": "edit", "args": {"amount": 2}}, [2], "paid 2\n\n(The user edited this call before it ran."),
    ],
)
def test_the_run_pauses_and_the_answer_decides(drive, bank, caplog, kind, answer, paid, told):
    agent = drive(bank.agent(inner(kind, bank.tool, [5])))
    result = agent.run("go", thread="t")
    [pause] = result.pending
    assert (pause.tool, pause.value, bank.paid) == ("wire", {"tool": "wire", "args": {"amount": 5}}, [])
    assert agent.resume("t").pending == agent.pending("t") == [pause]
    assert agent.resume("t", answers(result, answer)).output.startswith(told)
    assert (bank.paid, type(bank.tool), caplog.text) == (paid, StructuredTool, "")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("turns", [[[5], [7], [9]], [[5], [5], [5]], [[5, 7, 9]], [[5, 5], [5, 5]]], ids=str)
def test_each_of_several_calls_is_asked_about_and_runs_once(drive, bank, kind, turns):
    agent, approved = drive(bank.agent(inner(kind, bank.tool, *turns))), []
    wanted = [amount for turn in turns for amount in turn]
    result = agent.run("go", thread="t")
    for _ in wanted:
        pause = result.pending[-1]
        approved.append(pause.value["args"]["amount"])
        result = agent.resume("t", {pause.id: APPROVE})
        assert all(bank.paid.count(amount) <= approved.count(amount) for amount in wanted)
    assert (sorted(bank.paid), result.output) == (wanted, ", ".join(f"paid {amount}" for amount in wanted))


@pytest.mark.parametrize("kind", ["create_agent", "unsaved", "nested unsaved"])
def test_parallel_calls_pause_together_and_each_gets_its_own_answer(drive, bank, kind):
    agent = drive(bank.agent(inner(kind, bank.tool, [5, 7], [9])))
    result = agent.run("go", thread="t")
    assert amounts(result) == [5, 7]
    result = agent.resume("t", {p.id: APPROVE if p.value["args"]["amount"] == 7 else REJECT for p in result.pending})
    assert (amounts(result), bank.paid) == ([9], [7])
    assert agent.resume("t", answers(result)).output.endswith("Too much., paid 7, paid 9")
    assert bank.paid == [7, 9]


def test_a_pause_stays_pending_though_its_tool_node_does_not_get_to_the_call(bank):
    saver, child = InMemorySaver(), inner("graph", bank.tool, [5, 7])
    started = threading.Barrier(2, timeout=5)

    class Together(Plugin):
        def before_tool(self, state, call):
            if call.name == "pay":
                started.wait()

    result = bank.agent(child, plugins=[Together(), Approval(["pay"])], checkpointer=saver).run("go", thread="t")
    one_at_a_time = bank.agent(child, config={"max_concurrency": 1}, checkpointer=saver)
    assert amounts(result) == amounts(one_at_a_time.resume("t")) == [5, 7]
    assert one_at_a_time.resume("t", answers(result)).output == "paid 5, paid 7"


@pytest.mark.parametrize("by_id", [True, False])
def test_an_approval_never_reaches_a_call_that_was_not_shown(bank, by_id):
    model = ScriptedModel([wires([5]), wires([500]), wires([500]), "done"])
    agent = bank.agent(create_agent(model, [bank.tool], checkpointer=False), checkpointer=InMemorySaver())
    agent.run("go", thread="t")
    for shown, paid in ((5, []), (500, [500])):
        [pause] = agent.pending("t")
        answer = {pause.id: APPROVE} if by_id else APPROVE
        agent.graph.invoke(Command(resume=answer), {"configurable": {"thread_id": "t"}})
        assert (pause.value["args"], bank.paid) == ({"amount": shown}, paid)


def pay_in_steps(database, ledger, kind):
    def pay(amount: int) -> str:
        """Pay."""
        with Path(ledger).open("a") as file:
            file.write(f"{amount} ")
        return f"paid {amount}"

    bank = Bank()
    bank.pay = pay
    with bank.agent(
        inner(kind, StructuredTool.from_function(pay, name="wire"), [5], [7]), checkpointer=database
    ) as agent:
        if not agent.threads.list():
            return amounts(agent.run("go", thread="t"))
        agent.threads.compact("t")
        result = agent.resume("t", {pause.id: APPROVE for pause in agent.pending("t")})
        return amounts(result) or result.output


@pytest.mark.parametrize("kind", ["create_agent", "unsaved"])
def test_another_process_resumes_a_compacted_thread(tmp_path, kind):
    args = str(tmp_path / "threads.db"), str(tmp_path / "ledger"), kind
    assert [pay_in_steps(*args), pay_in_steps(*args)] == [[5], [7]]
    assert in_another_process(pay_in_steps, *args) == "paid 5, paid 7"
    assert (tmp_path / "ledger").read_text() == "5 7 "


@pytest.mark.parametrize("kind", ["create_agent", "unsaved", "graph"])
@pytest.mark.parametrize("is_early", [True, False])
def test_an_answer_stands_after_an_error(drive, bank, kind, is_early):
    faults = []

    class Flaky(lc.AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            result = None if faults and is_early else handler(request)
            if faults:
                raise faults.pop()
            return result

    agent = drive(bank.agent(inner(kind, bank.tool, [5]), plugins=[Approval(["pay"]), Flaky()]))
    result = agent.run("go", thread="t")
    faults.append(OSError("down"))
    with pytest.raises(OSError, match="down"):
        agent.resume("t", answers(result))
    assert (agent.pending("t"), agent.resume("t").output, bank.paid) == ([], "paid 5", [5])


@pytest.mark.parametrize("kind", ["create_agent", "unsaved", "ToolNode"])
@pytest.mark.parametrize("bad", ["yes", {"type": "edit", "args": {"amount": "many"}}])
def test_a_bad_answer_leaves_the_pause_waiting(drive, bank, kind, bad):
    agent = drive(bank.agent(inner(kind, bank.tool, [5])))
    result = agent.run("go", thread="t")
    with pytest.raises(UpdateError, match="is invalid"):
        agent.resume("t", answers(result, bad))
    assert agent.pending("t") == result.pending
    assert (agent.resume("t", answers(result)).output, bank.paid) == ("paid 5", [5])


def test_a_rejection_holds_when_the_plugin_is_gone(bank):
    saver, child = InMemorySaver(), inner("create_agent", bank.tool, [5])
    result = bank.agent(child, checkpointer=saver).run("go", thread="t")
    output = bank.agent(child, plugins=[], checkpointer=saver).resume("t", answers(result, REJECT)).output
    assert ("rejected" in output, bank.paid) == (True, [])


def test_a_tool_that_catches_every_error_still_pauses(drive, bank):
    def work() -> str:
        with suppress(Exception):
            return said(inner("create_agent", bank.tool, [5]).invoke({"messages": ["go"]}))
        return "failed"

    agent = drive(scripted(after_calling(call("work")), work, bank.pay, plugins=[Approval(["pay"])]))
    *events, result = agent.stream("go", thread="t")
    assert not any(isinstance(event, ToolResult) for event in events)
    assert (agent.resume("t", answers(result)).output, bank.paid) == ("paid 5", [5])


def test_an_ancestor_asks_through_a_child_and_for_a_tool_that_was_approved_itself(drive, bank):
    child = bank.agent(inner("create_agent", bank.tool, [5], [7]), plugins=[Approval(["work"])], name="child")
    parent = scripted(after_calling(call("child", task="go")), bank.pay, subagents=[child], plugins=[Approval(["pay"])])
    result, asked = drive(parent).run("go", thread="t"), []
    while result.pending and len(asked) < 5:
        asked += [(pause.path[-1], pause.tool) for pause in result.pending]
        result = drive(parent).resume("t", answers(result))
    assert (asked, bank.paid) == ([("child", "work"), ("child", "wire"), ("child", "wire")], [5, 7])


def test_an_edit_is_judged_again(bank):
    class Cap(Plugin):
        def before_tool(self, state, call):
            return Deny("Over the cap.") if call.args.get("amount", 0) > 100 else None

    agent = bank.agent(inner("create_agent", bank.tool, [5]), plugins=[Approval(["pay"]), Cap()])
    result = agent.resume("t", answers(agent.run("go", thread="t"), {"type": "edit", "args": {"amount": 500}}))
    assert (result.output, bank.paid) == ("Error: Over the cap.", [])


def test_a_denied_call_is_a_result_for_the_inner_model(drive, bank):
    model = ScriptedModel([wires([5]), "gave up"])
    agent = drive(bank.agent(create_agent(model, [bank.tool]), plugins=[Guard(["pay"])]))
    assert (agent.run("go").output, bank.paid) == ("Error: 'pay' is not allowed now.", [])


def test_a_graph_on_a_saved_thread_of_its_own_is_told_that_nobody_can_be_asked(drive, bank):
    own = {"configurable": {"thread_id": "own"}}
    agent = drive(bank.agent(create_agent(paying([5]), [bank.tool], checkpointer=InMemorySaver()), config=own))
    assert ("a thread of its own" in agent.run("go").output, bank.paid) == (True, [])
    agent = drive(bank.agent(create_agent(paying([5]), [bank.tool]), config=own))
    assert (agent.resume("t", answers(agent.run("go", thread="t"))).output, bank.paid) == ("paid 5", [5])


def test_a_retry_needs_no_second_approval(drive, bank):
    faults = [OSError("down")]

    def pay(amount: int) -> str:
        """Pay."""
        if faults:
            raise faults.pop()
        return "paid"

    bank.pay, retry = pay, lc.ToolRetryMiddleware(initial_delay=0)
    agent = drive(
        bank.agent(create_agent(paying([5]), [StructuredTool.from_function(pay, name="wire")], middleware=[retry]))
    )
    assert agent.resume("t", answers(agent.run("go", thread="t"))).output == "paid"


@pytest.mark.parametrize("form", ["command", "artifact", "class", "coroutine", "failing", "asking"])
def test_any_form_of_tool_runs_once_in_a_graph_that_starts_again(drive, bank, form):
    paid = []

    def command(amount: int, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        paid.append(amount)
        return Command(update={"messages": [ToolMessage("paid", tool_call_id=call_id)]})

    def artifact(amount: int) -> tuple:
        paid.append(amount)
        return "paid", object()

    async def coroutine(amount: int) -> str:
        await asyncio.sleep(0)
        paid.append(amount)
        return "paid"

    def failing(amount: int) -> str:
        paid.append(amount)
        raise OSError("paid")

    def asking(amount: int) -> str:
        paid.append(interrupt("Sure?") and amount)
        return "paid"

    class Wire(BaseTool):
        def _run(self, amount: int, run_manager) -> str:
            paid.append(amount)
            return "paid"

    about = {"name": "wire", "description": "Pay."}
    bank.pay = tool = {
        "command": StructuredTool.from_function(command, **about),
        "artifact": StructuredTool.from_function(artifact, response_format="content_and_artifact", **about),
        "class": Wire(**about),
        "coroutine": StructuredTool.from_function(lambda amount: asyncio.run(coroutine(amount)), coroutine, **about),
        "failing": StructuredTool.from_function(failing, **about),
        "asking": StructuredTool.from_function(asking, **about),
    }[form]
    retry = lc.ToolRetryMiddleware(max_retries=0)
    child = create_agent(paying([5], [7]), [tool], middleware=[retry], checkpointer=None if form == "asking" else False)
    agent = drive(bank.agent(child, plugins=[Approval(["wire"])]))
    result = agent.run("go", thread="t")
    for _ in range(4 if form == "asking" else 2):
        result = agent.resume("t", answers(result))
    assert (result.output.count("paid"), paid) == (2, [5, 7])


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("kind", ["create_agent", "unsaved"])
def test_a_plain_parent_resumes_with_bare_answers(drive, bank, kind, durability):
    agent, config = bank.agent(inner(kind, bank.tool, [5], [5])), {"configurable": {"thread_id": "t"}}
    parent = StateGraph(MessagesState).add_node("agent", agent.graph).add_edge(START, "agent")
    graph = drive(parent.compile(checkpointer=InMemorySaver()))
    graph.invoke({"messages": ["go"]}, config, durability=durability)
    for paid in ([5], [5, 5]):
        state = graph.invoke(Command(resume=APPROVE), config, durability=durability)
        assert bank.paid == paid
    assert state["messages"][-1].text == "paid 5, paid 5"


def test_a_stored_result_is_redacted_and_comes_back_from_any_database(drive, database):
    bank, paid = Bank(), []

    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid ann@example.com"

    bank.pay, pii = pay, lc.PIIMiddleware("email", apply_to_tool_results=True)
    child = inner("unsaved", StructuredTool.from_function(pay, name="wire"), [5], [7])
    with bank.agent(child, plugins=[Approval(["pay"]), Timeout(30), pii], checkpointer=database) as agent:
        result = drive(agent).run("go", thread="t")
        for _ in range(2):
            result = drive(agent).resume("t", answers(result))
        assert (result.output.count("paid"), paid, b"ann@example.com" in raw_bytes(database)) == (2, [5, 7], False)


def test_a_graph_is_guarded_on_a_thread_that_has_only_the_tools_config(drive, bank):
    def work(config: RunnableConfig) -> str:
        """Work."""
        with ThreadPoolExecutor() as pool:
            return said(pool.submit(inner("create_agent", bank.tool, [5]).invoke, {"messages": "go"}, config).result())

    for tool in (work, StructuredTool.from_function(work)):
        agent = drive(scripted(after_calling(call("work")), tool, bank.pay, plugins=[Guard(["pay"])]))
        assert (agent.run("go").output, bank.paid) == ("Error: 'pay' is not allowed now.", [])


def test_a_call_is_denied_if_its_tool_has_returned_without_waiting_for_it(bank):
    later = []

    def work() -> str:
        """Work."""
        later.append(partial(copy_context().run, inner("unsaved", bank.tool, [5]).invoke, {"messages": "go"}))
        return "started"

    scripted(after_calling(call("work")), work, bank.pay, plugins=[Approval(["pay"])]).run("go", thread="t")
    assert ("the tool that would ask for it has ended" in said(later[0]()), bank.paid) == (True, [])
