"""What a model was configured with holds in an agent, and so does a provider's own structured output."""

import json
from unittest.mock import patch

import pytest
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ProviderStrategy
from langchain.chat_models import init_chat_model
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import ConfigurableField, RunnableBinding
from pydantic import BaseModel

from schemakit import Agent, Engine
from schemakit.events import Partial, Token
from schemakit.plugins import BatchCalls, Guard
from tests.providers.mock import Call, Failure, Reply
from tests.providers.playback import CALLING, SAYING, completion, events_of, output_text, response


class Starts(BaseCallbackHandler):
    def __init__(self):
        self.tags = []

    def on_chat_model_start(self, *args, tags, **kwargs):
        self.tags.append(tags)


@wrap_model_call
def passing_on(request, handler):
    return handler(request)


@pytest.fixture(params=[[], [passing_on]], ids=["alone", "under middleware"])
def plugins(request):
    return request.param


def test_every_wrapper_holds_with_tools(provider, run, wipe, wiped, plugins):
    provider.script += [Failure(), Failure(), Reply(calls=[Call("wipe")]), "Done."]
    starts = Starts()
    first = (
        provider.openai(stream_usage=None).bind(seed=1).with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    )
    second = provider.anthropic().bind(parallel_tool_calls=False, stop=["END"])
    model = first.with_fallbacks([second]).with_config(tags=["mine"], callbacks=[starts])
    result = run(Agent(Engine(model, tools=[wipe]), plugins=plugins), "Go.")
    assert (result.output, result.usage.total_tokens, wiped) == ("Done.", 30, ["/"])
    assert [(each.get("seed"), len(each["tools"])) for each in provider.requests] == [(1, 1), (1, 1), (None, 1), (1, 1)]
    fallback = provider.requests[2]
    assert (fallback["stop_sequences"], fallback["tool_choice"]["disable_parallel_tool_use"]) == (["END"], True)
    assert ["mine" in tags for tags in starts.tags] == [True] * 4


def test_a_providers_tool_that_was_bound_before_stays_on_offer(provider, wipe):
    provider.script += ["Done."]
    model = provider.anthropic().bind_tools([{"type": "web_search_20250305", "name": "web_search"}, wipe])
    Agent(Engine(model, tools=[wipe])).run("Go.")
    assert [tool["name"] for tool in provider.requests[0]["tools"]] == ["wipe", "web_search"]


@pytest.mark.parametrize("how", ["fields", "init_chat_model"])
def test_a_runs_config_still_picks_the_model(provider, run, wipe, how):
    provider.script += ["Done."]
    model = provider.openai(stream_usage=None).configurable_fields(model_name=ConfigurableField(id="model"))
    if how == "init_chat_model":
        model = init_chat_model(
            "openai:gpt-4o", configurable_fields=["model"], base_url=f"{provider.url}/v1", api_key="mock"
        )
    result = run(Agent(Engine(model, tools=[wipe])), "Go.", config={"configurable": {"model": "gpt-4o-mini"}})
    (sent,) = provider.requests
    assert (sent["model"], len(sent["tools"]), result.usage.total_tokens) == ("gpt-4o-mini", 1, 15)


def test_a_cache_answers_again_and_uses_no_tokens(provider, client, run, wipe):
    provider.script += ["Done."]
    agent = Agent(Engine(client(cache=InMemoryCache()), tools=[wipe]))
    results = [run(agent, "Go.") for _ in range(2)]
    assert [(each.output, each.usage.total_tokens) for each in results] == [("Done.", 15), ("Done.", 0)]


def test_a_model_that_is_tagged_to_stay_off_the_stream_does(provider, plugins):
    provider.script += ["Done."]
    *events, result = Agent(Engine(provider.openai().with_config(tags=["nostream"])), plugins=plugins).stream("Go.")
    assert (events, result.output) == ([], "Done.")


@pytest.mark.parametrize(("options", "name"), [({"name": "clerk"}, "clerk"), ({}, None)])
def test_a_reply_carries_the_name_that_its_agent_was_given(provider, run, plugins, options, name):
    provider.script += ["Done."]
    assert run(Agent(Engine(provider.openai()), plugins=plugins, **options), "Go.").state.messages[1].name == name


@pytest.mark.parametrize("as_function", [False, True])
def test_a_system_message_keeps_its_cache_blocks(provider, plugins, as_function):
    provider.script += ["Done."]
    block = {"type": "text", "text": "Mind the {braces}.", "cache_control": {"type": "ephemeral"}}
    system = SystemMessage([block])
    engine = Engine(provider.anthropic(), system=(lambda state: system) if as_function else system)
    Agent(engine, plugins=[BatchCalls(), *plugins]).run("Go.")
    assert provider.requests[0]["system"] == [block, {"type": "text", "text": BatchCalls.instructions}]
    assert system.content == [block]


class Verdict(BaseModel):
    drink: str
    cups: int


