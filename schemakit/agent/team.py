"""A team: agents that take turns, or work side by side, on one conversation."""

from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from typing import Annotated, Any, Literal

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END, START
from langgraph.store.base import BaseStore
from langgraph.types import Command, Send
from typing_extensions import TypeVar

from schemakit.agent.base import AnyAgent, BaseAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.children import parameters_of
from schemakit.agent.protocol.plugin import Call
from schemakit.agent.runtime.absent import absent_child
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.agent.runtime.run import label_of
from schemakit.agent.runtime.side_calls import charging
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.agent.tools.outcome import result_for
from schemakit.agent.tools.permissions import Denied, permit
from schemakit.agent.tools.subagent import ANSWERED_BY, call_subagent
from schemakit.engine.engine import Engine
from schemakit.engine.tools.tool import BadArguments
from schemakit.errors import RunStopped, SchemaError, UpdateError, quoted, suggest
from schemakit.graph import GraphBuilder, Opened, TaskNode
from schemakit.modes import Mode
from schemakit.schema.changes import Replace, Validated
from schemakit.schema.compose.composer import SchemaComposer, output_field
from schemakit.schema.compose.sources import declaration
from schemakit.schema.hints import union_of
from schemakit.schema.layout import Values
from schemakit.schema.markers import RUNTIME, PerRun, Private
from schemakit.schema.prebuilt import MultiAgentState
from schemakit.schema.reducers import merge
from schemakit.schema.state import ByRuntime, layout_of
from schemakit.storage.backends.store import Target
from schemakit.writes.commands import AnyCommand
from schemakit.writes.draft import Draft

StateT = TypeVar("StateT", default=MultiAgentState)
Choice = str | Sequence[str] | Set[str] | None
MODES = ("sequential", "parallel", "conditional")


class TeamDefinition(AgentDefinition):
    """A team's graph. A new input forgets the members' errors."""

    def begin(self, draft: Draft, update: Mapping[str, object], given: object, opened: Opened) -> None:
        super().begin(draft, update, given, opened)
        if draft.values["agent_errors"]:
            draft.write({"agent_errors": Replace({})}, owner=RUNTIME)


