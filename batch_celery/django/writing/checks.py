"""Makes sure that saving loaded instances overwrites no change that the step has not seen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from django import db

from batch_celery.django.queries import batches, is_same_database, primary_of
from batch_celery.django.writing.as_read import Tracker, as_read
from batch_celery.django.writing.instances import name_of
from batch_celery.django.writing.locks import fetch_locked, locking
from batch_celery.django.writing.values import comparable, is_expression, row_of, same
from batch_celery.errors import StepError
from batch_celery.runtime.orm.conflicts import Conflict


class Change(NamedTuple):
    instance: Any
    fields: list[Any]


def check_origin(instance: Any, tracker: Tracker, alias: str) -> None:
    """Refuse a loaded instance whose changes are not known, or whose row is in another database."""
    record, origin = as_read(instance), instance._state.db
    if record is None or record.tracker != tracker.name:
        raise StepError(
            f"{name_of(instance)} was not loaded by this run of the step, so ModelWriter cannot tell what has "
            "changed. Read it with QuerySetReader or load it in the processor, and keep it in no cache. In place of "
            "a related manager such as customer.orders, read Order.objects.filter(customer=customer)."
        )
    check_database(instance, origin, alias)


def check_database(instance: Any, origin: Any, alias: str) -> None:
    if origin == alias:
        return
    homes = (primary_of(origin), db.router.db_for_write(type(instance), instance=instance))
    if not any(is_same_database(each, alias) for each in homes):
        raise StepError(
            f"{name_of(instance)} was read from the database {origin!r}, but the step writes to {alias!r}. To update "
            f"it there, give the step database={origin!r}. To copy it, read values() or make a new instance. If "
            f'{origin!r} is a replica, add "TEST": {{"MIRROR": "{alias}"}} to its entry in DATABASES.'
        )


def check_primary_key(change: Change) -> None:
    for field in change.fields:
        if field.primary_key or field in change.instance._meta.pk_fields:
            raise StepError(
                f"The primary key of {name_of(change.instance)} was changed, so it is unclear which row to write. "
                "For a copy, make a new instance."
            )


def find_overlap(changes: Iterable[Change]) -> str | None:
    """Describe a field that two instances of one row have changed, if the second would undo the first's change."""
    seen = set()
    for instance, fields in changes:
        for field in fields:
            place = (field.model._meta.concrete_model, instance.pk, field.attname)
            if place in seen and not is_expression(getattr(instance, field.attname)):
                return f"{name_of(instance)} was loaded twice, and its {field.name} was changed on both instances"
            seen.add(place)
    return None


def lock_and_compare(changes: Sequence[Change], tracker: Tracker, alias: str) -> None:
    """Raise `Conflict` if a changed field no longer has the value that was read."""
    by_model: dict[Any, list[Change]] = {}
    for change in changes:
        by_model.setdefault(row_of(change.instance)[0], []).append(change)
    for model in sorted(by_model, key=lambda each: each._meta.label):
        fields = list({field for change in by_model[model] for field in change.fields})
        rows = locking(model, alias).values_list("pk", *(each.attname for each in fields))
        ordered = sorted(by_model[model], key=lambda change: f"{change.instance.pk!s:>20}")
        for batch in batches(ordered, len(model._meta.pk_fields)):
            found = fetch_locked(rows.filter(pk__in=[change.instance.pk for change in batch]))
            stored = {row[0]: dict(zip(fields, row[1:], strict=True)) for row in found}
            for change in batch:
                _compare(change, stored.get(change.instance.pk), tracker)


def _compare(change: Change, stored: dict[Any, object] | None, tracker: Tracker) -> None:
    instance = change.instance
    if stored is None:
        raise instance.DoesNotExist(f"{name_of(instance)} was deleted after it was read.")
    record = as_read(instance)
    assert record is not None
    for field in change.fields:
        name = field.attname
        # An expression uses the row's present value, and a deferred field that was set depends on none.
        if name not in record.values or name in tracker.held(record) or is_expression(getattr(instance, name)):
            continue
        if not is_expression(read := record.values[name]) and not same(read, now := comparable(field, stored[field])):
            raise Conflict(f"{name_of(instance)} was read with {field.name} = {read!r:.80}, but now has {now!r:.80}")
