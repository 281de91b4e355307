"""Building a state from models, engines and single fields."""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import pairwise
from typing import Annotated, Any, Generic, Self

from pydantic import BaseModel, Field, create_model
from pydantic_core import PydanticUndefined
from typing_extensions import TypeVar

from schemakit.engine.engine import Engine, by_name
from schemakit.errors import SchemaError
from schemakit.schema.compose.merger import Merger, relabelled
from schemakit.schema.compose.sources import declaration, declarations_of, validators_of
from schemakit.schema.fields import FieldSpec
from schemakit.schema.hints import annotated, union_of
from schemakit.schema.markers import Live
from schemakit.schema.prebuilt import ToolState
from schemakit.schema.state import ByRuntime, StateSchema
from schemakit.schema.validators import decorators_of, rule_of

StateT = TypeVar("StateT", bound=BaseModel, default=ToolState)


class SchemaComposer(Generic[StateT]):
    """A builder of a state class from models, engines and single fields.

    Sources that agree merge, and a narrower type or tighter constraint wins. The class also has `messages`, `engines`
    and the tool fields.

    Args:
        name: The name of the class to build.
        base: The state that it subclasses.

    Raises:
        SchemaError: If `base` is not a pydantic model.
    """

    def __init__(self, name: str, base: type[StateT] = ToolState) -> None:  # type: ignore[assignment]
        if not (isinstance(base, type) and issubclass(base, BaseModel)):
            raise SchemaError(f"the base of {name} must be a state class. Use add_fields_from_model for {base!r}.")
        self.name = name
        self._bases: list[Any] = [base]
        self._added: list[FieldSpec] = []
        self._orders: list[list[str]] = []
        self._ruled_by: set[type] = set()
        self._engines: list[Engine[Any]] = []
        self.add_base(ToolState)

    def add_field(
        self,
        name: str,
        type: Any,
        *,
        default: Any = PydanticUndefined,
        default_factory: Callable[[], Any] | None = None,
        reducer: Callable[[Any, Any], Any] | None = None,
        description: str | None = None,
    ) -> Self:
        """Add one field. With no default it is required.

        Args:
            name: The field's name.
            type: Its type, which may carry markers in `Annotated`.
            default: Its default value.
            default_factory: A function that makes its default.
            reducer: A function of `(old, new)` that combines its value with a write.
            description: Its description in JSON schemas.

        Returns:
            The composer.

        Raises:
            SchemaError: If the name is no identifier, both defaults are given, or the reducer is not callable.
        """
        given: dict[str, Any] = {"default_factory": default_factory, "description": description}
        if not name.isidentifier() or keyword.iskeyword(name):
            raise SchemaError(f"{name!r} cannot name a field. Use a public identifier.")
        if default_factory and default is not PydanticUndefined:
            raise SchemaError(f"{name!r} has both a default and a default_factory. Keep one.")
        if reducer is not None and not callable(reducer):
            raise SchemaError(f"the reducer of {name!r} must be a function of (old, new), not {reducer!r}.")
        given = {key: value for key, value in given.items() if value is not None}
        info = Field(default, **given) if given or default is PydanticUndefined else default  # `Field` is slow.
        return self.add_specs(
            [declaration(name, Annotated[type, reducer] if reducer else type, info, source="add_field")]
        )

    def add_fields_from_model(self, cls: type) -> Self:
        """Add the fields and validators of a class.

        Args:
            cls: A pydantic model, a TypedDict or a dataclass.

        Returns:
            The composer.

        Raises:
            SchemaError: If it is none of these.
        """
        self._engines += engines_of(cls).values()
        return self.add_specs(declarations_of(cls), rules_from=cls)

    def add_fields_from_engine(self, engine: Engine[Any]) -> Self:
        """Add an engine, the fields of its input schema, and a typed field for its output.

        Args:
            engine: The engine. Its output's field is `final_output` if it is named `main`, and else `<name>_output`.

        Returns:
            The composer.
        """
        self._engines += by_name([engine]).values()
        self.add_inputs_of(engine)
        if engine.output_schema is not None and engine.name != "main":
            name = re.sub(r"\W", "_", engine.name) + "_output"
            self.add_specs([output_field(name, [engine.output_schema], f"engine {engine.name!r}")])
        return self

    def add_inputs_of(self, engine: Engine[Any]) -> Self:
        """Add only the fields of an engine's input schema.

        Args:
            engine: The engine.

        Returns:
            The composer.
        """
        if engine.input_schema is None:
            return self
        source = f"engine {engine.name!r}"
        found = [spec if spec.owner else relabelled(spec, source) for spec in declarations_of(engine.input_schema)]
        return self.add_specs(found, rules_from=engine.input_schema)

    def add_specs(self, specs: Iterable[FieldSpec], *, rules_from: type | None = None) -> Self:
        """Add chosen fields of another state.

        Args:
            specs: Fields, as `field_specs()` gives them.
            rules_from: A class whose model validators apply too.

        Returns:
            The composer.
        """
        specs = list(specs)
        self._added += specs
        self._orders.append([spec.name for spec in specs])
        if rules_from:
            self._ruled_by.add(rules_from)
        return self

    def add_base(self, base: type[StateSchema]) -> Self:
        """Make the result a subclass of another state as well.

        Args:
            base: That state.

        Returns:
            The composer.
        """
        if not any(issubclass(known, base) for known in self._bases):
            self._bases = [*(known for known in self._bases if not issubclass(base, known)), base]
        return self

    def build(self) -> type[StateT]:
        """Merge the sources into a class.

        Returns:
            A new subclass of `base`.

        Raises:
            SchemaError: If sources conflict. One error lists every conflict, with both of its sources.
        """
        inherited: dict[str, list[FieldSpec]] = defaultdict(list)
        for base in self._bases:
            for spec in declarations_of(base):
                if all(spec.sources != known.sources for known in inherited[spec.name]):
                    inherited[spec.name].append(spec)
        added: dict[str, list[FieldSpec]] = defaultdict(list)
        for spec in (*self._added, *self._final_output(inherited)):
            if spec.name.startswith(("_", "$")):  # Pydantic's names, and the layout's hidden ones.
                raise SchemaError(f"{spec.name!r} in {spec.sources[0]} cannot name a field. Use a public identifier.")
            if spec not in added[spec.name] and spec not in inherited[spec.name]:
                added[spec.name].append(spec)

        fields: dict[str, Any] = {}
        conflicts: list[str] = []
        merged = {name for name in {*inherited, *added} if added[name] or len(inherited[name]) > 1}
        for name in _in_order(merged, self._orders):
            merger = Merger([*inherited[name], *added[name]], next(iter(inherited[name]), None))
            rules = frozenset(rule_of(each) for base in self._bases for each in decorators_of(base, name))
            fields[name] = merger.merged(rules)
            conflicts += merger.conflicts
        if conflicts:
            raise SchemaError("\n".join(conflicts))

        if self._engines:
            engines = by_name([*engines_of(self._bases[0]).values(), *self._engines])
            annotation = annotated(StateSchema.model_fields["engines"].annotation, Live, ByRuntime)
            fields["engines"] = (annotation, Field(default_factory=engines.copy))
        # Pydantic takes a setting from the last base that has it, and every `StateSchema` has this one.
        ignores = any(base.model_config.get("extra") == "ignore" for base in self._bases)
        built: type[StateT] = create_model(
            self.name,
            __base__=tuple(self._bases),
            __module__=self._bases[0].__module__,
            __validators__=self._validators(),
            __cls_kwargs__={"extra": "ignore"} if ignores else None,
            **fields,
        )
        return built

    def _validators(self) -> dict[str, Any]:
        """The model validators of the sources. A base's are inherited."""
        sources = [source for source in self._ruled_by if not any(source in base.__mro__ for base in self._bases)]
        return {
            f"_{mode}_{source.__name__}_{at}": validator
            for at, source in enumerate(sorted(sources, key=lambda source: (source.__name__, source.__module__)))
            for mode, validator in validators_of(source).items()
        }

    def _final_output(self, inherited: dict[str, list[FieldSpec]]) -> list[FieldSpec]:
        typed = sorted((engine for engine in self._engines if engine.output_schema), key=lambda engine: engine.name)
        if not typed or any(spec.name == "final_output" and spec.owner for spec in self._added):
            return []
        if not inherited["final_output"] and all(engine.name != "main" for engine in typed):
            return []
        return [output_field("final_output", [e.output_schema for e in typed], f"engine {typed[0].name!r}")]


def _in_order(names: set[str], orders: list[list[str]]) -> list[str]:
    """Each source's fields keep their order, since a validator or a default factory reads those before its own."""
    followers: dict[str, set[str]] = {name: set() for name in names}
    for order in orders:
        for earlier, later in pairwise(name for name in order if name in names):
            followers[earlier].add(later)
    waits_for = Counter(name for later in followers.values() for name in later)
    ready = sorted(name for name in names if not waits_for[name])
    done: list[str] = []
    while followers:
        # If none is ready, the sources disagree about the order.
        if (name := heappop(ready) if ready else min(followers)) in followers:
            done.append(name)
            for later in followers.pop(name):
                waits_for[later] -= 1
                if not waits_for[later]:
                    heappush(ready, later)
    return done


def output_field(name: str, types: Iterable[Any], source: str) -> FieldSpec:
    return declaration(name, Annotated[union_of([*types, None]), ByRuntime], None, source=source)


def engines_of(cls: Any) -> dict[str, Engine[Any]]:
    """The engines that a state was composed from."""
    if not (isinstance(cls, type) and issubclass(cls, StateSchema)):
        return {}
    return dict(cls.model_fields["engines"].get_default(call_default_factory=True))
