import asyncio

import anthropic
import openai
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from tests.providers.mock import (
    Call,
    Failure,
    MockProvider,
    Reply,
    Usage,
    anthropic_problems,
    openai_problems,
    schema_problems,
    tool_problems,
)

BAD_REQUEST = (openai.BadRequestError, anthropic.BadRequestError)
STRING = {"type": "string"}
HI = HumanMessage("Hi")

both_dialects = pytest.mark.parametrize("dialect", ["openai", "anthropic"])
streaming_or_not = pytest.mark.parametrize("streaming", [False, True])


@pytest.fixture
def provider():
    with MockProvider() as running:
        yield running


def record(**fields):
    return {"type": "object", "properties": fields}


def tool(parameters=None, name="look", description="Look."):
    about = {"name": name, "description": description, "parameters": parameters or record(q=STRING)}
    return {"type": "function", "function": about}


def asks(*ids):
    return AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": each} for each in ids])


def result(call_id):
    return ToolMessage("found", tool_call_id=call_id)


@both_dialects
@streaming_or_not
def test_a_tool_loop_runs_and_is_recorded(provider, dialect, streaming):
    provider.script += [Reply("Looking.", [Call("look", {"q": "café"}), Call("look")]), "Found both."]
    model = getattr(provider, dialect)(streaming=streaming).bind_tools([tool()])
    first = model.invoke([SystemMessage("Be brief."), HI])
    second = model.invoke([HI, first, *(result(call["id"]) for call in first.tool_calls)])

    assert (first.text, second.text) == ("Looking.", "Found both.")
    assert [call["args"] for call in first.tool_calls] == [{"q": "café"}, {}]
    assert [bool(body.get("stream")) for body in provider.requests] == [streaming] * 2
    assert not provider.rejections and not provider.script


@both_dialects
def test_text_streams_in_pieces_to_an_async_client(provider, dialect):
    async def pieces():
        return [chunk.text async for chunk in getattr(provider, dialect)().astream("Hi") if chunk.text]

    provider.script.append(lambda body: f"You said {body['messages'][0]['content']}.")
    assert asyncio.run(pieces()) == ["You s", "aid H", "i."]


@both_dialects
@streaming_or_not
def test_usage_reports_cached_and_reasoning_tokens(provider, dialect, streaming):
    provider.script.append(Reply("Yes.", usage=Usage(input=100, output=30, cached=60, reasoning=20)))
    usage = getattr(provider, dialect)(streaming=streaming).invoke("Hi").usage_metadata

    assert (usage["input_tokens"], usage["output_tokens"]) == (100, 30)
    assert usage["input_token_details"]["cache_read"] == 60
    assert usage["output_token_details"]["reasoning"] == 20


@streaming_or_not
@pytest.mark.parametrize(
    ("dialect", "finish", "key", "reason"),
    [
        ("openai", "max_tokens", "finish_reason", "length"),
        ("openai", "content_filter", "finish_reason", "content_filter"),
        ("anthropic", "length", "stop_reason", "max_tokens"),
        ("anthropic", "refusal", "stop_reason", "refusal"),
    ],
)
def test_finish_reasons_are_given_in_the_clients_dialect(provider, streaming, dialect, finish, key, reason):
    provider.script.append(Reply("Well", finish=finish))
    assert getattr(provider, dialect)(streaming=streaming).invoke("Hi").response_metadata[key] == reason


def test_an_openai_refusal_has_its_own_field(provider):
    provider.script.append(Reply("I cannot.", finish="refusal"))
    reply = provider.openai().invoke("Hi")
    assert (reply.text, reply.additional_kwargs["refusal"]) == ("", "I cannot.")


@pytest.mark.parametrize(("dialect", "streaming"), [("openai", False), ("openai", True), ("anthropic", True)])
def test_malformed_arguments_arrive_as_an_invalid_call(provider, dialect, streaming):
    provider.script.append(Reply(calls=[Call("look", "{q: oops}")]))
    reply = getattr(provider, dialect)(streaming=streaming).bind_tools([tool()]).invoke("Hi")
    assert [call["args"] for call in reply.invalid_tool_calls] == ["{q: oops}"]


@both_dialects
def test_an_id_can_be_reused(provider, dialect):
    provider.script += [Reply(calls=[Call("look", id="same")])] * 2
    model = getattr(provider, dialect)()
    assert [model.invoke("Hi").tool_calls[0]["id"] for _ in range(2)] == ["same", "same"]


@streaming_or_not
def test_thinking_must_come_back_as_it_was_signed(provider, streaming):
    provider.script += [Reply(calls=[Call("look", id="a")], reasoning="Let me look.", signature="sig"), "Done."]
    model = provider.anthropic(streaming=streaming).bind_tools([tool()])
    reply = model.invoke("Hi")
    thinking, call = reply.content
    assert (thinking["thinking"], thinking["signature"]) == ("Let me look.", "sig")

    for content, problem in [([{**thinking, "thinking": "Edited."}, call], "altered"), ([call], "dropped")]:
        with pytest.raises(anthropic.BadRequestError, match=problem):
            model.invoke([HI, reply.model_copy(update={"content": content}), result("a")])
    assert model.invoke([HI, reply, result("a")]).text == "Done."


@both_dialects
def test_a_failure_is_an_http_error_and_the_script_goes_on(provider, dialect):
    provider.script += [Failure(429, "slow down"), "Better."]
    model = getattr(provider, dialect)()
    with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="slow down"):
        model.invoke("Hi")
    assert model.invoke("Hi").text == "Better."


