"""A team that works in rounds: its agents take turns, or work side by side, each as a child."""

from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from typing import Annotated, Any

from langchain_core.messages import AnyMessage, BaseMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END, START
from langgraph.types import Command, Send

from schemakit.agent.base import AnyAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.children import parameters_of
from schemakit.agent.build.schema import blueprint_of
from schemakit.agent.build.state import AgentState, TeamState
from schemakit.agent.planner import PlanState
from schemakit.agent.protocol.plugin import Blueprint, Call
from schemakit.agent.runtime.absent import absent_child
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.agent.runtime.meter import LimitReached
from schemakit.agent.runtime.run import AgentRun
from schemakit.agent.runtime.side_calls import charging
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.conversation import ANSWERED_BY, Conversation, restore_progress
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.agent.tools.outcome import result_for
from schemakit.agent.tools.permissions import Denied, permit
from schemakit.agent.tools.subagent import child_run, run_child
from schemakit.engine.tools.tool import BadArguments
from schemakit.errors import RunStopped, SchemaError, UpdateError, quoted, suggest
from schemakit.graph import GraphBuilder, Opened, TaskNode, ungrouped
from schemakit.modes import Mode
from schemakit.schema.changes import Replace, Validated
from schemakit.schema.compose.composer import SchemaComposer, output_field
from schemakit.schema.compose.sources import declaration
from schemakit.schema.hints import union_of
from schemakit.schema.layout import Values
from schemakit.schema.markers import RUNTIME, PerRun, Private
from schemakit.schema.reducers import merge, new_id
from schemakit.schema.state import ByRuntime, layout_of
from schemakit.writes.commands import AnyCommand
from schemakit.writes.draft import Draft

Choice = str | Sequence[str] | Set[str] | None
Route = Callable[[Any], Choice | Awaitable[Choice]]

_PROGRESS = (
    *("step_count", "team_round", "team_labels", "team_unfinished", "team_progress"),
    *("agent_outputs", "agent_states", "agent_errors"),
)
"""The fields from which a team can take up the round that failed."""


class RoundsDefinition(AgentDefinition):
    """A team's graph. A new input forgets the members' errors."""

    def begin(self, draft: Draft, update: Mapping[str, object], given: object, opened: Opened) -> None:
        super().begin(draft, update, given, opened)
        if draft.values["agent_errors"]:
            draft.write({"agent_errors": Replace({})}, owner=RUNTIME)


