"""Notices that a job's UPDATE gave a row another primary key, with which it would be read a second time.

Such a row cannot be looked up, so rows are counted. A job that never assigns to the key pays nothing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from batch_celery.errors import InputError
from batch_celery.items.sql.keyset import Keyset
from batch_celery.items.sql.selects import sources

_UPDATE = re.compile(r"\bUPDATE\b", re.IGNORECASE)


def assigns_to(columns: Iterable[Any], *, in_any_table: bool = False) -> Callable[[str], bool]:
    """A test of whether a statement may set one of the columns."""
    patterns = []
    for base in {base for column in columns for part in _columns_in(column) for base in part.base_columns}:
        table = "" if in_any_table else getattr(getattr(base, "table", None), "name", "")
        target = rf"""(?:\bSET|\bUPDATE|,)\s*(?:\S+\.)?["`\[]?{re.escape(getattr(base, "name", ""))}["`\]]?\s*="""
        patterns.append(re.compile(rf"(?=.*?\b{re.escape(table)}\b).*?{target}", re.IGNORECASE | re.DOTALL))
    is_match = lru_cache(64)(lambda statement: any(pattern.match(statement) for pattern in patterns))
    return lambda statement: bool(_UPDATE.search(statement)) and is_match(statement)


def _columns_in(expression: Any) -> list[Any]:
    return [part for part in sa.sql.visitors.iterate(expression) if isinstance(part, sa.ColumnClause)]


class ChangedKeys:
    """`unread` selects the rows that a reader may still come to after a key, or is None if those are not known."""

    def __init__(self, keyset: Keyset, after: Any, unread: Callable[[sa.Dialect, Any], Any] | None) -> None:
        self._keyset, self._unread = keyset, unread
        self._columns = keyset.identity or [key.column for key in keyset.keys]
        # A view does not show which table is behind it.
        self._sets_key = assigns_to(self._columns, in_any_table=not keyset.identity)
        self._start = self._after = after
        """The rows between these keys have been read since the last commit."""
        self._in_place: int | None = None
        """How many of them there were before the job set a key."""
        self._left: int | None = None

    def note_read(self, count: int, after: Any) -> None:
        self._after = after
        if self._left is not None:
            self._left -= count

    def before_statement(self, connection: sa.Connection, statement: str) -> None:
        if self._in_place is None and self._after is not None and self._sets_key(statement):
            self._in_place = self._count_in_place(connection)
            if self._left is None and self._unread is not None:
                self._left = _count(connection, self._unread(connection.dialect, self._after))

    @property
    def is_due(self) -> bool:
        return self._in_place is not None

    def check(self, connection: sa.Connection) -> None:
        """Call it when `is_due`, before reading on or committing."""
        before, self._in_place = self._in_place or 0, None
        if self._count_in_place(connection) >= before:
            return
        left, self._left = self._left or 0, None
        if self._unread is None or _count(connection, self._unread(connection.dialect, self._after)) > left:
            raise InputError(
                f"The job changed {', '.join(map(str, self._columns))}, by which it reads, so a row could be read "
                "twice. Give the select a WHERE that leaves out the rows that are done, and use no partitioner of "
                "your own. Or write the new values to another column, and move them over in a later step."
            )

    def end_chunk(self) -> None:
        self._start = self._after

    def _count_in_place(self, connection: sa.Connection) -> int:
        keyset = self._keyset
        rows = keyset.select(*keyset.labels())
        if keyset.identity:  # Without the WHERE, which rows that are done may no longer match.
            rows = sa.select(*keyset.labels()).select_from(*sources(keyset.statement))
        return _count(connection, rows.where(keyset.between(connection.dialect, self._start, self._after)))


def _count(connection: sa.Connection, rows: Any) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(rows.subquery())).scalar_one()
