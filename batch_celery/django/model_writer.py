"""Writes model instances and plain rows through Django's ORM, in the chunk's transaction."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa
from django.db import models, transaction

from batch_celery.django.queries import forget_queries, step_alias
from batch_celery.django.writing import checks
from batch_celery.django.writing.as_read import Tracker, changed_fields, tracked
from batch_celery.django.writing.checks import Change
from batch_celery.django.writing.fields import find_field
from batch_celery.django.writing.instances import Sources, instances_in, name_of, reachable
from batch_celery.django.writing.rows import Row, RowWriter, unique_key
from batch_celery.django.writing.saving import Saver, grouped, has_save_code
from batch_celery.django.writing.unsaved import as_changed_row, changed_instance, watch_calls
from batch_celery.django.writing.unsaved_items import watch_items
from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.mappings import as_mappings, as_rows
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.writing.generated_ids import GeneratedIds
from batch_celery.items.values import Formats
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Writer, resolve
from batch_celery.runtime.chunk.calls.records import ChangedRow
from batch_celery.runtime.context import claim_of
from batch_celery.runtime.orm.conflicts import Conflict


class ModelWriter(Writer[Any]):
    """Inserts new instances and plain rows, and saves the changed fields of loaded instances.

    `upsert` and `update` are True to find each new item's row by its primary key, or name another unique key. `update`
    inserts nothing. `fields` limits what they set. A model's own save() and signals run, unless `bulk` is True.
    """

    def __init__(
        self,
        model: type[models.Model],
        *,
        upsert: bool | str | Sequence[str] = False,
        update: bool | str | Sequence[str] = False,
        fields: Sequence[str] | None = None,
        bulk: bool = False,
        date_format: Late[str | None] = None,
        decimal: Late[str | None] = None,
    ) -> None:
        if not (isinstance(model, type) and issubclass(model, models.Model)) or model._meta.abstract:
            raise DefinitionError(f"ModelWriter needs a model class that has a table, not a {type(model).__name__}.")
        if upsert and update:
            raise DefinitionError("Give ModelWriter upsert= or update=, not both. An upsert also updates.")
        if fields is not None and not (upsert or update):
            raise DefinitionError(
                "ModelWriter's fields= goes with upsert= or update=. It finds the changes to loaded instances itself."
            )
        self.model, self.upsert, self.update, self.bulk = model, upsert, update, bulk
        self.fields = [fields] if isinstance(fields, str) else fields
        self.date_format, self.decimal = date_format, decimal
        self._tracker: Tracker | None = None

    @property
    def calls_user_code(self) -> bool:  # type: ignore[override]
        return not self.bulk and has_save_code(self.model)

    @property
    def sql_only(self) -> bool:  # type: ignore[override]
        return not self.calls_user_code

    def upsert_keys(self, ctx: StepContext) -> list[list[str]]:
        return [[field.attname for field in key]] if (key := self._key()) else []

    def key_collations(self, ctx: StepContext) -> list[tuple[str, str]]:
        found = []
        for field in self._key():
            table = sa.Table(field.model._meta.db_table, sa.MetaData(), sa.Column(field.column, sa.String))
            with ctx.read_connection() as connection:
                loose = table_dialect(connection).loose_collations(connection, table)
            found += [(field.attname, loose[field.column])] if field.column in loose else []
        return found

    def _key(self) -> list[Any]:
        if not (key := self.upsert or self.update):
            return []
        return unique_key(self.model, () if key is True else [key] if isinstance(key, str) else key)

    def open(self, ctx: StepContext, checkpoint: object) -> None:
        if (alias := step_alias(ctx)) is None:
            raise StepError(
                f"Step {ctx.step_name!r} commits in a database that is not in DATABASES, so ModelWriter's rows could "
                f'be written twice. Give the step the alias of {self.model.__name__}\'s, as in database="default".'
            )
        claim = claim_of(ctx)
        self._alias, self._is_item_by_item = alias, claim.checkpoint.item_by_item
        self._tracking = ExitStack()
        tracker = self._tracking.enter_context(tracked(claim))
        tracker.add_writer()
        watch_calls(tracker)
        watch_items(tracker, alias, checks_writes=False)
        claim.objects.rule.is_refused = True
        claim.as_changed_row = as_changed_row
        self._tracker, self._sources = tracker, Sources()
        claim.processor_wrappers.append(self._sources.watching)
        formats = Formats(resolve(self.date_format, ctx), resolve(self.decimal, ctx))
        self._saver = Saver(ctx, alias, tracker, formats, bulk=self.bulk)
        self._generated = GeneratedIds.of_step(ctx, checkpoint) if self.upsert else GeneratedIds(None)
        fields = None if self.fields is None else [find_field(self.model, name) for name in self.fields]
        self._has_key = bool(key := self._key())
        self._rows = RowWriter(self.model, alias, self._saver, self._generated, key, fields, inserts=not self.update)

    def checkpoint(self) -> dict[str, object] | None:
        self._saver.before.clear()  # This runs before each write, and `rewind` undoes only that one.
        return self._generated.checkpoint()

    def rewind(self, checkpoint: object) -> None:
        self._saver.undo()
        self._generated.rewind(checkpoint)

    def flush(self) -> None:
        assert self._tracker is not None
        self._sources.end_chunk()
        self._tracker.end_chunk()
        forget_queries([self._alias])

    def close(self) -> None:
        if self._tracker is not None:
            self._tracking.close()

    def write(self, items: Sequence[Any]) -> None:
        assert self._tracker is not None
        items = as_rows(items)
        parts = list(map(self._parts, items))
        changes = self._changes(items, parts)
        new = list({id(each): each for part in parts for each in part if _is_new(each)}.values())
        rows = self._rows.from_mappings(as_mappings([each for part in parts for each in part if _is_row(each)]))
        with transaction.atomic(self._alias):
            checks.lock_and_compare(changes, self._tracker, self._alias)
            levels = _Levels(new)
            waiting = grouped(changes, lambda change: levels.of(change.instance))
            by_level = grouped(new, levels.of)
            # Updates come first, since one may free a unique value. But a row follows the new rows that it refers to.
            for level in sorted({0, *waiting, *by_level}):
                self._saver.update(waiting.get(level, []))
                self._insert(by_level.get(level, []), rows if level == 0 else [])

    def _insert(self, instances: list[Any], rows: list[Row]) -> None:
        if rows:
            self._rows.write(rows)
        for model, group in grouped(instances, type).items():
            if self._has_key and issubclass(model, self.model):
                self._rows.write(list(map(self._rows.from_instance, group)))
            else:
                self._saver.insert(group)

    def _parts(self, item: Any) -> list[Any]:
        """The instances and rows of an item."""
        if isinstance(item, ChangedRow):
            item = changed_instance(item, self._alias)
        if isinstance(item, models.Model):
            if not (_is_new(item) or isinstance(item, self.model._meta.concrete_model or self.model)):
                raise StepError(
                    f"ModelWriter({self.model.__name__}) was given {name_of(item)}. To copy it, have the processor "
                    f"return a new {self.model.__name__}. To update it, use ModelWriter({type(item).__name__})."
                )
        elif type(item) in (list, tuple):
            return [each for part in item for each in ([part] if isinstance(part, models.Model) else self._parts(part))]
        return [item]

    def _changes(self, items: Sequence[object], parts: list[list[Any]]) -> list[Change]:
        """The changes to the loaded instances in the items, in their sources, and in all that those lead to."""
        assert self._tracker is not None
        seen: dict[int, Any] = {}
        changes, shared = [], []
        for item, part in zip(items, parts, strict=True):
            own = instances_in(part)
            found, met = reachable([*own, *self._sources.of(item)], seen)
            shared += met
            for instance in found:
                if _is_new(instance):
                    continue
                fields = _with_new_parents(instance, changed_fields(instance))
                if fields or any(instance is each for each in part):
                    checks.check_origin(instance, self._tracker, self._alias)
                if fields:
                    checks.check_primary_key(change := Change(instance, fields))
                    changes.append(change)
        self._check_apart(changes, shared)
        return changes

    def _check_apart(self, changes: list[Change], shared: list[Any]) -> None:
        """If items change one row, each must see what the last one saved, and a skip must leave out just one's part."""
        common = set(map(id, reachable(shared)[0]))
        for instance in (change.instance for change in changes if id(change.instance) in common):
            raise Conflict(f"several of its items lead to {name_of(instance)}, which was changed", item_by_item=True)
        if overlap := checks.find_overlap(changes):
            if self._is_item_by_item:
                raise StepError(f"{overlap}, so one change would be lost. Change only one of them, or use F().")
            raise Conflict(overlap, item_by_item=True)


