"""Validated state, durable threads and a small agent runtime for LangGraph."""

from typing import TYPE_CHECKING

from schemakit.lazy import on_first_use

if TYPE_CHECKING:
    from schemakit.agent.agent import Agent as Agent
    from schemakit.agent.keyed import keyed as keyed
    from schemakit.agent.planner import PlanAgent as PlanAgent
    from schemakit.agent.protocol.plugin import Plugin as Plugin, Stop as Stop
    from schemakit.agent.result import Result as Result
    from schemakit.agent.team import MultiAgent as MultiAgent
    from schemakit.engine.engine import Engine as Engine, Inherit as Inherit
    from schemakit.engine.tools.tool import Update as Update
    from schemakit.engine.usage import Usage as Usage
    from schemakit.errors import (
        Refused as Refused,
        RunStopped as RunStopped,
        SchemaError as SchemaError,
        SchemakitError as SchemakitError,
        SchemaWarning as SchemaWarning,
        StoredStateError as StoredStateError,
        ThreadBusy as ThreadBusy,
        UpdateError as UpdateError,
    )
    from schemakit.graph import Threads as Threads
    from schemakit.graph.sends import Send as Send
    from schemakit.schema.compose.composer import SchemaComposer as SchemaComposer
    from schemakit.schema.markers import (
        Key as Key,
        Live as Live,
        Private as Private,
        Progress as Progress,
        Shared as Shared,
    )
    from schemakit.schema.prebuilt import (
        LLMState as LLMState,
        MessagesState as MessagesState,
        MultiAgentState as MultiAgentState,
        ReactAgentState as ReactAgentState,
        ToolState as ToolState,
    )
    from schemakit.schema.state import StateSchema as StateSchema
    from schemakit.schema.versions import migration as migration
    from schemakit.state_graph import StateGraph as StateGraph
else:
    _HOMES = {
        "agent.agent": "Agent",
        "state_graph": "StateGraph",
        "agent.keyed": "keyed",
        "agent.planner": "PlanAgent",
        "agent.protocol.plugin": "Plugin Stop",
        "agent.result": "Result",
        "agent.team": "MultiAgent",
        "engine.engine": "Engine Inherit",
        "engine.tools.tool": "Update",
        "engine.usage": "Usage",
        "errors": "Refused RunStopped SchemaError SchemaWarning SchemakitError StoredStateError ThreadBusy UpdateError",
        "graph.sends": "Send",
        "schema.compose.composer": "SchemaComposer",
        "schema.markers": "Key Live Private Progress Shared",
        "schema.prebuilt": "LLMState MessagesState MultiAgentState ReactAgentState ToolState",
        "schema.state": "StateSchema",
        "schema.versions": "migration",
        "graph": "Threads",
    }
    __getattr__, __dir__ = on_first_use(globals(), _HOMES)
    __all__ = sorted(" ".join(_HOMES.values()).split())
