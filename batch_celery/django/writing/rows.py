"""Writes rows that name their values, such as dicts: as new instances, or into the instances that have their key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from django import db
from django.db import models, transaction

from batch_celery.django.queries import among, batches
from batch_celery.django.writing.as_read import changed_fields
from batch_celery.django.writing.checks import Change, check_primary_key
from batch_celery.django.writing.fields import find_field
from batch_celery.django.writing.locks import fetch_locked, locking
from batch_celery.django.writing.saving import Saver, auto_column, grouped, rounds
from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.sql.writing.generated_ids import GeneratedIds


class Row:
    """`values` are by attname. `instance` is the item, if that was a new instance."""

    __slots__ = ("instance", "values")

    def __init__(self, values: dict[str, Any], instance: Any = None) -> None:
        self.values, self.instance = values, instance


class _Unmatched(Exception):
    """The database found a row by a key that differs in Python, as when its collation ignores case."""


def unique_key(model: Any, names: Sequence[str]) -> list[Any]:
    """The fields of the unique key with these names. Without names, those of the primary key."""
    meta = model._meta
    if not names or list(names) == ["pk"]:
        return list(meta.pk_fields)
    key = [find_field(model, name) for name in names]
    unique = [list(meta.pk_fields), *([each] for each in meta.concrete_fields if each.unique)]
    for each in (meta.concrete_model, *meta.all_parents):
        sets = [*each._meta.unique_together, *(constraint.fields for constraint in each._meta.total_unique_constraints)]
        unique += [list(map(meta.get_field, fields)) for fields in sets]
    if set(key) not in map(set, unique):
        have = "; ".join(dict.fromkeys(", ".join(field.name for field in each) for each in unique))
        raise DefinitionError(
            f"{model.__name__} has no unique constraint on {', '.join(names)}, so that key could find several rows. "
            f"Those it has: {have}. Add one, or name one of those."
        )
    return key


class RowWriter:
    """Without a `key`, every row is new. `fields` are those that an update may set, or None for all that a row has."""

    def __init__(
        self,
        model: Any,
        alias: str,
        saver: Saver,
        generated: GeneratedIds,
        key: list[Any],
        fields: list[Any] | None,
        *,
        inserts: bool,
    ) -> None:
        self._model, self._alias, self._saver, self._generated = model, alias, saver, generated
        self._key, self._fields, self._inserts = key, fields, inserts
        self._key_names = [each.attname for each in key]
        self._id = auto_column(model) if inserts and key == [model._meta.pk] else None
        for field in key:
            saver.converter(field, is_key=True)

    def from_mappings(self, records: Sequence[Mapping[str, Any]]) -> list[Row]:
        rows = [Row({}) for _ in records]
        for keys, places in grouped(range(len(records)), lambda place: tuple(records[place])).items():
            for key, field in self._match(keys).items():
                values = [records[place][key] for place in places]
                if field.is_relation:
                    values = [self._id_of(field, each) if isinstance(each, models.Model) else each for each in values]
                converted = self._saver.converter(field).convert(values, from_text=True)
                for place, value in zip(places, converted, strict=True):
                    if value is not None or not field.primary_key:  # An empty primary key asks for a generated one.
                        rows[place].values[field.attname] = value
        return rows

    def from_instance(self, instance: Any) -> Row:
        if self._fields is None:
            raise StepError(
                f"A new {self._model.__name__} has a value in every field, so updating a row from it would reset the "
                "fields that you left out. Name those to update with ModelWriter(fields=[...]), or give it dicts."
            )
        instance._prepare_related_fields_for_save(operation_name="ModelWriter")
        values = {}
        for field in (*self._key, *self._fields):
            value = getattr(instance, field.attname)
            (values[field.attname],) = self._saver.converter(field).convert([value], from_text=False)
        return Row(values, instance)

    def write(self, rows: Sequence[Row]) -> None:
        if not self._key:
            self._insert(rows)
        elif self._saver.calls_save(self._model):
            for row in rows:
                self._merge([row])
        else:
            # A row without a key is like no other.
            for part in rounds(rows, lambda row: self._key_of(row) or id(row)):
                self._merge_or_halve(part)

    def _merge_or_halve(self, rows: Sequence[Row]) -> None:
        """Only the database knows which keys are equal, and another session may insert one at any time.

        A query for a single row leaves all of that to the database.
        """
        mark, ids = len(self._saver.before), self._generated.checkpoint()
        try:
            with transaction.atomic(self._alias):
                self._merge(rows)
        except (db.IntegrityError, self._model.DoesNotExist, _Unmatched):
            self._saver.undo(mark)
            self._generated.rewind(ids)
            if len(rows) == 1:
                self._merge(rows)
            else:
                self._merge_or_halve(rows[: len(rows) // 2])
                self._merge_or_halve(rows[len(rows) // 2 :])

    def _merge(self, rows: Sequence[Row]) -> None:
        keys = list(map(self._key_of, rows))
        found = self._find([key for key in keys if key is not None])
        new, changes = [], []
        for row, key in zip(rows, keys, strict=True):
            if key in found:
                changes.append(self._apply(row, found[key]))
            elif self._inserts:
                new.append(row)
            else:
                where = ", ".join(f"{name}={row.values.get(name)!r}" for name in self._key_names)
                raise self._model.DoesNotExist(f"There is no {self._model.__name__} with {where} to update.")
        self._saver.update([change for change in changes if change.fields])
        if new:
            instances = self._insert(new)
            if self._id is not None:
                generated = [each.pk for each, row in zip(instances, new, strict=True) if self._key_of(row) is None]
                self._generated.add(self._id, [[each, each] for each in generated if each is not None])

    def _find(self, keys: list[tuple[Any, ...]]) -> dict[object, Any]:
        if self._id is not None:
            try:
                self._generated.check(self._id, [key[0] for key in keys])
            except sa.exc.IntegrityError as error:
                raise db.IntegrityError(str(error.orig)) from None
        rows = locking(self._model, self._alias)
        parts = (rows.filter(among(self._key_names, batch)) for batch in batches(keys, len(self._key)))
        instances = [each for part in parts for each in fetch_locked(part)]
        if len(keys) == 1:
            return dict(zip(keys, instances, strict=False))
        found: dict[object, Any] = {tuple(getattr(each, name) for name in self._key_names): each for each in instances}
        if not found.keys() <= set(keys):
            raise _Unmatched
        return found

    def _apply(self, row: Row, instance: Any) -> Change:
        names = row.values if self._fields is None else [each.attname for each in self._fields]
        for name in names:
            if name in row.values and name not in self._key_names:
                setattr(instance, name, row.values[name])
        if row.instance is not None:  # Other new instances may refer to it.
            self._saver.remember(row.instance)
            row.instance.pk = instance.pk
        check_primary_key(change := Change(instance, changed_fields(instance)))
        return change

    def _insert(self, rows: Sequence[Row]) -> list[Any]:
        instances = [self._model(**row.values) if row.instance is None else row.instance for row in rows]
        self._saver.insert(instances, are_converted=all(row.instance is None for row in rows))
        return instances

    def _key_of(self, row: Row) -> tuple[Any, ...] | None:
        """None if the key is empty. Such a row equals no other, as in SQL."""
        key = tuple(map(row.values.get, self._key_names))
        return None if None in key else key

    def _match(self, keys: Sequence[str]) -> dict[str, Any]:
        model = self._model.__name__
        matched: dict[Any, str] = {}
        for key in keys:
            field = find_field(self._model, key)
            if matched.setdefault(field, key) != key:
                raise StepError(f"The keys {matched[field]!r} and {key!r} both name {model}.{field.name}. Drop one.")
            option = next((each for each in ("auto_now", "auto_now_add") if getattr(field, each, False)), None)
            if option and (self._inserts or option == "auto_now"):
                raise StepError(
                    f"{model}.{field.name} has {option}, so Django would replace the item's {key!r} with the present "
                    "time. Drop the key in the processor, or give the field default=timezone.now instead."
                )
        for field in self._key:
            if field not in matched and not (self._inserts and field is self._model._meta.pk):
                raise StepError(f"An item lacks {field.name!r}, by which ModelWriter finds its {model}.")
        return {key: field for field, key in matched.items()}

    def _id_of(self, field: Any, instance: Any) -> object:
        if not isinstance(instance, field.related_model._meta.concrete_model) or instance._state.adding:
            raise ValueError(f"{self._model.__name__}.{field.name} needs a saved {field.related_model.__name__}.")
        return getattr(instance, field.target_field.attname)
