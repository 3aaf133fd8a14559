"""Finds the rows that a step has put where its own reader, or that of another partition, would come across them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from django.db import DEFAULT_DB_ALIAS, router
from django.db.models import Q

from batch_celery.django.queries import Rows, batches, primary_of
from batch_celery.django.reading import querysets
from batch_celery.django.reading.keyset import Identity, Keyset
from batch_celery.django.reading.own_writes import OwnWrites
from batch_celery.errors import InputError
from batch_celery.items.sql.reading.stored import StoredKey
from batch_celery.model.caching import cached_property

_REMEDY = 'Give the step\'s queryset order_by("pk"), or order by fields that the job leaves alone.'


class MovedRows:
    """`rows` are those of all partitions, unless the user's own filter picks each partition's rows.

    In that case `others` gives the keysets of a few other partitions.
    """

    def __init__(
        self,
        keyset: Keyset,
        rows: Rows,
        step_alias: str | None,
        others: Callable[[], list[Keyset]] | None,
        *,
        is_bounded: bool,
    ) -> None:
        self._keyset, self._rows, self._others = keyset, rows, others
        self._is_bounded = is_bounded and others is None
        """Rows with generated ids come after the last id that any partition reads."""
        written = router.db_for_write(rows.model, **rows._hints)
        self._primary = primary_of(keyset.chosen_alias or written)
        by_key = [querysets.shared_columns(rows.query, key.expression) for key in keyset.keys]
        self._shared_places = [place for place, columns in enumerate(by_key) if columns]
        order = [key for place, key in enumerate(keyset.keys) if place not in keyset.identity_places]
        own = [each.target for key in order for each in querysets.own_columns(rows.query, key.expression)]
        shared = [each.target for columns in by_key for each in columns]
        self.writes = OwnWrites(rows.model, self._primary, shared, [] if keyset.is_grouped else own, self._note_keys)
        self._before_update: dict[Identity, StoredKey] = {}
        """The rows whose order fields the open chunk has assigned, with the keys that they had."""
        self.aliases = {keyset.alias, self._primary, written, step_alias or DEFAULT_DB_ALIAS}

    def inserted(self, ahead: Q) -> set[Identity]:
        """The rows that the step has inserted since the last call, and that would be read."""
        keyset, found = self._keyset, set()
        keys, model = self.writes.take_inserted(), self._rows.model
        if self.writes.has_unknown_inserts and not self._is_bounded:
            raise InputError(
                f"The job inserted {model.__name__} rows whose primary keys it did not show, so its reader could take "
                "them for input. Insert them with create(), bulk_create() or ModelWriter, then restart."
            )
        rows = self._rows.filter(ahead)
        if self._others is not None and not keyset.is_grouped:
            keyset, rows = self._table, self._table.rows
        for batch in batches(keys, len(model._meta.pk_fields)):
            found |= _identities(keyset, keyset.select(rows.using(self._primary).filter(pk__in=batch)))
        if found and keyset.is_grouped:
            raise InputError(
                f"The job inserted {model.__name__} rows into groups that it has yet to read. Give the queryset a "
                "filter that leaves out the new rows, then restart."
            )
        return found

    def moved(self, delivered: Mapping[Identity, StoredKey], ahead: Q) -> set[Identity]:
        """Those of the chunk's rows that would be read again. `delivered` has the keys with which they were read."""
        keyset, found = self._keyset, set()
        if self.writes.has_set_primary_key:
            raise InputError(
                f"The job changed the primary key of {self._rows.model.__name__}, by which it reads, so a row could "
                "be read twice. Write the new values to another field, and move them over in a later step."
            )
        self._check_outside(delivered)
        # A replica does not show the chunk's changes yet.
        for alias in {self._primary, *self.writes.updated_aliases}:
            if self.writes.has_set_shared:
                self._check_shared(alias, delivered)
            if len(keyset.keys) > len(keyset.identity_places):
                found |= self.among(self._rows.using(alias).filter(ahead), delivered)
            if self._others is not None and alias in self.writes.updated_aliases and self._own_terms:
                found |= delivered.keys() - self.among(self._with_only(self._own_terms, alias), delivered)
        return found

    def among(self, rows: Rows, identities: Iterable[Identity]) -> set[Identity]:
        return set(map(self._keyset.identity, self._keyset.keys_among(rows, list(identities))))

    def _note_keys(self, updated: Rows) -> None:
        keyset, rows = self._keyset, self._with_only([], updated.db)
        for key in map(keyset.stored, keyset.select(rows.filter(pk__in=updated.values("pk")))):
            self._before_update.setdefault(keyset.identity(key), key)

    def _check_outside(self, delivered: Mapping[Identity, StoredKey]) -> None:
        """Only the chunk's own rows may move. Of any other, we cannot tell whether it has been read."""
        keyset, before, self._before_update = self._keyset, self._before_update, {}
        outside = [row for row in before if row not in delivered]
        for key in keyset.keys_among(self._rows.using(self._primary), outside):
            for name, old, new in zip(keyset.names, before[keyset.identity(key)], key, strict=True):
                if old != new:
                    raise InputError(
                        f"The job changed {name} from {old!s} to {new!s} in a row that is not in the open chunk, so "
                        f"that row could be left out or read twice. {_REMEDY}"
                    )

    def _check_shared(self, alias: str, delivered: Mapping[Identity, StoredKey]) -> None:
        """Changing a related row moves every row that refers to it, including those that are not in the chunk."""
        keyset = self._keyset
        for key in keyset.keys_among(self._with_only([], alias), list(delivered)):
            before = delivered.get(keyset.identity(key), key)
            for place in self._shared_places:
                if key[place] != before[place]:
                    raise InputError(
                        f"The job changed {keyset.names[place]} from {before[place]!s} to {key[place]!s}. Other rows "
                        f"are ordered by that value too, and could be left out or read twice. {_REMEDY}"
                    )

    def _with_only(self, terms: list[Any], alias: str) -> Rows:
        rows = self._keyset.rows.using(alias)
        rows.query.where.children = list(terms)
        return rows

    @cached_property
    def _own_terms(self) -> list[Any]:
        """The conditions that differ between partitions. One that they share cannot move a row to another."""
        others = [other.rows.query.where.children for other in self._others()] if self._others else []
        return [term for term in self._keyset.rows.query.where.children if not all(term in each for each in others)]

    @cached_property
    def _table(self) -> Keyset:
        return Keyset(self._rows.model._base_manager.using(self._primary).order_by())


def _identities(keyset: Keyset, keys: Rows) -> set[Identity]:
    return {keyset.identity(keyset.stored(key)) for key in keys}
