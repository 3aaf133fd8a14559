"""Notices a save() that would undo what the open chunk has saved through another instance of the same row.

A chunk loads the instances of all its items before it writes the first. So code that is right in a loop, such as a
signal receiver that adds to `invoice.customer.balance`, would keep only the last item's change. Partitions that add
to one row would lose each other's changes too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

from batch_celery.django.writing.locks import fetch_locked, locking
from batch_celery.django.writing.values import comparable, is_expression, row_of, same

_clock = count()


class _Seen(NamedTuple):
    """Is kept in the instance's `_state`. It is replaced and never changed, because copies of the instance share it."""

    values: Mapping[str, object]
    loaded_at: int
    stored_at: Mapping[str, int]
    """When each field was last saved or refreshed."""
    saved: frozenset[str] = frozenset()
    """The fields whose values were not read from the database, which may have rounded them."""


class StaleSaves:
    def __init__(self) -> None:
        self._saved: dict[object, dict[str, tuple[int, object]]] = {}
        """For each row and field: when the chunk last saved it, and its `comparable` value."""

    def end_chunk(self) -> None:
        self._saved.clear()

    def note_loaded(self, instance: Any) -> None:
        values = vars(instance).copy()
        del values["_state"]
        instance._state.batch_seen = _Seen(values, next(_clock), {})

    def note_stored(self, instance: Any, names: Iterable[str] | None, *, is_saved: bool) -> None:
        if (seen := _seen(instance)) is None:
            self.note_loaded(instance)
            instance._state.batch_seen = instance._state.batch_seen._replace(saved=frozenset(vars(instance)))
            return
        now, present = next(_clock), _present(instance, names)
        values = {field.attname: value for field, value in present.items()}
        stored_at = {**seen.stored_at, **dict.fromkeys(values, now)}
        unread = seen.saved.union(values) if is_saved else seen.saved.difference(values)
        instance._state.batch_seen = _Seen({**seen.values, **values}, seen.loaded_at, stored_at, unread)
        if is_saved:
            saved = self._saved.setdefault(row_of(instance), {})
            saved.update((field.attname, (now, comparable(field, value))) for field, value in present.items())

    def stale_field(self, instance: Any, names: Iterable[str] | None) -> str | None:
        """The name of a field whose saved value would be lost if these fields, or all, were saved."""
        if (seen := _seen(instance)) is None or not (saved := self._saved.get(row_of(instance))):
            return None
        for field, value in _present(instance, names).items():
            name = field.attname
            saved_at, theirs = saved.get(name, (-1, None))
            if saved_at <= seen.stored_at.get(name, seen.loaded_at) or is_expression(value):
                continue
            # The value to be saved would not do here. It equals the other's if both have added the same amount.
            if not same(theirs, comparable(field, seen.values.get(name, value))):
                return str(field.name)
        return None


def changed_number(instance: Any, names: Iterable[str] | None, alias: str) -> str | None:
    """Lock the row. Returns the name of a number among these fields that no longer has the value that was loaded.

    Other fields are not compared. Code often sets one with update() and then on its instance too.
    """
    if (seen := _seen(instance)) is None or instance.pk is None:
        return None
    fields = [
        field
        for field, value in _present(instance, names).items()
        if type(seen.values.get(field.attname)) in (int, float, Decimal)
        and not (field.primary_key or field.is_relation or field.attname in seen.saved or is_expression(value))
    ]
    if fields and instance.pk == seen.values.get(instance._meta.pk.attname, instance.pk):
        rows = locking(type(instance), alias).filter(pk=instance.pk).values_list(*(each.attname for each in fields))
        for row in fetch_locked(rows):
            for field, stored in zip(fields, row, strict=True):
                if not same(stored, seen.values[field.attname]):
                    return str(field.name)
    return None


def _seen(instance: Any) -> _Seen | None:
    return getattr(instance._state, "batch_seen", None)


def _present(instance: Any, names: Iterable[str] | None) -> dict[Any, object]:
    """The values of these fields, or of all. Those with auto_now are left out, since each save sets them anew."""
    values, wanted = vars(instance), None if names is None else set(names)
    return {
        field: values[field.attname]
        for field in instance._meta.concrete_fields
        if field.attname in values
        and (wanted is None or field.attname in wanted or field.name in wanted)
        and not (field.generated or getattr(field, "auto_now", False))
    }
