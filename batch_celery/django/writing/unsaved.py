"""Tells a `ForEach` which changes its calls have made to model instances without saving them."""

from batch_celery.django.writing.as_read import Tracker, changed_fields, note_unknown
from batch_celery.django.writing.instances import instances_in, reachable
from batch_celery.model.for_each import ForEach
from batch_celery.runtime.claim import UnsavedChange


def watch_calls(tracker: Tracker) -> None:
    if isinstance(tracker.claim.step, ForEach):
        tracker.keeps_values = True
        tracker.claim.change_finders.add(_unsaved_changes)


def _unsaved_changes(item: object) -> list[UnsavedChange]:
    found = []
    for instance in reachable(instances_in(item))[0]:
        note_unknown(instance)
        name, fields = type(instance).__name__, () if instance._state.adding else changed_fields(instance)
        found += [UnsavedChange(f"{name}.{field.name}", f"ModelWriter({name}, update=True)") for field in fields]
    return found
