"""One call of the model: what it is sent, its tokens on their way, and what it cost."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langgraph.constants import TAG_NOSTREAM

from schemakit.agent.protocol.plugin import ModelCall
from schemakit.agent.runtime.tokens import Tokens
from schemakit.agent.runtime.turn import Turn
from schemakit.context import is_observed, using
from schemakit.engine.providers.calls import with_unique_ids
from schemakit.engine.providers.chunks import Chunks
from schemakit.engine.providers.clients import always_streams
from schemakit.engine.usage import Usage
from schemakit.errors import UpdateError
from schemakit.events import Token
from schemakit.modes import Mode
from schemakit.schema.codec.anything import simplified
from schemakit.schema.layout import Values
from schemakit.schema.reducers import new_id


async def ask_model(
    mode: Mode,
    turn: Turn,
    model: object,
    bound: Runnable[Any, Any],
    prompt: list[BaseMessage],
    given: RunnableConfig | None = None,
) -> AIMessage:
    """Make the call, count its usage, and give back a reply that can be stored."""
    run, config = turn.run, (given or turn.config).copy()
    config.pop("run_name", None)
    chunks = Tokens(run) if run.streams and not is_hidden(config) else None
    if chunks:  # What the model writes to the stream must keep its place among the tokens.
        config = turn.task.labelled(config, run.path, chunks.add)
    listener = chunks or (Chunks() if is_observed(config) or always_streams(model) else None)
    bound, options = _unbound(bound)
    # A model with tools merges its caller's config with the one it is given, tags and all.
    with using(config):
        listened = listener.added_to(config) if listener else config
        reply: AIMessage = await mode.method(bound, "invoke", prompt, listened, **options)
    if not isinstance(reply, AIMessage):
        raise UpdateError(f"the model of {run.path[-1]!r} gave a {type(reply).__name__}. Use a chat model.")
    if chunks and not chunks.seen and reply.text:
        run.emit(Token(run.path, str(reply.text)))
    usage = Usage.of(reply)
    if run.metered:
        usage = await run.charge(mode, ModelCall(model, prompt, reply, usage))
    turn.draft.record(usage=usage)
    return storable(listener.strict(reply) if listener else reply, turn)


def _unbound(bound: Any) -> tuple[Runnable[Any, Any], Values]:
    """A binding that holds only keywords spends a fifth of a call on merging configs that it does not have."""
    kind = type(bound)
    is_plain = kind.invoke is RunnableBinding.invoke and kind.ainvoke is RunnableBinding.ainvoke
    return (bound.bound, bound.kwargs) if is_plain and not (bound.config or bound.config_factories) else (bound, {})


def is_hidden(config: RunnableConfig) -> bool:
    """Whether middleware keeps a call off the stream, as it does to redact the reply before anyone sees it."""
    return TAG_NOSTREAM in (*(config.get("tags") or ()), *getattr(config.get("callbacks"), "inheritable_tags", ()))


def storable(reply: AIMessage, turn: Turn) -> AIMessage:
    """Clients leave their SDK's objects in a reply, and some servers give every reply the same id."""
    changes: Values = {}
    for name in ("additional_kwargs", "response_metadata", "content"):
        if (value := getattr(reply, name)) and not isinstance(value, str):
            changes[name] = simplified(value)
    if not reply.id or _holds_id(turn.values["messages"], reply.id):
        changes["id"] = new_id()
    return with_unique_ids(reply.model_copy(update=changes) if changes else reply, turn.run.history)


def _holds_id(messages: list[BaseMessage], message_id: str) -> bool:
    if (positions := getattr(messages, "positions", None)) is not None:
        return message_id in positions
    return any(message.id == message_id for message in messages)
