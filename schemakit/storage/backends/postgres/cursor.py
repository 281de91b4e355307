"""A cursor that lets several statements share a round trip, without the saver that makes them knowing of it."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import psycopg

Row = dict[str, Any]


class Statement(NamedTuple):
    """A query with its parameters, and its rows if it was sent ahead of time."""

    query: str
    params: Any
    rows: list[Row] = []

    def text(self, connection: psycopg.Connection[Any]) -> str:
        return psycopg.ClientCursor(connection).mogrify(self.query, self.params)


class BatchingCursor(psycopg.Cursor[Row]):
    """While its connection has a `batch`, statements join that and find no rows. One that was `fetched` is not sent."""

    connection: Any
    _rows: list[Row] | None = None

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        fetched, self._rows = self.connection.fetched, None
        if self.connection.batch is not None:
            self.executemany(query, [params])
        elif known := next((each for each in fetched if (each.query, each.params) == (query, params)), None):
            fetched.remove(known)
            self._rows = known.rows
        else:
            super().execute(query, params, **options)
        return self

    def executemany(self, query: Any, params_seq: Iterable[Any], **options: Any) -> None:
        if self.connection.batch is None:
            super().executemany(query, params_seq, **options)
        else:
            self.connection.batch += [Statement(query, params) for params in params_seq]
            self._rows = []

    def fetchone(self) -> Row | None:
        return super().fetchone() if self._rows is None else next(iter(self._rows), None)

    def fetchall(self) -> list[Row]:
        return super().fetchall() if self._rows is None else self._rows
