"""Agents that reach a database in each of the ways that users do, and runs that are held open."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, contextmanager

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from schemakit.testing import call
from tests.storage.support import agent_with

WAYS = ["url", "saver", "pool", "async saver", "async pool"]
every_way = pytest.mark.parametrize("way", WAYS)
_POOL = {"min_size": 2, "open": False, "kwargs": {"autocommit": True, "prepare_threshold": None}}


@contextmanager
def reached(url, way):
    """What to give as `checkpointer=`. An async saver's loop is on another thread."""
    if way == "url":
        yield url
    elif way == "saver":
        with PostgresSaver.from_conn_string(url) as saver:
            yield saver
    elif way == "pool":
        with ConnectionPool(url, **_POOL) as pool:
            yield PostgresSaver(pool)
    else:
        with _async_saver(url, way) as saver:
            yield saver


@contextmanager
def _async_saver(url, way):
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()

    async def connect():
        if way == "async saver":
            return await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(url))
        return AsyncPostgresSaver(await stack.enter_async_context(AsyncConnectionPool(url, **_POOL)))

    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield asyncio.run_coroutine_threadsafe(connect(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def first_turn(url):
    with agent_with(checkpointer=url) as agent:
        agent.run("one", thread="t")


@contextmanager
def running(checkpointer, thread="t"):
    """A run that stays in its tool until the block ends, and must then finish."""
    started, go = threading.Event(), threading.Event()

    def hold() -> bool:
        """Hold the thread."""
        started.set()
        return go.wait(60)

    with ExitStack() as stack:
        agent = stack.enter_context(agent_with(call("hold"), tools=[hold], checkpointer=checkpointer))
        run = stack.enter_context(ThreadPoolExecutor(1)).submit(agent.run, "held", thread=thread)
        stack.callback(go.set)
        wait_until(lambda: started.is_set() or (run.done() and run.result()))
        yield agent
    assert run.result().output == "done"


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
