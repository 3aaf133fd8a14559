"""Gives a QuerySet a total order, so that it can be read in pages and go on after any row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date, time
from typing import Any

from django.db import connections, models
from django.db.models import F, OrderBy, Q
from django.db.models.expressions import Col
from django.db.models.functions import Length
from django.db.models.lookups import GreaterThan

from batch_celery.django.queries import Rows, among, batches, equals
from batch_celery.django.reading import querysets
from batch_celery.django.reading.querysets import Key
from batch_celery.errors import InputError
from batch_celery.items.sql.reading.stored import StoredKey, StoredValue, stored_key

Identity = tuple[StoredValue, ...]
"""The values that tell a row from all others."""

NOTHING = Q(batch_key_0__in=[])
"""It names a key, because Django groups by every column of a HAVING. Any other column would split the groups."""


class Raw(models.Func):
    """An expression whose values Django does not convert. A key that was rounded would not find its row."""

    template = "(%(expressions)s)"
    output_field: Any = models.Field()


class Keyset:
    """`rows` is the queryset without its order. It has an annotation for each key, which is not selected."""

    def __init__(self, given: object) -> None:
        rows = querysets.as_queryset(given)
        self.chosen_alias: str | None = rows._db
        # A router may choose another replica each time.
        self.alias: str = rows.db
        rows = rows.using(self.alias)
        named = querysets.sort_keys(rows)
        groups = querysets.group_columns(rows, named)
        identity = querysets.primary_key(rows) if groups is None else groups
        taken, nulls_last = [key.expression for key in named], querysets.default_nulls_last(rows, False)
        self.keys = named + [Key(each, False, nulls_last) for each in identity if each not in taken]
        querysets.check_pageable(rows, self.keys, groups)
        self.is_grouped = groups is not None
        self.named = len(named)
        """How many of the keys are the queryset's order. The others break ties."""
        self.names = [querysets.describe(rows, key.expression) + self._direction(rows, key) for key in self.keys]
        self.labels = [f"batch_key_{place}" for place in range(len(self.keys))]
        self.identity_places = [[key.expression for key in self.keys].index(each) for each in identity]
        self.identity_labels = [self.labels[place] for place in self.identity_places]
        self.rows = rows.order_by()
        self.rows.query.standard_ordering = True
        for label, key in zip(self.labels, self.keys, strict=True):
            self.rows.query.add_annotation(Raw(key.expression), label, select=False)
            # In the first release of Django 5.2, values() selects it all the same.
            (self.rows.query.selected or {}).pop(label, None)
        self._is_sqlite = connections[self.alias].vendor == "sqlite"

    @staticmethod
    def _direction(rows: Rows, key: Key) -> str:
        is_usual = key.nulls_last == querysets.default_nulls_last(rows, key.descending)
        return " desc" * key.descending + ("" if is_usual else " nulls last" if key.nulls_last else " nulls first")

    def with_labels(self, rows: Rows, labels: Sequence[str]) -> Rows:
        """The rows with these keys selected after their own columns."""
        rows = rows.all()
        for label in labels:
            rows.query.add_annotation(F(label), label)
        return rows

    def select(self, rows: Rows) -> Rows:
        """Only the keys of the rows, once for each row."""
        keys = self.with_labels(rows.prefetch_related(None), self.labels).values_list(*self.labels)
        keys.query.select_for_update = False
        return keys.distinct() if keys.query.group_by is None and querysets.may_repeat_rows(keys.query) else keys

    def ordered(self, rows: Rows, *, reverse: bool = False) -> Rows:
        terms = []
        for label, key in zip(self.labels, self.keys, strict=True):
            # Where a database has no NULLS LAST, Django's stand-in keeps it from using an index.
            is_usual = key.nulls_last == querysets.default_nulls_last(rows, key.descending)
            nulls = {} if is_usual else {"nulls_last" if key.nulls_last != reverse else "nulls_first": True}
            terms.append(OrderBy(F(label), descending=key.descending != reverse, **nulls))
        return rows.order_by(*terms)

    def stored(self, values: Sequence[object]) -> StoredKey:
        if self._is_sqlite:  # It stores times as text, which the driver has parsed.
            values = [str(value) if isinstance(value, date | time) else value for value in values]
        return stored_key(values)

    def identity(self, key: StoredKey) -> Identity:
        return tuple(key[place] for place in self.identity_places)

    def keys_among(self, rows: Rows, identities: Sequence[Identity]) -> Iterator[StoredKey]:
        """The present keys of those of the identities that are in `rows`."""
        for batch in batches(identities, len(self.identity_labels)):
            yield from map(self.stored, self.select(rows.filter(among(self.identity_labels, batch))))

    def last_key(self, rows: Rows) -> StoredKey | None:
        return next(map(self.stored, self.ordered(self.select(rows), reverse=True)[:1]), None)

    def between(self, after: StoredKey | None, through: StoredKey | None) -> Q:
        """The condition for the rows after one key, if there is one, up to and including another."""
        if through is None:
            return NOTHING
        condition = self.compare(through, after=False)
        return condition if after is None else condition & self.compare(after, after=True)

    def compare(self, values: StoredKey, *, after: bool) -> Q:
        """The condition for the rows after the one with these values, or else for those up to and including it.

        If there are fewer values than keys, only the first keys are compared.
        """
        *leading, last = range(len(values))
        # a > 1 OR (a = 1 AND b > 2), built from the last key to the first.
        condition = self._beyond(last, values[last], later=after, or_equal=not after)
        for place in reversed(leading):
            is_equal = equals(self.labels[place], values[place])
            condition = self._beyond(place, values[place], later=after) | (is_equal & condition)
        # A bound on the first key changes no result, but it lets the database use an index.
        return self._beyond(0, values[0], later=after, or_equal=True) & condition if leading else condition

    def _beyond(self, place: int, value: StoredValue, *, later: bool, or_equal: bool = False) -> Q:
        key, label = self.keys[place], self.labels[place]
        is_null, nulls_are_beyond = equals(label, None), key.nulls_last == later
        if value is None:
            others = NOTHING if nulls_are_beyond else Q((f"{label}__isnull", False))
            return others | is_null if or_equal else others
        lookup = ("gt" if later != key.descending else "lt") + "e" * or_equal
        condition = Q((f"{label}__{lookup}", value))
        return condition | is_null if nulls_are_beyond and self._may_be_null(key.expression) else condition

    def _may_be_null(self, expression: Any) -> bool:
        return (
            not isinstance(expression, Col) or expression.target.null or expression.alias != self.rows.query.base_table
        )

    def check(self) -> None:
        """Refuse a text that the database sorts differently from how it compares it."""
        connection = connections[self.alias]
        texts = [place for place, key in enumerate(self.keys) if querysets.may_be_long_text(key.expression)]
        if connection.vendor != "mysql" or not texts:
            return
        with connection.cursor() as cursor:
            # The setting counts bytes, and a character has up to four.
            cursor.execute("SELECT @@max_sort_length DIV 4 - 1")
            (longest,) = cursor.fetchone()
        for place in texts:
            if self.select(self.rows.filter(GreaterThan(Length(self.labels[place]), longest)))[:1]:
                raise InputError(
                    f"The key {self.names[place]} has values of more than {longest} characters, which MySQL sorts by "
                    "their start alone, so paging would lose rows. Order by another field, or raise max_sort_length."
                )

    def share_ends(self, rows: Rows, parts: int) -> list[StoredKey]:
        """Cut the rows into `parts` shares, and return the last key of each but the final one.

        Rows that are equal in the queryset's own order stay in one share.
        """
        ends: list[StoredKey] = []
        rest = keys = self.ordered(self.select(rows))
        while parts > 1 and (found := list(rest[(place := max(rest.count() // parts - 1, 0)) : place + 1])):
            end = self.stored(found[0])[: self.named or None]
            rest, parts = keys.filter(self.compare(end, after=True)), parts - 1
            if rest[:1]:
                ends.append(end)
        return ends
