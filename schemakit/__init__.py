"""Validated state, durable threads and a small agent runtime for LangGraph."""

from typing import TYPE_CHECKING

from schemakit.lazy import on_first_use

if TYPE_CHECKING:
    from schemakit.agent.agent import Agent
    from schemakit.agent.keyed import keyed
    from schemakit.agent.planner import PlanAgent
    from schemakit.agent.protocol.plugin import Plugin, Stop
    from schemakit.agent.result import Result
    from schemakit.agent.team import MultiAgent
    from schemakit.engine.engine import Engine, Inherit
    from schemakit.engine.tools.tool import Update
    from schemakit.engine.usage import Usage
    from schemakit.errors import (
        Refused,
        RunStopped,
        SchemaError,
        SchemakitError,
        StoredStateError,
        ThreadBusy,
        UpdateError,
    )
    from schemakit.graph.sends import Send
    from schemakit.schema.compose.composer import SchemaComposer
    from schemakit.schema.markers import Key, Live, Private, Progress, Shared
    from schemakit.schema.prebuilt import LLMState, MessagesState, MultiAgentState, ReactAgentState, ToolState
    from schemakit.schema.state import StateSchema
    from schemakit.schema.versions import migration
    from schemakit.state_graph import StateGraph
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        {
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
            "errors": "Refused RunStopped SchemaError SchemakitError StoredStateError ThreadBusy UpdateError",
            "graph.sends": "Send",
            "schema.compose.composer": "SchemaComposer",
            "schema.markers": "Key Live Private Progress Shared",
            "schema.prebuilt": "LLMState MessagesState MultiAgentState ReactAgentState ToolState",
            "schema.state": "StateSchema",
            "schema.versions": "migration",
        },
    )

__all__ = [
    "Agent",
    "Engine",
    "Inherit",
    "Key",
    "LLMState",
    "Live",
    "MessagesState",
    "MultiAgent",
    "MultiAgentState",
    "PlanAgent",
    "Plugin",
    "Private",
    "Progress",
    "ReactAgentState",
    "Refused",
    "Result",
    "RunStopped",
    "SchemaComposer",
    "SchemaError",
    "SchemakitError",
    "Send",
    "Shared",
    "StateGraph",
    "StateSchema",
    "Stop",
    "StoredStateError",
    "ThreadBusy",
    "ToolState",
    "Update",
    "UpdateError",
    "Usage",
    "keyed",
    "migration",
]
