"""The support desk, started by its own command and driven over HTTP."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "docs" / "examples" / "support_desk.py"
PARCEL, HELP = "Your parcel arrives today.", "I can track a parcel, arrange a refund, or remember something."


def eventually(read):
    deadline = time.monotonic() + 60
    while not (value := read()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def events_in(response):
    assert response.status_code == 200 and response.headers["content-type"].startswith("text/event-stream")
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


class Desk:
    def __init__(self, folder):
        self.db, self.log = folder / "desk.db", folder / "log"

    def start(self):
        with self.log.open("w") as log:
            command = [sys.executable, SCRIPT, "--db", self.db, "--port", "0"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        self.http = httpx.Client(timeout=60, trust_env=False)
        self.http.base_url = eventually(self._address)

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        return (found := re.search(r"http://127\.0\.0\.1:\d+", self.log.read_text())) and found[0]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.http.close()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def send(self, thread, text):
        return list(events_in(self.http.post(f"{url(thread)}/messages", json={"text": text})))

    def ask(self, thread, text):
        return self.send(thread, text)[-1]["output"]

    def hang_up(self, thread):
        """Ask for the parcel, and disconnect while the carrier is being asked."""
        with self.http.stream("POST", f"{url(thread)}/messages", json={"text": "My parcel?"}) as response:
            assert next(events_in(response))["type"] == "tool_call"

    def edit(self, thread, position, **body):
        return list(events_in(self.http.put(self.message(thread, position), json=body)))[-1]["output"]

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def message(self, thread, position):
        return f"{url(thread)}/messages/{self.get(url(thread))['messages'][position]['id']}"

    def texts(self, thread):
        return [message["text"] for message in self.get(url(thread))["messages"]]

    def waiting(self, user):
        return {each["thread"]: each for each in self.get("/approvals") if each["thread"].startswith(f"{user}/")}

    def decide(self, approval, type):
        return self.http.post(f"{url(approval['thread'])}/approvals/{approval['id']}", json={"type": type})

    def stored(self):
        return b"".join(path.read_bytes() for path in self.db.parent.glob("desk.db*") if path.is_file())


def url(thread):
    return "/users/{}/threads/{}".format(*thread.split("/"))


def check_streams_and_hand_offs(desk):
    *events, result = desk.send("ann/1", "I want a refund.")
    assert [event["name"] for event in events if event["type"] == "tool_call"] == ["transfer_to_billing"]
    tokens = [event for event in events if event["type"] == "token"]
    assert len(tokens) > 1 and {token["agent"] for token in tokens} == {"billing"}
    assert "".join(token["text"] for token in tokens) == result["output"] == "How much should I refund?"
    assert desk.get(url("ann/1"))["agent"] == "billing"


def check_disconnects_and_second_messages(desk):
    desk.hang_up("bob/1")
    *events, result = events_in(desk.http.get(f"{url('bob/1')}/events"))
    assert (events[0]["type"], result["output"]) == ("tool_call", PARCEL)
    desk.hang_up("bob/1")
    assert desk.http.delete(f"{url('bob/1')}/messages/any").status_code == 409
    assert desk.ask("bob/1", "Hello?") == HELP
    assert desk.texts("bob/1") == ["My parcel?", PARCEL, "My parcel?", PARCEL, "Hello?", HELP]
    assert desk.http.get(f"{url('bob/1')}/events").status_code == 404


def check_approvals(desk):
    waiting = desk.waiting("cat")
    assert {thread: each["args"]["euros"] for thread, each in waiting.items()} == {"cat/1": 5, "cat/2": 80, "cat/3": 7}
    assert desk.decide(waiting["cat/1"], "approve").json()["output"] == "Refunded 5.00 euros."
    assert desk.decide(waiting["cat/1"], "approve").status_code == 422
    assert "reject" in desk.decide(waiting["cat/2"], "reject").json()["output"]
    assert desk.ask("cat/3", "Never mind.") == HELP
    assert desk.waiting("cat") == {}
    assert [text for n in "123" for text in desk.texts(f"cat/{n}") if "Refunded" in text] == ["Refunded 5.00 euros."]


def check_edits(desk):
    for text in ("Hello.", "A refund, please.", "Thanks."):
        desk.ask("dan/1", text)
    assert desk.edit("dan/1", 2, text="Remember my name") == "I will remember that."
    assert desk.texts("dan/1") == ["Hello.", HELP, "Remember my name", "I will remember that."]
    assert desk.edit("dan/1", 0, text="What do you know about me?") == "my name"
    first = desk.message("dan/1", 1)
    desk.ask("dan/2", "Remember my cat")
    assert set(desk.edit("dan/1", 0).split("; ")) == {"my name", "my cat"}
    assert len(desk.texts("dan/1")) == 2 and desk.message("dan/1", 1) != first
    assert desk.http.put(first, json={}).status_code == 404


def check_erasure(desk):
    for thread, texts in {
        "eve/1": ("Hello.", "Remember card ZEBRA", "Bye."),
        "eve/2": ("refund 123.45 OKAPI",),
    }.items():
        for text in texts:
            desk.ask(thread, text)
    assert b"ZEBRA" in desk.stored() and b"OKAPI" in desk.stored()
    assert desk.http.delete(desk.message("eve/1", 2)).status_code == 204
    assert desk.http.delete(desk.message("eve/2", 0)).status_code == 204
    assert desk.texts("eve/1") == ["Hello.", HELP, "Bye.", HELP]
    assert desk.waiting("eve") == {}
    assert b"ZEBRA" not in desk.stored() and b"OKAPI" not in desk.stored()
    assert desk.edit("eve/1", 0, text="What do you know about me?") == "Nothing yet."


def check_expiry(desk):
    assert desk.http.delete("/threads", params={"idle_days": 1}).json() == []
    desk.hang_up("fay/1")
    expired = desk.http.delete("/threads", params={"idle_days": 0}).json()
    assert {"ann/1", "ann/2", "bob/1"} <= set(expired) and "fay/1" not in expired
    assert desk.get("/users/ann/threads") == []
    assert desk.http.get(url("ann/1")).status_code == 404


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    desk = Desk(tmp_path)
    try:
        desk.start()
        yield desk
    finally:
        desk.kill()


def test_a_day_at_the_desk_with_a_crash_in_the_middle(desk):
    check_streams_and_hand_offs(desk)
    check_disconnects_and_second_messages(desk)
    desk.ask("ann/2", "Remember I like tea")
    for thread, euros in {"cat/1": 5, "cat/2": 80, "cat/3": 7}.items():
        assert desk.send(thread, f"Please refund {euros}")[-1]["stop_reason"] == "paused"
    desk.hang_up("bob/2")

    desk.kill()
    desk.start()

    assert eventually(lambda: desk.texts("bob/2")[1:]) == [PARCEL]
    assert desk.send("ann/1", "19.99")[-1]["pending"][0]["agent"] == "billing"
    assert desk.ask("ann/3", "What do you know about me?") == "I like tea"
    assert desk.ask("bob/3", "What do you know about me?") == "Nothing yet."
    listed = [(each["thread"], each["status"]) for each in desk.get("/users/ann/threads")]
    assert listed == [("ann/3", "completed"), ("ann/1", "paused"), ("ann/2", "completed")]
    check_approvals(desk)
    check_edits(desk)
    check_erasure(desk)
    check_expiry(desk)


def test_the_example_is_short_and_uses_only_public_names():
    source = SCRIPT.read_text("utf-8")
    assert len(source.splitlines()) <= 200
    assert not re.search(r"\._[a-z]|import _", source)
    assert set(re.findall(r"from schemakit(\S*) import", source)) <= {"", ".plugins", ".serving", ".testing"}
