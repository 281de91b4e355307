"""Every way in which a thread gets broken. The mock refuses a history that some provider would."""

import asyncio

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_google_genai import ChatGoogleGenerativeAI

from schemakit import Agent, Engine, LLMState, MultiAgent, Update
from schemakit.plugins import Approval
from schemakit.testing import ScriptedModel
from tests.providers.mock import Call, Reply

HI = HumanMessage("Hi")


class Notes(LLMState):
    note: str = ""


class Crash(BaseException):
    pass


def write(text: str) -> Update:
    return Update(f"wrote {text}", note=text)


def asks(*ids, name="write", **more):
    return AIMessage("", tool_calls=[{"name": name, "args": {"text": "x"}, "id": each} for each in ids], **more)


def answer(call_id, content="ok"):
    return ToolMessage(content, tool_call_id=call_id)


BROKEN = {
    "unanswered": [HI, asks("a", "b"), answer("b")],
    "orphan": [HI, answer("a")],
    "answered twice": [HI, asks("a"), answer("a"), answer("a")],
    "out of order": [HI, asks("a", "b"), answer("b"), HumanMessage("Well?"), answer("a")],
    "reused id": [HI, asks("a"), answer("a"), asks("a", "a"), answer("a"), answer("a")],
    "illegal ids": [HI, asks("fn.write:0", "x" * 80, None), answer("fn.write:0"), answer("x" * 80)],
    "starts with a call": [asks("a"), answer("a")],
    "ends with a reply": [HI, AIMessage("Hello")],
    "empty text": [HI, AIMessage(" "), HumanMessage(""), asks("a"), answer("a", "")],
    "late system message": [HI, AIMessage("Hello"), SystemMessage("Be brief."), HumanMessage("Well?")],
    "names with spaces": [HumanMessage("Hi", name="Ann Lee"), asks("a", name="wri te"), answer("a")],
    "named reply": [HI, asks("a", name="write").model_copy(update={"name": "my agent"}), answer("a")],
    "removed call": [
        HI,
        AIMessage(
            [{"type": "text", "text": "Hm."}, {"type": "tool_use", "id": "a", "name": "write", "input": {}}],
            additional_kwargs={
                "tool_calls": [{"id": "a", "type": "function", "function": {"name": "write", "arguments": "{}"}}]
            },
        ).model_copy(update={"tool_calls": []}),
        HumanMessage([{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]),
    ],
}


@pytest.mark.parametrize("messages", BROKEN.values(), ids=BROKEN)
def test_a_broken_history_is_sent_repaired_and_stored_as_it_was(provider, client, messages):
    provider.script += ["Done.", "Still here."]
    agent = Agent(Engine(client(), tools=[write], system="Be kind."), state=Notes)
    stored = agent.run(messages, thread="t").state.messages
    assert [message.content for message in stored[:-1]] == [message.content for message in messages]
    assert agent.run("More.", thread="t").output == "Still here."
    first, second = (request["messages"] for request in provider.requests)
    assert second[: len(first)] == first


@pytest.mark.parametrize("messages", BROKEN.values(), ids=BROKEN)
def test_geminis_adapter_gets_one_response_for_each_call_directly_after_it(messages):
    model = ScriptedModel(["Done."])
    Agent(Engine(model)).run(messages)
    gemini = ChatGoogleGenerativeAI(model="gemini-2.5-flash", api_key="unused")
    turns = gemini._prepare_request(model.prompts[0])["contents"]
    calls = [sum(bool(part.function_call) for part in turn.parts) for turn in turns]
    responses = [sum(bool(part.function_response) for part in turn.parts) for turn in turns]
    assert [0, *calls] == [*responses, 0]
    assert turns[0].role == turns[-1].role == "user"


def test_gemini_gets_each_turns_own_result_and_signature_when_an_id_is_reused():
    def signed(signature):
        return asks("a", additional_kwargs={"__gemini_function_call_thought_signatures__": {"a": signature}})

    model = ScriptedModel(["Done."])
    Agent(Engine(model)).run([HI, signed("b25l"), answer("a", "first"), signed("dHdv"), answer("a", "second")])
    gemini = ChatGoogleGenerativeAI(model="gemini-3-pro-preview", api_key="unused")
    parts = [part for turn in gemini._prepare_request(model.prompts[0])["contents"] for part in turn.parts]
    assert [p.function_response.response["output"] for p in parts if p.function_response] == ["first", "second"]
    assert [p.thought_signature for p in parts if p.function_call] == [b"one", b"two"]


def test_a_server_that_reuses_ids_gets_each_calls_own_result(provider, client, run):
    provider.script += [Reply(calls=[Call("write", {"text": text}, id="call_0")]) for text in "ab"] + ["Done."]
    assert run(Agent(Engine(client(), tools=[write]), state=Notes), "Go.").state.note == "b"
    sent = str(provider.requests[-1]["messages"])
    assert sent.index("wrote a") < sent.index("wrote b")


def test_a_new_message_during_a_pause_keeps_the_call_that_finished(provider, client, run):
    def launch() -> str:
        return "launched"

    provider.script += [Reply(calls=[Call("launch"), Call("write", {"text": "kept"})]), "Dropped it."]
    agent = Agent(Engine(client(), tools=[write, launch]), state=Notes, plugins=[Approval(["launch"])])
    assert run(agent, "Go.", thread="t").pending
    result = run(agent, "Never mind.", thread="t")
    assert (result.output, result.state.note) == ("Dropped it.", "kept")
    assert "wrote kept" in str(provider.requests[-1])
    assert "launched" not in str(provider.requests[-1])


def test_a_new_message_after_a_crash_keeps_the_call_that_finished(provider, client, tmp_path):
    def crash() -> str:
        raise Crash

    def build():
        return Agent(Engine(client(), tools=[write, crash]), state=Notes, checkpointer=str(tmp_path / "db"))

    provider.script += [Reply(calls=[Call("write", {"text": "kept"}), Call("crash")]), "Done."]
    with pytest.raises(Crash):
        build().run("Go.", thread="t", config={"max_concurrency": 1})
    assert build().run("Well?", thread="t").state.note == "kept"
    assert "wrote kept" in str(provider.requests[-1])


def test_a_new_message_after_a_cancel_keeps_the_call_that_finished(provider, client):
    started = asyncio.Event()

    async def hang() -> str:
        started.set()
        await asyncio.Event().wait()

    async def scenario():
        running = asyncio.create_task(agent.arun("Go.", thread="t", config={"max_concurrency": 1}))
        await started.wait()
        running.cancel()
        await asyncio.wait([running])
        return await agent.arun("Well?", thread="t")

    provider.script += [Reply(calls=[Call("write", {"text": "kept"}), Call("hang")]), "Done."]
    agent = Agent(Engine(client(), tools=[write, hang]), state=Notes)
    assert asyncio.run(scenario()).state.note == "kept"
    assert "wrote kept" in str(provider.requests[-1])


def test_a_team_hands_over_between_providers(provider, run):
    def look() -> str:
        return "seen"

    members = [Agent(Engine(getattr(provider, name)(), tools=[look]), name=name) for name in ("anthropic", "openai")]
    provider.script += [
        Reply("", [Call("look", id="a")], "Hmm."),
        "First.",
        Reply(calls=[Call("look", id="a")]),
        "Last.",
    ]
    assert run(MultiAgent(members, mode="sequential"), "Go.").output == "Last."


def test_a_conversation_is_transferred_between_providers(provider, run):
    models = {"a": provider.anthropic(), "b": provider.openai(), "c": provider.anthropic()}
    agents = [
        Agent(Engine(each, tools=[write] * (name < "c")), name=name, state=Notes) for name, each in models.items()
    ]
    for name in "bc":
        provider.script.append(Reply("", [Call(f"transfer_to_{name}"), Call("write", {"text": name})], "Hmm."))
    provider.script.append("Last.")
    assert run(MultiAgent(agents, mode="handoff", handoffs={"a": ["b"], "b": ["c"]}), "Go.").output == "Last."
    assert all(f"wrote {name}" in str(provider.requests[-1]) for name in "bc")


def test_a_thread_moves_from_one_provider_to_the_other_and_back(provider, run, tmp_path):
    for name in ("anthropic", "openai", "anthropic"):
        provider.script += [Reply("", [Call("write", {"text": name}, id=f"{name}.1")], "Hmm."), "Done."]
        engine = Engine(getattr(provider, name)(), tools=[write])
        assert run(Agent(engine, state=Notes, checkpointer=str(tmp_path / "db")), "Go.", thread="t").state.note == name


def test_images_pass_through_whole(provider, client):
    def look() -> list:
        return [{"type": "text", "text": "A dot."}, {"type": "image", "base64": "ZG90", "mime_type": "image/png"}]

    provider.script += [Reply(calls=[Call("look")]), "Done."]
    picture = HumanMessage([{"type": "image", "base64": "Y2F0", "mime_type": "image/png"}])
    result = Agent(Engine(client(), tools=[look])).run([picture])
    assert result.state.messages[2].content == look()
    assert all(data in str(provider.requests[-1]) for data in ("Y2F0", "ZG90"))
