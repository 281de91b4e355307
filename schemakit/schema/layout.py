"""A state class as the rest of schemakit sees it: its fields by role, and a fast way to make an instance."""

from collections.abc import Container, Mapping
from copy import copy, deepcopy
from functools import cached_property
from typing import Any, cast

from pydantic import AliasChoices, BaseModel, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from schemakit.errors import SchemaError, problems, quoted
from schemakit.schema.changes import default_for, settled
from schemakit.schema.checks import are_alike, edited_in, has_only_edited_items, validators_loan, with_edited_items
from schemakit.schema.codec.base import Misfit
from schemakit.schema.fields import ByChannel, FieldSpec
from schemakit.schema.hints import annotated
from schemakit.schema.internals import new_model
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import Lend, Loan, Replicas
from schemakit.schema.markers import RUNTIME, Live, PerRun, Private
from schemakit.schema.outbox import OUTBOX_SHAPE
from schemakit.schema.readonly import read_only
from schemakit.schema.reducers import merge, messages
from schemakit.schema.rules import changed_by, rules_of, unlent
from schemakit.schema.validators import READS_MESSAGES, decorators_of
from schemakit.schema.versions import migrations_of

Values = dict[str, Any]
"""Every field that is not live, with the hidden ones below. A dict of these is never changed once it is shared."""


_NO_JSON_SCHEMA: Any = cast(Any, SkipJsonSchema)()


def _hidden(name: str, annotation: Any, *metadata: Any) -> FieldSpec:
    return FieldSpec(name, FieldInfo.from_annotated_attribute(annotated(annotation, Private, *metadata), None))


MEMORY = _hidden("$memory", dict[str, tuple[str, str]] | None, merge)
"""For each keyed child, the namespace and checkpoint that hold its memory."""

OUTBOX = _hidden("$outbox", list[Any] | None)
"""In a child, the writes that it will hand to its parent."""
OUTBOX.shape = OUTBOX_SHAPE

CHANNELS = _hidden("$channels", dict[str, Any] | None)
"""For each field with a channel of its own kind, what that channel would store."""

EDITS = _hidden("$edits", tuple[int, list[str]] | None)
"""Never a value, only a write: the fields that its task changed in place, and how many tasks did so before it."""

HIDDEN = {spec.name: spec for spec in (MEMORY, OUTBOX, CHANNELS, EDITS)}


def visible(values: Values) -> Values:
    shown = values.copy()
    for name in HIDDEN.keys() & values:
        del shown[name]
    return shown


