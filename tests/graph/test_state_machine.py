"""Random runs, bad writes, pauses, edits and forks, against a model in plain Python."""

import operator
import sqlite3
from typing import Annotated

import pytest
from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test as run_machine,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.constants import START
from langgraph.types import Command, Overwrite, interrupt
from pydantic import AfterValidator, Field, model_validator

from schemakit import StateGraph, StateSchema, UpdateError
from schemakit.reducers import append, union
from tests.graph.support import THREAD, chain


class Ledger(StateSchema):
    qty: Annotated[int, Field(ge=0)] = 0
    path: Annotated[str, AfterValidator(lambda path: "/r/" + path)] = ""
    budget: Annotated[int, operator.add, Field(ge=0)] = 10
    log: Annotated[list[Annotated[str, AfterValidator(lambda item: item + "!")]], append] = []
    tags: Annotated[set[int], union] = set()
    peak: Annotated[int, max] = 0

    @model_validator(mode="after")
    def affordable(self):
        if self.qty > self.budget:
            raise ValueError("qty is over the budget")
        return self


DEFAULTS = {"qty": 0, "path": "", "budget": 10, "log": [], "tags": set(), "peak": 0}
REDUCERS = {"budget": operator.add, "log": operator.add, "tags": operator.or_, "peak": max}


class Refusal(Exception):
    pass


def after(values, *updates):
    """The reference: the values after one step with these parallel updates."""
    if len(updates) > 1:
        for update in updates:
            after(values, update)
    values = dict(values)
    for name in {name for update in updates for name in update}:
        written = [update[name] for update in updates if name in update]
        whole = [each.value for each in written if isinstance(each, Overwrite)] if name in REDUCERS else written
        if name not in values or "many" in written or len(whole) > 1:
            raise Refusal
        for value in whole or written:
            value = "/r/" + value if name == "path" else [item + "!" for item in value] if name == "log" else value
            values[name] = value if whole else REDUCERS[name](values[name], value)
    if not 0 <= values["qty"] <= values["budget"]:
        raise Refusal
    return values


items = st.lists(st.sampled_from("ab"), max_size=2)
FIELDS = {
    "qty": st.integers(0, 9),
    "path": st.sampled_from("xy"),
    "budget": st.integers(-5, 3),
    "log": items | items.map(Overwrite),
    "tags": st.sets(st.integers(0, 3), max_size=2),
    "peak": st.integers(0, 9),
}
plausible = st.lists(st.sampled_from(sorted(FIELDS)), max_size=3, unique=True).flatmap(
    lambda names: st.fixed_dictionaries({name: FIELDS[name] for name in names})
)
bad = st.sampled_from([{"qty": -4}, {"qty": "many"}, {"lable": "x"}, {"budget": -99}])
updates = st.tuples(st.integers(0, 11), plausible, bad).map(lambda t: t[1] | t[2] if t[0] == 11 else t[1])
plans = st.fixed_dictionaries(dict.fromkeys(("first", "left", "right", "last"), updates))
durabilities = st.sampled_from(["sync", "async", "exit"])


def build(saver):
    """first, then left and right together, then ask, a subgraph, and last. The context says what each writes."""

    def planned(name):
        return lambda state, runtime: runtime.context[name]

    def ask(state, runtime):
        if runtime.context["pause"]:
            interrupt("go on?")
        return state

    builder = StateGraph(Ledger).add_node("first", planned("first")).add_edge(START, "first")
    builder.add_node("left", planned("left")).add_edge("first", "left")
    builder.add_node("right", planned("right")).add_edge("first", "right")
    builder.add_node(ask).add_edge("left", "ask").add_edge("right", "ask")
    builder.add_node("echo", chain(Ledger, inner=lambda state: state).compile()).add_edge("ask", "echo")
    return builder.add_node("last", planned("last")).add_edge("echo", "last").compile(saver)


STEPS = [("first",), ("left", "right"), ("ask",), ("echo",), ("last",)]


