"""Whether a reply is whole, and what of it is sent back, in each provider's own shapes."""

import json

import pytest
from langchain_aws import ChatBedrock
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage

from schemakit import Agent, Engine
from tests.providers.playback import (
    CALLING,
    SAYING,
    candidate,
    chunk,
    completion,
    events_of,
    function_call,
    message,
    output_text,
    response,
)

REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
SEARCHING = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tea"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}


@pytest.mark.parametrize(
    ("api", "reason", "outcome"),
    [
        ("gemini", "MALFORMED_FUNCTION_CALL", "truncated"),
        ("gemini", "OTHER", "truncated"),
        ("gemini", "LANGUAGE", "refused"),
        ("responses", "max_messages", "truncated"),
        ("responses", "content_filter", "refused"),
        ("mistral", "model_length", "truncated"),
        ("chat", "a_reason_of_next_year", "truncated"),
        ("anthropic", "schema_enforcement_failed", "truncated"),
        ("bedrock", "malformed_tool_use", "truncated"),
        ("bedrock", "guardrail_intervened", "refused"),
    ],
)
def test_a_reply_that_its_provider_does_not_call_finished_is_no_answer(server, wipe, wiped, api, reason, outcome):
    server.bodies += [SAYING[api]("Half", reason), CALLING[api]("wipe", reason), CALLING[api]("wipe", reason)]
    engine = Engine(getattr(server, api)(), tools=[wipe])
    assert [Agent(engine).run("Go.").stop_reason for _ in range(2)] == [outcome] * 2
    assert (engine.invoke({"messages": [HumanMessage("Go.")]}).tool_calls, wiped) == ([], [])


@pytest.mark.parametrize("reason", ["eos", "eos_token", "end_turn", "COMPLETE"])
def test_a_compatible_servers_own_word_for_finished_is_understood(server, reason):
    server.bodies += [completion("Done.", reason)]
    assert Agent(Engine(server.chat())).run("Go.").output == "Done."


@pytest.mark.parametrize("api", ["chat", "mistral", "anthropic", "gemini", "bedrock"])
def test_a_whole_reply_with_no_reason_is_no_answer(server, wipe, wiped, api, caplog):
    server.bodies += [SAYING[api]("Half", None), CALLING[api]("wipe", None), SAYING[api]("Done.", None)]
    agent = Agent(Engine(getattr(server, api)(), tools=[wipe]))
    assert ([agent.run("Go.").stop_reason for _ in range(2)], wiped) == (["truncated"] * 2, [])
    assert "require_finish_signal=False" in caplog.text
    assert Agent(Engine(getattr(server, api)(require_finish_signal=False))).run("Go.").output == "Done."


def test_a_cache_plays_a_reply_again_with_its_ending(server):
    server.bodies += [completion("Half", None), completion("Done.")]
    agent = Agent(Engine(server.chat(cache=InMemoryCache())))
    assert [agent.run(text).stop_reason for text in "abab"] == ["truncated", "completed"] * 2


@pytest.mark.parametrize(
    ("about", "outcome"),
    [
        ({}, "completed"),
        ({"model_provider": "mine"}, "completed"),
        ({"finish_reason": None}, "truncated"),
        ({"finish_reason": "stop", "stop_reason": None}, "completed"),
        ({"done": True, "done_reason": None}, "completed"),
    ],
)
def test_any_other_model_must_give_a_reason_only_if_it_has_the_notion(about, outcome):
    model = GenericFakeChatModel(messages=iter([AIMessage("Hi.", response_metadata=about)]))
    assert Agent(Engine(model)).run("Go.").stop_reason == outcome


def test_bedrocks_older_client_drops_some_models_reasons_and_is_not_refused(server):
    server.bodies += [{"outputs": [{"text": "Done.", "stop_reason": "stop"}]}]
    keys = {"aws_access_key_id": "mock", "aws_secret_access_key": "mock", "region": "us-east-1"}
    model = ChatBedrock(model="mistral.mistral-7b-instruct-v0:2", endpoint_url=server.url, **keys)
    assert Agent(Engine(model)).run("Go.").output == "Done."


@pytest.mark.parametrize(
    ("reasons", "options", "outcome"),
    [
        ([], {}, "truncated"),
        ([], {"require_finish_signal": False}, "completed"),
        (["stop", "stop"], {}, "completed"),
        (["null", "null", "stop"], {}, "completed"),
        (["null"], {}, "truncated"),
        (["eos", "eos"], {}, "completed"),
        (["length", "eos"], {}, "truncated"),
    ],
)
def test_a_stream_must_reach_its_reason_for_stopping(server, reasons, options, outcome):
    server.bodies += [[chunk(content="Half"), *map(chunk, reasons)]]
    assert [*Agent(Engine(server.chat(**options))).stream("Go.")][-1].stop_reason == outcome


