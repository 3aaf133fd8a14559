"""The helpers that a dialect gives to a writer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.columns import Values

TextCheck: TypeAlias = Callable[[Sequence[str | None]], None]
"""Raises `UnfitValue` for the first text that the database would change."""


class BulkLoader(Protocol):
    """Loads rows into one table faster than INSERT does. Columns are given by name."""

    def covers(self, names: Iterable[str]) -> bool:
        """Whether loading these columns has the same effect as inserting into them."""

    def load_values(self, connection: sa.Connection, names: Sequence[str], columns: Sequence[Values]) -> None:
        """Load values that are ready for the driver."""

    def load_text(self, connection: sa.Connection, names: Sequence[str], blocks: Iterable[memoryview]) -> None:
        """Load rows that are in the text format of PostgreSQL's COPY, in UTF-8."""


class DirectInsert(Protocol):
    """An INSERT or upsert whose values go straight to the driver, without SQLAlchemy's work on each row."""

    keys: Sequence[str]
    """The keys of the columns, in the order in which `execute` takes them."""
    sends_text: bool
    """Whether the database reads each value from its text, without the cast that SQLAlchemy's INSERT may have."""

    def execute(self, connection: sa.Connection, columns: Sequence[Values]) -> bool:
        """Write values that are ready for the driver. Returns False, with nothing written, if SQLAlchemy is to."""


class ColumnSequence(Protocol):
    """A sequence that generates a column's ids."""

    column: Column

    def target(self, connection: sa.Connection, ids: list[int]) -> int | None:
        """The id that the sequence must pass so that it generates none of `ids`. None if it can stay where it is."""

    def move(self, connection: sa.Connection, target: int) -> None:
        """Move the sequence past `target`. Never move it back."""
