"""The state in the class that a node, a router or a caller asks for."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel

from schemakit.schema.codec.infer import default_of
from schemakit.schema.internals import new_model
from schemakit.schema.layout import Layout, Values
from schemakit.schema.lending.copies import attributes_of
from schemakit.schema.lending.loan import LazyValues, Lend, Loan
from schemakit.schema.plain import specs_of
from schemakit.schema.rules import changed_by, rules_of
from schemakit.schema.state import StateSchema, layout_of

Live = Mapping[str, object]


def view_of(schema: Any, layout: Layout) -> "View":
    if issubclass(schema, StateSchema):
        return _StateView(schema, layout)
    if issubclass(schema, BaseModel):
        return _ModelView(schema, layout)
    return _DataclassView(schema, layout) if dataclasses.is_dataclass(schema) else View(schema, layout)


class View:
    """The fields that one class declares, as a dict. The subclasses make an instance of the class."""

    def __init__(self, schema: Any, layout: Layout) -> None:
        self.schema, self.layout = schema, layout
        self.specs = layout.fields if schema is layout.cls and not layout.is_plain else specs_of(schema)

    def given(self, values: Values, live: Live, loan: Loan) -> Any:
        """What the user's code is given: copies that it is lent, and the live values."""
        return self._own(values, live, loan.lend)

    def shown(self, values: Values, lend: Lend) -> Any:
        """What callbacks and callers see, which has no live value."""
        return LazyValues({name: values[name] for name in self.specs if name in values}, lend)

    def fields_of(self, state: Any) -> Values:
        """What has been assigned to a state that this view gave."""
        return dict(state)

    def _own(self, values: Values, live: Live, lend: Lend) -> Values:
        own = {name: lend(name, values[name]) for name in self.specs if name in values}
        return own | {name: value for name, value in live.items() if name in self.specs} if live else own


class _StateView(View):
    """A `StateSchema`, which copies a field only when that is read."""

    def given(self, values: Values, live: Live, loan: Loan) -> Any:
        return self._state(values, live, loan.lend)

    def shown(self, values: Values, lend: Lend) -> Any:
        return self._state(values, None, lend)

    def fields_of(self, state: Any) -> Values:
        return {}

    def _state(self, values: Values, live: Live | None, lend: Lend) -> Any:
        if (layout := layout_of(self.schema)) is self.layout:
            return layout.state(values, live, lend)
        layout.fill_defaults(own := {name: values[name] for name in layout.held if name in values})
        return layout.state(own, {name: (live or {}).get(name) for name in layout.live}, lend)


class _DataclassView(View):
    """A dataclass. As in LangGraph, its defaults stand in for the fields that nobody has written."""

    def given(self, values: Values, live: Live, loan: Loan) -> Any:
        own = self._own(values, live, loan.lend)
        for name, spec in self.specs.items():
            if name not in own and not spec.required and not spec.implied_default:
                own[name] = loan.lend(name, loan.default(name, partial(default_of, spec.info, own)))
        return self._made(own, values.keys() | live.keys())

    def shown(self, values: Values, lend: Lend) -> Any:
        own = self._own(values, dict.fromkeys(self.layout.live), lend)
        own |= {n: default_of(spec.info, own) for n, spec in self.specs.items() if n not in own and not spec.required}
        return self._made(own, set(values))

    def fields_of(self, state: Any) -> Values:
        return attributes_of(state)

    def _made(self, own: Values, written: set[str]) -> Any:
        later = {f.name: own.pop(f.name) for f in dataclasses.fields(self.schema) if not f.init and f.name in own}
        state = self.schema(**own)
        for name in later.keys() & written:
            object.__setattr__(state, name, later[name])
        return state


class _ModelView(_DataclassView):
    """A plain model. Its fields were validated when they were written, unless it declares them in its own way."""

    def __init__(self, schema: Any, layout: Layout) -> None:
        super().__init__(schema, layout)
        self.rules = rules_of(schema) if layout.is_plain else []
        self.others = [
            spec
            for name, spec in self.specs.items()
            if layout.is_plain and spec.stored and name in layout.held and layout.held[name].info is not spec.info
        ]

    def _made(self, own: Values, written: set[str]) -> Any:
        if self.layout.is_plain and any(spec.required and name not in own for name, spec in self.specs.items()):
            return self.schema.model_validate(own, by_name=True)  # It says what is missing, as in LangGraph.
        own |= {spec.name: spec.validate(own[spec.name], own) for spec in self.others if spec.name in written}
        build = partial(self._built, written)
        return build(own | changed_by(self.rules, own, build) if self.rules else own)

    def _built(self, written: set[str], own: Values) -> Any:
        extra: Values | None = {} if self.schema.model_config.get("extra") == "allow" else None
        state = new_model(
            self.schema, {name: own[name] for name in self.specs if name in own}, written & own.keys(), extra
        )
        if self.schema.__pydantic_post_init__:
            state.model_post_init(None)
        return state
