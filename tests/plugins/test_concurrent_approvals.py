"""Approvals for the calls of two `create_agent`s that one tool runs at once."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph

from schemakit.plugins import Approval
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, scripted
from tests.plugins.kit import answers
from tests.plugins.test_foreign_approvals import Bank, amounts, inner
from tests.storage.workers import wait_until

WAYS = ["gather", "TaskGroup", "threads", "bare threads", "in a node"]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


class Branches:
    """One child pays 5 and the other 7. Each looks first, and `gates` may hold back a step such as ("look", 7)."""

    def __init__(self, way, saver=None):
        self.way, self.gates, self.began, self.running = way, {}, [], []

        def step(name):
            def is_open(amount):
                return self.gates.get((name, amount), lambda: True)

            def run(amount: int) -> str:
                self.began.append((name, amount))
                wait_until(is_open(amount))
                return f"{name} {amount}"

            async def arun(amount: int) -> str:
                self.began.append((name, amount))
                await until(is_open(amount))
                return f"{name} {amount}"

            return StructuredTool.from_function(run, arun, name, description="A step.")

        def script(prompt):
            name = {1: "look", 3: "pay"}.get(len(prompt))
            return call(name, amount=int(prompt[0].text)) if name else prompt[-1].text

        async def work(config: RunnableConfig) -> str:
            """Work."""
            return ", ".join(await self._both(config))

        pay = step("pay")
        self.child = create_agent(ScriptedModel(script), [step("look"), pay], checkpointer=saver)
        self.agent = scripted(after_calling(call("work")), work, pay, plugins=[Approval(["pay"])])

    @property
    def paid(self):
        return [amount for name, amount in self.began if name == "pay"]

    async def rest(self):
        await until(lambda: not self.running)

    def _one(self, amount, config, started):
        try:
            for state in self.child.stream({"messages": str(amount)}, config, stream_mode="values"):
                started.set()
                said = state["messages"][-1].text
            return said
        finally:
            started.set()
            self.running.remove(amount)

    async def _aone(self, amount):
        self.running.append(amount)
        try:
            return (await self.child.ainvoke({"messages": str(amount)}))["messages"][-1].text
        finally:
            self.running.remove(amount)

    async def _in_thread(self, amount, config):
        """LangGraph tells a task's children apart by the order in which they start."""
        self.running.append(amount)
        started = threading.Event()
        if self.way == "threads":
            result = asyncio.ensure_future(asyncio.to_thread(self._one, amount, None, started))
        else:
            result = asyncio.wrap_future(ThreadPoolExecutor(1).submit(self._one, amount, config, started))
        await until(started.is_set)
        return result

    async def _gathered(self):
        return await asyncio.gather(self._aone(5), self._aone(7))

    async def _both(self, config):
        if self.way == "gather":
            return await self._gathered()
        if self.way == "TaskGroup":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._aone(amount)) for amount in (5, 7)]
            return [task.result() for task in tasks]
        if self.way == "in a node":

            async def node(state):
                return {"messages": await self._gathered()}

            graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()
            return [message.text for message in (await graph.ainvoke({"messages": []}))["messages"]]
        return await asyncio.gather(*[await self._in_thread(amount, config) for amount in (5, 7)])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("saver", [None, False])
def test_a_call_that_comes_after_the_pause_is_asked_about_in_the_resume(way, saver):
    async def main():
        agent = (branches := Branches(way, saver)).agent
        branches.gates["look", 7] = (has_paused := threading.Event()).is_set
        result = await agent.arun("go", thread="t")
        has_paused.set()
        for amount, approved in ((5, set()), (7, {5})):
            await branches.rest()
            assert amounts(result) == [amount]
            assert set(branches.paid) <= approved
            branches.gates["look", 7] = lambda: 5 in branches.paid
            result = await agent.aresume("t", answers(result))
        assert (result.output, sorted(branches.paid)) == ("pay 5, pay 7", [5, 7])

    asyncio.run(main())


