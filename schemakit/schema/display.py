"""Schemas and states as tables."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from types import MethodType
from typing import Any

from schemakit.schema.fields import FieldSpec, type_name
from schemakit.schema.reducers import Reducer

COLUMNS = ("field", "type", "default", "reducer", "markers", "source")


def field_rows(fields: Mapping[str, FieldSpec]) -> list[tuple[str, ...]]:
    """One row of `COLUMNS` for each field. A live field's default is not shown, since it may be a secret."""
    return [
        (
            name,
            type_name(spec.annotation),
            "required" if spec.required else "" if spec.live else _default(spec),
            _name(spec.reducer) if spec.reducer else "",
            ", ".join(sorted(marker.name for marker in spec.markers)),
            ", ".join(spec.sources),
        )
        for name, spec in fields.items()
    ]


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cells(tag: str, row: Sequence[Any]) -> str:
        texts = (text if len(text := str(cell)) <= 300 else text[:300] + "…" for cell in row)
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(text)}</{tag}>' for text in texts) + "</tr>"

    head = cells("th", header) if any(header) else ""
    return f"<table><caption>{escape(title)}</caption>{head}{''.join(cells('td', row) for row in rows)}</table>"


class NotebookTable:
    """`_repr_html_` for a state class, which shows its fields, and for an instance, which shows their values."""

    def __get__(self, state: Any, cls: Any) -> MethodType:
        if state is None:
            return MethodType(lambda _: html_table(cls.__name__, COLUMNS, field_rows(cls.field_specs())), cls)
        return MethodType(lambda _: html_table(cls.__name__, ("field", "value"), state), state)


def _default(spec: FieldSpec) -> str:
    factory = spec.info.default_factory
    return f"{_name(factory)}()" if factory else repr(spec.info.default)


def _name(function: Any) -> str:
    return repr(function) if isinstance(function, Reducer) else getattr(function, "__name__", type(function).__name__)
