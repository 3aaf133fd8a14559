"""Fetches the keys of a `QuerySetReader` in pages, and loads each row only when it is asked for.

So no item is stale because an earlier chunk changed its row, and a page of large rows takes no memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django.db.models import query as iterables
from django.db.models.expressions import Col
from django.db.models.utils import create_namedtuple_class

from batch_celery.django.queries import Rows, among, batches
from batch_celery.django.reading.keyset import Identity, Keyset
from batch_celery.items.sql.reading.stored import StoredKey
from batch_celery.model.json_strings import mark_json_strings

_FIRST_AHEAD = 8
_MOST_AHEAD = 200


class Pages:
    def __init__(self, keyset: Keyset, rows: Rows, through: StoredKey | None, page_size: int) -> None:
        self._keyset, self._rows, self._through, self._page_size = keyset, rows, through, page_size
        self.keys: list[StoredKey] = []
        """The keys that have been fetched and not yet passed."""
        self.is_last = through is None
        self._groups: dict[Identity, object] = {}
        self._ahead: dict[Identity, list[object]] = {}
        """What `peek` has loaded for the next keys. A row that no longer matches has an empty list."""
        self._ahead_size = _FIRST_AHEAD
        query = rows.query
        selected = [*zip(query.values_select, query.select, strict=False), *query.annotation_select.items()]
        self._json_names = [
            name for name, each in selected if isinstance(each, Col) and each.target.get_internal_type() == "JSONField"
        ]

    def fetch(self, after: StoredKey | None) -> None:
        keyset = self._keyset
        unread = self._rows.filter(keyset.between(after, self._through))
        if keyset.is_grouped:
            # A second query might compute the groups anew, or spell one differently if the collation ignores case.
            page = keyset.ordered(keyset.with_labels(unread, keyset.labels))[: self._page_size]
            found = list(self._split(page, keyset.labels))
            self.keys, self._groups = [key for key, _ in found], {keyset.identity(key): item for key, item in found}
        else:
            self.keys = list(map(keyset.stored, keyset.ordered(keyset.select(unread))[: self._page_size]))
        self.is_last = len(self.keys) < self._page_size

    def count(self, after: StoredKey | None, most: int) -> tuple[int, StoredKey | None]:
        """A `CountSlice`."""
        keyset = self._keyset
        rows = keyset.select(self._rows.filter(keyset.between(after, self._through)))
        last = next(map(keyset.stored, keyset.ordered(rows)[most - 1 : most]), None)
        return (rows.count(), None) if last is None else (most, last)

    def load(self, identities: Sequence[Identity]) -> dict[Identity, object]:
        """The items of those of the page's rows that still match the queryset."""
        if self._keyset.is_grouped:
            return self._groups
        if identities and all(row in self._ahead for row in identities):
            return {row: item for row in identities for item in self._ahead.pop(row)}
        labels = self._keyset.identity_labels
        rows = self._keyset.with_labels(self._rows, labels)
        parts = (rows.filter(among(labels, batch)) for batch in batches(identities, len(labels)))
        return {tuple(values): item for part in parts for values, item in self._split(part, labels)}

    def peek(self) -> list[object]:
        """The item of the first key, if it still has one. A few more are loaded with it, to save queries."""
        identity = self._keyset.identity
        if (first := identity(self.keys[0])) not in self._ahead:
            self._ahead, rows = {}, list(map(identity, self.keys[: self._ahead_size]))
            loaded = self.load(rows)
            self._ahead = {row: [loaded[row]] if row in loaded else [] for row in rows}
            self._ahead_size = min(2 * self._ahead_size, _MOST_AHEAD)
        return self._ahead[first]

    def forget_ahead(self) -> None:
        """The step may have changed the rows that `peek` has loaded."""
        if self._ahead:
            self._ahead, self._ahead_size = {}, max(_FIRST_AHEAD, self._ahead_size // 4)

    def _split(self, rows: Rows, labels: Sequence[str]) -> Iterator[tuple[StoredKey, object]]:
        """Each row's values for the labels, and the item that the user's queryset would give."""
        stored, count = self._keyset.stored, len(labels)
        if (make := self._tuple_maker(rows)) is None:
            for item in rows:
                fields = mark_json_strings(item, self._json_names) if isinstance(item, dict) else vars(item)
                yield stored([fields.pop(label) for label in labels]), item
        else:
            rows._iterable_class = iterables.ValuesListIterable
            for row in rows:
                yield stored(row[-count:]), make(row[:-count])

    def _tuple_maker(self, rows: Rows) -> Callable[[tuple[Any, ...]], object] | None:
        """For values_list(), what makes an item of a row's values."""
        kind, query = rows._iterable_class, self._rows.query
        if issubclass(kind, iterables.NamedValuesListIterable):
            names = query.selected or [*query.extra_select, *query.values_select, *query.annotation_select]
            named: Any = create_namedtuple_class(*names)
            return lambda row: named(*row)
        if issubclass(kind, iterables.FlatValuesListIterable):
            return lambda row: row[0]
        return tuple if issubclass(kind, iterables.ValuesListIterable) else None
