"""Finds the changes to a chunk's model instances that their rows lack. `UnsavedRule` says when those fail the step."""

from collections.abc import Callable, Container, Iterable, Sequence
from decimal import Decimal
from typing import Any

from django.core.exceptions import ValidationError
from django.db import router

from batch_celery.django.queries import batches
from batch_celery.django.writing.as_read import Tracker, as_read, changed_fields
from batch_celery.django.writing.instances import instances_in, reachable
from batch_celery.django.writing.values import comparable, is_expression, same
from batch_celery.model.for_each import ForEach
from batch_celery.model.steps import Chunk
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.orm.unsaved_rule import unsaved_by_writer


def watch_items(tracker: Tracker, alias: str | None, *, checks_writes: bool) -> None:
    """`alias` is that of the step's database. A `ForEach` has checks of its own."""
    step = tracker.claim.step
    if alias is None or tracker.check_filtered or not isinstance(step, Chunk) or isinstance(step, ForEach):
        return
    if step.processor is not None or not step.writes_built_in:
        items = UnsavedItems(tracker.claim, alias)
        tracker.keeps_values, tracker.check_filtered = True, items.end_chunk
        if checks_writes:
            tracker.claim.objects.rule.write_checks.append(items.check_write)


class UnsavedItems:
    """Follows the items of one claim."""

    def __init__(self, claim: ClaimedUnit, alias: str) -> None:
        self._rule, self._alias = claim.objects.rule, alias
        self._filtered: list[object] = []
        claim.processor_wrappers.append(self._watching)

    def check_write(self, items: Sequence[object], copied: Sequence[object]) -> None:
        if field := self._find(items, {id(each) for item in copied for each in instances_in(item)}):
            raise unsaved_by_writer(field, "write with ModelWriter, or call save() on the instance")

    def end_chunk(self) -> None:
        """Filtered items are checked last, since another item's write may save what they lead to."""
        filtered, self._filtered = self._filtered, []
        if self._rule.pending is None and (field := self._find(filtered)):
            self._rule.note_filtered(field)

    def _watching(self, processor: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def process(item: object) -> object:
            if (result := processor(item)) is None:
                self._filtered.append(item)
            return result

        return process

    def _find(self, items: Iterable[object], copied: Container[int] = ()) -> str | None:
        """Compare with the rows, since update() and bulk_update() leave an instance looking changed."""
        changed: dict[tuple[Any, tuple[Any, ...]], list[Any]] = {}
        for instance in reachable(each for item in items for each in instances_in(item))[0]:
            model, is_loaded = type(instance), not instance._state.adding and instance.pk is not None
            fields: tuple[Any, ...] = (
                tuple(changed_fields(instance)) if is_loaded and id(instance) not in copied else ()
            )
            # An instance of another database can only be copied.
            if fields and router.db_for_write(model, instance=instance) == self._alias:
                changed.setdefault((model, fields), []).append(instance)
        for (model, fields), instances in changed.items():
            rows = model._base_manager.using(self._alias).order_by()
            for batch in batches(instances, len(model._meta.pk_fields)):
                found = rows.filter(pk__in=[each.pk for each in batch])
                stored = {row[0]: row[1:] for row in found.values_list("pk", *(each.attname for each in fields))}
                for instance in batch:
                    for field, value in zip(fields, stored.get(instance.pk, ()), strict=False):
                        if _is_lost(instance, field, value, rows):
                            return f"{model.__name__}.{field.name}"
        return None


def _is_lost(instance: Any, field: Any, stored: Any, rows: Any) -> bool:
    """Whether the row still holds what was read, although saving the instance would change it."""
    record, value = as_read(instance), vars(instance)[field.attname]
    assert record is not None
    now = comparable(field, stored)
    if not same(record.values.get(field.attname, now), now):
        return False
    if is_expression(value):
        value = rows.filter(pk=instance.pk).values_list(value, flat=True).first()
    try:
        value = field.to_python(value)
    except ValidationError:
        return True
    if isinstance(value, Decimal) and isinstance(stored, Decimal) and value.is_finite() and stored.is_finite():
        return bool(abs(value - stored) * 2 > Decimal(1).scaleb(-field.decimal_places))
    return not same(now, comparable(field, value))