class Layout:
    """A state class's fields by role, with its model validators and migrations."""

    is_plain = False
    """Whether the class is not a `StateSchema`, so that its values behave as they do in LangGraph."""

    def __init__(self, cls: Any) -> None:
        self.version: int = cls.__state_version__
        self.migrations = migrations_of(cls, self.version)
        self.rules = rules_of(cls)
        fields = {name: _spec(cls, name, info) for name, info in cls.model_fields.items()}
        for spec in fields.values():
            _tell_pydantic(cls, spec)
        self._index(cls, fields)

    def _index(self, cls: Any, fields: dict[str, FieldSpec]) -> None:
        self.cls, self.fields = cls, fields
        self.name: str = cls.__name__
        self.extra: str | None = getattr(cls, "model_config", {}).get("extra")
        self.computed = set(getattr(cls, "model_computed_fields", ()))
        self.live = {name: spec for name, spec in fields.items() if spec.live}
        self.held = {name: spec for name, spec in self.fields.items() if not spec.live}
        self.writable = self.held | HIDDEN
        self.aliases = _aliases_of(self.fields)
        self.required = [name for name, spec in self.held.items() if spec.required]
        self.managed = {name: spec.managed for name, spec in self.live.items() if spec.managed}
        self.defaulted = self.held.keys() - self.required
        self.fleeting = [name for name, spec in self.held.items() if spec.lifetime == "step"]
        self.by_channel = {n: s for n, s in self.held.items() if isinstance(s.reducer, ByChannel)}
        self.unstored = frozenset(name for name, spec in fields.items() if not spec.stored)
        self.per_run = [spec for spec in self.held.values() if PerRun in spec.markers]
        self.tallies = {name: spec.tallies for name, spec in self.held.items() if spec.tallies}
        self.inputs = {n: s for n, s in self.held.items() if not s.owner and Private not in s.markers}
        self.outputs = {n: s for n, s in self.held.items() if Private not in s.markers}
        self.validator_order: dict[str, int] = {}
        """The place of each name and alias among the fields. Empty if no validator could tell the difference."""
        if any(spec.validators for spec in self.held.values()):
            places = {name: at for at, name in enumerate(self.fields)}
            self.validator_order = places | {alias: places[name] for alias, name in self.aliases.items()}
        self._constants: dict[str, Any] = {}
        self._blank_live = dict.fromkeys(self.live)
        for spec in self.fields.values():
            spec.check_type()

    def state(self, values: Values, live: Mapping[str, Any] | None = None, lend: Lend | None = None) -> Any:
        """An instance around values that passed the gate. A live field that is not supplied is None.

        With `lend`, it holds a field only once that is read, and then what `lend` makes of the value.
        """
        held, supplied = visible(values), dict(live or self._blank_live)
        state = new_model(self.cls, supplied if lend else held | supplied, set(held))
        object.__setattr__(state, "__validated__", {} if lend else values)
        if lend:
            object.__setattr__(state, "__unread__", (held, lend))
            for name in self._found_on_class:
                state.__read__(name)
        if self.cls.__pydantic_post_init__:
            state.model_post_init(None)
        return state

    def starting(self) -> Values:
        """What a thread shows before its first input: the fields with reducers, as those start."""
        values: Values = {}
        self.fill_defaults(values, derived=False)
        return {name: value for name, value in values.items() if self.held[name].reducer}

    def after_step(self, values: Values, written: Container[str]) -> Values:
        """The values without those that last for one step, and were not written in this one."""
        for name, spec in self.by_channel.items():
            values = values if name in written else self.through_channel(spec, values, values, [])
        if stale := [name for name in self.fleeting if name in values and name not in written]:
            values = {name: value for name, value in values.items() if name not in stale}
            self.fill_defaults(values)
        return values

    @staticmethod
    def through_channel(spec: FieldSpec, base: Values, values: Values, writes: list[object]) -> Values:
        """The values, with what the field's own channel makes of these writes in the step that starts from `base`."""
        stored, channel = base.get(CHANNELS.name) or {}, spec.reducer.channel
        channel = channel.from_checkpoint(clone(stored[spec.name])) if spec.name in stored else deepcopy(channel)
        if not (writes or channel.is_available()) or not channel.update(writes):
            return values
        values, kept = values.copy(), dict(values.get(CHANNELS.name) or {})
        values.pop(spec.name, None), kept.pop(spec.name, None)
        if channel.is_available():
            values[spec.name] = channel.get()
        if type(checkpoint := channel.checkpoint()) is not object:  # A bare object stands for an empty channel.
            kept[spec.name] = checkpoint
        return values | {CHANNELS.name: kept}

    @cached_property
    def _found_on_class(self) -> list[str]:
        """The fields that cannot wait until they are read, since Python would not ask the state for them."""
        is_lazy = isinstance(
            next(vars(base)["__dict__"] for base in self.cls.__mro__ if "__dict__" in vars(base)), property
        )
        return [name for name in self.held if not is_lazy or any(name in vars(base) for base in self.cls.__mro__)]

    def fill_defaults(self, values: Values, *, derived: bool = True) -> None:
        """A `derived` default is one whose factory reads the other fields."""
        for name, spec in self.held.items():
            if name not in values and not spec.required:
                if spec.info.default_factory_takes_validated_data and not (derived and self.is_complete(values)):
                    continue
                try:
                    value = self._default(spec, values)
                except (Misfit, ValidationError) as error:
                    reason = problems(error) if isinstance(error, ValidationError) else error
                    raise SchemaError(f"the default of {self.name}.{name} does not fit it: {reason}.") from None
                values[name] = read_only(value, name)

    def _default(self, spec: FieldSpec, values: Values) -> Any:
        """Loading its stored form is the cheapest way to copy a default that is always the same."""
        if spec.name in self._constants:
            return spec.shape.load(self._constants[spec.name])
        if spec.owner == RUNTIME and isinstance(spec.info.default, BaseModel):
            return spec.info.default  # The runtime's own models are frozen.
        value = default_for(spec, values)
        if spec.stored and (spec.owner == RUNTIME or not (spec.info.default_factory or spec.validates_default)):
            self._constants[spec.name] = spec.shape.dump(value)
        return value

    def is_complete(self, values: Values) -> bool:
        return all(name in values for name in self.required)

    def check_rules(self, values: Values, live: Mapping[str, Any] | None, pool: Replicas) -> None:
        """Run the model validators, once every required field has a value for them to read.

        What they normalise is changed in `values`. They run after every step, so a second run must change nothing.
        """
        if self.is_complete(values) and (changed := self._normalised(values, live, pool)):
            if again := self._normalised(values | changed, live, pool):
                raise Misfit(
                    f"a model validator of {self.name} changes {quoted(again)} each time it runs, and it runs after "
                    "every step. Transform the value with a field validator, which runs once for a write"
                )
            values.update(changed)

    def _changed_by_rules(self, values: Values, live: Mapping[str, Any] | None, loan: Loan) -> Values:
        """The values that the rules replace. They read the loan's copies."""
        supplied = {name: value for name, value in (live or {}).items() if not self.fields[name].owner}

        def lend(name: str, value: object) -> object:
            return loan.lend(name, value) if value is values.get(name, loan) and self.held[name].stored else value

        def build(given: Values) -> Any:
            return self.state(unlent(given), live, lend)

        try:
            return changed_by(self.rules, visible(values) | supplied, build, lend)
        except ValidationError as error:
            raise Misfit(problems(error)) from None
        except Exception as error:
            reason = error if isinstance(error, ValueError | AssertionError) else repr(error)
            raise Misfit(f"a rule of {self.name} fails: {reason}") from error

    def _normalised(self, values: Values, live: Mapping[str, Any] | None, pool: Replicas) -> Values:
        result: Values = {}
        with validators_loan(pool) as loan:
            changed = self._changed_by_rules(values, live, loan)
            for replica in edited_in(loan, self.held):
                if (spec := self.held[replica.name]).reducer and not spec.owner and has_only_edited_items(replica):
                    result[spec.name] = read_only(with_edited_items(spec, replica), spec.name)
                else:
                    replica.revalidate()
                    changed.setdefault(spec.name, replica.value)
            for key, value in changed.items():
                if (found := self.fields.get(self.aliases.get(key, key))) is None:
                    raise Misfit(f"a model validator adds {key!r}, which {self.name} does not have")
                result[found.name] = settled(found, clone(value), values | result)
        return {name: new for name, new in result.items() if not are_alike(self.held[name], new, values.get(name))}

    @cached_property
    def input_model(self) -> type[BaseModel]:
        return self.projection("Input", self.inputs)

    @cached_property
    def output_model(self) -> type[BaseModel]:
        return self.projection("Output", self.outputs)

    def projection(self, suffix: str, fields: Mapping[str, FieldSpec]) -> type[BaseModel]:
        """A model of only these fields."""
        declared: dict[str, Any] = {}
        for name, spec in fields.items():
            info = copy(spec.info)
            info.metadata = [*info.metadata, *spec.decorators]
            declared[name] = (spec.annotation, info)
        config = self.cls.model_config | {"frozen": False, "defer_build": False, "title": None}
        return create_model(self.name + suffix, __config__=config, __module__=self.cls.__module__, **declared)


