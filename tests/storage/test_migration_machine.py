"""Migrations at random points, over every kind of reducer, against a model that is never stored.

Each version doubles the unit of every amount and renames every field but the messages. The model counts in the first
unit, so a thread is right if it equals the model, scaled.
"""

from decimal import Decimal
from functools import cache
from itertools import count
from typing import Annotated

from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from langchain_core.messages import AnyMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, add_messages
from langgraph.types import interrupt
from pydantic import BaseModel, create_model

from schemakit import StateGraph, StateSchema, Threads, migration
from schemakit.reducers import add, append, merge, union, upsert
from tests.storage.support import on


class Row(BaseModel):
    id: int
    amount: int


# For each kind: its type, its reducer, its first value, and a write of the amount `n` in the slot `k`.
KINDS = {
    "append": (list[int], append, [], lambda k, n: [n]),
    "union": (set[int], union, set(), lambda k, n: {n}),
    "merge": (dict[str, int], merge, {}, lambda k, n: {str(k): n}),
    "add": (int, add, 0, lambda k, n: n),
    "decimal": (Decimal, add, Decimal(0), lambda k, n: Decimal(n)),
    "upsert": (list[Row], upsert("id"), [], lambda k, n: [Row(id=k, amount=n)]),
    "max": (int, max, 0, lambda k, n: n),
    "last": (int, lambda old, new: new, 0, lambda k, n: n),
    "sum": (int, lambda old, new: old + new, 0, lambda k, n: n),
    "prepend": (list[int], lambda old, new: new + old, [], lambda k, n: [n]),
    "messages": (list[AnyMessage], add_messages, [], lambda k, n: [HumanMessage(str(n), id=str(k))]),
}
TASKS = "abc"
SEEN = []


def name_of(kind, version):
    return kind if kind == "messages" else f"{kind}_{version}"


def doubled(plain):
    if isinstance(plain, list):
        return [doubled(item) for item in plain]
    if isinstance(plain, dict):
        return {key: item if key in ("id", "type") else doubled(item) for key, item in plain.items()}
    return str(int(plain) * 2) if isinstance(plain, str) else plain * 2


@cache
def schema(version):
    class Base(StateSchema, version=version):
        for to in range(2, version + 1):

            @migration(to=to)
            def step(cls, old, to=to):
                SEEN.append({kind: old[name_of(kind, to - 1)] for kind in ("max", "last")} | {"unit": 2 ** (to - 2)})
                return {name_of(kind, to): doubled(old[name_of(kind, to - 1)]) for kind in KINDS}

            vars()[f"to_{to}"] = step
            del step, to

    fields = {name_of(kind, version): (Annotated[it[0], it[1]], it[2]) for kind, it in KINDS.items()}
    return create_model("Ledger", __base__=Base, **fields)


writes = st.dictionaries(st.sampled_from(list(KINDS)), st.integers(0, 2), max_size=6)


class Migrations(RuleBasedStateMachine):
    @initialize(bare=st.booleans(), durability=st.sampled_from(["sync", "async", "exit"]))
    def start(self, bare, durability):
        self.saver, self.durability = InMemorySaver() if bare else Threads(InMemorySaver()), durability
        self.version, self.done, self.step, self.waiting, self.ran = 1, [], {}, set(), []
        self.graph = self.build()
        self.amounts = (1000 + n * 37 % 499 for n in count())  # No two are the same, and none is a sum of others.
        SEEN.clear()

    def build(self):
        def node(task):
            def run(state):
                if task in self.waiting:
                    interrupt("?")
                self.ran.append(task)
                return {name_of(kind, self.version): self.write(kind, *it) for kind, it in self.step[task].items()}

            return run

        builder = StateGraph(schema(self.version))
        for task in TASKS:
            builder.add_node(task, node(task)).add_edge(START, task)
        return builder.compile(self.saver)

    def write(self, kind, slot, amount):
        return KINDS[kind][3](slot, amount * 2 ** (self.version - 1))

    def expected(self):
        values = {kind: it[2] for kind, it in KINDS.items()}
        for update in [*self.done, *(self.step[task] for task in self.step if task not in self.waiting)]:
            for kind, it in update.items():
                values[kind] = KINDS[kind][1](values[kind], self.write(kind, *it))
        return {name_of(kind, self.version): value for kind, value in values.items()}

    def invoke(self, input):
        result = self.graph.invoke(input, on("t"), durability=self.durability)
        if not self.waiting:
            assert result == self.expected()
            assert sorted(self.ran) == list(TASKS)

    @precondition(lambda self: not self.waiting)
    @rule(updates=st.tuples(writes, writes, writes), waiting=st.sets(st.sampled_from(TASKS)))
    def run_a_step(self, updates, waiting):
        self.done += self.step.values()
        updates = [{kind: (slot, next(self.amounts)) for kind, slot in update.items()} for update in updates]
        self.step, self.waiting, self.ran = dict(zip(TASKS, updates, strict=True)), set(waiting), []
        self.invoke({})

    @precondition(lambda self: self.waiting)
    @rule(pick=st.integers(0, 2))
    def let_one_task_finish(self, pick):
        self.waiting.remove(sorted(self.waiting)[pick % len(self.waiting)])
        self.invoke(None)

    @precondition(lambda self: self.step and self.version < 6)
    @rule()
    def deploy(self):
        self.version += 1
        self.graph = self.build()

    @invariant()
    def a_reload_gives_the_model(self):
        if self.step:
            assert self.graph.get_state(on("t")).values == self.expected()

    @invariant()
    def migrations_saw_no_sum_where_the_reducer_picks_one_value(self):
        assert all(state[kind] < 1500 * state["unit"] for state in SEEN for kind in ("max", "last"))


Migrations.TestCase.settings = settings(max_examples=30, stateful_step_count=12, phases=[Phase.generate])
TestMigrations = Migrations.TestCase
