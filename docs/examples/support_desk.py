"""A support desk: triage, a specialist for each customer, refunds that wait for approval, and an upgrade.

    python docs/examples/support_desk.py [--db desk.db]

Each scene builds a new agent, so all that the desk knows comes from the database. It needs no API key.
"""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any

from langchain_core.messages import BaseMessage
from langchain_core.tools import tool
from pydantic import Field

from schemakit import Agent, Engine, Key, LLMState, Result, Update, migration
from schemakit.plugins import Approval, Keys
from schemakit.reducers import add
from schemakit.testing import ScriptedModel, call

THREAD = "desk"
HOURS = "We are open from 9 to 5."
APPROVE, REJECT = {"type": "approve"}, {"type": "reject", "message": "The parcel arrives today."}
Euros = Annotated[float, Field(ge=0.01, le=500)]

# Release 1 counts in euros. `Key` gives each customer a specialist with a memory of its own.


class OldCase(LLMState):
    customer: Annotated[str, Key]
    refunded_euros: Annotated[float, add] = 0.0


@tool("refund")
def old_refund(euros: Euros, state: OldCase) -> Update:
    """Refund your customer."""
    return Update(f"Refunded {euros:.2f}, which makes {state.refunded_euros + euros:.2f}.", refunded_euros=euros)


# Release 2 counts in cents. A migration leaves a waiting call as it was, so the tool keeps its name and arguments.


class Case(LLMState, version=2):
    customer: Annotated[str, Key]
    refunded_cents: Annotated[int, add] = 0

    @migration(to=2)
    @classmethod
    def to_cents(cls, old: dict[str, Any]) -> dict[str, Any]:
        old["refunded_cents"] = round(old.pop("refunded_euros") * 100)
        return old


def refund(euros: Euros, state: Case) -> Update:
    """Refund your customer."""
    cents = round(euros * 100)
    total = state.refunded_cents + cents
    return Update(f"Refunded {cents / 100:.2f}, which makes {total / 100:.2f}.", refunded_cents=cents)


# The stand-ins for a language model. They see only what a real one would: the prompt.


def triage_by_rules(prompt: list[BaseMessage]) -> Any:
    """Answer the easy questions, and hand each of the others to its customer's specialist."""
    turn = max(index for index, message in enumerate(prompt) if message.type == "human")
    inbox = dict(line.split(": ", 1) for line in prompt[turn].text.splitlines())
    cases = {customer: text for customer, text in inbox.items() if "open" not in text}
    if cases and prompt[-1].type == "human":
        return [call("specialist", customer=customer, task=text) for customer, text in cases.items()]
    answers = dict(zip(cases, (message.text for message in prompt[turn:] if message.type == "tool"), strict=True))
    return "\n".join(f"{customer}: {answers.get(customer, HOURS)}" for customer in inbox)


def specialist_by_rules(prompt: list[BaseMessage]) -> Any:
    last = prompt[-1]
    if last.type == "tool":
        return last.text if last.status == "success" else f"No refund, sorry. {last.text.partition('. ')[2]}"
    if amount := re.search(r"refund (\d+(?:\.\d+)?)", last.text):
        return call("refund", euros=float(amount[1]))
    earlier = [message.text for message in prompt[:-1] if message.type == "human"]
    return f"Of course. You wrote {' and '.join(map(repr, earlier))}." if earlier else "I will look into it."


# The agents


def build(db: str | None = None, release: int = 2) -> Agent[Any, str]:
    case, refunding = {1: (OldCase, old_refund), 2: (Case, refund)}[release]
    specialist = Agent(
        Engine(ScriptedModel(specialist_by_rules), tools=[refunding], system="You look after customer {customer}."),
        name="specialist",
        description="Handles one customer's request, and remembers the earlier ones.",
        state=case,
        plugins=[Approval(["refund"])],
    )
    return Agent(
        Engine(ScriptedModel(triage_by_rules), system="Answer simple questions. Pass the rest on, word for word."),
        name="triage",
        subagents=[specialist],
        plugins=[Keys()],
        checkpointer=db,
    )


desk = build()  # For `schemakit show docs/examples/support_desk.py:desk`.


def receive(desk: Agent[Any, str], inbox: dict[str, str]) -> Result[Any, str]:
    """New input drops a thread's pauses, so decide the waiting refunds first."""
    lines = [f"{customer}: {text}" for customer, text in inbox.items()]
    print(*(f"  from {line}" for line in lines), sep="\n")
    return tell(desk.run("\n".join(lines), thread=THREAD))


def decide(desk: Agent[Any, str], decisions: dict[str, dict[str, str]]) -> Result[Any, str]:
    waiting = {pause.key: pause.id for pause in desk.resume(THREAD).pending}  # With no answers, it asks again.
    print(*(f"  {answer['type']} the refund for {customer}" for customer, answer in decisions.items()), sep="\n")
    return tell(desk.resume(THREAD, {waiting[customer]: answer for customer, answer in decisions.items()}))


def tell(result: Result[Any, str]) -> Result[Any, str]:
    for pause in result.pending:
        print(f"  a refund of {pause.value['args']['euros']:.2f} for {pause.key} waits for approval")
    if not result.pending:
        print(*(f"  to {line}" for line in result.output.splitlines()), sep="\n")
    return result


def story(db: str) -> None:
    print("Monday. Release 1 opens the desk.")
    with build(db, release=1) as desk:
        desk.delete_thread(THREAD)
        receive(desk, {"c-8": "When are you open?", "c-17": "My kettle leaks: refund 19.99", "c-42": "No parcel yet."})

    print("\nTuesday. After a restart, the refund is still waiting.")
    with build(db, release=1) as desk:
        decide(desk, {"c-17": APPROVE})
        receive(desk, {"c-17": "The lid broke too: refund 5", "c-42": "Still nothing: refund 80"})

    print("\nWednesday. Release 2 takes over, with two refunds waiting.")
    with build(db) as desk:
        case = desk.get_state(THREAD, child="specialist", key="c-17")
        print(f"  the case of c-17 was stored in euros, and opens with refunded_cents={case.refunded_cents}")
        decide(desk, {"c-17": APPROVE, "c-42": REJECT})

    print("\nThursday. Each specialist remembers its own customer.")
    with build(db) as desk:
        receive(desk, {"c-17": "Remember me?", "c-42": "Remember me?"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--db", help=f"keep the story in this database, in place of its thread {THREAD!r}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        story(options.db or str(Path(folder, "desk.db")))


if __name__ == "__main__":
    main()
