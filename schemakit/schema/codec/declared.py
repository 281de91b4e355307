"""What a field's declaration says about the values that it ends up holding."""

from __future__ import annotations

import dataclasses
from typing import Any

from pydantic import AfterValidator, BeforeValidator, InstanceOf, SerializeAsAny, SkipValidation, WrapValidator
from pydantic.fields import FieldInfo

from schemakit.schema.hints import VALIDATORS

_NO_CONVERSION: Any = (AfterValidator, BeforeValidator, WrapValidator, InstanceOf, SerializeAsAny, SkipValidation)


def dataclass_field(field: dataclasses.Field[Any]) -> FieldInfo:
    if isinstance(field.default, FieldInfo):
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return FieldInfo(default_factory=field.default_factory)
    return FieldInfo() if field.default is dataclasses.MISSING else FieldInfo(default=field.default)


def converts(item: Any) -> bool:
    """Whether an `Annotated` item teaches pydantic to read a type that it does not know."""
    return hasattr(item, "__get_pydantic_core_schema__") and not isinstance(item, _NO_CONVERSION)


def transforms(item: Any) -> bool:
    return (
        isinstance(item, VALIDATORS) or converts(item) or any(getattr(item, n, None) for n in ("to_lower", "to_upper"))
    )


def may_transform(cls: Any, name: str) -> bool:
    """Whether code of the class may change a field after its constraints were checked."""
    if getattr(cls, "__pydantic_post_init__", None) or hasattr(cls, "__post_init__"):
        return True
    if (found := getattr(cls, "__pydantic_decorators__", None)) is None:
        return False
    of_fields = (*found.field_validators.values(), *found.validators.values())
    return bool(found.model_validators or found.root_validators) or any(
        {name, "*"} & {*v.info.fields} for v in of_fields
    )
