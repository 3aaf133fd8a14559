"""Fetches a page as one row, in which each column's values are joined into one text.

The server needs about as long for that as for COPY TO. But drivers hand COPY's rows to Python one by one, which takes
longer than all of the server's work.
"""

from __future__ import annotations

from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Expression, Select
from batch_celery.items.sql.dialects.joined_columns import ColumnFetcher, JoinedColumn
from batch_celery.items.sql.dialects.postgresql.repeated_hour import TIMESTAMPTZ_OID

_SEPARATOR, _NULL = "\x1f", "\x1e"
_PADDED_OID = 1042
_KINDS: dict[int, type] = {
    16: bool,
    **dict.fromkeys((20, 21, 23), int),
    **dict.fromkeys((25, _PADDED_OID, 1043), str),
    **dict.fromkeys((700, 701), float),
    1082: date,
    **dict.fromkeys((1114, TIMESTAMPTZ_OID), datetime),
    1700: Decimal,
    2950: UUID,
}


class Aggregator(ColumnFetcher):
    def __init__(self, connection: sa.Connection, rows: Select) -> None:
        # The types that the select declares need not be those that the database has.
        with connection.execute(rows.limit(0)) as result:
            self._oids: list[Any] = [column[1] for column in result.cursor.description]
        self.kinds = [
            str if isinstance(column.type, sa.Enum) and oid not in _KINDS else _KINDS.get(oid)
            for column, oid in zip(rows.selected_columns, self._oids, strict=True)
        ]
        self.zoned = [oid == TIMESTAMPTZ_OID for oid in self._oids]

    def fetch(self, connection: sa.Connection, page: Select, longest: int) -> tuple[int, list[JoinedColumn]]:
        # An aggregate directly above a sorted subquery with a LIMIT gets the rows in that order.
        columns = list(page.subquery().columns)
        joined = [self._joined(place, column, longest) for place, column in enumerate(columns)]
        texts = [place for place, kind in enumerate(self.kinds) if kind is str]
        counts = [sa.func.count(columns[place]) for place in texts]
        rows, *found = connection.execute(sa.select(sa.func.count(), *joined, *counts)).one()
        nulls = {place: rows - count for place, count in zip(texts, found[len(columns) :], strict=True)}
        return rows, [JoinedColumn(found[n] or "", _SEPARATOR, _NULL, nulls.get(n)) for n in range(len(columns))]

    def _joined(self, place: int, column: Expression, longest: int) -> Expression:
        separator, null = (sa.literal_column(f"chr({ord(mark)})", sa.Text) for mark in (_SEPARATOR, _NULL))
        text: Expression = sa.cast(column, sa.Text)
        if self.kinds[place] is not str:
            return sa.func.string_agg(sa.func.coalesce(text, null), separator)
        is_padded = self._oids[place] == _PADDED_OID  # A cast would drop the spaces at its end.
        is_short = sa.func.octet_length(column if is_padded else text) <= longest
        value = sa.case((is_short, sa.func.concat(column, type_=sa.Text) if is_padded else text), else_=null)
        return sa.func.string_agg(value, separator)
