"""Finds the changes that the calls of a `ForEach` make to model instances, and carries them to `ModelWriter`."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Model

from batch_celery.django.writing.as_read import Tracker, changed_fields, note_unknown, tracked
from batch_celery.django.writing.checks import check_database
from batch_celery.django.writing.instances import instances_in, reachable
from batch_celery.model.context import StepContext
from batch_celery.model.for_each import ForEach
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.chunk.calls.records import ChangedRow, class_name, class_named
from batch_celery.runtime.claim import UnsavedChange
from batch_celery.runtime.context import claim_of


@contextmanager
def watching_calls(ctx: StepContext) -> Iterator[None]:
    with tracked(claim_of(ctx), guards_saves=False) as tracker:
        watch_calls(tracker)
        yield


def watch_calls(tracker: Tracker) -> None:
    if isinstance(tracker.claim.step, ForEach):
        tracker.keeps_values = True
        tracker.claim.change_finders.add(_unsaved_changes)


def as_changed_row(item: Any) -> ChangedRow | None:
    if not isinstance(item, Model) or item._state.adding or item.pk is None:
        return None
    values = {field.attname: vars(item)[field.attname] for field in changed_fields(item)}
    key = list(item.pk) if isinstance(item.pk, tuple) else [item.pk]
    return ChangedRow(class_name(type(item)), key, values, item._state.db)


def changed_instance(row: ChangedRow, alias: str) -> Any:
    model, key = class_named(row.model), tuple(row.key) if len(row.key) > 1 else row.key[0]
    check_database(model(pk=key), row.database, alias)
    if (instance := model._base_manager.using(alias).filter(pk=key).first()) is None:
        raise model.DoesNotExist(f"{model.__name__} {key} was deleted after it was read.")
    for name, value in row.values.items():
        setattr(instance, name, value)
    return instance


def _unsaved_changes(item: object) -> list[UnsavedChange]:
    found = []
    for instance in reachable(instances_in(item))[0]:
        note_unknown(instance)
        if instance._state.adding:
            continue
        name, parents = type(instance).__name__, instance._state.fields_cache.copy()
        # Assigning a new instance to an empty foreign key leaves its column as it was.
        unsaved = [
            field
            for field in instance._meta.concrete_fields
            if (parent := parents.get(field.name)) is not None and parent._state.adding
        ]
        for field in {*changed_fields(instance), *unsaved}:
            is_plain = not (field.primary_key or field in instance._meta.pk_fields or field in unsaved)
            found.append(
                UnsavedChange(f"{name}.{field.name}", f"ModelWriter({name})", id(instance) if is_plain else None)
            )
    return found