class Rounds:
    """The parts of a team whose members each see the conversation, with the answers of earlier rounds."""

    stops_before: Sequence[str] = ("retry",)
    sharers: Sequence[AnyAgent] = ()
    """The members that work on the team's own state."""

    def __init__(self, team: AnyAgent, mode: str, route: Route | None) -> None:
        if team.host:
            raise SchemaError(f"team {team.name!r} calls no model, so it takes no middleware. Give that to its agents.")
        self.team, self.mode, self.route = team, mode, route
        self.name, self.children = team.name, team.children

    def assembled_children(self, parent: Assembly) -> dict[str, Assembly]:
        return {child.name: child.assembled(parent) for child in self.children}

    def blueprint(self, assembly: Assembly | None) -> Blueprint:
        for agent in self.children:
            self._text_fields(agent)
        return blueprint_of(self.team, assembly)

    def add_fields(self, composer: SchemaComposer[Any]) -> None:
        answer: Any = union_of(child.schema.model_fields["final_output"].annotation for child in self.children)
        outputs = {"sequential": [answer], "parallel": [dict[str, answer]], "conditional": [answer, dict[str, answer]]}
        labels = Annotated[dict[str, str], merge, PerRun, Private, ByRuntime]
        unfinished = Annotated[dict[str, list[AnyMessage] | None], merge, PerRun, Private, ByRuntime]
        progress = Annotated[dict[str, dict[str, Any] | None], merge, PerRun, Private, ByRuntime]
        composer.add_base(TeamState).add_specs(
            [
                output_field("final_output", outputs[self.mode], "children"),
                declaration("team_labels", labels, {}, source="MultiAgent"),
                declaration("team_unfinished", unfinished, {}, source="MultiAgent"),
                declaration("team_progress", progress, {}, source="MultiAgent"),
            ]
        )

    def define(self, builder: GraphBuilder, assembly: Assembly) -> AgentDefinition:
        builder.add_node("route", TaskNode(self._route), destinations=("member", "retry", END))
        builder.add_node("member", TaskNode(self._member))
        builder.add_node("retry", TaskNode(self._retry), destinations=("member",))
        builder.add_edge(START, "route")
        builder.add_edge("member", "route")
        definition = RoundsDefinition(builder)
        definition.equip(assembly, Dispatcher(assembly, lambda task: assembly.children).from_code)
        return definition

    def _text_fields(self, agent: AnyAgent) -> list[str]:
        """A member's required fields come from the team's state. One that is a `str` may take the user's message."""
        needed, fields = parameters_of(layout_of(agent.schema)), layout_of(self.team.schema).fields
        missing = [name for name, spec in needed.items() if spec.required and name not in fields]
        if len(missing) > 1 or any(needed[name].annotation is not str for name in missing):
            raise SchemaError(f"{agent.name!r} requires {quoted(missing)}. Declare that on the state of {self.name!r}.")
        return missing

    async def _route(self, mode: Mode, task: AgentTask, input: object, config: RunnableConfig) -> AnyCommand | None:
        turn = Turn(mode, task, config)
        async with charging(mode, task):
            with task.reporting(None), turn.off_the_stream():
                try:
                    with ungrouped():
                        return await self._decide(turn)
                except LimitReached as reached:
                    turn.draft.record(stop_reason=reached.stop.reason)
                    return None

    async def _decide(self, turn: Turn) -> AnyCommand | None:
        values = turn.values
        if restore_progress(turn.run.inheritance, turn.draft):
            return _ask_again(turn.draft)
        if values["agent_errors"]:
            over = await turn.run.over_limit(turn.mode)
            turn.draft.record(stop_reason=over.reason if over else "child_failed")
            if _unfinished(values) and not over and not turn.run.around.in_task:
                return Command(goto="retry")
        elif not (names := await self._next_round(turn)):
            answers = {name: values["agent_outputs"][values["team_labels"][name]] for name in values["team_round"]}
            output = answers if len(answers) > 1 or self.mode == "parallel" else next(iter(answers.values()), None)
            turn.task.give_output(output)
            turn.draft.record(stop_reason="completed")
        elif self.route and values["step_count"] >= self.team.max_steps:
            turn.draft.record(stop_reason="max_steps")
        elif stop := await turn.stop_before_model():
            turn.draft.record(stop_reason=stop.reason)
        else:
            turn.draft.record(step_count=values["step_count"] + 1, team_round=names)
            return Command(goto=[Send("member", name) for name in names])
        return None

    async def _next_round(self, turn: Turn) -> list[str]:
        everyone, done = [child.name for child in self.children], turn.values["step_count"]
        if self.route is None:
            return everyone[done : done + 1] if self.mode == "sequential" else [] if done else everyone
        choice = await turn.mode.call(self.route, turn.task.peek())
        if choice is None or choice == END:
            return []
        several = sorted(choice, key=str) if isinstance(choice, Set) else choice
        names = list(several) if isinstance(several, list | tuple) else [several]
        for name in names:
            if name not in everyone or names.count(name) > 1:
                problem = "twice" if name in everyone else f"and has no such agent. {suggest(name, everyone)}"
                raise UpdateError(f"team {self.name!r} was routed to {name!r} {problem}")
        return names

    async def _retry(self, mode: Mode, task: AgentTask, input: object, config: RunnableConfig) -> AnyCommand:
        """A run stops before this node, so a resume starts with it."""
        return _ask_again(task.draft)

    async def _member(self, mode: Mode, task: AgentTask, name: str, config: RunnableConfig) -> None:
        turn = Turn(mode, task, config)
        turn.draft.author = f"child {name!r}"
        async with charging(mode, task):
            with task.reporting(name):
                try:
                    await self._take_turn(turn, name)
                except (Denied, BadArguments, LimitReached) as refusal:
                    turn.draft.write({"agent_errors": {name: f"was refused: {refusal}"}}, owner=RUNTIME)

    async def _take_turn(self, turn: Turn, name: str) -> None:
        task, values, assembly = turn.task, turn.values, turn.run.assembly
        if name not in assembly.children:
            raise absent_child(assembly, name)
        tool = assembly.entries[name].tool
        brief = next((str(m.text) for m in reversed(values["messages"]) if isinstance(m, HumanMessage)), "")
        args = dict.fromkeys(["task", *self._text_fields(tool.target)], brief)
        args |= {field: values[field] for field in assembly.children[name].parameters if field in values}
        work = values["team_unfinished"].get(name)
        if work is not None:
            turn.draft.record(team_unfinished={name: None}, team_progress={name: None})
        granted = await permit(turn.mode, task, tool, Call(name, args, task.id), assembly.children)
        run, call = child_run(turn, granted), granted.call
        edited = [] if work or call.args["task"] == args["task"] else [HumanMessage(call.args["task"], id=new_id())]
        run.inheritance = conversation = Conversation(
            **vars(run.inheritance),
            messages=values["messages"] if work is None else _before_this_round(values),
            tail=work or edited,
            label=(label := run.path[-1]),
            has_memory=granted.key is not None,
            progress=values["team_progress"].get(name),
        )
        turn.draft.record(team_labels={name: label})
        fields = values["agent_states"].get(label, {}) if work is not None and granted.key is None else {}
        try:
            output = await run_child(turn, granted, run, {field: Replace(Validated(v)) for field, v in fields.items()})
        except RunStopped as stopped:  # The call has recorded it.
            if stopped.__cause__ or _unfinished(run.values):
                turn.draft.record(team_unfinished={name: list(conversation.work_in(run.values.get("messages", ())))})
            if progress := _progress_of(run, raised=bool(stopped.__cause__)):
                turn.draft.record(team_progress={name: progress})
            return
        answer = conversation.answer(name, str(result_for(call, output).text), run.values["messages"])
        turn.draft.write({"messages": Validated(answer)})


