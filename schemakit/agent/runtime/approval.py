"""Pausing a call for a person's approval, and saying who asks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, interrupt
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from schemakit.agent.events import Pause
from schemakit.agent.protocol.plugin import Call
from schemakit.engine.tools.tool import BadArguments, Tool
from schemakit.errors import UpdateError, problems
from schemakit.graph.execution.task import Task
from schemakit.graph.upstream import mark_invalid_resume
from schemakit.schema.codec.anything import simplified

_ASKER = "x-asked-by"
"""An interrupt has no place for who asks but its response schema, which is stored and passed up with it."""

_ASKED = "x-needs-approval"
"""The calls that a pause is for, or lies within, that need approval: each as its agent's depth and its id."""


class BadAnswer(UpdateError):
    """Ends the resume, and leaves the pause as it was."""


class _Answer(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Approve(_Answer):
    type: Literal["approve"]


class Edit(_Answer):
    type: Literal["edit"]
    args: dict[str, Any]


class Reject(_Answer):
    type: Literal["reject"]
    message: str = ""


_ANSWERS: TypeAdapter[Approve | Edit | Reject] = TypeAdapter(
    Annotated[Approve | Edit | Reject, Field(discriminator="type", title="Approval")], config={"defer_build": True}
)


def ask(call: Call, tool: Tool) -> Approve | Edit | Reject:
    if task := Task.current():
        task.step.notes.setdefault(f"{_ASKED} {task.id}", []).append(call.id)
    question = {"tool": call.name, "args": simplified(call.args)}
    return checked_answer(interrupt(question, response_schema=_answer_schema()), tool)


def was_asked(pauses: Iterable[Interrupt], path: tuple[str, ...], call: Call) -> bool:
    """A call that has paused for approval asks on each resume, even if no plugin would any more.

    Otherwise a rejection would be ignored, and since answers go by position, an approval would reach the tool.
    """
    schemas: list[Any] = [pause.response_schema or {} for pause in pauses]
    return any([len(path), call.id] in schema.get(_ASKED, ()) for schema in schemas)


def with_edit_notice(result: ToolMessage, args: Mapping[str, Any]) -> ToolMessage:
    """The transcript keeps the model's own arguments, so it would take the result for theirs."""
    notice = f"(The user edited this call before it ran. Its arguments were: {to_json(args, fallback=str).decode()})"
    if isinstance(result.content, str):
        return result.model_copy(update={"content": f"{result.content}\n\n{notice}"})
    return result.model_copy(update={"content": [*result.content, {"type": "text", "text": notice}]})


@cache
def _answer_schema() -> dict[str, Any]:
    return _ANSWERS.json_schema()


def checked_answer(answer: Any, tool: Tool) -> Approve | Edit | Reject:
    try:
        checked = _ANSWERS.validate_python(answer)
        if isinstance(checked, Edit):
            tool.parse(checked.args)
    except (ValidationError, BadArguments) as error:
        reason = problems(error) if isinstance(error, ValidationError) else error
        refusal = BadAnswer(
            f"the answer about {tool.name!r} is invalid: {reason}. "
            "Answer {'type': 'approve'}, {'type': 'edit', 'args': {...}} or {'type': 'reject', 'message': '...'}."
        )
        mark_invalid_resume(refusal)
        raise refusal from None
    return checked


def is_approval(pause: Interrupt) -> bool:
    return isinstance(pause.response_schema, Mapping) and pause.response_schema.get("title") == "Approval"


def sign(raised: GraphInterrupt, path: tuple[str, ...], tool: str | None) -> None:
    """Note who asks, unless a descendant has, and which of this task's calls needed approval."""
    task = Task.current()
    asked = [[len(path), call] for call in task.step.notes.get(f"{_ASKED} {task.id}", ())] if task else []
    for pause in raised.args[0]:
        schema = {_ASKER: {"path": list(path), "tool": tool}, **(pause.response_schema or {})}
        pause.response_schema = {**schema, _ASKED: [*schema.get(_ASKED, ()), *asked]} if asked else schema


def as_pause(pause: Interrupt, root: str) -> Pause:
    schema: Any = pause.response_schema or {}
    asker = schema.get(_ASKER, {"path": [root], "tool": None})
    return Pause(tuple(asker["path"]), pause.id, pause.value, asker["tool"])
