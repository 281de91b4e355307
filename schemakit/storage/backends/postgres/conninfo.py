"""Refusing a malformed connection string before the driver can quote a part of its password."""

from __future__ import annotations

import re
from contextlib import suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict

from schemakit.errors import SchemaError


def checked(conninfo: str) -> str:
    with suppress(psycopg.ProgrammingError, UnicodeError):
        parts = conninfo_to_dict(conninfo)
        # These are where the rest of a password lands, after an '@' or a '/' in it or a ';' before it.
        host, port = (str(parts.get(name, "")) for name in ("host", "port"))
        if (host.startswith("/") or not re.search(r".[@;]", host)) and re.fullmatch(r"[\d,\s]*", port):
            return conninfo
    raise SchemaError(
        "the PostgreSQL connection string is malformed. Write postgresql://user:password@host:port/name with the "
        "password percent-encoded, or host=... dbname=... with single quotes around a value that has spaces."
    )
