"""A child agent as its parent sees it: a tool, some fields of the parent's state, and a call."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Union

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt
from pydantic import Field
from typing_extensions import TypedDict

from schemakit.agent.protocol.plugin import Call
from schemakit.agent.result import why_stopped
from schemakit.agent.runtime.run import Frame, run_usage
from schemakit.agent.tools.dispatcher import Denied, error_text, reaches_root
from schemakit.agent.tools.execute import without_secrets
from schemakit.engine.tools.tool import Tool, arguments_model
from schemakit.errors import RunStopped, SchemaError, UpdateError
from schemakit.graph.caller import Caller
from schemakit.graph.children.call import pointer_in, seated
from schemakit.graph.children.subgraphs import exhaust, handed_up
from schemakit.graph.execution.run import Run
from schemakit.graph.execution.task import Task
from schemakit.modes import Mode
from schemakit.schema.changes import Validated
from schemakit.schema.compose.merger import relabelled
from schemakit.schema.compose.sources import declaration
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import Layout
from schemakit.schema.markers import RUNTIME, Key, Shared
from schemakit.schema.state import ByRuntime, layout_of

if TYPE_CHECKING:
    from schemakit.agent.base import BaseAgent
    from schemakit.agent.build.assembly import Assembly

log = logging.getLogger("schemakit")

ANSWERED_BY = "answered_by"
"""In the metadata of an answer in a team's conversation, the label of the member that gave it."""


def shared_fields(layout: Layout) -> dict[str, FieldSpec]:
    return {name: spec for name, spec in layout.held.items() if Shared in spec.markers}


def own_fields(layout: Layout) -> dict[str, FieldSpec]:
    """What `agent_states` shows of a child."""
    hidden = {"messages", *shared_fields(layout)}
    return {name: spec for name, spec in layout.inputs.items() if name not in hidden and spec.stored}


def parameters_of(layout: Layout) -> dict[str, FieldSpec]:
    """The fields that a caller gives a child."""
    return {name: spec for name, spec in own_fields(layout).items() if spec.required or Key in spec.markers}


def fields_for_parent(children: Sequence[BaseAgent[Any, Any]], declared: Mapping[str, Any]) -> list[FieldSpec]:
    """A field that the parent has `declared` goes on up only if the parent marks it `Shared` itself."""
    specs, states = [], []
    for child in children:
        layout = layout_of(child.schema)
        for name, spec in shared_fields(layout).items():
            specs.append(relabelled(spec, f"child {child.name!r}", drop=[Key, Shared] if name in declared else [Key]))
        own = {name: spec.annotation for name, spec in own_fields(layout).items()}
        states.append(TypedDict(child.name, own, total=False))  # type: ignore[operator]
    outputs = tuple(child.schema.model_fields["final_output"].annotation for child in children)
    for name, members in (("agent_outputs", outputs), ("agent_states", tuple(states))):
        annotation = Annotated[dict[str, Union[members]], ByRuntime]  # type: ignore[valid-type]  # noqa: UP007
        specs.append(declaration(name, annotation, {}, source="children"))
    return specs


def as_tool(child: BaseAgent[Any, Any]) -> Tool:
    brief = Field(description="What to do. The agent sees nothing else of this conversation.")
    fields: dict[str, tuple[Any, Any]] = {"task": (str, brief)}
    for name, spec in parameters_of(layout_of(child.schema)).items():
        if name == "task" and spec.annotation is not str:
            raise SchemaError(
                f"the field 'task' of child {child.name!r} is filled with its brief, so it must be a str."
            )
        # A default_factory is left out: it could give a paused call another key when that is resumed.
        info = Field(spec.info.default, description=spec.info.description, discriminator=spec.info.discriminator)
        fields[name] = (Annotated[(spec.annotation, Field(), *spec.info.metadata, *spec.decorators)], info)
    description = child.description or f"Hand a task to the agent {child.name}."
    return Tool(child.name, description, "agent", child, arguments_model(child.name, fields))


