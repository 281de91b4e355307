"""An agent's pauses: approvals and their answers, who asks, and what a paused child has used."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, interrupt
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from schemakit.agent.protocol.plugin import Call
from schemakit.engine.tools.tool import BadArguments, Tool
from schemakit.engine.usage import Usage
from schemakit.errors import problems
from schemakit.events import Pause
from schemakit.graph import BadAnswer, Opened
from schemakit.schema.codec.anything import simplified
from schemakit.schema.layout import Values

_ASKER = "x-asked-by"
"""An interrupt has no place for who asks but its response schema, which is stored and passed up with it."""

_APPROVAL = "x-approval"
"""Marks a pause whose answer is an `Answer`. An answer is checked again by the call that gets it."""

_ASKED = "x-needs-approval"
"""The calls that a pause is for, or lies within, that need approval: each as its agent's depth and its id."""

REVIEW = ":review"
"""Stands among those calls for all of a reply's, when a human in the loop is asked about them."""

TAB = ":tab"
_SPENT = "x-spent"
"""What the task that a pause came up through has used: by its id for paused children, and with `TAB` for the rest."""


class _Decision(BaseModel):
    """An answer to an approval."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class Approve(_Decision):
    """Run the call as it is."""

    type: Literal["approve"]


class Edit(_Decision):
    """Run the call with these arguments."""

    type: Literal["edit"]
    args: dict[str, Any]


class Reject(_Decision):
    """Do not run the call, and tell the model why."""

    type: Literal["reject"]
    message: str = ""


Answer = Approve | Edit | Reject
_ANSWERS: TypeAdapter[Answer] = TypeAdapter(
    Annotated[Answer, Field(discriminator="type", title="Approval")], config={"defer_build": True}
)


def ask(call: Call, tool: Tool) -> Answer:
    return checked_answer(interrupt(_question(call), response_schema=_answer_schema()), tool)


def approval_for(call: Call, place: str) -> Interrupt:
    """The pause that `ask` makes, with an id that comes from the `place` and not from the order of a task's pauses."""
    return Interrupt.from_ns(_question(call), place, response_schema=_answer_schema())


def _question(call: Call) -> Values:
    return {"tool": call.name, "args": simplified(call.args)}


def asked_at(pauses: Iterable[Interrupt], depth: int) -> set[str]:
    """The ids of the calls that these pauses are for, or lie within, of the agent at this depth.

    A call that has paused for approval asks on each resume, even if no plugin would any more.
    Otherwise a rejection would be ignored, and since answers go by position, an approval would reach the tool.
    """
    return {call for pause in pauses for at, call in _notes(pause).get(_ASKED, ()) if at == depth}


def with_edit_notice(result: ToolMessage, args: Mapping[str, object]) -> ToolMessage:
    """The transcript keeps the model's own arguments, so it would take the result for theirs."""
    notice = f"(The user edited this call before it ran. Its arguments were: {to_json(args, fallback=str).decode()})"
    if isinstance(result.content, str):
        return result.model_copy(update={"content": f"{result.content}\n\n{notice}"})
    return result.model_copy(update={"content": [*result.content, {"type": "text", "text": notice}]})


@cache
def _answer_schema() -> Values:
    return _ANSWERS.json_schema() | {_APPROVAL: True}


def without_answer_schema(schema: Values) -> Values:
    """That is the same for every approval, and each resume reads all the pauses of its step."""
    if _APPROVAL not in schema:
        return schema
    return {key: part for key, part in schema.items() if key == _APPROVAL or key not in _answer_schema()}


def with_answer_schema(stored: Values) -> Values:
    return _answer_schema() | stored if _APPROVAL in stored else stored


def checked_answer(answer: object, tool: Tool) -> Answer:
    try:
        checked = _ANSWERS.validate_python(answer)
        if isinstance(checked, Edit):
            tool.parse(checked.args)
    except (ValidationError, BadArguments) as error:
        reason = problems(error) if isinstance(error, ValidationError) else error
        raise BadAnswer(
            f"the answer about {tool.name!r} is invalid: {reason}. "
            "Answer {'type': 'approve'}, {'type': 'edit', 'args': {...}} or {'type': 'reject', 'message': '...'}."
        ) from None
    return checked


def is_approval(pause: Interrupt) -> bool:
    return _APPROVAL in _notes(pause)


def call_awaiting(pause: Interrupt, depth: int) -> str | None:
    """The id of the call that has done nothing but ask for this approval, if the agent at this depth has made it."""
    notes = _notes(pause)
    if _APPROVAL not in notes or _SPENT in notes or len(asked := notes.get(_ASKED, ())) != 1:
        return None
    at, call = asked[0]
    return call if at == depth == len(notes[_ASKER]["path"]) else None


def sign(raised: GraphInterrupt, path: tuple[str, ...], tool: str | None, calls: Iterable[str]) -> None:
    """Note who asks, unless a descendant has, and which of the task's `calls` needed approval."""
    asked = [[len(path), call] for call in calls]
    for pause in raised.args[0]:
        schema = {_ASKER: {"path": list(path), "tool": tool}, **_notes(pause)}
        pause.response_schema = {**schema, _ASKED: [*schema.get(_ASKED, ()), *asked]} if asked else schema


def asker_of(pause: Interrupt, root: str) -> Values:
    """The `path` of the agent that asks, and its `tool`."""
    return _notes(pause).get(_ASKER) or {"path": [root], "tool": None}


def as_pause(pause: Interrupt, root: str) -> Pause:
    asker = asker_of(pause, root)
    return Pause(tuple(asker["path"]), pause.id, pause.value, asker["tool"])


def note_usage(raised: GraphInterrupt, spent: Mapping[str, Usage]) -> None:
    """Store a task's usage with its pause, so that on a resume it counts before any sibling goes on."""
    for pause in raised.args[0]:
        if spent or _SPENT in _notes(pause):
            pause.response_schema = {**_notes(pause), _SPENT: {key: used.model_dump() for key, used in spent.items()}}


def paused_usage(pauses: Iterable[Interrupt]) -> dict[str, Usage]:
    """What the paused tasks have used, and the state does not hold yet."""
    return {task: Usage(**used) for pause in pauses for task, used in _notes(pause).get(_SPENT, {}).items()}


def owed_usage(opened: Opened) -> dict[str, Usage]:
    """What paused, cancelled and failed tasks have used, and the state does not hold yet.

    A task's tab may be stored both with its pause and from a later attempt. The larger one is the later.
    """
    owed = paused_usage(opened.pauses)
    for task, left in opened.left_over.items():
        tabs = Usage(**left), owed.get(task + TAB, Usage())
        owed[task + TAB] = max(tabs, key=lambda tab: (tab.model_calls, tab.total_tokens))
    return owed


def paused_tabs(spent: Mapping[str, Usage]) -> dict[str, Usage]:
    """The part of `owed_usage` that no child will report, by task."""
    return {key.removesuffix(TAB): used for key, used in spent.items() if key.endswith(TAB)}


def _notes(pause: Interrupt) -> Values:
    return pause.response_schema if isinstance(pause.response_schema, dict) else {}
