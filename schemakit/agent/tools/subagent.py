"""Calling a child agent, and recording in its parent what it did."""

import logging

from langchain_core.messages import HumanMessage
from langgraph.errors import GraphInterrupt

from schemakit.agent.build.state import run_usage
from schemakit.agent.protocol.plugin import Call
from schemakit.agent.result import has_answer, why_stopped
from schemakit.agent.runtime.failures import error_text, reaches_root, without_secrets
from schemakit.agent.runtime.run import AgentRun, new_run
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.permissions import Denied, Permit, vet
from schemakit.errors import RunStopped, UpdateError
from schemakit.graph import UNREAD, Inheritance, call_child, handed_up
from schemakit.schema.changes import Validated
from schemakit.schema.layout import Values
from schemakit.schema.markers import RUNTIME

log = logging.getLogger("schemakit")


async def call_subagent(turn: Turn, permit: Permit) -> object:
    """Run a child on its brief. Gives its output, or raises if it has none."""
    run, hooks = child_run(turn, permit), turn.run.hooks
    # If nothing can pause the task after the child has finished, no resume will ask for the child's work again.
    is_last = permit.call.caller == "model" and not (hooks.plugins or hooks.middleware)
    run.is_scratch = is_last and permit.key is None and turn.run.is_scratch
    return await run_child(turn, permit, run, {"messages": Validated([HumanMessage(_arguments(turn, permit)["task"])])})


def child_run(turn: Turn, permit: Permit) -> AgentRun:
    """A run that starts from its parent's `Shared` fields."""
    child, base = turn.run.assembly.children[permit.call.name], turn.values
    run = new_run(child, turn.task, permit.key)
    run.is_reported, run.keeps_input = True, False
    shared = {name: base[name] for name in child.shared if name in base}
    run.inheritance = Inheritance(turn.task.layout, shared, child.shared)
    return run


async def run_child(turn: Turn, permit: Permit, run: AgentRun, input: Values) -> object:
    """Give the child this input beside its parameters, and record in the parent what it did."""
    (call, _, key), task, child = permit, turn.task, run.assembly
    parameters = {
        name: Validated(value) for name, value in _arguments(turn, permit).items() if name in child.parameters
    }
    config, failure = task.labelled(turn.config, run.path, run.emit) | child.limits, None
    config["metadata"] = {**config.get("metadata", {}), "lc_agent_name": child.name}
    try:
        await call_child(
            turn.mode,
            task,
            config,
            child.graph,
            input | parameters,
            name=child.name,
            key=key,
            call=(call.args, key) if call.caller == "code" else None,
            run=run,
            **UNREAD,
        )
    except Exception as error:
        if isinstance(error, GraphInterrupt) and run.paused:  # They go up in the order of the child's calls.
            error.args = (tuple(run.pauses),)
        if reaches_root(error, task) or run.parent is None:  # Without a parent, it was never called.
            raise
        log.error("child %r failed", run.path[-1], exc_info=without_secrets(error, task))
        failure = error
    return await _report(turn, call, run, failure)


def _arguments(turn: Turn, permit: Permit) -> Values:
    return turn.run.assembly.entries[permit.call.name].tool.keywords(permit.parsed)


async def _report(turn: Turn, call: Call, run: AgentRun, failure: Exception | None) -> object:
    task, draft, values, label = turn.task, turn.draft, run.values, run.path[-1]
    problem = failure and error_text(run, f"raised {type(failure).__name__}: {failure}")
    if not problem and not has_answer(values["stop_reason"], values["final_output"]):
        problem = why_stopped(values["stop_reason"], values.get("agent_errors", {}))
    record: Values = {}
    if run.channels or not failure:  # Otherwise its input was refused, and it never ran.
        record = {"agent_states": {label: {name: values[name] for name in run.assembly.reported if name in values}}}
        with task.lock:
            draft.record(usage=sum(run.tabs.values(), run_usage(values)))  # A task that has failed leaves its tab.
        try:
            updates = handed_up(run)
            await vet(turn.mode, task, call, (name for update in updates for name in update))
            with task.lock, draft.all_or_nothing(author := f"child {call.name!r}"):
                for update in updates:
                    draft.write(update, author=author)
        except (UpdateError, Denied) as refusal:
            problem = problem or error_text(run, f"wrote what was refused: {refusal}")
    if not problem:
        record["agent_outputs"] = {label: values["final_output"]}
    if problem or label in draft.values["agent_errors"]:
        record["agent_errors"] = {label: problem}
    with task.lock:
        draft.write({name: Validated(value) for name, value in record.items()}, owner=RUNTIME)
    if problem:
        raise RunStopped(f"agent {label!r} {problem}") from failure
    return values["final_output"]