@pytest.mark.parametrize("way", ["gather", "threads"])
def test_a_child_that_outlives_the_whole_run_does_not_pay_again(way):
    async def main():
        agent = (branches := Branches(way)).agent
        branches.gates["look", 5] = lambda: ("look", 7) in branches.began
        branches.gates["look", 7] = (is_over := threading.Event()).is_set
        result = await agent.arun("go", thread="t")
        branches.gates["look", 7] = lambda: 5 in branches.paid
        for _ in range(2):
            result = await agent.aresume("t", answers(result))
        is_over.set()
        await branches.rest()
        assert (result.output, branches.paid, await agent.apending("t")) == ("pay 5, pay 7", [5, 7], [])

    asyncio.run(main())


@pytest.mark.parametrize("way", WAYS)
def test_an_approved_call_that_is_running_outlasts_the_other_childs_pause(way):
    async def main():
        agent = (branches := Branches(way, saver=False)).agent
        branches.gates["look", 7] = (has_paused := threading.Event()).is_set
        result = await agent.arun("go", thread="t")
        has_paused.set()
        await branches.rest()
        branches.gates = {("look", 7): lambda: 5 in branches.paid, ("pay", 5): lambda: 7 not in branches.running}
        result = await agent.aresume("t", answers(result))
        await branches.rest()
        assert (amounts(result), branches.paid) == ([7], [5])
        assert ((await agent.aresume("t", answers(result))).output, branches.paid) == ("pay 5, pay 7", [5, 7])

    asyncio.run(main())


def test_an_approval_stands_if_its_call_comes_after_the_next_pause():
    async def main():
        agent = (branches := Branches("gather", saver=False)).agent
        branches.gates["look", 7] = (has_paused := threading.Event()).is_set
        first = await agent.arun("go", thread="t")
        has_paused.set()
        await branches.rest()
        has_paused.clear()
        branches.gates = {("look", 5): has_paused.is_set}
        second = await agent.aresume("t", answers(first))
        has_paused.set()
        await branches.rest()
        assert (amounts(first), amounts(second), branches.paid) == ([5], [7], [])
        assert ((await agent.aresume("t", answers(second))).output, sorted(branches.paid)) == ("pay 5, pay 7", [5, 7])

    asyncio.run(main())


def test_a_cancel_stops_an_approved_call():
    async def main():
        began, stopped = asyncio.Event(), []

        async def pay(amount: int) -> str:
            """Pay."""
            try:
                began.set()
                await asyncio.sleep(20)
            except asyncio.CancelledError:
                stopped.append(amount)
                raise

        (bank := Bank()).pay = pay
        agent = bank.agent(inner("create_agent", StructuredTool.from_function(coroutine=pay, name="wire"), [5]))
        running = asyncio.ensure_future(agent.aresume("t", answers(await agent.arun("go", thread="t"))))
        await began.wait()
        running.cancel()
        await asyncio.wait([running])
        assert stopped == [5]

    asyncio.run(main())


def test_a_child_that_outlives_a_cancel_leaves_its_call_to_the_resume():
    async def main():
        agent = (branches := Branches("threads")).agent
        is_cancelled = threading.Event()
        branches.gates = {("look", amount): is_cancelled.is_set for amount in (5, 7)}
        running = asyncio.ensure_future(agent.arun("go", thread="t"))
        await until(lambda: len(branches.began) == 2)
        running.cancel()
        await asyncio.wait([running])
        is_cancelled.set()
        await branches.rest()
        result, asked = await agent.aresume("t"), []
        while result.pending:
            await branches.rest()
            asked += amounts(result)
            result = await agent.aresume("t", answers(result))
        assert (result.output, sorted(asked), sorted(branches.paid)) == ("pay 5, pay 7", [5, 7], [5, 7])

    asyncio.run(main())
