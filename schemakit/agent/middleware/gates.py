"""Which calls `HumanInTheLoopMiddleware` has let pass. It is only a hook, so a jump or an edit could go around it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware

from schemakit.agent.protocol.plugin import Call, Deny
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.permissions import Denied
from schemakit.storage.backends.store import digest

Gate = HumanInTheLoopMiddleware[Any, Any, Any]


class Gates(list[Gate]):
    """An agent's humans in the loop that review a whole reply. One that asks inside each call cannot be missed."""

    def __init__(self, middleware: Iterable[object]) -> None:
        super().__init__(
            m for m in middleware if isinstance(m, HumanInTheLoopMiddleware) and m.interrupt_mode != "per_call"
        )

    def forget(self, turn: Turn) -> None:
        """A review holds for one visit to the tools."""
        if self and turn.values["run_record"].reviewed != ():
            turn.note(reviewed=())

    def note_review(self, turn: Turn, gate: Gate) -> None:
        passed = {mark for call in turn.run.open_calls(turn.values).values() for mark in _marks([gate], call)}
        if (reviewed := tuple(sorted(passed.union(_reviewed(turn))))) != turn.values["run_record"].reviewed:
            turn.note(reviewed=reviewed)

    def must_ask(self, turn: Turn) -> bool:
        """Whether one of them has yet to see a waiting call as it is now."""
        calls = turn.run.open_calls(turn.values).values() if self else ()
        return not _reviewed(turn).issuperset(mark for call in calls for mark in _marks(self, call))

    def refuse_unseen(self, turn: Turn, call: Call) -> None:
        """For a call that has come to the tools from outside the loop, by `update_state` or a `Command`."""
        values = turn.values
        if not self or (values["run_record"].reviewed is None and (values["step_count"] or turn.run.opened.pauses)):
            return  # The step was begun by `create_agent`, or by a version that kept no track.
        asked = {"args": None, **turn.run.open_calls(values).get(call.id, {}), "id": call.id, "name": call.name}
        if not _reviewed(turn).issuperset(_marks(self, asked)):
            raise Denied(Deny(f"no human has reviewed this call of {call.name!r}, so it did not run. Make it again."))


def _reviewed(turn: Turn) -> set[str]:
    return set(turn.values["run_record"].reviewed or ())


def _marks(gates: Iterable[Gate], call: Mapping[str, Any]) -> Iterator[str]:
    """One for each gate that may ask about the call. A subclass with a hook of its own may ask about any."""
    for gate in gates:
        if call.get("name") in gate.interrupt_on or type(gate).after_model is not HumanInTheLoopMiddleware.after_model:
            yield digest(gate.name, call["id"], call.get("name"), call["args"])
