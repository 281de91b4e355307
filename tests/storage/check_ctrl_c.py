"""Ctrl-C at each point of taking and freeing a thread leaves the thread free."""

import ast
import gc
import linecache
import sys
import traceback
from contextlib import ExitStack
from functools import cache
from itertools import count

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START

from schemakit import StateGraph
from schemakit.modes import Daemons
from schemakit.storage.backends.hold import Hold
from tests.postgres import find_pgbouncer, pgbouncer
from tests.storage.support import agent_with, on, plain_saver, sql
from tests.storage.test_round_trips import LOCKS
from tests.storage.workers import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

WATCHED = {"take", "release", "end", "remove", "__exit__", "_take", "in_turn"}
CALLERS = ("graph/compiled.py", "graph/value_graph.py", "threads/retention.py", "backends/store.py")


@cache
def deaf_lines(file):
    """Python looks for no signal at `try`, nor before an `__exit__`, which has the line of its `with`."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    blocks = [node for node in nodes if isinstance(node, ast.With | ast.Try)]
    return {line for block in blocks for line in range(block.lineno, block.body[0].lineno)}


class CtrlC:
    """Raises at the n-th line or call of the code that takes or frees a thread, and of its callers."""

    def __init__(self, at):
        self.left, self.where = at, None

    def __call__(self, frame, event, arg):
        if event == "call" and not self.is_watched(frame):
            return None
        if event == "call" or (event == "line" and frame.f_lineno not in deaf_lines(frame.f_code.co_filename)):
            self.left -= 1
            if self.left == -1:
                self.where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt
        return self

    @staticmethod
    def is_watched(frame):
        file = frame.f_code.co_filename
        if file.endswith(CALLERS) and frame.f_code.co_name in ("stream", "_update", "compact_thread"):
            return True
        if not ("storage/backends" in file or file.endswith((*CALLERS, "contextlib.py", "execution/run.py"))):
            return False
        codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
        is_ignored = any(
            code.co_name in ("__del__", "<genexpr>") for code in codes
        )  # Python drops a finalizer's errors.
        return not is_ignored and any(code.co_name in WATCHED and "schemakit" in code.co_filename for code in codes)


@pytest.fixture(params=["memory", "sqlite", "postgres", "pooled", "postgres saver"])
def target(request, tmp_path):
    """A `checkpointer=`, and the way to tell that other processes could take its threads."""
    if request.param in ("memory", "sqlite"):
        yield None if request.param == "memory" else tmp_path / "threads.db", lambda: True
        return
    url = checkpointer = request.getfixturevalue("postgres_url")
    with ExitStack() as stack:
        if request.param == "pooled":
            checkpointer = stack.enter_context(pgbouncer(url) if find_pgbouncer() else pytest.skip("no PgBouncer"))
        elif request.param == "postgres saver":
            checkpointer = stack.enter_context(plain_saver(url))
        yield checkpointer, lambda: sql(url, LOCKS) == [(0,)]


def at_every_point(work, then, is_free=lambda: True):
    with Daemons() as elsewhere:
        for at in count():
            ctrl_c, kept = CtrlC(at), []
            then(f"t{at}")
            gc.disable()
            sys.settrace(ctrl_c)
            try:
                work(f"t{at}")
            except KeyboardInterrupt as error:
                kept.append(error)  # A prompt keeps the last traceback, and with it the run.
            finally:
                sys.settrace(None)
                gc.enable()
            if not ctrl_c.where:
                assert at > 20
                return
            try:
                wait_until(is_free)
                elsewhere.submit(then, f"t{at}").result(20)
            except Exception as error:
                kept.clear()
                pytest.fail(f"after Ctrl-C at {ctrl_c.where}: {error!r}")


def test_a_run(target):
    with agent_with(checkpointer=target[0]) as agent:
        run = lambda thread: agent.run("hi", thread=thread)  # noqa: E731
        at_every_point(run, run, target[1])


@pytest.mark.parametrize("operation", ["update_state", "compact", "delete"])
def test_an_edit(operation):
    agent = agent_with()
    edit = {"update_state": lambda thread: agent.update_state(thread, {"messages": "edit"})}.get(operation)
    at_every_point(edit or getattr(agent.threads, operation), lambda thread: agent.run("hi", thread=thread))


def test_a_graph_with_no_fields():
    graph = StateGraph(dict).add_node("node", lambda state: state).add_edge(START, "node").compile(InMemorySaver())
    at_every_point(lambda thread: graph.invoke({"n": 1}, on(thread)), graph.threads.delete)


def test_a_run_whose_every_release_is_cut_short_frees_its_thread_once_it_is_gone(monkeypatch):
    def ctrl_c(hold):
        raise KeyboardInterrupt

    agent = agent_with()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as raised:
        patch.setattr(Hold, "release", ctrl_c)
        agent.run("hi", thread="t")
    del raised
    gc.collect()
    assert agent.run("hi", thread="t").output == "done"
