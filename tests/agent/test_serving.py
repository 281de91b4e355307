import asyncio

import pytest

from schemakit import Agent, Engine, Plugin, RunStopped, ThreadBusy, UpdateError
from schemakit.events import ToolCall
from schemakit.serving import Runs
from schemakit.testing import ScriptedModel, call


def gated(checkpointer=None, **options):
    """An agent whose every turn waits at a gate, and then repeats the question."""
    gate = asyncio.Event()

    async def wait() -> str:
        """Wait."""
        await gate.wait()
        return "open"

    model = ScriptedModel(lambda prompt: call("wait") if prompt[-1].type == "human" else prompt[-3].text)
    return Agent(Engine(model, tools=[wait]), checkpointer=checkpointer, **options), gate


async def reach_gate(run):
    async for event in run:
        if isinstance(event, ToolCall):
            return


async def kinds(run):
    return [event.to_dict()["type"] async for event in run]


def asked(agent, thread="t"):
    return [message.text for message in agent.get_state(thread).messages if message.type == "human"]


def test_a_run_outlives_its_readers_and_a_late_one_gets_every_event():
    async def main():
        agent, gate = gated()
        async with Runs(agent) as runs:
            run = runs.start("a", thread="t")
            readers = [asyncio.create_task(kinds(run)), asyncio.create_task(run.result())]
            await reach_gate(run)
            for reader in readers:
                reader.cancel()
            assert runs.on("t") == [run]
            gate.set()
        assert runs.on("t") == [] and agent.get_state("t").final_output == "a"
        assert await kinds(run) == ["tool_call", "tool_result", "token", "result"]

    asyncio.run(main())


def test_the_runs_of_a_thread_keep_their_order_and_a_cancelled_one_adds_nothing():
    async def main():
        agent, gate = gated()
        async with Runs(agent) as runs:
            a, b, _, d = (runs.start(text, thread="t") for text in "abcd")
            await reach_gate(a)
            await reach_gate(runs.start("other", thread="u"))
            b.cancel()
            with pytest.raises(RunStopped, match="cancelled"):
                await kinds(b)
            gate.set()
            assert (await d.result()).output == "d"
        assert asked(agent) == ["a", "c", "d"]

    asyncio.run(main())


@pytest.mark.parametrize("thread", ["t", "t" * 2000], ids=["short", "stored under a digest"])
def test_a_run_waits_for_another_workers(database, thread):
    async def main():
        (one, gate), (other, its_gate) = gated(database), gated(database)
        its_gate.set()
        async with one, other, Runs(one) as here, Runs(other) as there:
            await reach_gate(here.start("a", thread=thread))
            second = there.start("b", thread=thread)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(second.result(), 0.3)
            gate.set()
            await second.result()
            assert asked(one, thread) == ["a", "b"]

    asyncio.run(main())


def test_a_run_that_meets_another_busy_thread_fails_once_and_the_next_goes_on(caplog):
    async def main():
        busy, gate = gated()

        class Meddle(Plugin):
            async def before_model(self, state):
                if state.last_message.text == "a":
                    await busy.arun("again", thread="u")

        agent = Agent(Engine(ScriptedModel(["Done."])), plugins=[Meddle()])
        async with Runs(busy) as others, Runs(agent) as runs:
            await reach_gate(others.start("hold", thread="u"))
            first, second = runs.start("a", thread="t"), runs.start("b", thread="t")
            assert (await second.result()).output == "Done."
            gate.set()
        with pytest.raises(ThreadBusy):
            await kinds(first)
        assert asked(agent) == ["a", "b"] and "the run on thread 't' failed" in caplog.text

    asyncio.run(main())


def test_a_run_needs_a_thread():
    with pytest.raises(UpdateError, match="id of a thread"):
        Runs(gated()[0]).start("a", thread=None)
