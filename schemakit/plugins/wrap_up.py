"""An answer from a run that a limit stops."""

from schemakit.agent.protocol.plugin import Blueprint, Plugin


class WrapUp(Plugin):
    """A plugin that gives a run one more model call when a limit stops it, with only the output schema on offer.

    `stop_reason` stays the limit's, and `output` gives that answer.
    """

    last_request = (
        "You have reached a limit, and can do no more work. Give your final answer now, as well as you can from "
        "what you have, and say what is missing."
    )

    def check(self, agent: Blueprint) -> None:
        agent.require_model(self)
