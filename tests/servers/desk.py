"""A user of the served example, who knows what the thread should hold."""

import json
import shutil
from pathlib import Path

from tests.servers.processes import EXAMPLE, wait_for


def watched_example(parent):
    """A copy of the example that serves its graph through watched.py."""
    folder = shutil.copytree(EXAMPLE, parent / "server")
    shutil.copy(Path(__file__).with_name("watched.py"), folder)
    config = json.loads((folder / "langgraph.json").read_text())
    (folder / "langgraph.json").write_text(json.dumps(config | {"graphs": {"editor": "./watched.py:graph"}}))
    return folder


def asking(text):
    return {"input": {"messages": [{"role": "user", "content": text}]}}


def review(module, look):
    """The messages of a turn, as `Conversation.transcript` gives them."""
    answer = f"I review {module}. This is look number {look}."
    return [f"review {module}", "reviewer()", answer, answer]


PUBLISH = ["publish", "publish()", "Published.", "Published."]


class Conversation:
    """One thread. Set `client` to go on through another instance."""

    def __init__(self, client, folder, **options):
        self.client, self.folder = client, folder
        self.thread = client.threads.create(**options)["thread_id"]

    def start(self, **request):
        return self.client.runs.create(self.thread, "editor", **request)["run_id"]

    def outcome(self, run):
        def ended():
            found = self.client.runs.get(self.thread, run)
            return found["status"] not in ("pending", "running") and found

        found = wait_for(ended)
        return found.get("error_message") or found["status"]

    def run(self, **request):
        run = self.start(**request)
        assert self.outcome(run) in ("success", "interrupted")
        return run

    def say(self, text):
        return self.run(**asking(text))

    def approval(self):
        (pause,) = self.client.threads.get_state(self.thread)["interrupts"]
        return {pause["id"]: {"type": "approve"}}

    def start_until(self, point, **request):
        """Start a run, and return when it is held at a point that watched.py names."""
        self._file("points").write_text("")
        self._file("hold").write_text(point)
        run = self.start(**request)
        wait_for(self._file("held").exists, lambda: f"{point!r} is not among {self.points}")
        return run

    def release(self):
        self._file("held").unlink()

    @property
    def points(self):
        """Those that were reached since `start_until`, by any instance."""
        return self._file("points").read_text().splitlines()

    @property
    def values(self):
        return self.client.threads.get_state(self.thread)["values"]

    @property
    def transcript(self):
        messages = self.values["messages"]
        return [each["content"] or " ".join(f"{call['name']}()" for call in each["tool_calls"]) for each in messages]

    @property
    def checkpoints(self):
        return len(self.client.threads.get_history(self.thread, limit=100))

    def _file(self, kind):
        return self.folder / f"{self.thread}.{kind}"
