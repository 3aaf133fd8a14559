"""Spells the rows of an INSERT column by column. The drivers send the same statements, but spell value by value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache, partial
from types import NoneType
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from batch_celery.db.mysql import cursors, packets
from batch_celery.items.sql.columns import HALF_UP, Values
from batch_celery.items.sql.dialects import raw_cursor
from batch_celery.items.sql.dialects.spelling import spell_column, spell_texts

_FEWEST_ROWS = 10  # With fewer, nothing is gained, and the driver's way has the values in its errors.
# How these are escaped depends on the session's sql_mode, which the driver knows.
_SPECIALS = "'\\\0\n\r\x1a"


def _quoted(value: object) -> str:
    return f"'{value}'"


def _double(number: float) -> str:
    text = repr(number)
    return text if "e" in text else f"{text}e0"  # Without an exponent it would be a DECIMAL.


_SPELLERS: dict[type, Callable[[Any], str]] = {
    bool: "{:d}".format,
    int: repr,
    float: _double,
    date: lru_cache(1 << 14)(_quoted),  # Dates repeat, and are slow to format.
    datetime: _quoted,
    time: _quoted,
    UUID: _quoted,
}


class LongInsert:
    """The `DirectInsert` for an INSERT, with or without ON DUPLICATE KEY UPDATE."""

    sends_text = False

    def __init__(self, connection: sa.Connection, insert: sa.Insert, keys: Sequence[str]) -> None:
        self._statement = raw_cursor.compile_insert(connection, insert, keys)
        parts = cursors.split_insert(self._statement)
        self._row = parts[1] if parts else None
        """The placeholders of one row. None if the statement has no row that can be repeated."""
        self.keys: Sequence[str] = [column.key for column in insert.table.columns if column.key in keys]

    def execute(self, connection: sa.Connection, columns: Sequence[Values]) -> bool:
        raw: Any = connection.connection.dbapi_connection
        # In some other encodings, a character may turn into a backslash, or end in one.
        if self._row is None or raw.encoding != "utf8":
            return False
        if len(columns[0].values) < _FEWEST_ROWS or not all(map(_can_spell, columns)):
            return False
        raw_cursor.run(connection, self._statement, partial(_send, self._row, columns))
        return True


def _send(row: str, columns: Sequence[Values], cursor: Any, statement: str) -> None:
    # The app's listeners may have added to the statement, as tracing does with a comment.
    head, tail = (part.replace("%%", "%") for part in statement.split(row, 1))
    # This sends nothing. The connection takes note of the short statement, so it need not scan the long ones.
    cursor.executemany(statement, ())
    rows = list(map(",".join, zip(*(_literals(column, cursor) for column in columns), strict=True)))
    for each in _statements(head, rows, tail, packets.longest_insert(cursor.connection)):
        cursor.execute(each)


def _can_spell(column: Values) -> bool:
    """Whether all values have one plain type. Any other, and a value that MySQL has no literal for, is the driver's."""
    kind, *others = column.types - {NoneType} or {str}
    if others:
        return False
    if kind in (float, Decimal):
        return all(map(math.isfinite if kind is float else Decimal.is_finite, filter(None, column.values)))
    if kind in (datetime, time):
        return not any(value.tzinfo for value in filter(None, column.values))
    return kind is str or kind in _SPELLERS


def _literals(column: Values, cursor: Any) -> list[str]:
    (kind,) = column.types - {NoneType} or {str}
    if kind is str:
        return spell_texts(column, "'", _SPECIALS, lambda text: cursor.mogrify("%s", (text,)))
    if kind is not Decimal:
        return spell_column(column, _SPELLERS[kind])
    texts = spell_column(column, HALF_UP.to_sci_string)
    # With an exponent it would be a DOUBLE, and lose digits.
    return spell_column(column, "{:f}".format) if "E" in "".join(texts) else texts


def _statements(head: str, rows: Sequence[str], tail: str, most_bytes: int) -> Iterator[bytes]:
    """The rows in statements of at most that size. A row that is larger comes alone."""
    statement = f"{head}({'),('.join(rows)}){tail}".encode()
    if len(rows) == 1 or len(statement) <= most_bytes:
        yield statement
        return
    rows_each = max(1, len(rows) // (len(statement) // most_bytes + 1))
    del statement
    for start in range(0, len(rows), rows_each):
        yield from _statements(head, rows[start : start + rows_each], tail, most_bytes)
