"""Fetches the pages of a `SqlReader`, and hands their rows out as items."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import eq, itemgetter
from typing import Any

import sqlalchemy as sa

from batch_celery.items.mappings import dict_maker
from batch_celery.items.sql.aliases import Expression, Select
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.reading.keyset import Keyset
from batch_celery.items.sql.reading.page_ends import PAGE_BYTES, page_ends
from batch_celery.items.sql.reading.selects import is_entity
from batch_celery.items.sql.reading.source import Source
from batch_celery.items.sql.reading.stored import StoredKey, stored_key
from batch_celery.model.json_strings import mark_json_strings
from batch_celery.runtime.chunk.pacing import weigh
from batch_celery.runtime.orm.graph import links, states_in
from batch_celery.runtime.orm.json_columns import is_json
from batch_celery.runtime.orm.reading import ReadingSession

_FIRST_OBJECTS = 50
_WEIGHED_OBJECTS = 5


class Pages:
    """With each item come its tracking values: those of the `extra` columns, followed by the row's key."""

    def __init__(
        self, source: Source, keyset: Keyset, extra: Sequence[Expression], through: StoredKey | None, page_size: int
    ) -> None:
        self._source, self._keyset, self._through, self._page_size = source, keyset, through, page_size
        self._statement = keyset.statement.add_columns(*extra, *keyset.labels()).order_by(*keyset.order())
        self._tracked_count = len(extra) + len(keyset.keys)
        self._entities = [is_entity(each) for each in keyset.statement.column_descriptions]
        self._json_names = [name for name, each in keyset.statement.selected_columns.items() if is_json(each)]
        self._session = self._new_session() if any(self._entities) else None
        self._items: list[object] = []
        self._tracked: list[Sequence[object]] = []
        self._ends: list[StoredKey] = []
        """The keys at which the coming pages must end, the nearest last."""
        self._is_at_end = False
        """The current page reaches the nearest of those keys."""
        self._are_independent = False
        """No two of the page's items have an object in common."""
        self._is_finished = through is None
        self._fitting = page_size if self._session is None else _FIRST_OBJECTS
        """How many rows are expected to fit into `PAGE_BYTES`."""
        self._wanted = page_size
        """How many rows to fetch at once. It falls to a chunk's size if rows that were fetched ahead get dropped."""

    def take(self, items: list[object], after: StoredKey | None, limit: int) -> list[Sequence[object]]:
        """Append up to `limit` items that follow the key `after`, and return their tracking values.

        An empty list means that no rows are left.
        """
        self._fill(after, limit)
        items += self._items[:limit]
        tracked = self._tracked[:limit]
        del self._items[:limit], self._tracked[:limit]
        return tracked

    def peek(self, after: StoredKey | None) -> list[object]:
        self._fill(after, 1)
        return self._items[:1]

    def _fill(self, after: StoredKey | None, limit: int) -> None:
        while not (self._items or self._is_finished):
            if self._is_at_end:
                self._is_at_end, self._is_finished = False, self._ends.pop() is self._through
            else:
                self._fetch(after, min(self._page_size, max(limit, min(self._wanted, self._fitting))))

    @property
    def rows_left(self) -> int | None:
        """Known once the last page has been fetched."""
        is_last = self._is_finished or (self._is_at_end and self._ends[-1] is self._through)
        return len(self._items) if is_last else None

    def count(self, after: StoredKey | None, most: int) -> tuple[int, StoredKey | None]:
        """A `CountSlice`."""
        if self._through is None:
            return 0, None
        keyset = self._keyset
        with self._source.connect() as connection:
            rows = keyset.select(*keyset.labels()).where(
                keyset.between(table_dialect(connection), after, self._through)
            )
            if last := connection.execute(rows.order_by(*keyset.order()).offset(most - 1).limit(1)).first():
                return most, stored_key(last)
            return connection.execute(sa.select(sa.func.count()).select_from(rows.subquery())).scalar_one(), None

    def end_chunk(self, taken: int) -> None:
        """Drop the objects that were fetched ahead if they may share a changed object with those just saved."""
        if self._session is None or not taken:
            return
        if self._items and not self._are_independent and self._session.was_changed():
            self._items, self._tracked, self._is_at_end, self._wanted = [], [], False, taken
        if self._are_independent or not self._items:
            self._session = self._new_session()

    def _new_session(self) -> ReadingSession:
        return ReadingSession(is_other_database=self._source.is_other)

    def _fetch(self, after: StoredKey | None, size: int) -> None:
        """Fetch the next page. It is safe to call this again after a failure."""
        keyset = self._keyset
        assert self._through is not None
        with self._source.connect() as connection:
            self._ends = self._ends or page_ends(connection, keyset, after, self._through, self._page_size)
            unread = keyset.between(table_dialect(connection), after, self._ends[-1])
            # One more row shows whether the next page would begin with the same key that this one ends with.
            names, columns = self._execute(connection, self._statement.where(unread).limit(size + 1))
        tracked: list[Sequence[object]] = list(zip(*columns[-self._tracked_count :], strict=True))
        keys = tracked if self._tracked_count == len(keyset.keys) else list(map(self._key_of, tracked))
        # The database may not enforce a declared primary key. If a page or chunk ended between equal keys, the
        # second row would be lost.
        if repeated := next(compress(keys, map(eq, keys, keys[1:])), None):
            raise keyset.not_unique(repeated)
        # The ORM merges the rows of one object, so a short page of objects does not prove that no rows are left.
        is_short = len(keys) <= size
        self._is_at_end = is_short and (self._session is None or not keys or stored_key(keys[-1]) == self._ends[-1])
        self._tracked, names = tracked[:size], names[: -self._tracked_count]
        if self._entities == [True]:
            self._items = list(columns[0][:size])
        else:
            # With SQLAlchemy's own class of names for keys, the garbage collector would have to visit every dict.
            dicts = dict_maker(tuple(map(str, names)))(columns[: len(names)])[:size]
            for item in dicts if self._json_names else ():
                mark_json_strings(item, self._json_names)
            self._items = list(dicts)
        if self._session is not None and self._items:
            states = [state for item in self._items for state in states_in(item)]
            self._are_independent = len(set(states)) == len(states) and not any(map(links, states))
            # `page_ends` does not count eagerly loaded objects, so estimate their size from a sample.
            sample = self._items[:: -max(1, len(self._items) // _WEIGHED_OBJECTS)]
            self._fitting = PAGE_BYTES * len(sample) // sum(map(weigh, sample))

    def _execute(self, connection: sa.Connection, page: Select) -> tuple[list[str], Sequence[Sequence[object]]]:
        """The names of the page's columns, and their values."""
        if self._session is None:
            result = connection.execute(page)
            return list(result.keys()), _columns(result)
        distinct_keys = table_dialect(connection).distinct_primary_keys(connection, self._keyset.identity)
        with self._session.on(connection), distinct_keys:
            objects = self._session.execute(page)
            # A joined eager load of a collection repeats its parent's row.
            names, rows = list(objects.keys()), objects.unique(self._key_of).all()
        return names, [[row[place] for row in rows] for place in range(len(names))]

    def _key_of(self, row: Sequence[object]) -> Sequence[object]:
        return row[-len(self._keyset.keys) :]


def _columns(result: Any) -> list[Sequence[object]]:
    """A result's values by column. Making a `Row` of each row would take longer than fetching them does."""
    converters, rows = result._metadata._processors, result._fetchall_impl()
    columns = (map(itemgetter(place), rows) for place in range(len(converters)))
    return [list(map(convert, each) if convert else each) for convert, each in zip(converters, columns, strict=True)]
