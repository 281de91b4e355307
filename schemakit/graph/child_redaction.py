"""The rules of redaction that a task hands to the graphs that it runs, as a callback in their config.

A plain LangGraph graph's messages are redacted before its nodes read them, or its model would copy raw text into calls.
"""

from collections.abc import Mapping, Sequence

from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import START

from schemakit.writes.redacted import Redact


class ChildRedactor(BaseCallbackHandler):
    """A callback, since a graph that a tool calls offers no other way in. It replaces the items of a node's list."""

    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, redact: Redact) -> None:
        self.redact = redact
        self._done: dict[int, BaseMessage] = {}

    def on_chain_start(
        self,
        serialized: object,
        inputs: object,
        *,
        tags: Sequence[str] | None = None,
        metadata: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        is_node = any(tag.startswith("graph:step:") for tag in tags or ())
        if not is_node or (metadata or {}).get("langgraph_node") == START:  # The list may be the caller's.
            return
        messages = inputs.get("messages") if isinstance(inputs, dict) else getattr(inputs, "messages", None)
        if type(messages) is not list:
            return
        for at, message in enumerate(messages):
            if isinstance(message, BaseMessage) and id(message) not in self._done:
                messages[at] = clean = self.redact(message)
                self._done[id(clean)] = clean


def redacting_children(config: RunnableConfig, redact: Redact | None) -> RunnableConfig:
    """A task's config, under which graphs follow these rules in place of any earlier ones.

    Only the children get the callback. The task itself has a gate, and does not count as observed.
    """
    if not (redact or redaction_in(config)):
        return config
    given = config.get("callbacks") or []
    manager = CallbackManager(given, given) if isinstance(given, list) else given.copy()
    manager.handlers, manager.inheritable_handlers = _others(manager.handlers), _others(manager.inheritable_handlers)
    if redact:
        manager.inheritable_handlers.append(ChildRedactor(redact))
    return {**config, "callbacks": manager}


def redaction_in(config: RunnableConfig) -> Redact | None:
    """The rules that a graph follows under this config."""
    handlers = getattr(config.get("callbacks"), "inheritable_handlers", ())
    return next((each.redact for each in handlers if type(each) is ChildRedactor), None)


def _others(handlers: list[BaseCallbackHandler]) -> list[BaseCallbackHandler]:
    return [each for each in handlers if type(each) is not ChildRedactor]