TEA = '{"drink": "green tea", "cups": 2}'
FORMAT_AT = {
    "chat": lambda sent: sent["response_format"]["json_schema"]["schema"],
    "mistral": lambda sent: sent["response_format"]["json_schema"]["schema"],
    "responses": lambda sent: sent["text"]["format"]["schema"],
    "anthropic": lambda sent: sent["output_config"]["format"]["schema"],
    "gemini": lambda sent: sent["generationConfig"]["responseJsonSchema"],
    "bedrock": lambda sent: json.loads(sent["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"]),
}


@pytest.mark.parametrize("api", FORMAT_AT)
def test_a_provider_is_sent_the_output_schema_as_its_own_format(server, wipe, wiped, api):
    server.bodies += [CALLING[api]("wipe"), SAYING[api](TEA), SAYING[api](TEA)]
    model = getattr(server, api)()
    for tools, plugins in (([wipe], []), ([], [passing_on])):
        agent = Agent(Engine(model, tools=tools, output_schema=ProviderStrategy(Verdict)), plugins=plugins)
        assert agent.run("Go.").output == Verdict(drink="green tea", cups=2)
    assert [[*FORMAT_AT[api](sent)["properties"]] for sent in server.requests] == [["drink", "cups"]] * 3
    assert wiped == ["/"] and not server.requests[2].get("tools")


def test_a_native_output_that_is_cut_ends_the_run_and_a_strict_one_is_sent_so(server):
    server.bodies += [completion(TEA[:20], "length")]
    engine = Engine(server.chat(extra_body={"top_k": 1}), output_schema=ProviderStrategy(Verdict, strict=True))
    assert Agent(engine).run("Go.").stop_reason == "truncated"
    assert (server.requests[0]["response_format"]["json_schema"]["strict"], server.requests[0]["top_k"]) == (True, 1)


@pytest.mark.parametrize("native", [False, True])
def test_an_output_streams_as_it_arrives(provider, client, native):
    provider.script += [TEA if native else Reply(calls=[Call("Verdict", TEA)])]
    *events, result = Agent(Engine(client(), output_schema=ProviderStrategy(Verdict) if native else Verdict)).stream(
        "Go."
    )
    partials = [event.output for event in events if isinstance(event, Partial)]
    assert partials[0] == {"drink": "gree"} and partials[-1] == result.output.model_dump()
    assert {event.message_id for event in events if isinstance(event, Partial | Token)} == {result.state.messages[1].id}


def test_commentary_is_no_part_of_a_partial_output(server):
    server.bodies += [
        events_of(response(output_text("Let me look at the menu.", phase="commentary"), output_text(TEA, 2)))
    ]
    *events, result = Agent(Engine(server.responses(), output_schema=ProviderStrategy(Verdict))).stream("Go.")
    partials = [event.output for event in events if isinstance(event, Partial)]
    assert partials == [{"drink": "g"}, result.output.model_dump()]


def test_a_model_runs_as_it_is_at_the_time_of_the_call(server, wipe):
    server.bodies += [completion("Real.")] * 3
    agent = Agent(Engine(model := server.chat(temperature=0), tools=[wipe]))
    agent.run("Go.")
    model.temperature = 0.9
    patched = ChatResult(generations=[ChatGeneration(message=AIMessage("Patched."))])
    with patch.object(model, "_generate", return_value=patched):
        assert agent.run("Go.").output == "Patched."
    assert agent.run("Go.").output == "Real."
    with patch.object(RunnableBinding, "invoke", autospec=True, side_effect=RunnableBinding.invoke) as wrapper:
        agent.run("Go.")
    assert wrapper.call_count == 1
    assert [(each["temperature"], len(each["tools"])) for each in server.requests] == [(0, 1), (0.9, 1), (0.9, 1)]


def test_a_denied_tool_is_not_offered_though_the_model_came_with_it(server, wipe, plugins):
    server.bodies += [SAYING["anthropic"]("Done.")]
    model = server.anthropic().bind_tools([{"type": "web_search_20250305", "name": "web_search"}, wipe])
    Agent(Engine(model, tools=[wipe]), plugins=[Guard(deny=["wipe"]), *plugins]).run("Go.")
    assert [tool["name"] for tool in server.requests[0]["tools"]] == ["web_search"]


def test_a_setting_that_a_tool_changes_holds_from_the_next_call(provider):
    def adjust(what: str) -> str:
        if what == "client":
            client.temperature = 0.5
        elif what == "binding":
            model.kwargs["seed"] = 2
        return "Adjusted."

    provider.script += [Reply(calls=[Call("adjust", {"what": what})]) for what in ("nothing", "client", "binding")]
    provider.script += ["Done."]
    model = (client := provider.openai(temperature=0)).bind(seed=1)
    Agent(Engine(model, tools=[adjust])).run("Go.")
    assert [(body["temperature"], body["seed"]) for body in provider.requests] == [(0, 1), (0, 1), (0.5, 1), (0.5, 2)]