class Thread(RuleBasedStateMachine):
    def __init__(self, saver):
        super().__init__()
        self.graph, self.reader = build(saver), build(saver)
        self.values, self.step, self.asking = DEFAULTS, len(STEPS), False
        self.past = []

    def go(self, input, config, plan, pause, durability, values, step):
        """Run the graph and the reference from `values` at `step`, and compare them."""
        refused = False
        try:
            while step < len(STEPS) and not (pause and STEPS[step] == ("ask",)):
                values = after(values, *(plan.get(node, {}) for node in STEPS[step]))
                step += 1
        except Refusal:
            refused = True
        self.values, self.step, self.asking = values, step, not refused and step < len(STEPS)
        # If one of two parallel nodes is refused, whether the other finishes first is a race. So both are refused.
        if refused and step == 1:
            plan = plan | self.both_refused(plan)
        context = plan | {"pause": pause or isinstance(getattr(input, "resume", None), str)}
        if refused:
            with pytest.raises(UpdateError):
                self.graph.invoke(input, config, context=context, durability=durability)
        else:
            result = self.graph.invoke(input, config, context=context, durability=durability)
            assert bool(result.pop("__interrupt__", None)) == self.asking
            assert result == values

    def both_refused(self, plan):
        for node in STEPS[1]:
            if not self.allows(plan[node]):
                return dict.fromkeys(STEPS[1], plan[node])
        return {}

    def allows(self, update, values=None):
        try:
            return after(values or self.values, update)
        except Refusal:
            return None

    @initialize(plan=plans, durability=durabilities)
    def start(self, plan, durability):
        self.go({}, THREAD, plan, False, durability, DEFAULTS, 0)

    @rule(input=updates, plan=plans, pause=st.booleans(), durability=durabilities)
    def run(self, input, plan, pause, durability):
        if values := self.allows(input):
            self.go(input, THREAD, plan, pause, durability, values, 0)
        else:
            with pytest.raises(UpdateError):
                self.graph.invoke(input, THREAD, durability=durability)

    @precondition(lambda self: self.step < len(STEPS))
    @rule(update=updates, plan=plans, durability=durabilities)
    def resume(self, update, plan, durability):
        command = Command(update=update, resume="yes" if self.asking else None)
        if values := self.allows(update):
            if update:  # LangGraph may attach it to the checkpoint that it resumes.
                self.past.pop()
            self.go(command if update or self.asking else None, THREAD, plan, False, durability, values, self.step)
        else:
            with pytest.raises(UpdateError):
                self.graph.invoke(command, THREAD, durability=durability)

    @rule(update=updates)
    def edit(self, update):
        if values := self.allows(update):
            self.graph.update_state(THREAD, update, as_node="echo")
            self.values, self.step, self.asking = values, len(STEPS) - 1, False
        else:
            with pytest.raises(UpdateError):
                self.graph.update_state(THREAD, update, as_node="echo")

    @rule(data=st.data(), input=plausible, plan=plans, pause=st.booleans(), durability=durabilities)
    def fork(self, data, input, plan, pause, durability):
        config, values = self.past[data.draw(st.integers(0, len(self.past) - 1))]
        if values := self.allows(input, values):
            self.go(input, config, plan, pause, durability, values, 0)

    @invariant()
    def a_reload_gives_the_same(self):
        state = self.reader.get_state(THREAD)
        assert state.values == self.values
        assert bool(state.interrupts) == self.asking
        self.past = [each for each in self.past if each[0] != state.config] + [(state.config, self.values)]

    def teardown(self):
        for config, values in self.past:
            assert self.graph.get_state(config).values == values


@pytest.mark.parametrize(
    "new_saver",
    [InMemorySaver, lambda: SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))],
    ids=["memory", "sqlite"],
)
def test_what_a_run_returns_is_what_the_reference_and_a_reload_give(new_saver):
    quick = settings(max_examples=15, stateful_step_count=10, phases=[Phase.generate])
    run_machine(lambda: Thread(new_saver()), settings=quick)
