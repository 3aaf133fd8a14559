"""Inserts and updates model instances: in bulk, or with save() where the model has code that depends on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

import sqlalchemy as sa
from django import db
from django.db import models
from django.db.models import signals

from batch_celery.django.queries import is_same_database
from batch_celery.django.writing.as_read import Tracker, changed_fields
from batch_celery.django.writing.checks import Change
from batch_celery.django.writing.fields import Converter
from batch_celery.django.writing.statements import small_parts, update_rows
from batch_celery.django.writing.values import is_expression, row_of
from batch_celery.errors import StepError
from batch_celery.items.sql.writing.sequences import Sequences
from batch_celery.items.values import Formats
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import is_ours

T = TypeVar("T")
K = TypeVar("K")


def has_save_code(model: Any) -> bool:
    """Whether save() would run code of the user's."""
    is_overridden = any(getattr(model, name) is not getattr(models.Model, name) for name in ("save", "save_base"))
    senders: list[Any] = [signals.pre_save, signals.post_save]
    receivers = (each for signal in senders for kind in signal._live_receivers(model) for each in kind)
    return is_overridden or not all(map(is_ours, receivers))


def grouped(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return groups


def rounds(values: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    """The first value with each key, then the second with each, and so on."""
    counts: Counter[Hashable] = Counter()

    def count(value: T) -> int:
        counts[each := key(value)] += 1
        return counts[each]

    return grouped(values, count).values()


def auto_column(model: Any) -> sa.Column[int] | None:
    """The model's generated id as a column, for the code that `TableWriter` has for such ids."""
    if not isinstance(field := model._meta.pk, models.AutoField):
        return None
    *schema, table = model._meta.db_table.strip('"').split('"."')
    column: sa.Column[int] = sa.Column(field.column, sa.BigInteger, primary_key=True)
    sa.Table(table, sa.MetaData(), column, schema=schema[0] if schema else None)
    return column


class Saver:
    """With `bulk`, it passes over the models' save() and signals."""

    def __init__(self, ctx: StepContext, alias: str, tracker: Tracker, formats: Formats, *, bulk: bool) -> None:
        self._ctx, self._alias, self._tracker, self._formats, self._bulk = ctx, alias, tracker, formats, bulk
        self._converters: dict[Any, Converter] = {}
        self._sequences: dict[Any, Sequences] = {}
        self._checked: set[Any] = set()
        self.before: list[tuple[Any, dict[str, object], dict[str, object]]] = []
        """Each instance that this write has changed, with its earlier attributes and those of its `_state`."""

    def calls_save(self, model: Any) -> bool:
        return not self._bulk and has_save_code(model)

    def undo(self, since: int = 0) -> None:
        """Put the instances back, because their SQL was rolled back. Otherwise they would seem saved."""
        while len(self.before) > since:
            instance, fields, state = self.before.pop()
            for attributes, earlier in ((vars(instance), fields), (vars(instance._state), state)):
                attributes.clear()
                attributes.update(earlier)

    def converter(self, field: Any, *, is_key: bool = False) -> Converter:
        if (field, field.model) not in self._converters:
            self._converters[field, field.model] = Converter(
                field, self._ctx, self._alias, self._formats, is_key=is_key
            )
        return self._converters[field, field.model]

    def insert(self, instances: Sequence[Any], *, are_converted: bool = False) -> None:
        """Insert new instances of one model."""
        model = type(instances[0])
        self._prepare(model, instances)
        meta, calls_save = model._meta.concrete_model._meta, self.calls_save(model)
        fields = [each for each in meta.concrete_fields if not each.generated]
        if not (calls_save or are_converted):
            self._convert(instances, fields)
        # Those with ids come first, so that none of their ids is generated for the others.
        for has_no_id, group in sorted(grouped(instances, lambda each: each.pk is None).items()):
            if calls_save or meta.parents or meta.order_with_respect_to:  # bulk_create() cannot fill these in.
                for instance in group:
                    (model.save if calls_save else models.Model.save)(instance, using=self._alias, force_insert=True)
            else:
                for part in small_parts(group, fields):
                    models.QuerySet(model, using=self._alias).bulk_create(part, batch_size=2000)
            if not has_no_id:
                self._advance_sequence(meta.model, [each.pk for each in group])
        for instance in instances:
            self._tracker.note_stored(instance, None, is_saved=True)

    def update(self, changes: Sequence[Change]) -> None:
        """Save changes to rows that are locked."""
        for part in rounds(changes, lambda change: row_of(change.instance)):
            for model, group in grouped(part, lambda change: type(change.instance)).items():
                self._prepare(model, [change.instance for change in group])
                if self.calls_save(model):
                    for change in group:
                        self._save(change)
                else:
                    self._update_together(model, group)

    def _update_together(self, model: Any, changes: Sequence[Change]) -> None:
        filled = _fields_with_pre_save(model)
        by_fields: dict[tuple[Any, ...], list[Any]] = {}
        for instance, fields in changes:
            if instance._state.fields_cache:
                instance._prepare_related_fields_for_save(operation_name="ModelWriter", fields=fields)
            for field in filled:
                if field.attname in vars(instance) or getattr(field, "auto_now", False):
                    setattr(instance, field.attname, field.pre_save(instance, False))
            by_fields.setdefault(tuple(changed_fields(instance) if filled else fields), []).append(instance)
        for same_fields, instances in by_fields.items():
            self._convert(instances, same_fields)
            for of_table in grouped(same_fields, lambda field: field.model._meta.concrete_model).values():
                update_rows(self._alias, of_table, instances)
            for instance in instances:
                self._note_updated(instance, same_fields)

    def _save(self, change: Change) -> None:
        """With update_fields, the fields that save() derives would be lost. So all are saved, from the locked row."""
        instance = change.instance
        fields = [each for each in instance._meta.concrete_fields if not each.generated]
        stored = instance._meta.base_manager.using(self._alias).get(pk=instance.pk)
        for field in fields:
            if field not in change.fields:
                setattr(instance, field.attname, getattr(stored, field.attname))
        # The changed fields have been compared with the locked row, so none of the fields is stale.
        self._tracker.stale_saves.note_stored(instance, None, is_saved=True)
        instance.save(using=self._alias)
        self._note_updated(instance, fields)

    def _note_updated(self, instance: Any, fields: Sequence[Any]) -> None:
        names = [each.attname for each in fields]
        self._tracker.note_stored(instance, names, is_saved=True)
        for name in names:
            if is_expression(vars(instance).get(name)):
                del vars(instance)[name]  # The field is now deferred, and its next use loads the result.
        if self._tracker.copies is not None:
            for other in self._tracker.copies.get(row_of(instance), ()):
                if other is not instance:
                    self._pass_on(instance, other, fields)

    def _pass_on(self, saved: Any, other: Any, fields: Sequence[Any]) -> None:
        """Make another instance of the row load the saved fields again. Its item may be yet to come."""
        own = changed_fields(other)
        if stale := [each for each in fields if each not in own and each.attname in vars(other)]:
            self.remember(other)
            for field in stale:
                if field not in saved._meta.pk_fields and not field.primary_key:
                    del vars(other)[field.attname]
                    other._state.fields_cache.pop(field.name, None)
            record = other._state.batch_as_read
            kept = {name: value for name, value in record.values.items() if name in vars(other)}
            other._state.batch_as_read = record._replace(values=kept)

    def _convert(self, instances: Sequence[Any], fields: Iterable[Any]) -> None:
        for field in fields:
            values = [getattr(each, field.attname) for each in instances]
            converted = self.converter(field).convert(values, from_text=False)
            for instance, old, new in zip(instances, values, converted, strict=True):
                if new is not old:
                    setattr(instance, field.attname, new)

    def _prepare(self, model: Any, instances: Iterable[Any]) -> None:
        if model not in self._checked:
            routed = db.router.db_for_write(model)
            if routed != db.DEFAULT_DB_ALIAS and not is_same_database(routed, self._alias):
                raise StepError(
                    f"{model.__name__} belongs in the database {routed!r}, but step {self._ctx.step_name!r} commits "
                    f"in {self._alias!r}. Give the step database={routed!r}."
                )
            self._checked.add(model)
        for instance in instances:
            self.remember(instance)

    def remember(self, instance: Any) -> None:
        state = vars(instance._state).copy()
        if "fields_cache" in state:
            state["fields_cache"] = state["fields_cache"].copy()
        self.before.append((instance, vars(instance).copy(), state))

    def _advance_sequence(self, model: Any, ids: list[Any]) -> None:
        for each in (model, *model._meta.all_parents):
            if (column := auto_column(each)) is not None:
                if each not in self._sequences:
                    self._sequences[each] = Sequences(self._ctx.connection, column.table)
                for found in self._sequences[each].columns:
                    self._sequences[each].advance(self._ctx.connection, {found: ids})


@cache
def _fields_with_pre_save(model: Any) -> list[Any]:
    """The fields that set or store something when their row is saved, such as those with auto_now."""
    plain = (models.Field.pre_save, models.DateField.pre_save, models.DateTimeField.pre_save, models.TimeField.pre_save)
    fields = model._meta.concrete_fields
    return [each for each in fields if getattr(each, "auto_now", False) or type(each).pre_save not in plain]