def _ask_again(draft: Draft) -> AnyCommand:
    """Go on with the members that an error has cut short."""
    values = draft.values
    cleared = {values["team_labels"][name]: None for name in _unfinished(values)}
    draft.write({"agent_errors": Validated(cleared)}, owner=RUNTIME)
    draft.record(stop_reason=None)
    return Command(goto=[Send("member", name) for name in _unfinished(values)] or "route")


def _unfinished(values: Values) -> list[str]:
    """The members that an error has cut short. The team keeps the messages that each had got to."""
    return [name for name, work in values.get("team_unfinished", {}).items() if work is not None]


def _progress_of(run: AgentRun, *, raised: bool) -> Values:
    """What a member needs beside its messages to go on after an error: a team its round, and a planner its plan."""
    if _unfinished(values := run.values):
        return {field: values[field] for field in _PROGRESS}
    if raised and issubclass(run.assembly.layout.cls, PlanState) and values.get("plan_phase"):
        return {field: values[field] for field in layout_of(PlanState).held if field not in layout_of(AgentState).held}
    return {}


def _before_this_round(values: Values) -> list[BaseMessage]:
    """The conversation without the answers that a member's siblings gave while it failed."""
    others = {values["team_labels"].get(name) for name in values["team_round"] if name not in _unfinished(values)}
    messages = list(values["messages"])
    while messages and (label := messages[-1].response_metadata.get(ANSWERED_BY, "")) in others:
        others.remove(label)
        messages.pop()
    return messages
