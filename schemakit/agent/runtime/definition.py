"""How an agent's graph takes input, starts a run, and settles calls whose writes clash."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from pydantic import BaseModel, ConfigDict

from schemakit.agent.runtime.approval import as_pause, checked_answer, is_approval
from schemakit.agent.runtime.run import Frame, paused_usage
from schemakit.agent.tools.subagent import label_of
from schemakit.engine.usage import Usage
from schemakit.errors import UpdateError
from schemakit.graph.checkpoints.codec import Opened
from schemakit.graph.definition import Program
from schemakit.graph.execution.run import Run
from schemakit.graph.execution.task import Task
from schemakit.graph.upstream import TASK
from schemakit.schema.changes import DEFERRED, Change
from schemakit.schema.codec.infer import default_of
from schemakit.schema.layout import MEMORY
from schemakit.schema.markers import MIDDLEWARE, RUNTIME, Private
from schemakit.schema.prebuilt import ReactAgentState
from schemakit.schema.readonly import read_only
from schemakit.schema.state import ByRuntime
from schemakit.writes.draft import Batch, Draft
from schemakit.writes.live import live_values
from schemakit.writes.step import combine_into

if TYPE_CHECKING:
    from schemakit.agent.build.assembly import Assembly


class RunRecord(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    usage_before: Usage = Usage()
    empty_replies: int = 0
    bad_outputs: int = 0
    begun: bool = False
    settled: str | None = None
    """The id of the last reply that the loop has finished with. Kept only if a hook could bring the loop back to it."""
    unreviewed: bool = False
    """Whether a hook has yet to see the last reply, since it pauses."""


class AgentState(ReactAgentState):
    run_record: Annotated[RunRecord, Private, ByRuntime] = RunRecord()


class EquippedProgram(Program):
    """A graph whose state is given engines and tools."""

    assembly: Assembly

    def equip(self, assembly: Assembly) -> None:
        self.assembly, self.supplied = assembly, assembly.supplied

    def start(self, run: Run) -> None:
        if run.caller.frame is None:
            called_by: Task | None = run.configurable.get(TASK) if run.parent else None
            run.caller.frame = Frame(
                self.assembly, label_of(self.assembly.name, called_by.key if called_by else None), called_by
            )

    def bound_to(self, task: Task) -> Mapping[str, Any]:
        return self.assembly.bound_to(task)


class AgentProgram(EquippedProgram):
    owner = None
    library_owner = MIDDLEWARE
    entry = "model"
    after_update = {"tools": "model"}
    durability = "sync"
    runs_alone = True

    def equip(self, assembly: Assembly) -> None:
        super().equip(assembly)
        self.step_limit = assembly.limits["recursion_limit"]
        if assembly.host:
            self.inputs = self.inputs | {name: self.layout.held[name] for name in assembly.host.inputs}

    def as_update(self, input: Any) -> Mapping[str, Any]:
        if isinstance(input, str):
            return {"messages": [HumanMessage(input)]}
        return {"messages": input} if isinstance(input, BaseMessage | list | tuple) else super().as_update(input)

    def start(self, run: Run) -> None:
        super().start(run)
        for descendant in self.assembly.descendants() if run.parent is None else ():
            if any(not spec.owner for spec in descendant.layout.live.values()):
                live_values(descendant.layout, descendant.supplied, run.given, run.context)

    def begin(self, draft: Draft, update: Mapping[str, Any], given: Any, opened: Opened) -> None:
        if opened.finished:
            self._keep_finished(draft, opened)
        for usage in paused_usage(opened.pauses).values():  # New input drops a paused child, but not what it cost.
            draft.record(usage=usage)
        if isinstance(given, str):
            required = [self.inputs[name] for name in self.required if name not in draft.values]
            if len(required) == 1 and required[0].annotation is str:
                update = {**update, required[0].name: given}
        for spec in self.layout.per_run:
            if (default := default_of(spec.info, draft.values)) != draft.values.get(spec.name):
                draft.apply(Change(spec, "set", read_only(default, spec.name), DEFERRED))
        draft.record(run_record=RunRecord(usage_before=draft.values["usage"]))
        super().begin(draft, update, given, opened)

    def _keep_finished(self, draft: Draft, opened: Opened) -> None:
        """LangGraph would drop the calls that finished beside one that paused or failed."""
        inherited = {change.spec.name for change in draft.changes}  # A child has handed up its writes to these.
        own = [Batch(b.author, [c for c in b.changes if c.spec.name not in inherited]) for b in opened.finished]
        combine_into(draft, own, self.salvage)

    def check_answers(self, run: Run, opened: Opened, answers: Mapping[str, Any]) -> None:
        for pause in (pause for pause in opened.pauses if pause.id in answers and is_approval(pause)):
            asked, asker = as_pause(pause, self.assembly.name), self.assembly
            for label in asked.path[1:]:
                if (child := asker.children.get(label.partition(":")[0])) is None:
                    break  # An agent that a tool runs by itself checks the answer when it gets it.
                asker = child.assembly
            else:
                if entry := asker.entries.get(asked.tool or ""):
                    checked_answer(answers[pause.id], entry.tool)

    def salvage(self, step: Draft, batch: Batch, error: UpdateError) -> None:
        """The calls of a turn land in order. One whose writes clash with those before it gets an error instead."""
        for change in batch.changes:
            name = change.spec.name
            if name == "usage":
                step.apply(change)
            elif name == MEMORY.name:  # The memory of a call that has landed stands.
                before, now = step.base.get(name) or {}, step.values.get(name) or {}
                step.record(**{name: {at: to for at, to in change.value.items() if now.get(at) == before.get(at)}})
            elif name == "agent_states":
                step.write(
                    {"agent_errors": dict.fromkeys(change.value, f"wrote what was refused: {error}")}, owner=RUNTIME
                )
            elif name == "messages" and change.reducer:
                text = f"Error: the call ran, but its update was refused, so nothing of it was recorded: {error}"
                refused = {"content": text, "status": "error", "artifact": None, "response_metadata": {"clashed": True}}
                step.write(
                    {"messages": [m.model_copy(update=refused) for m in change.value if isinstance(m, ToolMessage)]}
                )