def _spec(cls: Any, name: str, info: FieldInfo) -> FieldSpec:
    decorators = decorators_of(cls, name)
    bases = [base for base in cls.__bases__ if name in getattr(base, "model_fields", ())]
    inherited: list[FieldSpec] = [layout.fields[name] for base in bases if (layout := vars(base).get("__layout__"))]
    declared_here = name in cls.__declared__
    if inherited and not declared_here:
        parent = inherited[0]
        same = parent.annotation == info.annotation and parent.config == cls.model_config
        if len(bases) == len(inherited) and same and not decorators:
            _check_inherited(cls, parent, inherited)
            return parent
    sources = (cls.__name__,) if declared_here or not bases else inherited[0].sources if inherited else None
    spec = FieldSpec(name, info, decorators, cls.model_config, sources or (bases[0].__name__,))
    _check_inherited(cls, spec, inherited)
    if isinstance(getattr(cls, name, None), property):
        raise SchemaError(f"{cls.__name__} declares {name!r}, which a property of that name would hide. Rename one.")
    if spec.owner and not declared_here and len(bases) > len(inherited):
        raise _taken(cls, name, spec.owner)
    return spec


def _tell_pydantic(cls: Any, spec: FieldSpec) -> None:
    """Keep a live field out of pydantic's dumps, reprs, JSON schemas and errors, and let it read messages."""
    info = cls.model_fields[spec.name]
    marks = (Live, _NO_JSON_SCHEMA) if spec.live else (READS_MESSAGES,) if spec.reducer is messages else ()
    info.metadata = [*info.metadata, *(mark for mark in marks if mark not in info.metadata)]
    if spec.live:
        info.exclude, info.repr = True, False
        if spec.managed:
            info.default = None
        elif not spec.owner:
            cls.model_config["hide_input_in_errors"] = True


def _check_inherited(cls: type, spec: FieldSpec, inherited: list[FieldSpec]) -> None:
    for other in inherited:
        if other.owner != spec.owner:
            raise _taken(cls, spec.name, other.owner or spec.owner)
        if other.live and not spec.live:
            raise SchemaError(
                f"{spec.name!r} is Live in {other.sources[0]}, but {cls.__name__} would store it. Mark it Live again."
            )


def _taken(cls: type, name: str, owner: str | None) -> SchemaError:
    return SchemaError(f"{cls.__name__} declares {name!r}, which belongs to {owner}. Rename the field.")


def _aliases_of(fields: Mapping[str, FieldSpec]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name, spec in fields.items():
        alias = spec.info.validation_alias
        for option in alias.choices if isinstance(alias, AliasChoices) else [alias, spec.info.alias]:
            if isinstance(option, str) and (other := names.setdefault(option, name)) != name:
                both = f"{other!r} in {fields[other].sources[0]} and {name!r} in {spec.sources[0]}"
                raise SchemaError(f"{both} both have the alias {option!r}. Change one.")
    return names
