"""The places in one checkpoint where the runtime has copied a message, its text, or a field of the calling graph."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from langgraph.types import Interrupt

from schemakit.graph.threads.erasures import Erasures, blanked
from schemakit.graph.threads.stored_values import leaves, mapped, messages_in, untagged
from schemakit.schema.codec.base import TAG
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import MEMORY, OUTBOX
from schemakit.storage.format.marks import ERASED, owned_in
from schemakit.storage.format.payloads import MARK
from schemakit.storage.format.records import Plain

PLANNING = ("plan", "step_results", "plan_verdict", "plan_calls")


@dataclass(frozen=True)
class Copies:
    """What to erase from one graph's checkpoint. The fields that the root graph's own code wrote stay as they are."""

    above: Erasures
    """Those of its callers."""
    caller: Plain | None
    """The state of the graph that called it."""
    is_finished: bool

    def in_state(self, state: Plain, owned: Collection[str]) -> Plain:
        """A child's fields, without what it was given and its caller has since taken back."""
        if self.caller is None:
            return state
        # An agent's child inherits its `Shared` fields at each call. A subgraph may remember values of its own there.
        inherits = self.is_finished and "agent_outputs" in owned_in(self.caller)
        inherited = (state.get(OUTBOX.name) or [()])[0] if inherits else ()
        fields = {name: self.in_field(name, value) for name, value in state.items() if name not in owned}
        for name in fields.keys() & set(inherited) & self.caller.keys():
            if not any(messages_in(fields[name])):
                fields[name] = _within(self.caller[name], fields[name])
        return state | fields

    def in_field(self, name: str, value: Any) -> Any:
        if self.caller is None or name.startswith("$") or value == self.caller.get(name):
            return value
        return _parameter(self.above, self.caller, name, self.above.without_copies(value), self.is_finished)


def in_report(erasures: Erasures, state: Plain, name: str, value: Any) -> Any:
    """One of the fields in which an agent's runtime reports on its run and its children."""
    if name == "final_output":
        return value if erasures.without_answer(value) is value else None
    if name == "agent_outputs" and type(value) is dict:
        erased = {label: erasures.without_answer(output) for label, output in value.items()}
        return {label: new for label, new in erased.items() if type(new) is str or new is value[label]}
    if name == "agent_states":
        return mapped(lambda fields: _reported(erasures, state, fields), value)
    if name == "team_unfinished":
        return erasures.without_copies(value)
    if name == "team_progress":
        return mapped(lambda inner: inner and {k: in_report(erasures, state, k, v) for k, v in inner.items()}, value)
    return erasures.without_text(value) if name in (*PLANNING, "agent_errors") else value


def in_pause(erasures: Erasures, pause: Any) -> Any:
    """A pause's value is only shown, so one that changes is stored as data that needs no class."""
    if not isinstance(pause, Interrupt):
        return pause
    is_packed = type(pause.value) is dict and isinstance(pause.value.get(MARK), bytes)
    old = unpack(pause.value[MARK]) if is_packed else pause.value
    if (new := erasures.without_text(erasures.without_messages(old))) is old:
        return pause
    return Interrupt({MARK: pack(untagged(new))} if is_packed else new, pause.id, response_schema=pause.response_schema)


def in_payloads(erase: Callable[[Any], Any], value: Any) -> Any:
    """For what holds packed values, as a `Send` does."""
    if type(value) is dict and isinstance(value.get(MARK), bytes):
        return value | {key: pack(erase(unpack(value[key]))) for key in (MARK, "typed") if key in value}
    return mapped(lambda part: in_payloads(erase, part), value)


def _reported(erasures: Erasures, caller: Plain, fields: Any) -> Any:
    """A child's own fields in `agent_states`, which a union of several children's may wrap."""
    if type(fields) is not dict or (TAG in fields and "v" in fields):
        return mapped(lambda inner: _reported(erasures, caller, inner), fields)
    return {k: _parameter(erasures, caller, k, erasures.without_copies(v), True) for k, v in fields.items()}


def _parameter(erasures: Erasures, caller: Plain, name: str, value: Any, is_finished: bool) -> Any:
    """A child's field may have been filled with its brief, or with an argument of its call. A key names its memory."""
    if type(value) is str and (value in erasures.texts or name == "task"):
        return erasures.without_answer(value)
    if not (is_finished and erasures.was_argument(name, value)):
        return value
    is_key = any(all(part in slot for part in leaves(value)) for slot in caller.get(MEMORY.name) or ())
    return value if is_key else blanked(value)


def _within(theirs: Any, mine: Any) -> Any:
    """A field that the next call inherits afresh, without what the caller's no longer holds."""
    if type(mine) is str:
        return mine if not mine or (type(theirs) is str and mine in theirs) else ERASED
    if type(mine) is type(theirs) is list:
        held = set(leaves(theirs))
        return [item for item in mine if held.issuperset(leaves(item))]
    if type(mine) is type(theirs) is dict:
        return {key: _within(theirs[key], part) for key, part in mine.items() if key in theirs}
    return blanked(mine) if type(mine) in (list, dict) else mine
