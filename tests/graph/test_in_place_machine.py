"""Random changes in place, failures and retries, for each kind of class and durability, against plain Python."""

import copy
import sqlite3

import pytest
from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.constants import START
from langgraph.types import RetryPolicy

from schemakit import StateGraph, Threads, UpdateError
from tests.graph.support import THREAD
from tests.graph.test_in_place import AsSchema, Line, any_class, field, given

EDITS = {
    "take": lambda lines, notes, log: setattr(lines[-1], "qty", lines[-1].qty - 2),
    "fill": lambda lines, notes, log: setattr(lines[0], "qty", lines[0].qty + 3),
    "add": lambda lines, notes, log: lines.append(Line(qty=len(lines))),
    "drop": lambda lines, notes, log: len(lines) > 1 and lines.pop(0),
    "turn": lambda lines, notes, log: lines.reverse(),
    "note": lambda lines, notes, log: notes["a"].append(str(len(log))),
    "key": lambda lines, notes, log: notes.setdefault(str(len(notes)), []),
    "log": lambda lines, notes, log: log.append(str(len(notes))),
    "reword": lambda lines, notes, log: log.__setitem__(0, log[0] + "!"),
}
NODES = ("first", "second", "third")
tasks = st.tuples(
    st.lists(st.sampled_from(sorted(EDITS)), max_size=3),
    st.sampled_from(["state", "state", "fields", "fields", "retry", "nothing", "fail"]),
)


def build(state, saver):
    def planned(name):
        def node(state, runtime):
            edits, ending = runtime.context[name]
            held = {name: field(state, name) for name in given()}
            for edit in edits:
                EDITS[edit](**held)
            if ending == "retry":
                runtime.context[name] = edits, "state"
                raise ConnectionError
            if ending == "fail":
                raise KeyError(name)
            return {"state": state, "fields": held, "nothing": None}[ending]

        return node

    builder, policy = StateGraph(state), RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError)
    for before, name in zip((START, *NODES), NODES, strict=False):
        builder.add_node(name, planned(name), retry_policy=policy).add_edge(before, name)
    return builder.compile(saver)


class Editing(RuleBasedStateMachine):
    def __init__(self, state, durability, saver):
        super().__init__()
        self.state, self.durability = state, durability
        self.graph, self.reader = build(state, saver), build(state, saver)
        self.values, self.past = given(), []

    @initialize()
    def start(self):
        self.graph.invoke(given(), THREAD, context=dict.fromkeys(NODES, ([], "nothing")))

    def refusal(self, edits, ending):
        """The reference: apply one task, or give the error that it ends in."""
        values = copy.deepcopy(self.values)
        for edit in edits:
            EDITS[edit](**values)
        if ending == "fail":
            return KeyError
        is_dropped = ending == "nothing" and self.state is AsSchema and values != self.values
        if is_dropped or any(line.qty < 0 for line in values["lines"]):
            return UpdateError
        self.values = values
        return None

    @rule(plan=st.tuples(tasks, tasks, tasks))
    def run(self, plan):
        options = {"context": dict(zip(NODES, plan, strict=True)), "durability": self.durability}
        if error := next(filter(None, (self.refusal(*task) for task in plan)), None):
            with pytest.raises(error):
                self.graph.invoke({}, THREAD, **options)
        else:
            assert self.graph.invoke({}, THREAD, **options) == self.values

    @invariant()
    def a_reload_gives_the_same(self):
        snapshot = self.reader.get_state(THREAD)
        assert snapshot.values == self.values
        self.past.append((snapshot.config, self.values))

    def teardown(self):
        for config, values in self.past:
            assert self.graph.get_state(config).values == values


@any_class
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_what_a_run_returns_is_what_the_reference_and_a_reload_give(state, durability):
    def machine():
        return Editing(state, durability, Threads(SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))))

    quick = settings(max_examples=10, stateful_step_count=8, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=quick)
