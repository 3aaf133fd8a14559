"""Moves a column's sequence past the ids that items bring, so that it does not generate them later.

AUTO_INCREMENT and SQLite do that by themselves. A sequence is moved before the chunk commits, and sequences do not
roll back. So after any crash, the sequence is ahead of every committed id.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.dialects.names import qualified_name
from batch_celery.model.raising import contextmanager


class Sequences:
    """The sequences that fill a table's columns."""

    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        columns = {column.name: column for column in table.columns if not isinstance(column.type, sa.String)}
        declared = {
            name: qualified_name(connection, column.default)
            for name, column in columns.items()
            if isinstance(column.default, sa.Sequence) and not column.default.optional
        }
        self._sequences = table_dialect(connection).sequences(connection, table, columns, declared)
        self.columns = {each.column for each in self._sequences}

    def advance(self, connection: sa.Connection, ids: Mapping[Column, Sequence[Any]]) -> None:
        """Move the sequences past these ids now."""
        with self.passing(connection, ids):
            pass

    @contextmanager
    def passing(self, connection: sa.Connection, ids: Mapping[Column, Sequence[Any]]) -> Iterator[None]:
        """Wrap the statement that writes these ids. If it succeeds, the sequences are moved past them."""
        moves = []
        for sequence in self._sequences:
            numbers = [int(each) for each in ids.get(sequence.column, ()) if each is not None]
            if numbers and (target := sequence.target(connection, numbers)) is not None:
                moves.append((sequence, target))
        # Move only afterwards. A row that the database rejects may have a huge id, which would use the sequence up.
        yield
        for sequence, target in moves:
            sequence.move(connection, target)
