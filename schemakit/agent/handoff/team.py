"""Putting a hand-off together: each member with the team's plugins and its transfers, in one graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from schemakit.agent.agent import Agent
from schemakit.agent.answers import Next
from schemakit.agent.base import AnyAgent, host_of
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.schema import blueprint_of
from schemakit.agent.handoff.run import HandoffDefinition
from schemakit.agent.handoff.state import Member, add_fields, middleware_fields
from schemakit.agent.handoff.transfers import Handoffs, transfer_tools
from schemakit.agent.loop import Loop, add_nodes
from schemakit.agent.protocol.hooks import Hooks
from schemakit.agent.protocol.plugin import Blueprint
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.engine.engine import refuse_duplicates
from schemakit.errors import SchemaError
from schemakit.graph import GraphBuilder
from schemakit.modes import Mode
from schemakit.schema.compose.composer import SchemaComposer


class Handoff:
    """The parts of a team in `mode="handoff"`. Its members have no graph or state of their own."""

    stops_before: Sequence[str] = ()

    def __init__(self, team: AnyAgent, handoffs: Handoffs | None) -> None:
        self.team = team
        self.members = {agent.name: agent for agent in team.children if isinstance(agent, Agent)}
        if teams := [agent.name for agent in team.children if agent.name not in self.members]:
            raise SchemaError(
                f"{teams[0]!r} is a team, and has no model that could take the conversation of {team.name!r}. "
                "Give it to one of the agents, in subagents=."
            )
        subagents = dict.fromkeys(child for member in self.members.values() for child in member.children)
        refuse_duplicates([child.name for child in subagents], f"subagents in team {team.name!r}")
        self.transfers = transfer_tools(self.members, handoffs)
        self.hooks = {name: self._hooks_of(member) for name, member in self.members.items()}
        self.hosts = {name: host_of(hooks, team.hooks.middleware, name) for name, hooks in self.hooks.items()}
        self.sharers: Sequence[AnyAgent] = team.children

    def add_fields(self, composer: SchemaComposer[Any]) -> None:
        add_fields(composer, self.team.given_state, list(self.members.values()))
        composer.add_specs(spec for host in self.hosts.values() if host for spec in host.fields)

    def assembled_children(self, parent: Assembly) -> dict[str, Assembly]:
        children, common = {}, self.team.host.tools if self.team.host else []
        for name, member in self.members.items():
            own = [tool.target for tool in member.extra_tools]
            tools = [*(tool for tool in common if not any(tool.target is each for each in own)), *self.transfers[name]]
            children[name] = Assembly(name, parent.layout, member.engines, parent, member, self.hooks[name], tools)
            member.check(children[name])
        return children

    def blueprint(self, assembly: Assembly | None) -> Blueprint:
        """To its plugins, the team is one agent with all the tools and subagents of its members."""
        own = blueprint_of(self.team, assembly)
        tools = {name: route for name, route in own.tools.items() if name not in self.members}
        children: dict[str, Any] = {}
        for name, member in self.members.items():
            theirs = blueprint_of(member, assembly and assembly.children[name])
            tools |= {**theirs.tools, **{tool.name: tool.route for tool in self.transfers[name]}}
            children.update(theirs.children)
        return replace(own, tools=tools, children=children, is_team=False)

    def define(self, builder: GraphBuilder, assembly: Assembly) -> HandoffDefinition:
        loops = {name: each.new_loop(assembly.children[name], self.hosts[name]) for name, each in self.members.items()}
        nodes = {node: partial(_step, loops, node) for loop in loops.values() for node in loop.nodes}
        add_nodes(builder, nodes, reviews=any(loop.reviews for loop in loops.values()))
        definition = HandoffDefinition(builder)
        definition.members, definition.loops = self.members, loops
        definition.shared_fields = middleware_fields(self.team.host)
        definition.equip(assembly, Dispatcher(assembly).from_code)
        for loop in loops.values():
            loop.hand_over = definition.hand_over
        return definition

    def _hooks_of(self, member: Member) -> Hooks:
        """The team's middleware is outermost, and its plugins have the last word, as an ancestor's do."""
        shared = self.team.hooks
        own = [plugin for plugin in member.plugins if not any(plugin is each for each in self.team.plugins)]
        try:
            hooks = Hooks([*shared.middleware, *own, *shared.plugins])
            _refuse_shared_fields(shared.middleware, own)
        except SchemaError as error:
            raise SchemaError(f"{member.name!r} also has the plugins of {self.team.name!r}, and {error}") from None
        return hooks


def _refuse_shared_fields(shared: Sequence[Any], own: Sequence[Any]) -> None:
    """Middleware with no fields, such as a retry or a fallback, may be on both the team and a member."""
    theirs = {each.name for each in shared}
    for each in Hooks(own).middleware:
        if each.name in theirs and (host := host_of(Hooks([each]))) and host.fields:
            raise SchemaError(f"{each.name} is listed twice, and both would write the same fields. Keep one.")


async def _step(
    loops: dict[str, Loop], node: str, mode: Mode, task: AgentTask, input: object, config: RunnableConfig
) -> Next:
    """Run a node of the speaker's loop."""
    name = task.run.assembly.name
    config = config | {"metadata": {**config.get("metadata", {}), "lc_agent_name": name}}
    return await loops[name].nodes[node](mode, task, input, config)
