"""Asking the model for fewer turns."""

from schemakit.agent.protocol.plugin import Blueprint, Plugin


class BatchCalls(Plugin):
    """A plugin that asks the model to send independent calls together, since each turn resends the transcript."""

    instructions = (
        "When tool calls do not depend on each other's results, make them together in one reply, not one at a time."
    )

    def check(self, agent: Blueprint) -> None:
        agent.require_model(self)
