"""The `transfer_to_<name>` tools that each agent of a team is offered."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated

from langchain_core.tools import InjectedToolCallId

from schemakit.agent.base import AnyAgent
from schemakit.agent.protocol.plugin import TRANSFER, Deny
from schemakit.agent.tools.permissions import Denied
from schemakit.engine.tools.sources import as_tool
from schemakit.engine.tools.tool import Tool, Update
from schemakit.errors import SchemaError, suggest
from schemakit.schema.prebuilt import MessagesState

Handoffs = Mapping[str, Sequence[str]]


def transfer_tools(agents: Mapping[str, AnyAgent], handoffs: Handoffs | None) -> dict[str, list[Tool]]:
    """Each agent's tools, by its name."""
    targets = targets_of(list(agents), handoffs)
    return {name: [_transfer_to(agents[each], others) for each in others] for name, others in targets.items()}


def targets_of(names: list[str], handoffs: Handoffs | None) -> dict[str, list[str]]:
    """The agents to which each may transfer. One that `handoffs` leaves out has none."""
    if handoffs is None:
        handoffs = {name: [other for other in names if other != name] for name in names}
    _check(handoffs, names)
    return {name: list(dict.fromkeys(handoffs.get(name, ()))) for name in names}


def _check(handoffs: object, names: list[str]) -> None:
    if not isinstance(handoffs, Mapping):
        raise SchemaError(
            f"handoffs= takes a dict, not a {type(handoffs).__name__}: "
            f"{{{names[0]!r}: [the names of the agents that it may transfer to]}}."
        )
    for source, targets in handoffs.items():
        if not isinstance(targets, list | tuple):
            raise SchemaError(
                f"handoffs= takes a list of names for {source!r}, not a {type(targets).__name__}. "
                f"Write {source!r}: [{repr(targets) if isinstance(targets, str) else '...'}]."
            )
        for name in (source, *targets):
            if name not in names:
                advice = suggest(getattr(name, "name", name), names)
                raise SchemaError(f"handoffs= has {name!r}, which is not the name of an agent of the team. {advice}")
        if source in targets:
            raise SchemaError(f"handoffs= has {source!r} transfer to itself. Take it out of its own list.")


def _transfer_to(agent: AnyAgent, on_offer: Collection[str]) -> Tool:
    rivals = {TRANSFER + name for name in on_offer}

    def transfer(state: MessagesState, call_id: Annotated[str, InjectedToolCallId]) -> Update:
        reply = state.last_ai_message
        asked = [call["id"] for call in (reply.tool_calls if reply else ()) if call["name"] in rivals]
        if call_id in asked[1:]:
            raise Denied(Deny("only the first transfer of a reply is made, so this one was not."))
        return Update(f"Transferred to {agent.name}.", active_agent=agent.name)

    description = f"Hand the conversation to the agent {agent.name}. {agent.description}".strip()
    return replace(as_tool(transfer), name=TRANSFER + agent.name, description=description)
