"""Reads the rows of a QuerySet in pages, by key."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import pairwise
from typing import Any, cast

from django.db import models
from django.db.models import Q

from batch_celery.django.model_writer import ModelWriter
from batch_celery.django.queries import Rows, forget_queries, step_alias
from batch_celery.django.reading import fields as by_fields
from batch_celery.django.reading.keyset import NOTHING, Identity, Keyset
from batch_celery.django.reading.last_ids import last_id_of, up_to
from batch_celery.django.reading.moved_rows import MovedRows
from batch_celery.django.reading.pages import Pages
from batch_celery.django.reading.passed_rows import PassedRows
from batch_celery.django.reading.querysets import as_queryset, field_name
from batch_celery.django.writing.as_read import tracked
from batch_celery.django.writing.unsaved import watch_calls
from batch_celery.django.writing.unsaved_items import watch_items
from batch_celery.engine.partitions import other_values
from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.reading import BulkReader, PartitionContext, Plan, numbered_partitions
from batch_celery.items.row_count import RowCount
from batch_celery.items.sql.reading.stored import KeyShare, Position, StoredKey
from batch_celery.model import codec
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Origin, resolve
from batch_celery.model.keys import CheckingWrites, Peeking, Querying, Rereading, back_at
from batch_celery.model.params import Params
from batch_celery.runtime.context import claim_of

_COMPARED_PARTITIONS = 3


class QuerySetReader(CheckingWrites, Querying, Rereading, Peeking[Any], BulkReader[Any]):
    """Reads a QuerySet, a manager, a model, or `fn(ctx)` giving one. Its items are those that the QuerySet gives.

    Each row is read once, even if the job changes it, deletes it or inserts others. Rows come in the order of
    `order_by()`, or else by primary key. `Meta.ordering` is not used.
    """

    loads_on_demand = True

    def __init__(
        self,
        queryset: Late[models.QuerySet[Any, Any] | models.Manager[Any] | type[models.Model]],
        *,
        page_size: int = 5000,
    ) -> None:
        if page_size < 1:
            raise DefinitionError(f"QuerySetReader's page_size must be at least 1, not {page_size}.")
        self.queryset = queryset
        self.page_size = page_size
        self._moved: MovedRows | None = None
        self._tracking: ExitStack | None = None
        self._leading: Sequence[str] = ()

    def sort_by(self, ctx: StepContext, fields: Sequence[str]) -> bool:
        rows = self._rows_of(ctx)
        self._leading = fields if all(by_fields.column_for(rows, name) for name in fields) else ()
        return bool(self._leading)

    def ranges_of(self, ctx: StepContext, name: str, parts: int) -> Plan | None:
        rows = self._rows_of(ctx)
        # Selecting one column of grouped rows would group them otherwise.
        if (
            (column := by_fields.column_for(rows, name)) is None
            or rows.query.group_by is not None
            or rows.query.distinct
        ):
            return None
        found = by_fields.ranges(rows, column, parts)
        return None if found is None else numbered_partitions([{by_fields.RANGE: each} for each in found])

    def partitions(self, ctx: StepContext, grid_size: int) -> dict[str, dict[str, Any]]:
        keyset = self._keyset_of(ctx)
        keyset.check()
        last_id = last_id_of(keyset)
        rows = up_to(keyset, last_id)
        ends, last = keyset.share_ends(rows, grid_size), keyset.last_key(rows)
        starts = [Position(keyset.names, after, through) for after, through in pairwise([None, *ends, last])]
        return numbered_partitions([KeyShare(start, last).dump() | {"last_id": last_id} for start in starts])

    def partition_keys(self, ctx: StepContext, partition: Mapping[str, Any]) -> list[list[str]]:
        if by_fields.RANGE in partition:
            return [[partition[by_fields.RANGE][0]]]
        if KeyShare.find(partition) is None:
            return []
        keyset = self._keyset_of(_as_partition(ctx, partition, None))
        groups = [keyset.keys[: keyset.named], [keyset.keys[place] for place in keyset.identity_places]]
        fields = [[field_name(keyset.rows, key.expression) for key in group] for group in groups if group]
        return [group for group in fields if all(group)]

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        self._ctx, self._step_alias = ctx, step_alias(ctx)
        self._tracking = ExitStack()
        self._tracker = self._tracking.enter_context(tracked(claim_of(ctx)))
        watch_calls(self._tracker)
        if not isinstance(getattr(claim_of(ctx).step, "writer", None), ModelWriter):  # That one saves every change.
            watch_items(self._tracker, self._step_alias, checks_writes=True)
        given = PartitionContext(ctx, ctx.partition, ctx.partition_name)
        self._keyset = keyset = self._keyset_of(cast(StepContext, given), ctx.partition)
        self._share = KeyShare.find(ctx.partition)
        user_picks_rows = ctx.partition_name is not None and self._share is None
        if user_picks_rows and not (given.partition_was_read or by_fields.RANGE in ctx.partition):
            raise DefinitionError(
                f"Every partition of step {ctx.step_name!r} would read all of the rows. Leave the partitioner out, or "
                "give QuerySetReader a function of ctx that filters by ctx.partition."
            )
        stored: Mapping[str, Any] = checkpoint or (ctx.partition if self._share else self._first_checkpoint())
        start = Position.load(stored, "QuerySetReader")
        start.check_key(keyset.names, ctx.step_name)
        self._after, self._through, self._last_id = start.after, start.through, stored.get("last_id")
        self._rows = rows = up_to(keyset, self._last_id)
        self._pages = Pages(keyset, rows, self._through, self.page_size)
        self._count = RowCount(checkpoint, self._pages.count, self.page_size)
        self._passed = PassedRows(ctx, f"{keyset.chosen_alias or ''}:{rows.model._meta.db_table}", stored)
        self._delivered: dict[Identity, StoredKey] = {}
        others = self._other_keysets if user_picks_rows else None
        self._moved = MovedRows(keyset, rows, self._step_alias, others, is_bounded=self._last_id is not None)
        self._moved.writes.watch(self._moved.aliases)

    def _first_checkpoint(self) -> dict[str, object]:
        """Rows added later are left for the next run, so a job that adds to its own source still ends."""
        keyset = self._keyset
        keyset.check()
        last_id = last_id_of(keyset)
        return Position(keyset.names, None, keyset.last_key(up_to(keyset, last_id))).dump() | {"last_id": last_id}

    def before_statement(self, connection: object, statement: str) -> None:
        if self._moved is not None and self._step_alias is not None:
            self._moved.writes.note(self._step_alias, statement)
            if not statement.startswith("SELECT"):
                self._pages.forget_ahead()

    def peek(self) -> list[Any]:
        pages = self._pages
        while pages.keys or not pages.is_last:
            if not pages.keys:
                self._fetch()
                continue
            row = self._keyset.identity(pages.keys[0])
            if row not in self._passed.all and row not in self._delivered and (found := pages.peek()):
                return found
            self._after = pages.keys.pop(0)
            self._count.note_read(1, len(pages.keys) if pages.is_last else None)
        return []

    def read_into(self, items: list[Any], limit: int) -> None:
        pages, passed = self._pages, self._passed.all
        self._count.count_ahead(self._after)
        while limit and (pages.keys or not pages.is_last):
            if not pages.keys:
                self._fetch()
                continue
            keys = pages.keys[:limit]
            found = ((self._keyset.identity(key), key) for key in keys)
            wanted = {row: key for row, key in found if row not in passed and row not in self._delivered}
            loaded = pages.load(list(wanted))
            for row in filter(loaded.__contains__, wanted):
                items.append(loaded[row])
                self._delivered[row] = wanted[row]
                limit -= 1
            del pages.keys[: len(keys)]
            self._after = keys[-1]
            self._count.note_read(len(keys), len(pages.keys) if pages.is_last else None)

    def read_again(self, indexes: Sequence[int]) -> list[object]:
        if self._keyset.is_grouped:
            return []
        self._pages.forget_ahead()
        rows = list(self._delivered)
        return list(self._pages.load([rows[index] for index in indexes]).values())

    def _fetch(self) -> None:
        assert self._moved is not None
        self._note_passed(self._moved.inserted(self._ahead()))
        self._pages.fetch(self._after)
        if self._ctx.partition_name is not None:
            try:
                self._passed.add_other_partitions()
            except BaseException:
                self._pages.keys, self._pages.is_last = [], False  # The step may retry the read.
                raise

    def set_aside(self) -> AbstractContextManager[None]:
        delivered, self._delivered = self._delivered, {}
        return back_at(self, _delivered=delivered, _after=self._after, _count=copy.copy(self._count))

    def checkpoint(self) -> dict[str, object]:
        # This runs after the chunk's writes and before its commit. If a check fails, the writes are rolled back.
        assert self._moved is not None
        self._note_passed(self._moved.inserted(self._ahead()))
        if self._delivered:
            self._note_passed(self._moved.moved(self._delivered, self._ahead()))
        self._delivered = {}
        self._pages.forget_ahead()
        self._moved.writes.end_chunk()
        self._tracker.end_chunk()
        forget_queries(self._moved.aliases)
        position = Position(self._keyset.names, self._after, self._through).dump()
        return position | {"last_id": self._last_id} | self._count.dump() | self._passed.dump()

    def _note_passed(self, rows: set[Identity]) -> None:
        claim = claim_of(self._ctx)
        # Another partition would see the row before the repository has the checkpoint that says to pass over it.
        if rows and self._ctx.partition_name is not None and claim.transaction.database is not claim.reads.main:
            raise InputError(
                f"Step {self._ctx.step_name!r} moved or inserted a row where one of its partitions would read it, "
                "and has a database= of its own, so they cannot tell each other in time. Give the queryset a filter "
                'that leaves out such rows, or order_by("pk"). Or run the step without partitions.'
            )
        self._passed.add(rows)

    def locate(self, index: int) -> Origin:
        row = list(self._delivered)[index]
        names = (self._keyset.names[place].removesuffix(" desc") for place in self._keyset.identity_places)
        return Origin(", ".join(f"{name}={value!s}" for name, value in zip(names, row, strict=True)))

    def key_of(self, index: int) -> object:
        return list(self._delivered)[index]

    def progress(self) -> float | None:
        return self._count.share()

    def close(self) -> None:
        if self._tracking is not None:
            self._tracking.close()
        if self._moved is not None:
            self._moved.writes.close()

    def _unread(self) -> Q:
        return self._keyset.between(self._after, self._through)

    def _ahead(self) -> Q:
        """The condition for the rows that this reader, or that of another share, may still read."""
        if self._share is None:
            return self._unread()
        start = self._share.start.after
        earlier = NOTHING if start is None else self._keyset.between(None, start)
        return earlier | self._keyset.between(self._after, self._share.last)

    def _keyset_of(self, ctx: StepContext, partition: Mapping[str, Any] | None = None) -> Keyset:
        rows = by_fields.led_by(self._rows_of(ctx), self._leading)
        bounds = (partition or {}).get(by_fields.RANGE)
        return Keyset(rows if bounds is None else by_fields.within(rows, *bounds))

    def _rows_of(self, ctx: StepContext) -> Rows:
        # A related manager can be called, but is no function of ctx.
        given: Any = self.queryset
        return as_queryset(given if isinstance(given, models.Manager) else resolve(given, ctx))

    def _other_keysets(self) -> list[Keyset]:
        claim = claim_of(self._ctx)
        with claim.reads.read() as connection:
            plan = other_values(connection, claim.unit, _COMPARED_PARTITIONS)
        others = {name: codec.loads(values) for name, values in plan.items()}
        return [self._keyset_of(_as_partition(self._ctx, values, name), values) for name, values in others.items()]


def _as_partition(ctx: StepContext, values: Mapping[str, Any], name: str | None) -> StepContext:
    return cast(StepContext, PartitionContext(ctx, Params(dict(values)), name))
