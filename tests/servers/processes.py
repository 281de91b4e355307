"""Real servers on loopback, each in a process group that is killed when its block ends."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from langgraph_sdk import get_sync_client
from langgraph_sdk.client import SyncLangGraphClient

from tests.postgres import free_port

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "server"
QUIET = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}
# A server inherits nothing else, so no key, database or collector of the developer's can reach it.
INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH")


def wait_for(condition, explain=lambda: "timed out", seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return found


@dataclass
class Process:
    """A running program, with the file that has its output."""

    popen: subprocess.Popen
    log: Path

    def wait_until(self, is_ready):
        wait_for(lambda: self.popen.poll() is not None or is_ready(), self.log.read_text)
        assert self.popen.poll() is None, self.log.read_text()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


@dataclass
class Instance:
    """One server of graphs."""

    process: Process
    client: SyncLangGraphClient


@contextmanager
def running(command, folder, port, settings):
    log = folder.parent / f"{Path(command[0]).name}-{port}.log"
    env = {name: os.environ[name] for name in INHERITED if name in os.environ} | QUIET | settings
    with log.open("w") as out:
        popen = subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=out, start_new_session=True)
    process = Process(popen, log)
    try:
        yield process
    finally:
        process.kill()


@contextmanager
def serving(program, arguments, folder, settings):
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/info", trust_env=False).is_success
        return False

    command = [Path(sys.executable).with_name(program), *arguments, "--host=127.0.0.1", f"--port={port}"]
    with running(command, folder, port, settings) as process:
        process.wait_until(is_up)
        with get_sync_client(url=url, api_key=None, timeout=90) as client:
            yield Instance(process, client)


def langgraph_dev(folder):
    return serving("langgraph", ["dev", "--no-browser", "--no-reload"], folder, {})


def aegra(folder, database_url, redis_url):
    """The documented settings, but for a lease that ends in seconds and not in half a minute."""
    shared = {"DATABASE_URL": database_url, "REDIS_BROKER_ENABLED": "true", "REDIS_URL": redis_url}
    lease = {"LEASE_DURATION_SECONDS": "10", "HEARTBEAT_INTERVAL_SECONDS": "1", "REAPER_INTERVAL_SECONDS": "1"}
    return serving("aegra", ["serve"], folder, shared | lease)


@contextmanager
def redis(folder):
    program, port = shutil.which("redis-server"), free_port()
    assert program, "redis-server is not on the path. `make test-servers` installs it."
    with running([program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""], folder, port, {}) as process:
        process.wait_until(lambda: "Ready to accept connections" in process.log.read_text())
        yield f"redis://127.0.0.1:{port}/0"
