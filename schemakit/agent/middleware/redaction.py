"""`PIIMiddleware`'s rules, applied to a message before it is stored. Its own hook runs a step too late for that."""

from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage


class Redaction:
    """A function from a message to the one that the model will see. A rule that blocks raises `PIIDetectionError`."""

    def __init__(self, middleware: Sequence[object]) -> None:
        self._rules = [each for each in middleware if isinstance(each, PIIMiddleware)]

    def __bool__(self) -> bool:
        return bool(self._rules)

    def __call__(self, message: BaseMessage) -> BaseMessage:
        for rule in self._rules if isinstance(message, HumanMessage | ToolMessage) else ():
            state: Any = {"messages": [AIMessage(""), message]}  # It looks for results only after a reply.
            # There is no runtime yet, which a subclass's own hook might need. That still runs before the model.
            update = PIIMiddleware.before_model(rule, state, None)  # type: ignore[arg-type]
            message = (update or {}).get("messages", [message])[-1]
        return message

    def in_child(self, message: BaseMessage) -> BaseMessage:
        """The same for a message of an agent that this one calls, whose replies come back to it as results."""
        if not isinstance(message, AIMessage):
            return self(message)
        content = self(ToolMessage(message.content, tool_call_id="")).content
        return message if content == message.content else message.model_copy(update={"content": content})
