"""The values of the options that choose threads."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from schemakit.cli.targets import BadInput
from schemakit.engine.tool_schema.forms import json_or_text
from schemakit.storage.backends.catalog import Label, Labels

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def moment_of(text: str) -> datetime:
    """From an age or a time. One without a zone is in UTC, as the tables show it."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise BadInput(f"{text!r} is neither an age, such as 30d or 12h, nor a time, such as 2026-01-31.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def labels_of(pairs: Sequence[str] | None) -> Labels:
    labels: Labels = {}
    for pair in pairs or ():
        key, has_value, text = pair.partition("=")
        if not has_value or key in labels:
            raise BadInput(f"--metadata takes KEY=VALUE, once for each key, not {pair!r}.")
        labels[key] = value if isinstance(value := json_or_text(text), Label) else text
    return labels
