"""Each request to a provider counts once, with its tokens and price, whatever code is around the client."""

import asyncio
from typing import Any

import pytest
from langchain.agents.middleware import before_model, wrap_model_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import ConfigurableField, Runnable, RunnableBranch, RunnableLambda, RunnableParallel
from langgraph.types import interrupt

from schemakit import Agent, Engine, LLMState, MultiAgent
from schemakit.events import Token
from schemakit.plugins import Budget, WrapUp
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, scripted
from tests.providers.playback import candidate
from tests.providers.test_prices import listed

PRICES = {"gpt-4o": (1e6, 1e6), "scripted": (0, 0)}
"""A dollar for each of the mock's tokens, of which a reply has 15."""


class Router(BaseChatModel):
    ask: Any

    @property
    def _llm_type(self):
        return "router"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self.ask.invoke(messages))])


class AsyncRouter(Router):
    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=await self.ask.ainvoke(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        return (ChatGenerationChunk(message=chunk) for chunk in self.ask.stream(messages))


class Custom(Runnable):
    def __init__(self, bound):
        self.bound = bound

    def invoke(self, input, config=None, **options):
        return rebuilt(self.bound.invoke(input, config))


def rebuilt(reply):
    return AIMessage(reply.text)


def twice(model):
    return model | (lambda reply: "Again.") | model


def as_model(agent):
    return RunnableLambda(lambda prompt: agent.run("Go.").state.last_ai_message)


def alternative(default, **others):
    return default.configurable_alternatives(ConfigurableField(id="kind"), **others)


def asking(ask):
    def work() -> str:
        ask()
        return "Asked."

    return after_calling(call("work")), work


def last_of(agent, streams, **options):
    return agent.stream("Go.", **options)[-1] if streams else agent.run("Go.", **options)


REACHED = {
    "sequence": lambda model: model | rebuilt,
    "branch": lambda model: RunnableBranch((lambda prompt: True, model | rebuilt), rebuilt),
    "parallel": lambda model: RunnableParallel(a=model.bind(seed=1).with_retry()) | (lambda all: rebuilt(all["a"])),
    "default": lambda model: alternative(model | rebuilt, unused=model),
    "alternative": lambda model: alternative(ScriptedModel([]), other=model | rebuilt).with_config(kind="other"),
    "configurable step": lambda model: model.configurable_fields(seed=ConfigurableField(id="seed")) | rebuilt,
    "fallback": lambda model: ScriptedModel(lambda prompt: OSError()).with_fallbacks([model | rebuilt]),
}
HIDDEN = {
    "closure": lambda model: RunnableLambda(lambda prompt: model.invoke(prompt)),
    "runnable": Custom,
    "router": lambda model: Router(ask=model),
    "async router": lambda model: AsyncRouter(ask=model),
    "router with a new reply": lambda model: Router(ask=model | rebuilt),
    "router in a router": lambda model: Router(ask=AsyncRouter(ask=model)) | rebuilt,
    "agent": lambda model: as_model(Agent(Engine(model))),
    "agent in a router": lambda model: Router(ask=as_model(Agent(Engine(model)))),
}
AROUND = REACHED | HIDDEN


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", AROUND)
def test_as_an_engines_model(provider, drive, kind, streams):
    provider.script += ["Done."]
    model = AROUND[kind](provider.openai(stream_usage=None if kind in REACHED else True))
    result = last_of(drive(Agent(Engine(model), plugins=[Budget(calls=1, prices=PRICES)])), streams)
    assert (result.output, result.usage.model_calls, result.usage.cost) == ("Done.", 1, 15)
    assert result.state.usage == result.usage


@pytest.mark.parametrize("kind", AROUND)
def test_with_no_budget(provider, run, kind):
    provider.script += ["Done."]
    usage = run(Agent(Engine(AROUND[kind](provider.openai()))), "Go.").usage
    assert (usage.model_calls, usage.total_tokens) == (1, 15)


@pytest.mark.parametrize("method", ["invoke", "ainvoke", "stream", "astream"])
@pytest.mark.parametrize("kind", HIDDEN)
def test_in_a_tool(provider, kind, method):
    provider.script += ["Done."]
    model = HIDDEN[kind](provider.openai())

    async def work() -> str:
        given = getattr(model, method)("Go.")
        if method == "astream":
            return str([chunk async for chunk in given])
        return str(await given if method == "ainvoke" else list(given))

    result = scripted(after_calling(call("work")), work, plugins=[Budget(calls=2, prices=PRICES)]).run("Go.")
    assert (result.usage.model_calls, result.usage.cost, len(provider.requests)) == (2, 15, 1)


@pytest.mark.parametrize("wrap", [lambda model: model, HIDDEN["router"]])
@pytest.mark.parametrize("how", ["generate", "agenerate", "batch", "in a stream"])
def test_calls_that_only_overlap_each_count(provider, wrap, how):
    provider.script += ["Done."] * 2
    model, prompts = wrap(provider.openai()), [[HumanMessage("Go.")]] * 2

    def ask():
        if how == "in a stream":
            return [model.invoke("Go.") for at, _ in enumerate(provider.openai().stream("Go.")) if at == 0]
        return asyncio.run(model.agenerate(prompts)) if how == "agenerate" else getattr(model, how)(prompts)

    usage = scripted(*asking(ask), plugins=[Budget(prices=PRICES, calls=9)]).run("Go.").usage
    assert (usage.model_calls, usage.cost) == (4, 30)


@pytest.mark.parametrize("in_tool", [False, True])
@pytest.mark.parametrize("kind", ["router", "async router", "agent"])
def test_a_budget_stops_it_between_two_requests(provider, drive, kind, in_tool):
    provider.script += ["Done."] * 2
    model = HIDDEN[kind](twice(provider.openai()))
    if kind == "agent":
        inner = Agent(Engine(twice(provider.openai())))
        model = RunnableLambda(lambda prompt: AIMessage(inner.run("Go.").output))

    async def work() -> str:
        return (await model.ainvoke("Go.")).text

    engine = Engine(ScriptedModel([call("work")]), tools=[work]) if in_tool else Engine(model)
    result = drive(Agent(engine, plugins=[Budget(calls=1 + in_tool)])).run("Go.")
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 1 + in_tool)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("kind", ["sequence", "router", "agent"])
def test_it_gives_a_last_answer_beyond_the_budget(provider, kind):
    provider.script += ["Done."]
    result = Agent(Engine(AROUND[kind](provider.openai())), plugins=[Budget(calls=0), WrapUp()]).run("Go.")
    assert (result.stop_reason, result.output, result.usage.model_calls) == ("budget_exhausted", "Done.", 1)


