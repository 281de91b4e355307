"""A reply that one provider gave, in the request that another is sent."""

import json

import pytest

from schemakit import Agent, Engine, MultiAgent
from schemakit.plugins import WrapUp
from tests.providers.playback import CALLING, SAYING, candidate, completion, conversation, message

TRANSFER = "transfer_to_second"
THINKING = {"type": "thinking", "thinking": "Pondering.", "signature": "c2lnbmVk"}
REASONING = {"reasoningContent": {"reasoningText": {"text": "Pondering.", "signature": "c2lnbmVk"}}}


def searched():
    page = {"type": "web_search_result", "url": "https://example.com", "title": "A page", "encrypted_content": "x"}
    return message(
        THINKING,
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tea"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [page]},
        "Found it.",
        {"type": "tool_use", "id": "toolu_1", "name": TRANSFER, "input": {}},
        reason="tool_use",
    )


def computed():
    body = candidate({"text": "Pondering.", "thought": True})
    body["candidates"][0]["content"]["parts"] += [
        {"executableCode": {"language": "PYTHON", "code": "print(1)"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "1"}},
        {"text": "Found it."},
        {"functionCall": {"name": TRANSFER, "args": {}}, "thoughtSignature": "c2lnbmVk"},
    ]
    return body


def reasoned():
    body = conversation(REASONING, "tool_use")
    call = {"toolUse": {"toolUseId": "use_1", "name": TRANSFER, "input": {}}}
    body["output"]["message"]["content"] += [{"text": "Found it."}, call]
    return body


def mused():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Pondering."}]}
    return completion([thought, {"type": "text", "text": "Found it."}], "tool_calls", ("abcdefghi", TRANSFER, "{}"))


REPLIES = {"anthropic": searched, "gemini": computed, "bedrock": reasoned, "mistral": mused}
PAIRS = [(first, second) for first in REPLIES for second in SAYING if first != second]
pytestmark = pytest.mark.filterwarnings(r"ignore:\s*Warning. Output may vary", "ignore:Tool messages were passed")


def handed_over(server, first, second, **options):
    """The history that the second client sends, once the first has replied."""
    server.bodies += [REPLIES[first](), SAYING[second]("Done.")]
    agents = [
        Agent(Engine(getattr(server, first)(**options)), name="first"),
        Agent(Engine(getattr(server, second)()), name="second"),
    ]
    assert MultiAgent(agents, mode="handoff").run("Go.").output == "Done."
    request = server.requests[-1]
    return request.get("messages") or request.get("input") or request["contents"]


@pytest.mark.parametrize("version", ["v0", "v1"])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_another_provider_gets_only_the_text_and_calls_of_a_reply(server, first, second, version):
    sent = json.dumps(handed_over(server, first, second, output_version=version))
    assert TRANSFER in sent
    assert "Found it." in sent or second == "mistral"  # Its client sends no text beside calls.
    assert not [own for own in ("web_search", "print(1)", "code_execution", "reasoning_content") if own in sent]
    assert ("Pondering." in sent) == ({first, second} == {"anthropic", "bedrock"})


@pytest.mark.parametrize(
    ("first", "second", "block"), [("anthropic", "bedrock", REASONING), ("bedrock", "anthropic", THINKING)]
)
def test_claude_gets_its_signed_thinking_back_from_another_host(server, first, second, block):
    assert handed_over(server, first, second)[1]["content"][0] == block


def test_a_provider_gets_its_own_blocks_back(server):
    blocks = handed_over(server, "anthropic", "anthropic")[1]["content"]
    assert [block["type"] for block in blocks] == [block["type"] for block in searched()["content"]]


def test_bedrock_sees_an_image_in_a_result_when_no_tool_is_on_offer(server):
    def look() -> list:
        return [{"type": "image", "base64": "ZG90", "mime_type": "image/png"}]

    server.bodies += [CALLING["bedrock"]("look"), SAYING["bedrock"]("A dot.")]
    agent = Agent(Engine(server.bedrock(), tools=[look]), plugins=[WrapUp()], max_steps=1)
    assert agent.run("Look.").output == "A dot."
    assert {"image": {"format": "png", "source": {"bytes": "ZG90"}}} in server.requests[-1]["messages"][-1]["content"]


def test_a_fallback_of_another_provider_is_asked_to_continue_a_suspended_turn(server):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    server.bodies += [message("Searching.", search, reason="pause_turn"), 500, SAYING["gemini"]("Done.")]
    assert Agent(Engine(server.anthropic().with_fallbacks([server.gemini()]))).run("Go.").output == "Done."
    assert [turn["parts"] for turn in server.requests[-1]["contents"]] == [
        [{"text": text}] for text in ("Go.", "Searching.", "Continue.")
    ]
