"""What an agent makes of a real client's replies: reasoning, cuts, refusals, errors and usage."""

import anthropic
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_openai.chat_models.base import BaseChatOpenAI

from schemakit import Agent, Engine, RunStopped
from schemakit.events import Token
from schemakit.plugins import Approval
from tests.providers.mock import Call, Failure, Reply, Usage


@pytest.fixture
def removed():
    return []


@pytest.fixture
def remove(removed):
    def remove(path: str) -> str:
        removed.append(path)
        return "removed"

    return remove


def test_tokens_stream_without_the_reasoning(provider, client, drive, remove):
    provider.script += [Reply("Removing it. ", [Call("remove", {"path": "a"})], "Hmm, well."), "It is gone now."]
    *events, result = drive(Agent(Engine(client(), tools=[remove]))).stream("Go.")
    tokens = [event.text for event in events if isinstance(event, Token)]
    assert len(tokens) > 2
    assert "".join(tokens) == "Removing it. It is gone now."
    assert result.output == "It is gone now."


def test_signed_reasoning_comes_back_whole_after_a_restart(provider, run, remove, tmp_path):
    def build():
        engine = Engine(provider.anthropic(), tools=[remove])
        return Agent(engine, plugins=[Approval(["remove"])], checkpointer=str(tmp_path / "db"))

    provider.script += [Reply("", [Call("remove", {"path": "a"})], "I should remove it.", "sig"), "Done."]
    (pause,) = run(build(), "Go.", thread="t").pending
    assert build().resume("t", {pause.id: {"type": "approve"}}).output == "Done."
    thinking = {"type": "thinking", "thinking": "I should remove it.", "signature": "sig"}
    assert provider.requests[1]["messages"][1]["content"][0] == thinking


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Reply("Half an ans", finish="length"), "truncated"),
        (Reply(reasoning="Thinking on and", finish="length"), "truncated"),
        (Reply(calls=[Call("remove", '{"path": "/ho')], finish="length"), "truncated"),
        (Reply("I will not.", finish="refusal"), "refused"),
        (Reply(finish="content_filter"), "refused"),
    ],
)
def test_a_reply_that_is_not_whole_ends_the_run_and_the_thread_goes_on(
    provider, client, run, remove, removed, reply, reason
):
    provider.script += [reply, "Done."]
    agent = Agent(Engine(client(), tools=[remove]))
    result = run(agent, "Go.", thread="t")
    assert (result.stop_reason, removed) == (reason, [])
    with pytest.raises(RunStopped, match=reason):
        _ = result.output
    assert run(agent, "Again.", thread="t").output == "Done."


@pytest.mark.parametrize("args", ['{"path": "/ho', "not json"])
def test_malformed_arguments_never_reach_the_tool(provider, client, run, remove, removed, args):
    provider.script += [Reply(calls=[Call("remove", args), Call("remove", {"path": "a"})]), "Done."]
    result = run(Agent(Engine(client(), tools=[remove])), "Go.")
    assert (result.output, removed) == ("Done.", ["a"])
    assert sorted(message.status for message in result.state.messages[2:4]) == ["error", "success"]


def test_broken_json_is_not_completed_whoever_makes_the_model_stream(provider, client, remove, removed):
    provider.script += [Reply(calls=[Call("remove", '{"path": "/ho')]), "Done."] * 2
    Agent(Engine(client(streaming=True), tools=[remove])).run("Go.")
    list(Agent(Engine(client(), tools=[remove])).graph.stream({"messages": ["Go."]}, stream_mode="messages"))
    assert (removed, len(provider.requests)) == ([], 4)
    provider.script += [Reply(calls=[Call("remove", '{"path": "/ho')])]
    reply = Engine(client(streaming=True), tools=[remove]).invoke({"messages": [HumanMessage("Go.")]})
    assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)


@pytest.mark.parametrize("failure", [Failure(429), Failure(500, after=Reply("Half"))], ids=["at once", "midway"])
def test_a_providers_error_leaves_the_thread_resumable(provider, client, run, remove, removed, failure):
    provider.script += [Reply(calls=[Call("remove", {"path": "a"})]), failure, "Done."]
    agent = Agent(Engine(client(), tools=[remove]))
    with pytest.raises((openai.APIError, anthropic.APIError)):
        run(agent, "Go.", thread="t")
    assert agent.resume("t").output == "Done."
    assert removed == ["a"]
    assert provider.requests[1]["messages"] == provider.requests[2]["messages"]


def test_usage_adds_up_over_calls(provider, client, run, remove):
    usage = Usage(input=100, output=20, cached=60, reasoning=5)
    provider.script += [Reply(calls=[Call("remove", {"path": "a"})], usage=usage), Reply("Done.", usage=usage)]
    spent = run(Agent(Engine(client(), tools=[remove])), "Go.").usage
    assert (spent.input_tokens, spent.output_tokens, spent.total_tokens) == (200, 40, 240)
    assert (spent.cached_tokens, spent.reasoning_tokens, spent.model_calls, spent.tool_calls) == (120, 10, 2, 1)


@pytest.mark.parametrize(("setting", "counted"), [(None, 15), (False, 0)])
def test_a_stream_from_a_compatible_server_is_counted_unless_that_is_turned_off(provider, setting, counted):
    provider.script += ["Done."]
    *_, result = Agent(Engine(provider.openai(stream_usage=setting))).stream("Go.")
    assert result.usage.total_tokens == counted


def test_a_stream_is_counted_when_the_client_class_has_lost_its_private_chunk_reader(provider, monkeypatch):
    name, model = "_convert_chunk_to_generation_chunk", provider.openai(stream_usage=None)
    vars(model)[name] = getattr(model, name)  # The client itself still needs it.
    monkeypatch.delattr(BaseChatOpenAI, name)
    provider.script += ["Done."]
    *_, result = Agent(Engine(model)).stream("Go.")
    assert (result.output, result.usage.total_tokens) == ("Done.", 15)


def test_a_stream_is_counted_when_the_model_is_wrapped(provider):
    provider.script += ["Done."]
    model = provider.openai(stream_usage=None).bind(seed=1).with_fallbacks([provider.anthropic()])
    *_, result = Agent(Engine(model)).stream("Go.")
    assert (result.usage.total_tokens, provider.requests[0]["seed"]) == (15, 1)


def test_a_fallback_model_takes_over_and_streams(provider, remove):
    provider.script += [Failure(), "The fallback speaks."]
    model = provider.openai().with_fallbacks([provider.anthropic()])
    *events, result = Agent(Engine(model, tools=[remove])).stream("Go.")
    assert "".join(event.text for event in events) == result.output == "The fallback speaks."
    assert len(events) > 1