def test_an_ancestors_budget_stops_a_childs_router(provider):
    provider.script += ["Done."] * 2
    child = Agent(Engine(Router(ask=twice(provider.openai()))), name="child", description="Helps.")
    result = scripted([call("child", task="Go.")], subagents=[child], plugins=[Budget(calls=2)]).run("Go.")
    assert (result.stop_reason, result.usage.model_calls, len(provider.requests)) == ("budget_exhausted", 2, 1)


def test_a_fallback_asks_the_budget_again_after_a_pipeline_has_spent(provider):
    provider.script += ["Done."] * 2
    model = (provider.openai() | (lambda reply: 1 / 0)).with_fallbacks([provider.openai()])
    result = Agent(Engine(model), plugins=[Budget(calls=1)]).run("Go.")
    assert (result.stop_reason, len(provider.requests)) == ("budget_exhausted", 1)


def test_the_tool_calls_that_a_router_reads_from_text_count(provider):
    provider.script += ["Done."]
    router = Router(ask=provider.openai() | (lambda reply: AIMessage("", tool_calls=[call("absent") | {"id": "c"}])))
    assert Agent(Engine(router), max_steps=1).run("Go.").usage.tool_calls == 1


def test_a_pipeline_streams_with_its_clients_as_they_are_and_leaves_them_so(provider):
    provider.script += ["Two words."]
    agent = Agent(Engine((model := provider.openai(stream_usage=None)) | rebuilt))
    model.seed = 7
    assert sum(isinstance(event, Token) for event in agent.stream("Go.")) > 1
    assert (provider.requests[0]["seed"], model.stream_usage) == (7, None)


@pytest.mark.parametrize("where", ["tool", "middleware"])
def test_a_streamed_run_does_not_make_a_side_call_stream(provider, where):
    provider.script += ["Done."]
    model = provider.openai(stream_usage=None)
    hook, budget = before_model(lambda state, runtime: model.invoke("Go.") and None), Budget(calls=9, prices=PRICES)
    if where == "tool":
        agent = scripted(*asking(lambda: model.invoke("Go.")), plugins=[budget])
    else:
        agent = scripted(["Done."], plugins=[hook, budget])
    assert list(agent.stream("Go."))[-1].usage.cost == 15


