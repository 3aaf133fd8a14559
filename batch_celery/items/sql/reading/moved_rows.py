"""Notices that a job changed the column by which it reads, so that a row would be read a second time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from batch_celery.errors import InputError
from batch_celery.items.sql.aliases import Condition, Expression
from batch_celery.items.sql.reading.keyset import Keyset

ROWS_PER_QUERY = 500


class MovedRows:
    """Watches the columns that decide when, or by which partition, a row is read.

    It finds rows by their primary key. `ChangedKeys` watches that.
    """

    def __init__(self, keyset: Keyset, range_column: Expression | None) -> None:
        deciding = [key.column for key in keyset.keys] + ([] if range_column is None else [range_column])
        self._watched = list(dict.fromkeys(c for c in deciding if keyset.identity and c not in set(keyset.identity)))
        self._identity = keyset.identity if self._watched else []
        self.labels = [
            keyset.exact(c).label(f"batch_seen_{n}") for n, c in enumerate([*self._identity, *self._watched])
        ]
        """What to select with each row. It is empty where there is nothing to watch."""
        self._keyset, self._range_column = keyset, range_column
        self._select = keyset.select(*self.labels)

    def check(self, connection: sa.Connection, seen: Sequence[tuple[Any, ...]], unread: Condition) -> None:
        """Raise `InputError` if a changed row now matches `unread`, or if its range column has changed.

        `seen` has the values that the `labels` had when each row was read.
        """
        size = len(self._identity)
        select = self._select.add_columns(sa.case((unread, 1), else_=0))
        for start in range(0, len(seen), ROWS_PER_QUERY):
            before = {row[:size]: row[size:] for row in seen[start : start + ROWS_PER_QUERY]}
            for row in connection.execute(select.where(*self._keyset.among(self._identity, list(before)))):
                for column, old, new in zip(self._watched, before.get(row[:size], ()), row[size:], strict=False):
                    if old != new and (row[-1] or column is self._range_column):
                        raise InputError(
                            f"{column} changed from {old} to {new} in the row {', '.join(map(str, row[:size]))}, "
                            "which could then be read twice. Order and partition by columns that the job leaves "
                            "alone, or give the select a WHERE that leaves out the rows that are done."
                        )
