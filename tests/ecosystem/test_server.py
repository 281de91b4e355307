"""The example in docs/examples/server, under `langgraph dev` on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from langgraph_sdk import get_sync_client

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "server"
QUIET = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true", "LANGSMITH_TRACING": "false"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_up(url):
    try:
        return httpx.get(f"{url}/ok", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("served") / "server")
    port, log = free_port(), root.parent / "log"
    url = f"http://127.0.0.1:{port}"
    command = [Path(sys.executable).with_name("langgraph"), "dev", "--no-browser", "--no-reload", f"--port={port}"]
    with log.open("w") as out:
        server = subprocess.Popen(
            command, cwd=root, env=os.environ | QUIET, stdout=out, stderr=out, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 180
        while not is_up(url):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        with get_sync_client(url=url, api_key=None) as connected:
            yield connected
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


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