class MultiAgent(BaseAgent[StateT, Any]):
    """Runs agents in rounds. Each sees the conversation, with the answers of earlier rounds.

    `sequential` has a round for each agent, and `parallel` one for all. In `conditional`, `route(state)` names the
    agent or agents of the next round, or gives None to finish; `max_steps` bounds the rounds. The output is the last
    round's: one agent's answer, or for a parallel round a dict of answers by name.
    """

    definition_class = TeamDefinition

    def __init__(
        self,
        agents: Sequence[AnyAgent],
        *,
        mode: Literal["sequential", "parallel", "conditional"] = "sequential",
        route: Callable[[Any], Choice | Awaitable[Choice]] | None = None,
        name: str = "team",
        description: str = "",
        state: type[StateT] | None = None,
        plugins: Sequence[object] = (),
        engines: Sequence[Engine[Any]] = (),
        checkpointer: Target | None = None,
        store: BaseStore | None = None,
        max_steps: int = 50,
    ) -> None:
        if mode not in MODES:
            raise SchemaError(f"a team has no mode {mode!r}. {suggest(mode, MODES)}")
        if (route is None) == (mode == "conditional"):
            raise SchemaError("route= and mode='conditional' go together: give both, or neither.")
        if not (route is None or callable(route)):
            raise SchemaError(f"route= takes a function of the state, not a {type(route).__name__}.")
        if not agents:
            raise SchemaError(f"team {name!r} needs at least one agent.")
        self.mode, self.route = mode, route
        super().__init__(
            name=name,
            description=description,
            state=state,
            plugins=plugins,
            children=agents,
            engines=engines,
            checkpointer=checkpointer,
            store=store,
            max_steps=max_steps,
        )

    def _options(self) -> Values:
        own = {"agents": self.children, "mode": self.mode, "route": self.route, "engines": [*self.engines.values()]}
        return super()._options() | own

    def _rebuild(self, **options: Any) -> None:
        MultiAgent.__init__(self, **options)

    def _check(self, assembly: Assembly | None) -> None:
        if self.host:
            raise SchemaError(f"team {self.name!r} calls no model, so it takes no middleware. Give that to its agents.")
        for agent in self.children:
            self._text_fields(agent)
        super()._check(assembly)

    def _add_fields(self, composer: SchemaComposer[Any]) -> None:
        answer: Any = union_of(child.schema.model_fields["final_output"].annotation for child in self.children)
        outputs = {"sequential": [answer], "parallel": [dict[str, answer]], "conditional": [answer, dict[str, answer]]}
        labels = Annotated[dict[str, str], merge, PerRun, Private, ByRuntime]
        last_round = Annotated[list[str], PerRun, Private, ByRuntime]
        composer.add_specs(
            [
                output_field("final_output", outputs[self.mode], "children"),
                declaration("team_labels", labels, {}, source="MultiAgent"),
                declaration("team_round", last_round, [], source="MultiAgent"),
            ]
        )

    def _add_nodes(self, builder: GraphBuilder, assembly: Assembly) -> Dispatcher:
        builder.add_node("route", TaskNode(self._route), destinations=("member", END))
        builder.add_node("member", TaskNode(self._member))
        builder.add_edge(START, "route")
        builder.add_edge("member", "route")
        return Dispatcher(assembly, lambda task: assembly.children)

    def _text_fields(self, agent: AnyAgent) -> list[str]:
        """A member's required fields come from the team's state. One that is a `str` may take the user's message."""
        needed = parameters_of(layout_of(agent.schema))
        missing = [name for name, spec in needed.items() if spec.required and name not in layout_of(self.schema).fields]
        if len(missing) > 1 or any(needed[name].annotation is not str for name in missing):
            raise SchemaError(f"{agent.name!r} requires {quoted(missing)}. Declare that on the state of {self.name!r}.")
        return missing

    async def _route(self, mode: Mode, task: AgentTask, input: object, config: RunnableConfig) -> AnyCommand | None:
        turn = Turn(mode, task, config)
        with task.reporting(None), turn.off_the_stream(), charging(task):
            return await self._decide(turn)

    async def _decide(self, turn: Turn) -> AnyCommand | None:
        values = turn.values
        if values["agent_errors"]:
            over = await turn.run.over_limit(turn.mode)
            turn.draft.record(stop_reason=over.reason if over else "child_failed")
        elif not (names := await self._next_round(turn)):
            answers = {name: values["agent_outputs"][values["team_labels"][name]] for name in values["team_round"]}
            output = answers if len(answers) > 1 or self.mode == "parallel" else next(iter(answers.values()), None)
            turn.task.give_output(output)
            turn.draft.record(stop_reason="completed")
        elif self.route and values["step_count"] >= self.max_steps:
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

    async def _member(self, mode: Mode, task: AgentTask, name: str, config: RunnableConfig) -> None:
        turn = Turn(mode, task, config)
        turn.draft.author = f"child {name!r}"
        with task.reporting(name), charging(task):
            try:
                await self._take_turn(turn, name)
            except (Denied, BadArguments) as refusal:
                turn.draft.write({"agent_errors": {name: f"was refused: {refusal}"}}, owner=RUNTIME)
            except RunStopped:
                pass  # The call has recorded it.

    async def _take_turn(self, turn: Turn, name: str) -> None:
        task, values, assembly = turn.task, turn.values, turn.run.assembly
        if name not in assembly.children:
            raise absent_child(assembly, name)
        tool = assembly.entries[name].tool
        brief = next((str(m.text) for m in reversed(values["messages"]) if isinstance(m, HumanMessage)), "")
        args = dict.fromkeys(["task", *self._text_fields(tool.target)], brief)
        args |= {field: values[field] for field in assembly.children[name].parameters if field in values}
        call, _, key = granted = await permit(turn.mode, task, tool, Call(name, args, task.id), assembly.children)
        edited = [] if call.args["task"] == args["task"] else [HumanMessage(call.args["task"])]
        output, label = await call_subagent(turn, granted, [*values["messages"], *edited]), label_of(name, key)
        answer = AIMessage(result_for(call, output).text, name=name, response_metadata={ANSWERED_BY: label})
        turn.draft.record(team_labels={name: label})
        turn.draft.write({"messages": Validated(answer)})