@pytest.mark.parametrize("again", ["fallback", "retry"])
@pytest.mark.parametrize("call_id", ["second", "first", None])
def test_broken_json_is_not_completed_after_a_failed_stream(server, drive, wipe, wiped, again, call_id):
    server.bodies += [
        [chunk(call=("first", "wipe", '{"pa')), {"error": {"message": "lost"}}],
        [chunk(call=(call_id, "wipe", '{"path": "/home/u')), chunk("tool_calls")],
        [chunk(call=("third", "wipe", '{"path": "/home/user/tmp"}')), chunk("tool_calls")],
        [chunk("stop", content="Done.")],
    ]
    model = server.chat()
    model = model.with_fallbacks([model]) if again == "fallback" else model.with_retry(wait_exponential_jitter=False)
    assert drive(Agent(Engine(model, tools=[wipe]))).stream("Go.")[-1].output == "Done."
    assert wiped == ["/home/user/tmp"]


def test_broken_json_is_not_completed_when_a_cache_plays_it_again(server, wipe, wiped):
    server.bodies += [[chunk(call=("a", "wipe", '{"path": "/home/u')), chunk("tool_calls")]]
    agent = Agent(Engine(server.chat(cache=InMemoryCache()), tools=[wipe]), max_steps=1)
    results = [[*agent.stream("Go.")][-1], agent.run("Go.")]
    assert [result.state.messages[2].status for result in results] == ["error", "error"]
    assert (wiped, len(server.requests)) == ([], 1)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("version", ["responses/v1", "v1"])
def test_a_repaired_call_keeps_its_item_and_the_reasoning_before_it(server, wipe, wiped, streams, version):
    bodies = [response(REASONING, function_call("wipe", '{"path": "/a')), SAYING["responses"]("Done.")]
    server.bodies += map(events_of, bodies) if streams else bodies
    result = Agent(Engine(server.responses(streaming=streams, output_version=version), tools=[wipe])).run("Go.")
    _, reasoning, call, answer = server.requests[1]["input"]
    assert (reasoning["id"], call["id"], json.loads(call["arguments"])) == ("rs_1", "fc_1", {})
    assert (answer["call_id"], result.output, wiped) == (call["call_id"], "Done.", [])


@pytest.mark.parametrize(
    ("items", "sent"),
    [
        ([output_text("Half"), REASONING], ["msg_1"]),
        ([REASONING], []),
        ([REASONING, output_text(""), function_call("wipe")], ["rs_1", "msg_1", "fc_1"]),
    ],
)
def test_a_reasoning_item_is_sent_only_with_the_item_that_followed_it(server, wipe, items, sent):
    server.bodies += [response(*items, cut="max_output_tokens"), SAYING["responses"]("Done.")]
    agent = Agent(Engine(server.responses(), tools=[wipe]))
    assert [agent.run(text, thread="t").stop_reason for text in ("Go.", "Again.")] == ["truncated", "completed"]
    assert [item["id"] for item in server.requests[1]["input"] if "id" in item] == sent


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("version", ["responses/v1", "v1", "v0"])
def test_commentary_is_not_the_output(server, drive, streams, version):
    first, second = (output_text("Let me look.", number, phase="commentary") for number in (1, 2))
    bodies = [response(first), response(second, output_text("Tea.", 3, phase="final_answer"), number=2)]
    server.bodies += map(events_of, bodies) if streams else bodies
    agent = drive(Agent(Engine(server.responses(streaming=streams, output_version=version))))
    assert agent.run("Go.").output == "Tea."


def test_a_streamed_reply_keeps_the_older_form_that_was_asked_for(server, drive, wipe):
    body = response(REASONING, output_text("Let me look."), function_call("wipe"))
    server.bodies += [events_of(body)] * 2
    model = server.responses(streaming=True, output_version="v0")
    theirs, ours = model.invoke("Go."), drive(Engine(model, tools=[wipe])).invoke({"messages": [HumanMessage("Go.")]})
    assert (ours.id, ours.content, ours.additional_kwargs) == (theirs.id, theirs.content, theirs.additional_kwargs)


def test_the_items_of_a_response_reach_another_provider_as_text_and_calls(server, wipe):
    server.bodies += [response(REASONING, output_text("Hm."), function_call("wipe")), 500, message("Done.")]
    model = server.responses().with_fallbacks([server.anthropic()])
    assert Agent(Engine(model, tools=[wipe])).run("Go.").output == "Done."
    text, call = server.requests[2]["messages"][1]["content"]
    assert (text, call["type"]) == ({"type": "text", "text": "Hm."}, "tool_use")


def test_a_paused_turn_is_sent_back_as_it_is_and_continued(server, drive):
    server.bodies += [message("Searching.", SEARCHING, reason="pause_turn"), message(FOUND, "Tea."), message("Yes.")]
    agent = drive(Agent(Engine(server.anthropic())))
    assert agent.run("Go.", thread="t").output == "Tea."
    assert server.requests[1]["messages"][-1]["content"][-1] == SEARCHING
    assert agent.run("Sure?", thread="t").output == "Yes."
    roles = [each["role"] for each in server.requests[2]["messages"]]
    assert roles.count("user") == 2 and SEARCHING in server.requests[2]["messages"][1]["content"]


