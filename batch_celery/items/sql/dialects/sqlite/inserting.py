"""Inserts many rows with each statement, which on SQLite is nearly twice as fast as one row with each."""

from collections.abc import Sequence
from itertools import chain

import sqlalchemy as sa

from batch_celery.items.sql.columns import Values

_MOST_ROWS = 100
_MOST_VALUES = 999  # Every version of SQLite takes this many in one statement.


class MultiRowInsert:
    """The `DirectInsert` of some columns of a table."""

    sends_text = False

    def __init__(self, connection: sa.Connection, table: sa.Table, keys: Sequence[str]) -> None:
        compiled = table.insert().inline().compile(connection, column_keys=list(keys))
        self._one_row = compiled.string
        self.keys: Sequence[str] = compiled.positiontup or []

    def execute(self, connection: sa.Connection, columns: Sequence[Values]) -> bool:
        self._insert(connection, [column.values for column in columns])
        return True

    def _insert(self, connection: sa.Connection, columns: Sequence[Sequence[object]]) -> None:
        rows_each = max(1, min(_MOST_ROWS, _MOST_VALUES // len(columns)))
        in_full_statements = len(columns[0]) // rows_each * rows_each
        if in_full_statements:
            statement = self._one_row + f", ({', '.join('?' * len(columns))})" * (rows_each - 1)
            values = chain.from_iterable(zip(*columns, strict=True))
            # Zipping one iterator with itself cuts it into tuples of equal length, and drops the remainder.
            connection.exec_driver_sql(statement, list(zip(*[values] * (rows_each * len(columns)), strict=False)))
        if rest := list(zip(*(column[in_full_statements:] for column in columns), strict=True)):
            connection.exec_driver_sql(self._one_row, rest)
