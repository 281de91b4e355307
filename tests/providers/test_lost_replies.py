"""A request that a provider has answered counts, whatever then becomes of the reply."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy

import pytest
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.types import interrupt
from pydantic import BaseModel

from schemakit import Agent, Engine
from schemakit.plugins import Budget, Plugin
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, scripted, texts
from tests.providers.mock import Failure, Reply
from tests.providers.playback import chunk, completion, output_text, response
from tests.providers.test_usage import PRICES, Router, asking


class Grade(BaseModel):
    score: int


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", completion("Not JSON.")),
        ("chat", completion('{"sco', "length")),
        ("responses", response(output_text("Not JSON."))),
    ],
    ids=["invalid", "cut", "responses"],
)
def test_a_budget_stops_a_tool_whose_replies_cannot_be_parsed(server, api, body):
    server.bodies += [body] * 5
    grader = getattr(server, api)("gpt-4o").with_structured_output(Grade)
    script, work = asking(lambda: grader.with_retry(stop_after_attempt=5, wait_exponential_jitter=False).invoke("Go."))
    result = scripted(script, work, plugins=[Budget(calls=3, prices=PRICES)]).run("Go.")
    assert (result.stop_reason, result.usage.model_calls, len(server.requests)) == ("budget_exhausted", 3, 2)
    assert result.usage.cost == 20_000


@pytest.mark.parametrize(("failure", "calls"), [(Failure(), 0), (Failure(after=Reply("Half")), 1)])
def test_a_tools_stream_that_fails_counts_if_it_had_begun(provider, client, failure, calls):
    provider.script += [failure]
    assert scripted(*asking(lambda: list(client().stream("Go.")))).run("Go.").usage.model_calls == 2 + calls


def test_a_reply_that_the_client_cannot_make_a_message_of_counts(server):
    server.bodies += [completion("", "tool_calls", ("call_1", "wipe", "[1]"))]
    assert scripted(*asking(lambda: server.chat().invoke("Go."))).run("Go.").usage.model_calls == 3


def test_a_stream_that_lacks_its_ending_is_charged_the_tokens_that_it_reported(server):
    server.bodies += [[chunk(content="Half") | {"usage": completion()["usage"]}], completion()]
    model = server.chat(streaming=True, require_finish_signal=True).with_fallbacks([server.chat()])
    assert Agent(Engine(model)).run("Go.").usage.total_tokens == 20_000


def test_a_callback_can_copy_the_prompt_of_a_call_that_may_be_retried():
    class Copying(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **details):
            if isinstance(inputs, list):
                copies.append(deepcopy(inputs))

    copies = []
    Agent(Engine(ScriptedModel(["Done."]).with_retry())).run("Go.", config={"callbacks": [Copying()]})
    assert [texts(each) for each in copies] == [["Go."]]


RETRIED = {
    "retry": lambda model: Agent(Engine(model.with_retry(wait_exponential_jitter=False)), plugins=[Budget(calls=2)]),
    "fallback": lambda model: Agent(Engine(model.with_fallbacks([model] * 2)), plugins=[Budget(calls=2)]),
    "router": lambda model: Agent(Engine(Router(ask=model).with_fallbacks([model] * 2)), plugins=[Budget(calls=2)]),
    "middleware": lambda model: Agent(Engine(model), plugins=[Budget(calls=2), ModelRetryMiddleware(initial_delay=0)]),
}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("how", RETRIED)
def test_a_budget_stops_the_retries_of_the_agents_own_answered_call(provider, how, streams):
    provider.script += [Failure(after=Reply("Half")) if streams else "Not JSON."] * 3
    model = provider.openai() if streams else provider.openai().bind(response_format=Grade)
    agent = RETRIED[how](model)
    result = list(agent.stream("Go."))[-1] if streams else agent.run("Go.")
    assert (result.stop_reason, result.usage.model_calls, len(provider.requests)) == ("budget_exhausted", 2, 2)
    assert streams or result.usage.total_tokens == 30


def test_the_agents_own_call_that_is_refused_does_not_count(provider):
    provider.script += [Failure(), Failure(), "Done."]
    result = RETRIED["retry"](provider.openai()).run("Go.")
    assert (result.output, result.usage.model_calls) == ("Done.", 1)


def test_the_state_has_a_reply_that_middleware_pauses_over(provider, drive):
    provider.script += ["Done."] * 2
    review = wrap_model_call(lambda request, handler: [handler(request), interrupt("?")][0])
    agent = drive(Agent(Engine(provider.openai()), plugins=[review]))
    paused = agent.run("Go.", thread="t")
    assert (paused.usage.total_tokens, agent.get_state("t").usage.total_tokens) == (15, 15)
    usage = agent.resume("t", {paused.pending[0].id: "yes"}).state.usage
    assert (usage.model_calls, usage.total_tokens) == (2, 30)


@pytest.mark.parametrize("where", ["middleware", "plugin"])
def test_a_reply_that_is_followed_by_an_error_counts_against_the_resume(provider, where):
    class Failing(Plugin):
        def after_model(self, state):
            raise ZeroDivisionError

    provider.script += ["Done."] * 2
    failing = Failing() if where == "plugin" else wrap_model_call(lambda request, handler: handler(request) and 1 / 0)
    agent = Agent(Engine(provider.openai()), plugins=[failing, Budget(calls=1)])
    with pytest.raises(ZeroDivisionError):
        agent.run("Go.", thread="t")
    result = agent.resume("t")
    assert (result.stop_reason, result.state.usage.total_tokens, len(provider.requests)) == ("budget_exhausted", 15, 1)


def test_a_parent_counts_a_child_that_fails_after_its_reply_once(provider):
    provider.script += ["Done."]
    failing = wrap_model_call(lambda request, handler: handler(request) and 1 / 0)
    child = Agent(Engine(provider.openai()), name="child", description="Helps.", plugins=[failing])
    assert scripted(after_calling(call("child", task="Go.")), subagents=[child]).run("Go.").usage.model_calls == 3


@pytest.mark.parametrize("how", ["abatch", "gather", "streams"])
def test_calls_in_flight_when_a_tool_reaches_the_budget_are_charged(provider, drive, how):
    model, has_stopped = provider.openai(), threading.Event()
    provider.script += [lambda body: has_stopped.wait(10) and "Done."] * 2

    async def read(prompt):
        return [each async for each in model.astream(prompt)]

    async def work() -> list:
        try:
            if how == "abatch":
                return await model.abatch(["Go."] * 4)
            return await asyncio.gather(*map(read if how == "streams" else model.ainvoke, ["Go."] * 4))
        finally:
            has_stopped.set()

    result = drive(scripted([call("work")], work, plugins=[Budget(calls=3, prices=PRICES)])).run("Go.")
    assert (result.stop_reason, result.usage.model_calls, result.state.usage.cost) == ("budget_exhausted", 3, 30)


def test_a_stream_that_nobody_reads_any_more_is_not_waited_for(drive):
    model, kept = ScriptedModel(lambda prompt: "Two words."), []

    async def work() -> str:
        kept.append(model.astream("Go."))
        await anext(kept[0])
        return (await model.ainvoke("Go.")).text

    assert drive(scripted([call("work")], work, plugins=[Budget(calls=2)])).run("Go.").stop_reason == "budget_exhausted"


@wrap_model_call
async def in_tasks(request, handler):
    return (await asyncio.gather(*(handler(request) for _ in range(4))))[0]


@wrap_model_call
def on_threads(request, handler):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(handler, [request] * 4))[-1]


@pytest.mark.parametrize("sampling", [in_tasks, on_threads], ids=["tasks", "threads"])
@pytest.mark.parametrize(("calls", "reason"), [(2, "budget_exhausted"), (4, "completed")])
def test_middleware_that_asks_several_times_at_once_cannot_overshoot(provider, drive, sampling, calls, reason):
    together = threading.Barrier(calls, timeout=10)
    provider.script += [lambda body: (together.wait(), "Done.")[1]] * 4
    result = drive(Agent(Engine(provider.openai()), plugins=[sampling, Budget(calls=calls)])).run("Go.")
    assert (result.stop_reason, len(provider.requests), result.state.usage.total_tokens) == (reason, calls, 15 * calls)


def test_a_call_that_middleware_cancels_counts():
    class Slow(ScriptedModel):
        async def _agenerate(self, *args, **kwargs):
            started.set()
            await asyncio.Event().wait()

    @wrap_model_call
    async def impatient(request, handler):
        slow = asyncio.create_task(handler(request.override(model=Slow([]))))
        await started.wait()
        slow.cancel()
        with suppress(asyncio.CancelledError):
            await slow
        return await handler(request)

    started = asyncio.Event()
    assert scripted(["Done."], plugins=[impatient]).run("Go.").usage.model_calls == 2
