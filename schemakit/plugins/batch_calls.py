from schemakit.agent.protocol.plugin import Blueprint, Plugin


class BatchCalls(Plugin):
    """Asks the model to send independent calls together. Each turn resends the transcript, so fewer cost less."""

    instructions = (
        "When tool calls do not depend on each other's results, make them together in one reply, not one at a time."
    )

    def check(self, agent: Blueprint) -> None:
        agent.require_model(self)