class Child:
    def __init__(self, assembly: Assembly) -> None:
        self.assembly, self.name = assembly, assembly.name
        self.shared = list(shared_fields(assembly.layout))
        self.own = list(own_fields(assembly.layout))
        self.parameters = parameters_of(assembly.layout)

    async def call(
        self,
        mode: Mode,
        task: Task,
        config: RunnableConfig,
        call: Call,
        args: Mapping[str, Any],
        key: str | None,
        conversation: Sequence[Any] | None = None,
        *,
        once: bool = False,
    ) -> Any:
        """Run the child, and record in the parent what it did. Gives its output, or raises if it has none.

        `once` says that the task cannot pause after the child has finished, so no resume will ask for its work again.
        """
        label = label_of(self.name, key)
        base = task.draft.values
        inherited = {name: base[name] for name in self.shared if name in base}
        frame = Frame(self.assembly, label, task)
        caller = Caller(task.program.layout, inherited, self.shared, direct=True, may_hop=True, frame=frame)
        caller.scratch = once and key is None and task.run.caller.scratch
        input = {name: Validated(value) for name, value in args.items() if name in self.parameters}
        messages = [HumanMessage(args["task"])] if conversation is None else conversation
        if key is not None and pointer_in(base, self.name, key):  # It remembers its own answers.
            messages = [message for message in messages if message.response_metadata.get(ANSWERED_BY) != label]
        input["messages"] = Validated(messages)
        failure: Exception | None = None
        try:
            identity = (call.args, key) if call.caller == "code" else None
            async with seated(mode, task, config, self.name, key, identity) as seat:
                config = frame.labelling(seat, frame.emit) | self.assembly.limits
                await exhaust(mode, self.assembly.graph, input, config, caller=caller)
        except Exception as error:
            if isinstance(error, GraphInterrupt) and caller.run:
                _pass_on(error, task, caller.run)
            if reaches_root(error, task) or caller.run is None:
                raise
            log.error("child %r failed", label, exc_info=without_secrets(error, task))
            failure = error
        return await self._report(mode, task, call, caller, label, failure)

    async def _report(
        self, mode: Mode, task: Task, call: Call, caller: Caller, label: str, failure: Exception | None
    ) -> Any:
        assert caller.run is not None
        values, draft = caller.run.values, task.draft
        problem = failure and error_text(caller.run, f"raised {type(failure).__name__}: {failure}")
        if not problem and values["stop_reason"] != "completed":
            problem = why_stopped(values["stop_reason"], values.get("agent_errors", {}))
        record: dict[str, Any] = {}
        if caller.run.channel is not None or not failure:  # Otherwise its input was refused, and it never ran.
            state = {name: values[name] for name in self.own if name in values}
            record = {"agent_states": {label: state}}
            with task.lock:
                draft.record(usage=run_usage(values))
            try:
                await self._hand_up(mode, task, call, caller)
            except (UpdateError, Denied) as refusal:
                problem = problem or f"wrote what was refused: {refusal}"
        if not problem:
            record["agent_outputs"] = {label: values["final_output"]}
        if problem or label in draft.values["agent_errors"]:
            record["agent_errors"] = {label: problem}
        with task.lock:
            draft.write({name: Validated(value) for name, value in record.items()}, owner=RUNTIME)
        if problem:
            raise RunStopped(f"agent {label!r} {problem}") from failure
        return values["final_output"]

    async def _hand_up(self, mode: Mode, task: Task, call: Call, caller: Caller) -> None:
        if updates := handed_up(task.program.layout, caller):
            await Frame.of(task).assembly.dispatcher.vet(mode, task, call, [name for each in updates for name in each])
            with task.lock, task.draft.all_or_nothing(author := f"child {self.name!r}"):
                for update in updates:
                    task.draft.write(update, author=author)


def _pass_on(raised: GraphInterrupt, task: Task, child: Run) -> None:
    """LangGraph lists a step's pauses as its tasks end. They go up in call order, with what has been used so far."""
    if child.pauses:
        raised.args = (tuple(pauses_of(child)),)
    frame, draft = Frame.of(task), task.draft
    frame.note_pause(task, raised, child.caller.frame, child.values)
    frame.paused[task.id] += draft.values["usage"] - draft.base["usage"]  # Children that this task called earlier.


def pauses_of(run: Run) -> list[Interrupt]:
    return [pause for path in sorted(run.pauses) for pause in run.pauses[path]]


def label_of(name: str, key: str | None) -> str:
    return f"{name}:{key}" if key else name
