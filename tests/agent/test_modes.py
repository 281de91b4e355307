import asyncio
import multiprocessing
import signal
import threading

import pytest

from schemakit.testing import call
from tests.agent.support import after_calling, echo, scripted


async def aecho(text: str) -> str:
    await asyncio.sleep(0)
    return text


def test_sync_runs_keep_async_tools_on_one_loop():
    loops = set()

    async def connect() -> str:
        loops.add(asyncio.get_running_loop())
        return "ok"

    agent = scripted(after_calling(*[call("connect")] * 4), connect)
    assert [agent.run("go").output for _ in range(2)] == ["ok | ok | ok | ok"] * 2 and len(loops) == 1


def test_an_async_tool_that_exits_ends_its_run_and_no_later_one():
    async def leave() -> str:
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        scripted([call("leave")], leave).run("go")
    assert scripted(after_calling(call("aecho", text="a")), aecho).run("go").output == "a"


def test_ctrl_c_cancels_the_async_tool_that_a_sync_run_waits_for():
    cancelled = threading.Event()

    async def hang() -> str:
        try:
            await asyncio.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return await asyncio.Event().wait()
        finally:
            cancelled.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            scripted([call("hang")], hang).run("go")
    finally:
        signal.signal(signal.SIGINT, before)
    assert cancelled.wait(20)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_runs_tools_of_both_kinds(drive):
    agent = drive(scripted(after_calling(call("aecho", text="a"), call("echo", text="b")), aecho, echo))

    def work():
        assert agent.run("go").output == "a | b"

    work()
    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(20)
    assert worker.exitcode == 0
