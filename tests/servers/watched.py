"""The example's graph, with a callback that logs what each thread does and can hold a run at any point of it.

A test copies this beside `editor.py`. The file `<thread>.hold` names the point, and `<thread>.held` appears there.
"""

import asyncio
import time
from pathlib import Path

from editor import graph as example
from langchain_core.callbacks import AsyncCallbackHandler

HERE = Path(__file__).parent


def arrive(thread, point):
    with (HERE / f"{thread}.points").open("a") as points:
        print(point, file=points)
    hold = HERE / f"{thread}.hold"
    return hold.exists() and hold.read_text() == point and hold.rename(HERE / f"{thread}.held")


async def reach(thread, point):
    """`langgraph dev` fails a run that blocks its event loop."""
    held, deadline = await asyncio.to_thread(arrive, thread, point), time.monotonic() + 180
    while held and await asyncio.to_thread(held.exists) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


class Watcher(AsyncCallbackHandler):
    """Names the points of a turn."""

    raise_error = True

    def __init__(self):
        self.threads = {}

    async def on_chat_model_start(self, serialized, messages, *, metadata, **details):
        first, last = messages[0][0], messages[0][-1]
        point = "child" if first.type == "system" else "first reply" if last.type == "human" else "last reply"
        await reach(metadata["thread_id"], point)

    async def on_tool_start(self, serialized, text, *, metadata, **details):
        if serialized["name"] == "publish":
            await reach(metadata["thread_id"], "publish")

    async def on_chain_start(self, serialized, inputs, *, run_id, parent_run_id, metadata, **details):
        if parent_run_id is None:
            self.threads[run_id] = metadata["thread_id"]
            await reach(metadata["thread_id"], "start")

    async def on_chain_end(self, outputs, *, run_id, **details):
        if thread := self.threads.pop(run_id, None):
            await reach(thread, "end")


graph = example.with_config(callbacks=[Watcher()])
