"""Fetches the pages of a `SqlReader`, and hands their rows out as items."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from batch_celery.items.sql.keyset import Keyset, stored_key
from batch_celery.items.sql.page_ends import PAGE_BYTES, page_ends
from batch_celery.items.sql.repeated_hour import fixed_offsets
from batch_celery.items.sql.selects import is_entity
from batch_celery.model.context import StepContext
from batch_celery.runtime.chunk.pacing import weigh
from batch_celery.runtime.orm.graph import links, states_in
from batch_celery.runtime.orm.reading import ReadingSession

_FIRST_OBJECTS = 50
_WEIGHED_OBJECTS = 5


class Pages:
    """A row's *mark* holds the values of the `extra` columns, followed by its key."""

    def __init__(self, ctx: StepContext, keyset: Keyset, extra: Sequence[Any], through: Any, page_size: int) -> None:
        self._ctx, self._keyset, self._through, self._page_size = ctx, keyset, through, page_size
        self._statement = keyset.statement.add_columns(*extra, *keyset.labels()).order_by(*keyset.order())
        self._mark_size = len(extra) + len(keyset.keys)
        self._entities = [is_entity(each) for each in keyset.statement.column_descriptions]
        self._session = ReadingSession() if any(self._entities) else None
        self._items: list[Any] = []
        self._marks: list[Sequence[Any]] = []
        self._ends: list[Any] = []
        """The keys at which the coming pages must end, the nearest last."""
        self._is_at_end = False
        """The present page reaches the nearest of them."""
        self._is_flat = False
        """No two of the page's items have an object in common."""
        self._is_finished = through is None
        self._fitting = page_size if self._session is None else _FIRST_OBJECTS
        self._wanted = page_size
        """How many rows are worth fetching beyond those that were asked for."""

    def take(self, items: list[Any], after: Any, limit: int) -> list[Sequence[Any]]:
        """Append up to `limit` items that follow the key `after`, and return their marks. None are left if empty."""
        while not (self._items or self._is_finished):
            if self._is_at_end:
                self._is_at_end, self._is_finished = False, self._ends.pop() is self._through
            else:
                self._fetch(after, min(self._page_size, max(limit, min(self._wanted, self._fitting))))
        items += self._items[:limit]
        marks = self._marks[:limit]
        del self._items[:limit], self._marks[:limit]
        return marks

    def end_chunk(self, taken: int) -> None:
        """Objects that were fetched ahead may share a parent with those just saved, so they are fetched afresh."""
        if self._session is None or not taken:
            return
        if self._items and not self._is_flat and self._session.was_changed():
            self._items, self._marks, self._is_at_end, self._wanted = [], [], False, taken
        if self._is_flat or not self._items:
            self._session = ReadingSession()

    def _fetch(self, after: Any, size: int) -> None:
        """Can be tried again after a failure."""
        keyset = self._keyset
        with self._ctx.read_connection() as connection:
            self._ends = self._ends or page_ends(connection, keyset, after, self._through, self._page_size)
            # The extra row shows whether the page's edge cuts through equal keys.
            page = self._statement.where(keyset.between(connection.dialect, after, self._ends[-1])).limit(size + 1)
            names, rows = self._execute(connection, page)
        marks = [row[-self._mark_size :] for row in rows]
        keys = marks if self._mark_size == len(keyset.keys) else list(map(self._key_of, marks))
        # A declared primary key may not be enforced, and a page or a chunk could end between equal keys.
        for one, following in pairwise(keys):
            if one == following:
                raise keyset.not_unique(one)
        # Rows of objects may have been merged, so a short page of them does not show the end.
        is_whole = len(rows) <= size
        self._is_at_end = is_whole and (self._session is None or not rows or stored_key(keys[-1]) == self._ends[-1])
        self._marks, names = marks[:size], names[: -self._mark_size]
        if self._entities == [True]:
            self._items = [row[0] for row in rows[:size]]
        else:
            self._items = [dict(zip(names, row, strict=False)) for row in rows[:size]]
        if self._session is not None and self._items:
            states = [state for item in self._items for state in states_in(item)]
            self._is_flat = len(set(states)) == len(states) and not any(map(links, states))
            # The database was not asked for the size of what is loaded eagerly.
            sample = self._items[:: -max(1, len(self._items) // _WEIGHED_OBJECTS)]
            self._fitting = PAGE_BYTES * len(sample) // sum(map(weigh, sample))

    def _execute(self, connection: sa.Connection, page: Any) -> tuple[list[str], Sequence[Any]]:
        if self._session is None:
            result = connection.execute(page)
            return list(result.keys()), result.all()
        is_timed = connection.dialect.name == "postgresql" and any(
            isinstance(column.type, sa.DateTime | sa.TypeDecorator) for column in self._keyset.identity
        )
        with self._session.on(connection), fixed_offsets(connection) if is_timed else nullcontext():
            objects = self._session.execute(page)
            # A joined eager load of a collection repeats its owner's row.
            return list(objects.keys()), objects.unique(self._key_of).all()

    def _key_of(self, row: Sequence[Any]) -> Sequence[Any]:
        return row[-len(self._keyset.keys) :]
