"""The example in docs/examples/server, under `langgraph dev` on loopback."""

import shutil

import pytest

from tests.servers.processes import EXAMPLE, langgraph_dev


@pytest.fixture
def client(tmp_path):
    with langgraph_dev(shutil.copytree(EXAMPLE, tmp_path / "server")) as instance:
        yield instance.client


def test_a_served_agent_keeps_turns_children_and_pauses_and_describes_itself(client):
    """One test, so that the server starts once however the tests are distributed."""
    schemas = client.assistants.get_schemas(client.assistants.search()[0]["assistant_id"])
    assert set(schemas["input_schema"]["properties"]) == {"messages", "author", "published"}
    assert schemas["state_schema"]["properties"]["published"]["items"] == {"type": "string"}
    assert "engines" not in schemas["state_schema"]["properties"]
    assert "final_output" in schemas["output_schema"]["properties"]

    thread = client.threads.create()["thread_id"]

    def say(text, **fields):
        return client.runs.wait(thread, "editor", input={"messages": [{"role": "user", "content": text}], **fields})

    assert say("review a", author="Ann")["final_output"] == "I review a. This is look number 1."
    with pytest.raises(Exception, match="UpdateError"):
        say("review a", author=["not", "text"])
    assert say("review b")["final_output"] == "I review b. This is look number 1."
    assert say("review a")["final_output"] == "I review a. This is look number 2."

    (pause,) = say("publish")["__interrupt__"]
    assert pause["value"] == {"tool": "publish", "args": {"title": "Report"}}
    assert client.threads.get(thread)["status"] == "interrupted"
    assert client.threads.get_state(thread)["next"] == ["tools"]

    answer = {"resume": {pause["id"]: {"type": "approve"}}}
    parts = list(client.runs.stream(thread, "editor", command=answer, stream_mode=["messages-tuple", "updates"]))
    assert "Published." in [part.data[0]["content"] for part in parts if part.event == "messages"]
    values = client.threads.get_state(thread)["values"]
    assert (values["published"], values["stop_reason"], len(values["messages"])) == (
        ["Report, by Ann"],
        "completed",
        16,
    )
    assert client.threads.get(thread)["values"]["published"] == ["Report, by Ann"]

    client.threads.update_state(thread, {"author": "Bo"})
    assert [each["values"]["author"] for each in client.threads.get_history(thread, limit=2)] == ["Bo", "Ann"]