@both_dialects
def test_a_stream_can_fail_midway(provider, dialect):
    provider.script.append(Failure(message="overloaded", after=Reply("Half")))
    seen = []
    with pytest.raises((openai.APIError, anthropic.APIError), match="overloaded"):
        for chunk in getattr(provider, dialect)().stream("Hi"):
            seen.append(chunk.text)
    assert "".join(seen) == "Half"


def test_a_surplus_request_is_an_error(provider):
    with pytest.raises(openai.InternalServerError, match="run out"):
        provider.openai().invoke("Hi")
    assert provider.rejections == ["the script has run out"]


@both_dialects
@pytest.mark.parametrize(
    ("problem", "history"),
    [
        ("unanswered call", [HI, asks("a", "b"), result("a")]),
        ("unanswered call", [HI, asks("a"), HI, result("a")]),
        ("orphan result", [HI, result("a")]),
        ("orphan result", [HI, asks("a"), result("a"), result("a")]),
        ("out of call order", [HI, asks("a", "b"), result("b"), result("a")]),
        ("duplicate call id", [HI, asks("a"), result("a"), asks("a"), result("a")]),
        ("illegal call id", [HI, asks("a" * 41), result("a" * 41)]),
        ("empty text", [HumanMessage("")]),
        ("must start with a user", [asks("a"), result("a")]),
        ("must end with a user", [HI, AIMessage("Hello")]),
    ],
)
def test_a_broken_history_is_refused_without_using_the_script(provider, dialect, problem, history):
    provider.script.append("Unused.")
    with pytest.raises(BAD_REQUEST, match=problem):
        getattr(provider, dialect)().invoke(history)
    assert list(provider.script) == ["Unused."]


@pytest.mark.parametrize(
    ("problem", "history"),
    [
        ("system message after", [HI, SystemMessage("Late."), HI]),
        ("name with spaces", [HumanMessage("Hi", name="two words")]),
        ("illegal call id", [HI, asks("a:0"), result("a:0")]),
        ("empty text", [HI, AIMessage(""), HI]),
        ("not a JSON", [HI, AIMessage("", invalid_tool_calls=[{"name": "look", "args": "{", "id": "a"}]), result("a")]),
    ],
)
def test_what_only_the_openai_client_lets_through_is_refused(provider, problem, history):
    with pytest.raises(openai.BadRequestError, match=problem):
        provider.openai().invoke(history)


@pytest.mark.parametrize(
    ("problem", "block"),
    [
        ("empty error result", {"type": "tool_result", "tool_use_id": "a", "content": "", "is_error": True}),
        ("empty text", {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": ""}]}),
        ("thinking without a signature", {"type": "thinking", "thinking": "Hm."}),
        ("call arguments are not a JSON object", {"type": "tool_use", "id": "a", "name": "look", "input": "{"}),
    ],
)
def test_broken_anthropic_blocks_are_found(problem, block):
    assert f"messages[0]: {problem}" in anthropic_problems({"messages": [{"role": "user", "content": [block]}]})


def nested(depth):
    return record(x=nested(depth - 1)) if depth else STRING


@both_dialects
@pytest.mark.parametrize(
    ("problem", "field"),
    [
        ("required-only anyOf", {"type": "array", "items": {**record(a=STRING), "anyOf": [{"required": ["a"]}]}}),
        ("anyOf beside type", {**STRING, "anyOf": [STRING]}),
        ("oneOf is refused", {"oneOf": [STRING]}),
        ("allOf is refused", {"allOf": [STRING]}),
        ("not is refused", {**STRING, "not": STRING}),
        ("const is refused", {**STRING, "const": "a"}),
        ("ref is refused", {"$ref": "#"}),
        ("discriminator is refused", {"anyOf": [STRING], "discriminator": {"propertyName": "kind"}}),
        ("prefixItems is refused", {"type": "array", "prefixItems": [STRING], "items": STRING}),
        ("additionalProperties is refused", {**record(a=STRING), "additionalProperties": STRING}),
        ("array without items", {"type": "array"}),
        ("object without properties", {"type": "object"}),
        ("union with objects in an array", {"type": "array", "items": {"anyOf": [record(a=STRING), STRING]}}),
        ("unknown property", {**record(a=STRING), "required": ["b"]}),
        ("illegal property name", record(**{"a-b": STRING})),
        ("enum of non-strings", {"type": "integer", "enum": [1]}),
        ("one type is needed", {}),
        ("a schema must be an object", True),
        ("pattern that no grammar takes", {**STRING, "pattern": "a+"}),
        ("maxLength too large", {**STRING, "maxLength": 5000}),
        ("deeper than 32", nested(32)),
    ],
)
def test_a_schema_that_some_provider_refuses_is_refused(provider, dialect, problem, field):
    with pytest.raises(BAD_REQUEST, match=problem):
        getattr(provider, dialect)().bind_tools([tool(record(x=field))]).invoke("Hi")


@pytest.mark.parametrize(
    ("problem", "tools"),
    [
        ("illegal name", [tool(name="files.read")]),
        ("empty description", [tool(description="")]),
        ("duplicate name", [tool(), tool()]),
        ("more than 128", [tool(name=f"look_{number}") for number in range(129)]),
        ("root must be an object", [tool({"type": "array", "items": STRING})]),
        ("anyOf at the root", [tool({"type": "object", "anyOf": [record(a=STRING)]})]),
    ],
)
def test_broken_tools_are_refused(provider, problem, tools):
    with pytest.raises(openai.BadRequestError, match=problem):
        provider.openai().bind_tools(tools).invoke("Hi")


def test_the_checkers_work_without_a_server():
    assert schema_problems(record(x={"type": "array"})) == ["parameters.x: array without items"]
    assert tool_problems([tool()["function"]]) == []
    assert openai_problems({"messages": []}) == ["must start with a user message"]
