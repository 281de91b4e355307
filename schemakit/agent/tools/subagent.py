"""Calling a child agent, and recording in its parent what it did."""

import logging
from collections.abc import Sequence

from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.errors import GraphInterrupt

from schemakit.agent.build.state import run_usage
from schemakit.agent.protocol.plugin import Call
from schemakit.agent.result import has_answer, why_stopped
from schemakit.agent.runtime.failures import error_text, reaches_root, without_secrets
from schemakit.agent.runtime.run import AgentRun, new_run
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.permissions import Denied, Permit, vet
from schemakit.errors import RunStopped, UpdateError
from schemakit.graph import Inheritance, call_child, handed_up, pointer_in
from schemakit.schema.changes import Validated
from schemakit.schema.layout import Values
from schemakit.schema.markers import RUNTIME

log = logging.getLogger("schemakit")

ANSWERED_BY = "answered_by"
"""In the metadata of an answer in a team's conversation, the label of the member that gave it."""


async def call_subagent(turn: Turn, permit: Permit, conversation: Sequence[BaseMessage] | None = None) -> object:
    """Gives the child's output, or raises if it has none. With no `conversation`, it sees only its brief."""
    (call, parsed, key), task, base, parent = permit, turn.task, turn.values, turn.run.assembly
    child, args = parent.children[call.name], parent.entries[call.name].tool.keywords(parsed)
    run = new_run(child, task, key)
    run.is_reported = True
    run.inheritance = Inheritance(
        task.layout, {name: base[name] for name in child.shared if name in base}, child.shared
    )
    # If nothing can pause the task after the child has finished, no resume will ask for the child's work again.
    is_last = conversation is None and call.caller == "model" and not (parent.hooks.plugins or parent.hooks.middleware)
    run.keeps_input, run.is_scratch = False, is_last and key is None and turn.run.is_scratch
    messages = [HumanMessage(args["task"])] if conversation is None else conversation
    if key is not None and pointer_in(base, child.name, key):  # It remembers its own answers.
        messages = [message for message in messages if message.response_metadata.get(ANSWERED_BY) != run.path[-1]]
    input = {name: Validated(value) for name, value in args.items() if name in child.parameters}
    config, failure = task.labelled(turn.config, run.path, run.emit) | child.limits, None
    config["metadata"] = {**config.get("metadata", {}), "lc_agent_name": child.name}
    try:
        await call_child(
            turn.mode,
            task,
            config,
            child.graph,
            input | {"messages": Validated(messages)},
            name=child.name,
            key=key,
            call=(call.args, key) if call.caller == "code" else None,
            run=run,
            stream_mode=[],
        )
    except Exception as error:
        if isinstance(error, GraphInterrupt) and run.paused:  # They go up in the order of the child's calls.
            error.args = (tuple(run.pauses),)
        if reaches_root(error, task) or run.parent is None:  # Without a parent, it was never called.
            raise
        log.error("child %r failed", run.path[-1], exc_info=without_secrets(error, task))
        failure = error
    return await _report(turn, call, run, failure)


async def _report(turn: Turn, call: Call, run: AgentRun, failure: Exception | None) -> object:
    task, draft, values, label = turn.task, turn.draft, run.values, run.path[-1]
    problem = failure and error_text(run, f"raised {type(failure).__name__}: {failure}")
    if not problem and not has_answer(values["stop_reason"], values["final_output"]):
        problem = why_stopped(values["stop_reason"], values.get("agent_errors", {}))
    record: Values = {}
    if run.channels or not failure:  # Otherwise its input was refused, and it never ran.
        record = {"agent_states": {label: {name: values[name] for name in run.assembly.reported if name in values}}}
        with task.lock:
            draft.record(usage=run_usage(values))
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
