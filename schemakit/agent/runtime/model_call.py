"""One call of the model: what it is sent, its tokens on their way, and what it cost."""

from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import TAG_NOSTREAM

from schemakit.agent.runtime.outer_call import latest
from schemakit.agent.runtime.own_call import OwnCall
from schemakit.agent.runtime.side_calls import SideCalls, counted_by
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.tokens import Tokens
from schemakit.agent.runtime.turn import Turn
from schemakit.context import is_observed, setting, using
from schemakit.engine.outputs import Output
from schemakit.engine.providers.binding import Request
from schemakit.engine.providers.calls import with_unique_ids
from schemakit.engine.providers.chunks import Chunks
from schemakit.engine.providers.clients import may_stream
from schemakit.errors import UpdateError
from schemakit.graph import hiding_secrets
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
    output: Output | None,
    given: RunnableConfig | None = None,
) -> AIMessage:
    """Make the call, count its usage, and give back a reply that can be stored. `output` is given if it is on offer."""
    run, config = turn.run, (given or turn.config).copy()
    config.pop("run_name", None)
    chunks = None
    if run.streams and not is_hidden(config):
        chunks = Tokens(run, output, partial(_holds_id, turn.values["messages"]))
        # What the model writes to the stream must keep its place among the tokens.
        config = turn.task.labelled(config, run.path, chunks.add)
    listener = chunks or (Chunks() if is_observed(config) or may_stream(model) else None)
    if listener and not is_observed(config):  # The model may have callbacks of its own.
        config = hiding_secrets(config, run)
    try:
        reply = await _counted_call(mode, turn.task, model, bound, prompt, config, listener)
    except BaseException:
        if chunks:
            chunks.discard()
        raise
    if chunks:
        chunks.finish(reply)
        if chunks.message_id not in (None, reply.id):
            reply = reply.model_copy(update={"id": chunks.message_id})
    if name := run.definition.reply_name:
        reply = reply.model_copy(update={"name": name})
    return storable(reply, turn)


async def _counted_call(
    mode: Mode,
    task: AgentTask,
    model: object,
    bound: Runnable[Any, Any],
    prompt: list[BaseMessage],
    config: RunnableConfig,
    listener: Chunks | None,
) -> AIMessage:
    with OwnCall(task, model, prompt, listener) as call:
        request = Request(prompt, call)
        inner = SideCalls(task, (call.as_outer, request)) if call.as_outer else None
        # A model with a config of its own merges its caller's with the one it is given, tags and all.
        with using(config), counted_by(inner), setting(latest, call.as_outer):
            reply = await mode.method(bound, "invoke", request, listener.added_to(config) if listener else config)
        if not isinstance(reply, AIMessage):
            raise UpdateError(f"the model of {task.run.path[-1]!r} gave a {type(reply).__name__}. Use a chat model.")
        await call.charge(mode, request.client, reply)
    return reply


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
    return with_unique_ids(reply.model_copy(update=changes) if changes else reply, turn.run.history, portable=False)


def _holds_id(messages: list[BaseMessage], message_id: str) -> bool:
    if (positions := getattr(messages, "positions", None)) is not None:
        return message_id in positions
    return any(message.id == message_id for message in messages)