@pytest.mark.parametrize("kind", ["closure", "router"])
def test_a_stream_with_no_usage_is_estimated_for_a_budget(provider, kind, caplog):
    provider.script += ["word " * 100] * 2
    model = twice(HIDDEN[kind](provider.openai(stream_usage=None)))
    *_, result = Agent(Engine(model), plugins=[Budget(tokens=100)]).stream("Go.")
    assert (result.stop_reason, result.usage.model_calls, len(provider.requests)) == ("budget_exhausted", 1, 1)
    assert "'gpt-4o' reports no usage" in caplog.text


@pytest.mark.parametrize("kind", ["configurable", "sequence", "router"])
def test_the_price_is_that_of_the_clients_address(kind):
    class Hosted(ScriptedModel):
        base_url: str = "https://api.groq.com"  # Only a label: a scripted model sends nothing.

    def cost(model):
        return Agent(Engine(model), plugins=[Budget(cost=1)]).run("Go.").usage.cost

    hosts = [
        Hosted(lambda prompt: "Done.", model_name="openai/gpt-oss-120b", **address)
        for address in ({}, {"base_url": "https://openrouter.ai/api/v1"})
    ]
    around = AROUND.get(kind, alternative)
    assert cost(around(hosts[0])) == cost(hosts[0]) != cost(hosts[1]) == cost(around(hosts[1]))


@pytest.mark.parametrize("where", ["pipeline", "a tool's engine"])
def test_geminis_audio(server, drive, where):
    body = candidate({"text": "Done."}) | {"modelVersion": "gemini-3-flash-preview"}
    body["usageMetadata"] |= {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 6000}]}
    server.bodies += [body]
    budget, ears = Budget(cost=9, prices=PRICES), Engine(server.gemini())
    if where == "pipeline":
        agent = Agent(Engine(server.gemini() | rebuilt), plugins=[budget])
    else:
        agent = scripted(*asking(lambda: ears.invoke(LLMState(messages=["Go."]))), plugins=[budget])
    assert drive(agent).run("Go.").usage.cost == listed(body, "google")


@pytest.mark.parametrize("kind", ["sequence", "agent"])
def test_the_state_has_what_a_paused_model_has_used(provider, drive, kind):
    provider.script += ["Done."] * 2
    agent = drive(Agent(Engine(AROUND[kind](provider.openai()) | (lambda reply: interrupt("?") and reply))))
    paused = agent.run("Go.", thread="t")
    assert (paused.usage.total_tokens, paused.state.usage, agent.get_state("t").usage) == (15, *[paused.usage] * 2)
    usage = agent.resume("t", {paused.pending[0].id: "yes"}).state.usage
    assert (usage.model_calls, usage.total_tokens) == (len(provider.requests), 15 * len(provider.requests))


def test_the_state_has_what_a_failed_model_has_used(provider, checkpointer):
    provider.script += ["Done."] * 2
    outcomes = iter([0, 1])
    model = provider.openai() | (lambda reply: 1 / next(outcomes) and reply)
    with Agent(Engine(model), checkpointer=checkpointer) as agent:
        with pytest.raises(ZeroDivisionError):
            agent.run("Go.", thread="t")
        assert agent.get_state("t").usage.total_tokens == 15
        assert agent.resume("t").state.usage.total_tokens == agent.get_state("t").usage.total_tokens == 30


def test_an_agent_that_pauses_inside_a_model_counts_each_call_once(drive):
    def ask() -> str:
        return interrupt("?")

    inner = scripted(after_calling(call("ask")), ask, name="inner")
    agent = drive(Agent(Engine(as_model(inner)), plugins=[Budget(calls=2)]))
    paused = agent.run("Go.", thread="t")
    result = agent.resume("t", {paused.pending[0].id: "yes"})
    assert (paused.state.usage.model_calls, result.output, result.state.usage.model_calls) == (1, "yes", 2)


def test_routers_that_start_together_cannot_overshoot():
    model = ScriptedModel(lambda prompt: "Done.")
    members = [Agent(Engine(AsyncRouter(ask=model)), name=f"m{at}") for at in range(8)]
    result = MultiAgent(members, mode="parallel", plugins=[Budget(calls=3)]).run("Go.")
    assert result.stop_reason == "budget_exhausted" and 0 < result.usage.model_calls == len(model.prompts) <= 3


def test_a_router_that_middleware_puts_in_counts_its_requests(provider):
    provider.script += ["Done."] * 2
    swap = wrap_model_call(lambda request, ask: ask(request.override(model=Router(ask=twice(provider.openai())))))
    usage = scripted([], plugins=[swap]).run("Go.").usage
    assert (usage.model_calls, usage.total_tokens) == (2, 30)
