"""Checks against a real model behind an OpenAI-compatible API. `make test-live` runs them."""

import os

import pytest
from langchain_openai import ChatOpenAI

from schemakit import Agent, Engine, LLMState, Update
from schemakit.events import Token
from schemakit.plugins import Approval, Guard

QUESTION = "What is the weather in Paris? Use the get_weather tool."


class Trip(LLMState):
    city: str = ""


def get_weather(city: str) -> Update:
    """Get the weather in a city."""
    return Update("Sunny, 21 degrees.", city=city)


@pytest.fixture(scope="module")
def model():
    if missing := [name for name in ("SCHEMAKIT_LIVE_URL", "SCHEMAKIT_LIVE_MODEL") if not os.environ.get(name)]:
        pytest.exit(
            f"Set {' and '.join(missing)}. The check needs the base URL of an OpenAI-compatible server, ending in /v1, "
            "and a model's name. If the server wants a key, set SCHEMAKIT_LIVE_KEY.",
            returncode=2,
        )
    return ChatOpenAI(
        base_url=os.environ["SCHEMAKIT_LIVE_URL"],
        model=os.environ["SCHEMAKIT_LIVE_MODEL"],
        api_key=os.environ.get("SCHEMAKIT_LIVE_KEY") or "none",
        temperature=0,
        max_tokens=128,
        timeout=300,
    )


def forecaster(model, *plugins, **options):
    # A small model repeats its call for as long as the tool is on offer.
    once = Guard(["get_weather"], when=lambda state: bool(state.city))
    return Agent(Engine(model, tools=[get_weather]), state=Trip, plugins=[once, *plugins], max_steps=4, **options)


def show(result):
    for message in result.state.messages:
        calls = [(call["name"], call["args"]) for call in getattr(message, "tool_calls", ())]
        print(f"{message.type}: {calls or message.text}")
    print(f"{result.stop_reason}, {result.usage.total_tokens} tokens")


def test_the_model_calls_a_tool_and_answers(model):
    show(result := forecaster(model).run(QUESTION))
    assert "paris" in result.state.city.lower()
    assert result.output
    assert result.usage.total_tokens > 0


def test_the_answer_streams_and_is_counted(model):
    *events, result = forecaster(model).stream(QUESTION)
    show(result)
    tokens = [event.text for event in events if isinstance(event, Token)]
    assert "paris" in result.state.city.lower()
    assert len(tokens) > 1
    assert "".join(tokens).endswith(result.output)
    assert result.usage.total_tokens > 0


def test_a_paused_thread_is_resumed_by_a_new_agent_and_takes_another_turn(model, tmp_path):
    def build():
        return forecaster(model, Approval(["get_weather"]), checkpointer=str(tmp_path / "threads.db"))

    with build() as first:
        paused = first.run(QUESTION, thread="t")
    assert (paused.stop_reason, paused.state.city) == ("paused", "")
    with build() as second:
        resumed = second.resume("t", {pause.id: {"type": "approve"} for pause in paused.pending})
        show(later := second.run("Thank you. Say goodbye in one sentence.", thread="t"))
    assert "paris" in resumed.state.city.lower()
    assert later.state.messages[: len(resumed.state.messages)] == resumed.state.messages
    assert later.output
