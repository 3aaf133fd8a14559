"""Notices that a job's UPDATE gave a row another primary key, with which it would be read a second time.

Such a row cannot be found by its old key, so rows are counted instead. If the chunk's range of keys has lost rows and
the unread rows have become more, a row has moved ahead of the reader. Nothing is counted unless a statement assigns
to the key.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

import sqlalchemy as sa

from batch_celery.errors import InputError
from batch_celery.items.sql.aliases import Expression, Select
from batch_celery.items.sql.dialects import TableDialect, table_dialect
from batch_celery.items.sql.reading.keyset import Keyset
from batch_celery.items.sql.reading.selects import sources
from batch_celery.items.sql.reading.stored import StoredKey

_UPDATE = re.compile(r"\bUPDATE\b", re.IGNORECASE)


def assigns_to(columns: Iterable[Expression], *, in_any_table: bool = False) -> Callable[[str], bool]:
    """A test of whether a statement may set one of the columns."""
    patterns = []
    for base in {base for column in columns for part in _columns_in(column) for base in part.base_columns}:
        table = "" if in_any_table else getattr(getattr(base, "table", None), "name", "")
        target = rf"""(?:\bSET|\bUPDATE|,)\s*(?:\S+\.)?["`\[]?{re.escape(getattr(base, "name", ""))}["`\]]?\s*="""
        patterns.append(re.compile(rf"(?=.*?\b{re.escape(table)}\b).*?{target}", re.IGNORECASE | re.DOTALL))
    is_match = lru_cache(64)(lambda statement: any(pattern.match(statement) for pattern in patterns))
    return lambda statement: bool(_UPDATE.search(statement)) and is_match(statement)


def _columns_in(expression: Expression) -> list[Expression]:
    return [part for part in sa.sql.visitors.iterate(expression) if isinstance(part, sa.ColumnClause)]


class ChangedKeys:
    """`unread` selects the rows that any partition may still read once this reader is past a key.

    It is None if those rows are not known. Any row that leaves the chunk's range is then an error.
    """

    def __init__(
        self, keyset: Keyset, after: StoredKey | None, unread: Callable[[TableDialect, StoredKey], Select] | None
    ) -> None:
        self._keyset, self._unread = keyset, unread
        self._columns = keyset.identity or [key.column for key in keyset.keys]
        # A view does not show which table is behind it.
        self._sets_key = assigns_to(self._columns, in_any_table=not keyset.identity)
        self._start = self._after = after
        """The rows between these keys have been read since the last commit."""
        self._read_before: int | None = None
        """How many of them there were before the job set a key."""
        self._unread_count: int | None = None
        """How many rows should be unread, once they have been counted."""

    def note_read(self, count: int, after: StoredKey) -> None:
        self._after = after
        if self._unread_count is not None:
            self._unread_count -= count

    def before_statement(self, connection: sa.Connection, statement: str) -> None:
        if self._read_before is None and self._after is not None and self._sets_key(statement):
            self._read_before = self._count_read(connection, self._after)
            if self._unread_count is None and self._unread is not None:
                self._unread_count = _count(connection, self._unread(table_dialect(connection), self._after))

    @property
    def is_due(self) -> bool:
        return self._read_before is not None

    def check(self, connection: sa.Connection) -> None:
        """Raise `InputError` if a row has moved ahead. Call it when `is_due`, before the next read or commit."""
        assert self._after is not None
        before, self._read_before = self._read_before or 0, None
        if self._count_read(connection, self._after) >= before:
            return
        left, self._unread_count = self._unread_count or 0, None
        if self._unread is None or _count(connection, self._unread(table_dialect(connection), self._after)) > left:
            raise InputError(
                f"The job changed {', '.join(map(str, self._columns))}, by which it reads, so a row could be read "
                "twice. Give the select a WHERE that leaves out the rows that are done, and use no partitioner of "
                "your own. Or write the new values to another column, and move them over in a later step."
            )

    def end_chunk(self) -> None:
        self._start = self._after

    def set_aside(self) -> ChangedKeys:
        """End the open chunk, and return what watches its writes, which come after later reads."""
        self._unread_count = None  # Chunks before this one have yet to be written.
        chunk = copy.copy(self)
        self.end_chunk()
        return chunk

    def _count_read(self, connection: sa.Connection, after: StoredKey) -> int:
        keyset = self._keyset
        rows = keyset.select(*keyset.labels())
        if keyset.identity:  # Leave the WHERE out, because rows that are done may no longer match it.
            rows = sa.select(*keyset.labels()).select_from(*sources(keyset.statement))
        return _count(connection, rows.where(keyset.between(table_dialect(connection), self._start, after)))


def _count(connection: sa.Connection, rows: Select) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(rows.subquery())).scalar_one()
