"""What a dialect gives to a reader that wants whole columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Select


class JoinedColumn(NamedTuple):
    """The values of one column as a single text."""

    text: str
    separator: str
    null: str
    """What stands for NULL. It also stands for a value that was too long."""
    nulls: int | None
    """How many values are really NULL. None if no other value can look like one."""


class ColumnFetcher(Protocol):
    """Fetches the rows of a select by column, so that no Python object is made for a single value."""

    kinds: Sequence[type | None]
    """The class that the driver would give for each column, or None if that column cannot be fetched in this way."""
    zoned: Sequence[bool]
    """Whether each column is a time with an offset."""

    def fetch(self, connection: sa.Connection, page: Select, longest: int) -> tuple[int, list[JoinedColumn]]:
        """The number of rows, and their columns. Texts of more than `longest` bytes are left out.

        A text may hold the separator, so the caller must count the values and the NULLs.
        """
