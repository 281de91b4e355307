"""A TypedDict, a dataclass or a plain model as a graph's state. It gets the checks that its class promises."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from langgraph.channels import BaseChannel, LastValue
from pydantic import BaseModel, ValidationError

from schemakit.errors import problems
from schemakit.schema.codec.base import Misfit
from schemakit.schema.compose.sources import declaration, declarations_of, unqualified
from schemakit.schema.fields import Batched, ByChannel, FieldSpec
from schemakit.schema.hints import annotated
from schemakit.schema.layout import Layout, Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.readonly import read_only
from schemakit.schema.rules import rules_of

Check = Callable[[Values, Mapping[str, object] | None, Replicas], None]


class PlainLayout(Layout):
    """The fields of all of a graph's schemas. As in LangGraph, one has no value until it is written or reduced."""

    is_plain = True

    def __init__(self, schemas: Mapping[type, Mapping[str, object]], channels: Mapping[str, object]) -> None:
        """`schemas` starts with the state's class. `channels` are those that LangGraph has made of them."""
        state, fields = next(iter(schemas)), dict[str, FieldSpec]()
        for schema, own in schemas.items():
            for name, spec in specs_of(schema).items():
                channel = channels.get(name)
                # Of two declarations the first counts, unless only the second has the reducer.
                if name not in fields or (own.get(name) is channel and fields[name].reducer is None and spec.reducer):
                    given = channel if isinstance(channel, BaseChannel) else LastValue(object)
                    fields[name] = dataclasses.replace(spec, channel=given)
        self.version, self.migrations, self.rules = 1, {}, []
        self.construct: Check | None = None
        """Set if the class has rules of its own, which run when an instance is made."""
        self._index(state, fields)
        self._starts = {
            name: start
            for name, spec in self.held.items()
            if spec.reducer and not isinstance(spec.reducer, ByChannel) and (start := _start_of(spec)) is not None
        }
        self.defaulted = set(self._starts)
        self.demanded = [spec.name for spec in specs_of(state).values() if spec.required and not spec.live]
        self.required = []

    def fill_defaults(self, values: Values, *, derived: bool = True) -> None:
        values |= {name: read_only(clone(start), name) for name, start in self._starts.items() if name not in values}

    def check_rules(self, values: Values, live: Mapping[str, Any] | None, pool: Replicas) -> None:
        """What the rules normalise shows in each instance that a node is given, and is not stored."""
        if self.construct and all(name in values for name in self.demanded):
            try:
                self.construct(values, live, pool)
            except ValidationError as error:
                raise Misfit(problems(error), error) from None
            except Exception as error:
                reason = error if isinstance(error, ValueError | AssertionError) else repr(error)
                raise Misfit(f"a rule of {self.name} fails: {reason}") from error


def specs_of(schema: Any) -> dict[str, FieldSpec]:
    """The fields of any class with annotations, each with no more than it declares."""
    if hasattr(schema, "__pydantic_fields__"):
        return {spec.name: spec for spec in declarations_of(schema) if spec.name != "engines" or not spec.owner}
    if dataclasses.is_dataclass(schema):
        specs = declarations_of(schema, lenient=True)
    else:
        hints = get_type_hints(schema, include_extras=True).items()
        bare = {name: unqualified(hint) for name, hint in hints if name != "__slots__"}
        specs = [
            declaration(n, annotated(t, *marks), source=schema.__name__, lenient=True) for n, (t, marks) in bare.items()
        ]
    return {spec.name: spec for spec in specs}


def has_rules(cls: Any) -> bool:
    return (
        bool(rules_of(cls))
        if issubclass(cls, BaseModel)
        else hasattr(cls, "__post_init__") or hasattr(cls, "__pydantic_fields__")
    )


def _start_of(spec: FieldSpec) -> object:
    """LangGraph starts a reducer from its type's empty value, and never from a default."""
    channel: Any = spec.channel
    if isinstance(spec.reducer, Batched):
        return channel.typ()
    return channel.get() if channel.is_available() else None
