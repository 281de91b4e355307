"""In a plain state, a task changes the state by changing an object of it that a `Send` has brought."""

import operator
import threading
from typing import Annotated

import pytest
from langgraph.constants import START
from langgraph.graph import StateGraph as LangGraph
from langgraph.types import Command, Overwrite, RetryPolicy, Send
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from schemakit import StateGraph, UpdateError
from tests.graph.support import THREAD, chain, fan, nothing, saved

stored_or_not = pytest.mark.parametrize("compiled", [saved, StateGraph.compile], ids=["stored", "not stored"])


class Job(BaseModel):
    left: Annotated[int, Field(ge=0)] = 1


class Plan(BaseModel):
    jobs: list[Job]


class Board(TypedDict, total=False):
    jobs: list[Job]
    queue: Annotated[list[Job], operator.add]
    named: Annotated[dict[str, Job], operator.or_]
    plan: Plan


def work(job):
    job.left -= 1


UPDATES = {
    "a list": lambda jobs: {"jobs": jobs},
    "a reducer": lambda jobs: {"queue": jobs},
    "an overwrite": lambda jobs: {"queue": Overwrite(jobs)},
    "a dict": lambda jobs: {"named": dict(zip("ab", jobs, strict=True))},
    "a model": lambda jobs: {"plan": Plan(jobs=jobs)},
    "two fields": lambda jobs: {"jobs": jobs, "queue": jobs[:1]},
}


def planning(update, worker=work, kind=StateGraph):
    def plan(state):
        jobs = [Job(), Job(left=5)]
        return Command(update=update(jobs), goto=[Send("work", job) for job in jobs])

    return chain(Board, kind=kind, plan=plan).add_node("work", worker)


@stored_or_not
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_change_to_a_new_object_that_was_written_and_sent_is_kept(compiled, update):
    def given():
        return {"queue": [Job()], "named": {"old": Job()}}

    expected = planning(update, kind=LangGraph).compile().invoke(given())
    graph = compiled(planning(update))
    assert "left=4" in repr(expected)
    assert graph.invoke(given(), THREAD) == expected
    assert not graph.checkpointer or graph.get_state(THREAD).values == expected


@stored_or_not
def test_such_a_change_is_checked(compiled):
    graph = compiled(planning(UPDATES["a list"], lambda job: setattr(job, "left", -1)))
    with pytest.raises(UpdateError, match="left"):
        graph.invoke({}, THREAD)


@stored_or_not
def test_a_new_list_that_was_written_and_sent_can_be_added_to_and_sent_on(compiled):
    def plan(state):
        return Command(update={"jobs": (jobs := [])}, goto=Send("add", jobs))

    def add(jobs):
        jobs.append(Job())
        return Command(goto=Send("work", jobs[0]))

    graph = compiled(chain(Board, plan=plan).add_node(add).add_node(work))
    assert graph.invoke({}, THREAD)["jobs"] == [Job(left=0)]


@stored_or_not
def test_after_the_sends_the_state_no_longer_holds_the_writers_objects(compiled):
    template = [Job()]
    builder = chain(Board, plan=lambda state: Command(update={"jobs": template}, goto=Send("look", template[0])))
    builder.add_sequence([("look", nothing), ("later", lambda state: work(state["jobs"][0]))])
    assert (compiled(builder).invoke({}, THREAD)["jobs"], template) == ([Job(left=0)], [Job()])


@stored_or_not
def test_parallel_routers_each_send_what_their_node_has_written(compiled):
    barrier = threading.Barrier(2, timeout=10)

    def route(state):
        barrier.wait()
        return Send("work", state["queue"][-1])

    builder = fan(Board, a=lambda state: {"queue": [Job()]}, b=lambda state: {"queue": [Job(left=5)]}).add_node(work)
    builder.add_conditional_edges("a", route).add_conditional_edges("b", route)
    assert compiled(builder).invoke({"queue": [Job()]}, THREAD)["queue"] == [Job(), Job(left=0), Job(left=4)]


@pytest.mark.parametrize("wrap", [lambda job: {"job": job}, lambda job: {"job": job, "tries": []}])
def test_a_retry_changes_the_state_once_and_starts_from_the_argument_as_it_was_sent(wrap):
    seen = []

    def flaky(arg):
        seen.append(repr(arg))
        work(arg["job"])
        arg.setdefault("tries", []).append("one")
        if len(seen) < 3:
            raise ConnectionError

    builder = StateGraph(Board).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = saved(builder.add_conditional_edges(START, lambda state: Send("flaky", wrap(state["jobs"][0]))))
    assert graph.invoke({"jobs": [Job()]}, THREAD)["jobs"] == graph.get_state(THREAD).values["jobs"] == [Job(left=0)]
    assert seen == [repr(wrap(Job()))] * 3


@pytest.mark.parametrize(("name", "shown"), [("jobs", 0), ("queue", 1)])
def test_a_routers_change_leaves_its_nodes_update_one_dict(name, shown):
    builder = chain(Board, plan=lambda state: {name: [Job()]})
    graph = builder.add_conditional_edges("plan", lambda state: work(state[name][0]) or []).compile()
    [chunk] = graph.stream({})
    assert (chunk, graph.invoke({})[name]) == ({"plan": {name: [Job(left=shown)]}}, [Job(left=0)])
