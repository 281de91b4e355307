"""Redacting a plain LangGraph child's messages before its nodes read them. Its model would copy raw text into calls."""

from collections.abc import Mapping, Sequence

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import START

from schemakit.writes.redacted import Redact


class ChildRedactor(BaseCallbackHandler):
    """A callback, since a graph that a tool calls offers no other way in. It replaces the items of a node's list."""

    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, redact: Redact) -> None:
        self._redact = redact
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
                messages[at] = clean = self._redact(message)
                self._done[id(clean)] = clean


def redacting_children(config: RunnableConfig, redact: Redact) -> RunnableConfig:
    """The config under which plain graphs follow these rules, which include those of the callers."""
    callbacks = config.get("callbacks") or []
    if isinstance(callbacks, list):
        return {**config, "callbacks": [*_others(callbacks), ChildRedactor(redact)]}
    manager = callbacks.copy()
    manager.handlers, manager.inheritable_handlers = _others(manager.handlers), _others(manager.inheritable_handlers)
    manager.add_handler(ChildRedactor(redact))
    return {**config, "callbacks": manager}


def sparing_task(config: RunnableConfig) -> RunnableConfig:
    """The config of a task of schemakit's own. It has a gate, and a replaced message would be a change in place."""
    manager = config.get("callbacks")
    if not (isinstance(manager, BaseCallbackManager) and ChildRedactor in map(type, manager.handlers)):
        return config
    manager = manager.copy()
    manager.handlers = _others(manager.handlers)
    return {**config, "callbacks": manager}


def _others(handlers: list[BaseCallbackHandler]) -> list[BaseCallbackHandler]:
    return [each for each in handlers if type(each) is not ChildRedactor]