@pytest.mark.parametrize("reasons", [["pause_turn"], ["max_tokens"], ["pause_turn", "refusal"]])
def test_a_server_tools_call_that_never_ended_is_not_sent_again(server, reasons):
    server.bodies += [message("Searching.", SEARCHING, reason=reasons[0])]
    server.bodies += [*(message("No.", reason=reason) for reason in reasons[1:]), message("Done.")]
    agent = Agent(Engine(server.anthropic()), max_steps=len(reasons))
    assert agent.run("Go.", thread="t").stop_reason != "completed"
    assert agent.run("Never mind.", thread="t").output == "Done."
    assert "srvtoolu_1" not in str(server.requests[-1])


@pytest.mark.parametrize(
    ("api", "body", "output"),
    [
        ("responses", response({"type": "image_generation_call", "id": "ig_1", "result": "ZG90"}), ""),
        ("responses", response({"type": "mcp_approval_request", "id": "mcpr_1", "name": "a", "arguments": "{}"}), ""),
        ("chat", completion(None, message={"audio": {"id": "audio_1", "data": "ZG90", "transcript": "Hi."}}), "Hi."),
    ],
)
def test_a_reply_without_text_may_be_an_answer_and_is_sent_back(server, api, body, output):
    server.bodies += [body, SAYING[api]("Done.")]
    agent = Agent(Engine(getattr(server, api)()))
    assert [agent.run(text, thread="t").output for text in ("Go.", "More.")] == [output, "Done."]
    assert any(item_id in str(server.requests[1]) for item_id in ("ig_1", "mcpr_1", "audio_1"))


@pytest.mark.parametrize("call_id", ["functions.wipe:0", "call_1__thought__" + "x" * 99])
def test_a_call_id_goes_back_unchanged_to_its_issuer_alone(server, wipe, call_id):
    server.bodies += [completion("", "tool_calls", (call_id, "wipe", "{}"), model="kimi-k2-0905"), 500, completion()]
    model = server.chat("kimi").with_fallbacks([server.chat("gpt-4o")])
    assert Agent(Engine(model, tools=[wipe])).run("Go.").state.messages[2].tool_call_id == call_id
    own, other = (
        {request["messages"][1]["tool_calls"][0]["id"], request["messages"][2]["tool_call_id"]}
        for request in server.requests[1:]
    )
    assert own == {call_id}
    assert len(other) == 1 and all(len(each) <= 40 and each.isidentifier() for each in other)


IMAGES = {
    "langchain": {"type": "image", "base64": "ZG90", "mime_type": "image/png"},
    "openai": {"type": "image_url", "image_url": {"url": "data:image/png;base64,ZG90"}},
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "ZG90"}},
}
URL = IMAGES["openai"]["image_url"]["url"]
FOUND_AT = {
    "chat": lambda sent: (
        (sent["messages"][3]["role"], sent["messages"][3]["content"][1]) == ("user", IMAGES["openai"])
        and "ZG90" not in str(sent["messages"][2])
    ),
    "mistral": lambda sent: sent["messages"][-1]["content"][1] == IMAGES["openai"],
    "responses": lambda sent: sent["input"][-1]["output"][1] == {"type": "input_image", "image_url": URL},
    "anthropic": lambda sent: sent["messages"][2]["content"][0]["content"][1] == IMAGES["anthropic"],
    "gemini": lambda sent: "inlineData" in sent["contents"][2]["parts"][0] and str(sent).count("ZG90") == 1,
    "bedrock": lambda sent: (
        sent["messages"][2]["content"][0]["toolResult"]["content"][1]
        == {"image": {"format": "png", "source": {"bytes": "ZG90"}}}
    ),
}


@pytest.mark.parametrize("api", FOUND_AT)
def test_an_image_in_a_result_reaches_each_provider_in_a_form_that_it_takes(server, api):
    def look() -> list:
        return [{"type": "text", "text": "A dot."}, image]

    agent = Agent(Engine(getattr(server, api)(), tools=[look]))
    for image in IMAGES.values():
        server.bodies += [CALLING[api]("look"), SAYING[api]("Done.")]
        assert agent.run("Go.").state.messages[2].content[1] == image
        assert FOUND_AT[api](server.requests[-1]), server.requests[-1]


def test_geminis_speech_is_an_answer(server):
    server.bodies += [candidate({"inlineData": {"mimeType": "audio/L16", "data": "ZG90cw=="}})]
    result = Agent(Engine(server.gemini())).run("Speak.")
    assert (result.output, result.state.last_ai_message.additional_kwargs["audio"][-4:]) == ("", b"dots")