class _Levels:
    """An instance's level is higher than those of the write's new instances that it refers to."""

    def __init__(self, new: list[Any]) -> None:
        self._new = set(map(id, new))
        self._levels: dict[int, int] = {}

    def of(self, instance: Any) -> int:
        if not (self._new and instance._state.fields_cache):
            return 0
        if id(instance) not in self._levels:
            self._levels[id(instance)] = 0  # For a cycle, which Django then refuses.
            parents = (parent for _, parent in _parents(instance) if id(parent) in self._new)
            self._levels[id(instance)] = max((self.of(parent) + 1 for parent in parents), default=0)
        return self._levels[id(instance)]


def _parents(instance: Any) -> list[tuple[Any, Any]]:
    cached = instance._state.fields_cache
    fields = instance._meta.concrete_fields if cached else ()
    return [(field, cached[field.name]) for field in fields if field.is_relation and cached.get(field.name) is not None]


def _with_new_parents(instance: Any, fields: list[Any]) -> list[Any]:
    """Assigning a new instance to an empty foreign key leaves its column None for now, so it seems unchanged."""
    unset = (field for field, _ in _parents(instance) if vars(instance).get(field.attname, 0) is None)
    return fields + [field for field in unset if field not in fields]


def _is_new(part: Any) -> bool:
    return isinstance(part, models.Model) and (part._state.adding or part.pk is None)


def _is_row(part: object) -> bool:
    return not isinstance(part, models.Model)
