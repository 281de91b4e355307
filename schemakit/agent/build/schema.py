"""Composing an agent's schema, and describing the agent to its plugins."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, create_model

from schemakit.agent.build.assembly import AgentParts, Assembly
from schemakit.agent.build.children import fields_for_parent
from schemakit.agent.build.state import AgentState
from schemakit.agent.protocol.plugin import Blueprint
from schemakit.engine.engine import Engine, Inherit
from schemakit.engine.tools.tool import Route
from schemakit.errors import SchemaError, suggest
from schemakit.schema.compose.composer import SchemaComposer
from schemakit.schema.layout import Layout
from schemakit.schema.prebuilt import MultiAgentState
from schemakit.schema.state import StateSchema, layout_of


def composer_for(agent: AgentParts, children: Sequence[AgentParts]) -> SchemaComposer[Any]:
    """The state with the fields of the agent's engines and plugins, and of the `children` that it calls."""
    state = agent.given_state
    is_model = state is not None and issubclass(state, BaseModel)
    base: Any = with_open_outputs(state) if state and is_model else StateSchema
    name = state.__name__ if state else re.sub(r"[_-]", "", agent.name.title()) + "State"
    composer: SchemaComposer[Any] = SchemaComposer(name, base).add_base(AgentState)
    if state is not None and not is_model:
        composer.add_fields_from_model(state)
    for engine in agent.engines.values():
        composer.add_inputs_of(engine)
    if children:
        layouts = {child.name: layout_of(child.schema) for child in children}
        composer.add_base(MultiAgentState).add_specs(fields_for_parent(layouts, base.model_fields))
    for model, specs in agent.hooks.fields():
        composer.add_specs(specs, rules_from=model)
    return composer


def with_open_outputs(state: type) -> type:
    """A state may have been composed for other engines or children. Outputs take their types from this agent's."""
    generic = layout_of(AgentState).held | layout_of(MultiAgentState).held
    given = layout_of(state).held if issubclass(state, StateSchema) else {}
    fields: dict[str, Any] = {
        name: (generic[name].annotation, generic[name].info)
        for name in ("final_output", "agent_outputs", "agent_states")
        if name in given and given[name].owner and given[name].annotation != generic[name].annotation
    }
    return create_model(state.__name__, __base__=state, __module__=state.__module__, **fields) if fields else state


def check_template(engine: Engine[Any], layout: Layout) -> None:
    where = f"the system prompt of engine {engine.name!r} uses"
    for name in engine.template_fields:
        if name not in layout.fields:
            raise SchemaError(f"{where} {{{name}}}, which {layout.name} does not have. {suggest(name, layout.held)}")
        if name in layout.live:
            raise SchemaError(f"{where} {{{name}}}, which is Live, and would reach the provider and its traces.")


def blueprint_of(agent: AgentParts, assembly: Assembly | None) -> Blueprint:
    """Until the agent has an `assembly`, an inherited tool is known by its name alone."""
    tools: dict[str, Route] = {
        name: "function"
        for each in _family(agent)
        for engine in each.engines.values()
        for name in engine.inherited_tools
    }
    if assembly:
        tools |= {name: entry.tool.route for name, entry in assembly.entries.items()}
        mains = [each.own[each.main] for each in (assembly, *assembly.descendants()) if each.main]
    else:
        own = (*(tool for engine in agent.engines.values() for tool in engine.tools), *agent.extra_tools)
        tools |= {tool.name: tool.route for tool in own}
        mains = [each.engines[each.main_engine] for each in _family(agent) if each.main_engine]
    models = [engine.model for engine in mains if not isinstance(engine.model, Inherit)]
    children: dict[str, Any] = {child.name: child.schema for child in agent.children}
    schema: Any = assembly.layout.cls if assembly else agent.schema
    return Blueprint(agent.name, schema, tools, children, models, is_team=agent.main_engine is None)


def needs_parent(agent: AgentParts) -> bool:
    """Whether it lacks a model or a tool. A team with no engines passes on those of its own parent."""
    engines = agent.engines.values()
    if not engines:
        return any(map(needs_parent, agent.children))
    wanted = {engine.model.name for engine in engines if isinstance(engine.model, Inherit)}
    real = {engine.name for engine in engines if not isinstance(engine.model, Inherit)}
    return not wanted <= real or any(engine.inherited_tools for engine in engines)


def depth_of(agent: AgentParts) -> int:
    return 1 + max(map(depth_of, agent.children), default=0)


def _family(agent: AgentParts) -> Iterator[AgentParts]:
    yield agent
    for child in agent.children:
        yield from _family(child)
