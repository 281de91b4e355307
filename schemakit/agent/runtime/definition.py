"""How an agent's graph takes input, starts a run, and settles calls whose writes clash."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.state import RunRecord
from schemakit.agent.runtime.absent import refuse_absent_children
from schemakit.agent.runtime.handle import Dispatch, ToolHandle
from schemakit.agent.runtime.pauses import REVIEW, asked_at, owed_usage, with_answer_schema, without_answer_schema
from schemakit.engine.providers.replies import calls_of, last_exchange, open_calls
from schemakit.engine.usage import Usage
from schemakit.errors import StoredStateError, UpdateError, suggest
from schemakit.graph import Graph, GraphDefinition, Opened
from schemakit.schema.changes import DEFERRED, Change
from schemakit.schema.codec.infer import default_of
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import MEMORY, Values
from schemakit.schema.markers import MIDDLEWARE, RUNTIME
from schemakit.schema.readonly import read_only, writable
from schemakit.writes.draft import Batch, Draft
from schemakit.writes.step import combine_into


class EquippedDefinition(GraphDefinition):
    """A graph whose state is given engines and tools."""

    keeps_edits = False
    """Whether what a tool changes in place is a write, though the tool does not return it."""
    run_class: Any = None
    """A subclass of `AgentRun`, if its runs need one."""
    totals = ("usage",)
    default_names = ("LangGraph", "agent", "team")
    foreign_fields = {"structured_response": "final_output", "jump_to": None}

    def equip(self, assembly: Assembly, dispatch: Dispatch) -> None:
        self.assembly, self.source = assembly, assembly.agent or self.source
        self.reply_name = None if assembly.name in self.default_names else assembly.name
        """As in `create_agent`, replies carry only a name that was given."""
        self.handles = {name: ToolHandle.of(entry.tool, dispatch) for name, entry in assembly.entries.items()}
        self.supplied = self.live_only({**assembly.live_fields(), **tool_fields(self.handles)})

    def refuse_absent(self, opened: Opened, depth: int) -> None:
        """Raise if the thread is paused in a child that is gone. `depth` is the length of the run's path."""
        refuse_absent_children(self.assembly, opened, depth)

    def state_of(self, values: Values, owed: Iterable[Usage] = ()) -> Any:
        """The state as a caller gets it, without the user's live values. `owed` is what unfinished tasks have used."""
        values = {name: writable(value) for name, value in values.items()}
        for usage in owed if "usage" in values and self.layout.held["usage"].owner else ():
            values["usage"] += usage
        return self.layout.state(values, {**dict.fromkeys(self.layout.live), **self.supplied})

    def stored_schema(self, schema: Values) -> Values:
        return without_answer_schema(schema)

    def loaded_schema(self, stored: Values) -> Values:
        return with_answer_schema(stored)

    def live_only(self, fields: Values) -> Values:
        return {name: read_only(value, name) for name, value in fields.items() if name in self.layout.live}


def tool_fields(handles: dict[str, ToolHandle]) -> Values:
    return {"tools": list(handles.values()), "tool_instances": handles}


class AgentDefinition(EquippedDefinition):
    """An agent's graph. It takes messages as input, and a call whose writes clash gets an error result."""

    owner = None
    library_owner = MIDDLEWARE
    after_update = {"tools": "model"}
    durability = "sync"
    runs_alone = True

    @property
    def depth_of_calls(self) -> int:
        """The length of the path of the agent whose calls the conversation holds."""
        return self.assembly.depth

    @property
    def subagents(self) -> Mapping[str, Assembly]:
        """The children that run on a state of their own, by name."""
        return self.assembly.children

    def as_update(self, input: object) -> Mapping[str, object]:
        if isinstance(input, str):
            return {"messages": [HumanMessage(input)]}
        return {"messages": input} if isinstance(input, BaseMessage | list | tuple) else super().as_update(input)

    def find_child(self, child: object) -> tuple[str, Graph]:
        children = self.subagents
        if isinstance(child, str) and child not in children:
            raise StoredStateError(f"{self.assembly.name!r} has no child {child!r}. {suggest(child, children)}")
        return (child, children[child].graph) if isinstance(child, str) else super().find_child(child)

    def begin(self, draft: Draft, update: Mapping[str, object], given: object, opened: Opened) -> None:
        if opened.finished:
            self._keep_finished(draft, opened)
        for usage in owed_usage(opened).values():  # New input drops a paused child, but not what it cost.
            draft.record(usage=usage)
        if isinstance(given, str):
            required = [self.inputs[name] for name in self.required if name not in draft.values]
            if len(required) == 1 and required[0].annotation is str:
                text = redact(HumanMessage(given)).content if (redact := draft.workspace.redact) else given
                update = {**update, required[0].name: text}
        self.reset(draft, self.layout.per_run)
        draft.record(run_record=RunRecord(usage_before=draft.values["usage"], heard=draft.values["run_record"].heard))
        super().begin(draft, update, given, opened)

    @staticmethod
    def reset(draft: Draft, fields: Iterable[FieldSpec]) -> None:
        for spec in fields:
            if (default := default_of(spec.info, draft.values)) != draft.values.get(spec.name):
                draft.apply(Change(spec, "set", read_only(default, spec.name), DEFERRED))

    def check_edit(self, values: Values, opened: Opened) -> None:
        before, after = opened.values.get("messages", []), values.get("messages", [])
        if after is before or not (waiting := open_calls(before)):
            return
        old, new = last_exchange(before)[0], last_exchange(after)[0]
        if old and new and new.id != old.id and any(message.id == old.id for message in after):
            raise UpdateError(
                "update_state adds a reply after one whose calls still wait, so they would never run. "
                "Resume the thread first, or give it new input to drop them."
            )
        asked = asked_at(opened.pauses, self.depth_of_calls)
        if old and new and calls_of(new) != calls_of(old) and REVIEW in asked:
            raise UpdateError(
                "update_state changes the calls that a human in the loop has been asked about, so the decisions "
                "would apply to others. Answer the pause with a decision of the type 'edit'."
            )
        now = {call["id"]: call for call in open_calls(after)}
        for call in waiting:
            if now.get(call["id"], call) != call and call["id"] in asked:
                raise UpdateError(
                    f"update_state changes a call of {call['name']!r} that has been put up for approval. "
                    "Answer its pause with {'type': 'edit', 'args': {...}}."
                )

    def _keep_finished(self, draft: Draft, opened: Opened) -> None:
        """LangGraph would drop the calls that finished beside one that paused or failed."""
        inherited = {change.spec.name for change in draft.changes}  # A child has handed up its writes to these.
        own = [Batch(b.author, [c for c in b.changes if c.spec.name not in inherited]) for b in opened.finished]
        combine_into(draft, own, self.salvage)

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
