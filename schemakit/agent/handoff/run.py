"""A hand-off while it runs: who is speaking, and how the next agent takes over."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping, Set
from copy import copy
from functools import cached_property

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.state import AgentState, run_usage
from schemakit.agent.handoff.state import Member, Share, middleware_fields
from schemakit.agent.loop import Loop
from schemakit.agent.runtime.absent import absent_child, refuse_absent_children
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.agent.runtime.run import AgentRun
from schemakit.agent.runtime.turn import Turn
from schemakit.engine.providers.replies import last_exchange
from schemakit.engine.usage import Usage
from schemakit.graph import Opened, Task
from schemakit.modes import Mode
from schemakit.schema.layout import Values
from schemakit.schema.state import layout_of
from schemakit.writes.draft import Draft

log = logging.getLogger("schemakit")


class HandoffRun(AgentRun):
    """A run that has the tools, plugins and name of the agent that is speaking. That changes only between steps."""

    def __init__(self, definition: HandoffDefinition, called_by: Task | None = None, key: str | None = None) -> None:
        super().__init__(definition, called_by, key)
        self.team, self._team_path, self._switching = definition, self.path, threading.Lock()
        if any(member.hooks.limit or member.hooks.charge for member in self.assembly.children.values()):
            self.metered = self.meter.is_on = True

    def begin(self, task: Task) -> None:
        super().begin(task)
        name = self.team.speaker(task.draft.values)
        if name not in self.team.members:
            raise absent_child(self.team.assembly, name)
        with self._switching:
            if self.definition is not self.team.speaking_as[name]:
                self._become(self.team.speaking_as[name], (*self._team_path, name))
                self._limit(self.team.members[name], _others(task.draft.values, name))

    async def end(self, mode: Mode) -> None:
        self._become(self.team, self._team_path)
        await super().end(mode)

    def secrets(self) -> Iterator[object]:
        yield from super().secrets()
        engines = (engine for member in self.team.assembly.descendants() for engine in member.own.values())
        yield from (secret for engine in engines for secret in engine.secrets())

    def _become(self, definition: AgentDefinition, path: tuple[str, ...]) -> None:
        self.definition, self.assembly, self.path = definition, definition.assembly, path
        self.hooks = self.meter.hooks = definition.assembly.hooks
        self.live.update(definition.supplied)

    def _limit(self, member: Member, others: Share) -> None:
        """A member's own limits count only its own part of the run."""
        team = self.team.assembly
        assert team.agent is not None
        self.max_steps = min(team.agent.max_steps, others.steps + member.max_steps)
        self.meter.exempt = {id(each): others.usage for each in member.hooks.limit if each not in team.hooks.limit}


class HandoffDefinition(AgentDefinition):
    """The graph of a hand-off, with a loop for each member."""

    run_class = HandoffRun
    members: Mapping[str, Member]
    loops: Mapping[str, Loop]
    shared_fields: Set[str]
    """Those of the team's middleware, whose run lasts through every transfer."""

    @cached_property
    def speaking_as(self) -> dict[str, AgentDefinition]:
        """For each member, this definition with that member's tools."""
        twins: dict[str, AgentDefinition] = {name: copy(self) for name in self.members}
        for name, twin in twins.items():
            twin.equip(self.assembly.children[name], self.loops[name].dispatcher.from_code)
            twin.reply_name, twin.keeps_edits = name, self.keeps_edits or self.members[name].keeps_edits
            if (host := self.loops[name].host) and host.redact:  # It has the team's rules and the member's.
                twin.redact_below = host.redact.in_child
        return twins

    @property
    def depth_of_calls(self) -> int:
        return self.assembly.depth + 1

    def holder(self, values: Values) -> str:
        """The agent that has the conversation. The first takes it from one that the team no longer has."""
        name: str = values.get("active_agent", "")
        return name if name in self.members else next(iter(self.members))

    def speaker(self, values: Values) -> str:
        """The agent that is at work. After a transfer it still sees its reply's other calls through."""
        return next(iter(values.get("team_round", ())), None) or self.holder(values)

    def begin(self, draft: Draft, update: Mapping[str, object], given: object, opened: Opened) -> None:
        self._record_holder(draft)
        super().begin(draft, update, given, opened)

    @property
    def subagents(self) -> dict[str, Assembly]:
        """The children that its members call."""
        return {name: each for member in self.assembly.children.values() for name, each in member.children.items()}

    def refuse_absent(self, opened: Opened, depth: int) -> None:
        super().refuse_absent(opened, depth)
        if member := self.assembly.children.get(self.speaker(opened.values)):
            refuse_absent_children(member, opened, depth + 1)

    async def hand_over(self, turn: Turn) -> bool:
        """Between two model calls, let the agent that has the conversation take over. False if it is speaking."""
        name, successor = self.speaker(turn.values), self._record_holder(turn.draft)
        turn.draft.record(team_round=[successor])
        if successor == name:
            return False
        if host := self.loops[name].host:
            await host.run(turn, "after_agent", only="own")
        values, others = turn.values, _others(turn.values, name)
        share = Share(steps=values["step_count"] - others.steps, usage=run_usage(values) - others.usage)
        turn.draft.record(team_shares={**values["team_shares"], name: share})
        reply = last_exchange(values["messages"])[0]
        turn.note(settled=reply and reply.id, begun=False, empty_replies=0, bad_outputs=0)
        own = layout_of(self.members[successor].loop_state).held.keys() - layout_of(AgentState).held.keys()
        own |= middleware_fields(self.loops[successor].host) - self.shared_fields
        passing = [*self.layout.per_run, *(spec for spec in self.layout.held.values() if spec.lifetime == "run")]
        self.reset(turn.draft, [spec for spec in passing if spec.name in own])
        return True

    def _record_holder(self, draft: Draft) -> str:
        stored, name = draft.values.get("active_agent"), self.holder(draft.values)
        if stored and stored != name:
            log.warning(
                "team %r has no agent %r any more, so %r has the conversation", self.assembly.name, stored, name
            )
        draft.record(active_agent=name)
        return name


def _others(values: Values, name: str) -> Share:
    """The part of the run that is not this agent's."""
    shares = [share for other, share in values["team_shares"].items() if other != name]
    return Share(steps=sum(share.steps for share in shares), usage=sum((share.usage for share in shares), Usage()))
