"""`check_schema`: the properties that every state must have."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any

from hypothesis import strategies as st
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.constants import START
from pydantic import ValidationError

from schemakit.agent.base import BaseAgent
from schemakit.errors import SchemaError, problems
from schemakit.graph import GraphBuilder, GraphDefinition, Inheritance
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.infer import default_of
from schemakit.schema.fields import FieldSpec, type_name
from schemakit.schema.layout import Layout
from schemakit.schema.readonly import kind_of, writable
from schemakit.schema.reducers import Reducer
from schemakit.schema.state import StateSchema, layout_of
from schemakit.testing.scalars import Strategy
from schemakit.testing.search import Finding, same, search
from schemakit.testing.strategies import field_values, field_writes, overridden, states


def check_schema(
    schema: type[StateSchema],
    /,
    *,
    writes: Mapping[str, Any] | None = None,
    max_examples: int = 50,
    seed: int = 0,
    **overrides: Any,
) -> None:
    """Property-test a state's defaults, reducers and storage.

    Args:
        schema: The state class.
        writes: For a field, the strategy for what is written to its reducer.
        max_examples: How many examples each search tries.
        seed: The seed of the search.
        **overrides: For a field, its strategy or its one value.

    Raises:
        AssertionError: With the field and the smallest example that fails.
        SchemaError: If an override names no field, or a field's values cannot be generated.
    """
    if isinstance(schema, BaseAgent):
        raise SchemaError("check_schema takes a state's class: pass agent.schema, or use check_agent(agent).")
    layout = layout_of(schema)
    given, written = overridden(layout, overrides, layout.fields), overridden(layout, writes or {}, layout.held)
    _check_defaults(layout)
    for name, spec in layout.held.items():
        if spec.reducer and (not isinstance(spec.reducer, Reducer) or spec.reducer.key or spec.reducer.kind is object):
            old = given[name] if name in given else field_values(layout, spec)
            new = written[name] if name in written else given[name] if name in given else field_writes(layout, spec)
            search(st.tuples(old, new), partial(_check_reducer, layout, spec), max_examples, seed)
    examples = states(schema, **_marked(layout, given) | given)
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        search(examples, _Storage(layout, connection).check, max_examples, seed)


def _check_defaults(layout: Layout) -> None:
    values: dict[str, Any] = {}
    for name, spec in layout.fields.items():
        if spec.required or (spec.live and (spec.owner or spec.info.default is None)):
            continue
        if spec.info.default_factory_takes_validated_data and any(s.required for s in layout.fields.values()):
            continue  # It is made from fields that have no value yet, and is checked with each drawn state.
        values[name] = default = default_of(spec.info, dict.fromkeys(layout.live) | values)
        try:
            spec.validate(default if spec.live else deepcopy(default), values)
        except ValidationError as error:
            shown = "" if spec.live else f", {default!r},"
            raise AssertionError(f"{layout.name}.{name}: the default{shown} is invalid: {problems(error)}.") from None
        except KeyError:
            continue  # Its validator reads a required field.
    if not any(spec.required for spec in layout.fields.values()):
        try:
            layout.cls()
        except ValidationError as error:
            raise AssertionError(f"{layout.name}: the defaults are invalid together: {problems(error)}.") from None


def _check_reducer(layout: Layout, spec: FieldSpec, pair: tuple[Any, Any]) -> None:
    try:
        old, new = spec.validate(pair[0], {}), pair[1]
    except Exception:
        return  # The field can never hold this.
    with suppress(Exception):  # As at the gate, a write of the field's own type has met its items' validators.
        if kind_of(checked := spec.validate_items(new, {})) is kind_of(new):
            new = checked

    def finding(problem: str) -> Finding:
        reducer = getattr(spec.reducer, "__name__", type(spec.reducer).__name__)
        return Finding(
            f"{layout.name}.{spec.name}: the reducer {problem}.\nSmallest example: {reducer}({old!r}, {new!r})"
        )

    try:
        first, *others = [spec.reducer(deepcopy(old), deepcopy(new)) for _ in range(3)]
    except ValueError:
        return  # That is how a reducer refuses a write.
    except Exception as error:
        raise finding(f"raised {error!r}") from error
    for other in (other for other in others if not same(first, other)):
        raise finding(f"is not deterministic: it gave {first!r}, and then {other!r}")
    try:
        if spec.stored:
            spec.inference.shape(spec.annotation).dump(first)
    except Misfit as misfit:
        raise finding(f"gave {first!r}, which is not of the type {type_name(spec.annotation)} ({misfit})") from None


def _marked(layout: Layout, given: Mapping[str, Strategy]) -> dict[str, Strategy]:
    """Live values whose text can be recognised wherever it turns up."""
    live = {name: spec for name, spec in layout.live.items() if name not in given}
    drawn = {name: field_values(layout, spec, text=_mark(name)) for name, spec in live.items() if not spec.validators}
    return {name: values for name, values in drawn.items() if not values.is_empty}


def _mark(name: str) -> str:
    return f"live-{name}-7f3a9c"


class _Storage:
    """Writes a state to SQLite through one graph, and reads it back through another."""

    def __init__(self, layout: Layout, connection: sqlite3.Connection) -> None:
        self.layout, self.connection, self.saver = layout, connection, SqliteSaver(connection)
        builder = GraphBuilder(layout.cls)
        builder.add_node("keep", lambda state: None)
        builder.add_edge(START, "keep")
        self.writer, self.reader = (builder.compile_as(GraphDefinition(builder), self.saver) for _ in range(2))

    def check(self, state: StateSchema) -> None:
        layout, config = self.layout, RunnableConfig(configurable={"thread_id": "check"})
        values = {name: state[name] for name, spec in layout.held.items() if spec.stored}
        for name, value in values.items():
            with self._failing(name, state, "cannot be stored"):
                layout.held[name].shape.dump(value)
        self.saver.delete_thread("check")
        with self._failing(None, state, "cannot be stored and read back"):
            # A parent's values go in whole, past the reducers, the validators and the rules on who writes what.
            run = self.writer.new_run(None)
            run.inheritance = Inheritance(layout, {name: state[name] for name in layout.held})
            live = {name: state[name] for name, spec in layout.live.items() if spec.required}
            self.writer.invoke({}, config, context=live, run=run, durability="exit")
            loaded = self.reader.get_state(config).values
        self._check_live(state)
        for name, value in values.items():
            if layout.held[name].lifetime == "thread" and not same(value, loaded[name]):
                problem = f"does not survive a checkpoint: it came back as {writable(loaded[name])!r}"
                raise self._finding(name, state, problem)

    def _check_live(self, state: StateSchema) -> None:
        rows = [row for table in ("checkpoints", "writes") for row in self.connection.execute(f"SELECT * FROM {table}")]
        stored = repr(rows)
        for name in (name for name in self.layout.live if _mark(name) in stored):
            holder = next((field for field, value in state if _mark(name) in repr(value)), None)
            raise self._finding(holder, state, f"carries the Live field {name!r} into the checkpoint")

    @contextmanager
    def _failing(self, name: str | None, state: StateSchema, problem: str) -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            raise Finding(str(error)) from None
        except Exception as error:
            raise self._finding(name, state, f"{problem}: {error}") from error

    def _finding(self, name: str | None, state: StateSchema, problem: str) -> Finding:
        shown = [f"{field}={value!r}" for field, value in state if field == name or field in state.model_fields_set]
        where = f"{self.layout.name}.{name}" if name else self.layout.name
        return Finding(f"{where} {problem.rstrip('.')}.\nSmallest example: {self.layout.name}({', '.join(shown)})")
