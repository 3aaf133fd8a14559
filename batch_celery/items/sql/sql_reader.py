"""Reads the rows of a SELECT in pages, by key."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from typing import Any, cast

import sqlalchemy as sa

from batch_celery.errors import DefinitionError
from batch_celery.items.reading import BulkReader, PartitionContext, Plan, numbered_partitions
from batch_celery.items.row_count import RowCount
from batch_celery.items.sql.aliases import Condition, Expression, Select
from batch_celery.items.sql.dialects import TableDialect, table_dialect
from batch_celery.items.sql.partitioners import column_ranges, in_range, share_ends
from batch_celery.items.sql.reading.changed_keys import ChangedKeys
from batch_celery.items.sql.reading.keyset import Keyset
from batch_celery.items.sql.reading.moved_rows import ROWS_PER_QUERY, MovedRows
from batch_celery.items.sql.reading.other_partitions import OtherPartitions
from batch_celery.items.sql.reading.pages import Pages
from batch_celery.items.sql.reading.partition_fields import disjoint_fields, loose_collations, range_column
from batch_celery.items.sql.reading.self_copies import check_not_self_copy
from batch_celery.items.sql.reading.source import ReadsDatabase, Source, SourceOption, check_option
from batch_celery.items.sql.reading.stored import KeyShare, Position, StoredKey, stored_key
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Origin, resolve
from batch_celery.model.keys import CheckingWrites, Peeking, Querying, Rereading, back_at
from batch_celery.model.params import Params


class SqlReader(ReadsDatabase, CheckingWrites, Querying, Rereading, Peeking[Any], BulkReader[Any]):
    """Reads a select, or `fn(ctx)` giving one: objects if it selects one ORM class, and otherwise dicts.

    Each page begins after the last row's key, so the job may change or delete the rows that it reads. A change that
    would make it read a row twice fails the chunk. The key is `key` or the ORDER BY, and then the primary key.

    `database` is a URL, an alias of Django's or `fn(ctx)` giving one. It is only read. By default the reader reads
    the database that the step writes to.
    """

    def __init__(
        self, select: Late[sa.SelectBase], *, key: Any = (), page_size: int = 5000, database: SourceOption = None
    ) -> None:
        if page_size < 1:
            raise DefinitionError(f"SqlReader's page_size must be at least 1, not {page_size}.")
        check_option(database)
        self.select = select
        self.database = database
        self.key = list(key) if isinstance(key, list | tuple) else [key]
        self.page_size = page_size
        self._leading: Sequence[str] = ()

    def sort_by(self, ctx: StepContext, fields: Sequence[str]) -> bool:
        keyset = self._keyset_for(ctx)
        self._leading = fields if all(keyset.column_named(name) is not None for name in fields) else ()
        return bool(self._leading)

    def ranges_of(self, ctx: StepContext, name: str, parts: int) -> Plan | None:
        keyset = self._keyset_for(ctx)
        column = keyset.column_named(name)
        # A partition finds its column again by its name, which only a table's column is sure to have.
        if not (isinstance(column, sa.Column) and isinstance(column.table, sa.Table)):
            return None
        with self._source_of(keyset, ctx).connect() as connection:
            is_comparable = table_dialect(connection).sorts_as_it_compares(column.type)
            return column_ranges(connection, keyset.statement, column, parts) if is_comparable else None

    def partitions(self, ctx: StepContext, grid_size: int) -> dict[str, dict[str, Any]]:
        keyset = self._keyset_for(ctx)
        source = self._source_of(keyset, ctx)
        with source.connect() as connection:
            keyset.find_timestamps(connection)
            keyset.check(connection)
            ends = share_ends(connection, keyset, grid_size)
            last = _last_key(connection, keyset)
        starts = [Position(keyset.names, after, through) for after, through in pairwise([None, *ends, last])]
        return numbered_partitions([KeyShare(start, last).dump() | source.dump() for start in starts])

    def partition_keys(self, ctx: StepContext, partition: Mapping[str, Any]) -> list[list[str]]:
        return disjoint_fields(self._keyset_of(ctx, partition), partition)

    def key_collations(self, ctx: StepContext, partition: Mapping[str, Any]) -> dict[str, str]:
        statement = self._keyset_of(ctx, partition).statement
        with Source(self.database, _as_partition(ctx, partition)).connect() as connection:
            return loose_collations(connection, statement)

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        self._ctx = ctx
        given = PartitionContext(ctx, ctx.partition, ctx.partition_name)
        self._keyset = keyset = self._keyset_for(cast(StepContext, given))
        self._share = share = KeyShare.find(ctx.partition)
        column = range_column(keyset, ctx.partition) if share is None else None
        # Partitions may each read all of a database of their own.
        self._source = source = self._source_of(keyset, cast(StepContext, given))
        with source.connect() as connection:
            keyset.find_timestamps(connection, *([] if column is None else [column]))
        # The step's writes cannot move a row of another database.
        self._moved = MovedRows(replace(keyset, identity=[]) if source.is_other else keyset, column)
        whole = replace(keyset)
        # The user's own function must pick the partition's rows if the reader cannot.
        user_picks_rows = ctx.partition_name is not None and share is None and column is None
        if column is not None:
            keyset.statement = keyset.statement.where(in_range(column, ctx))
        elif user_picks_rows and not given.partition_was_read:
            raise DefinitionError(
                f"Every partition of step {ctx.step_name!r} would read all of the rows. Partition by a column of the "
                "select's own tables, or give SqlReader a function of ctx that filters by ctx.partition."
            )
        start = self._starting_position(checkpoint)
        self._after, self._through = start.after, start.through
        self._pages = Pages(source, keyset, self._moved.labels, self._through, self.page_size)
        self._count = RowCount(checkpoint, self._pages.count, self.page_size)
        self._delivered = self._new_list()
        """For each item since the last checkpoint, the values that `MovedRows` watches and then its key."""
        may_move = user_picks_rows and not source.is_other
        self._others = OtherPartitions(ctx, keyset, partial(self._keyset_of, ctx)) if may_move else None
        unread = None if user_picks_rows else partial(self._rows_left, whole, column)
        self._changed = ChangedKeys(keyset, self._after, unread)

    def _source_of(self, keyset: Keyset, ctx: StepContext) -> Source:
        source = Source(self.database, ctx)
        if not source.is_other:
            check_not_self_copy(keyset.statement, names_database=self.database is not None)
        return source

    def _starting_position(self, checkpoint: Any) -> Position:
        keyset = self._keyset
        if checkpoint is not None:
            start = Position.load(checkpoint)
        elif self._share is not None:
            start = self._share.start
        else:
            # Rows added later are left for the next run, so a job that adds to its own source still ends.
            with self._source.connect() as connection:
                keyset.check(connection)
                return Position(keyset.names, None, _last_key(connection, keyset))
        self._source.check_same(self._ctx.partition if checkpoint is None else checkpoint)
        start.check_key(keyset.names, self._ctx.step_name)
        return start

    def before_statement(self, connection: sa.Connection, statement: str) -> None:
        if not self._source.is_other:
            self._changed.before_statement(connection, statement)
        if self._others is not None:
            self._others.before_statement(statement)

    def peek(self) -> list[Any]:
        self._check_keys()
        return self._pages.peek(self._after)

    def read_into(self, items: list[Any], limit: int) -> None:
        self._check_keys()
        self._count.count_ahead(self._after)
        while limit and (tracked := self._pages.take(items, self._after, limit)):
            self._delivered += tracked
            self._move_past(tracked, self._pages.rows_left)
            limit -= len(tracked)

    def _new_list(self) -> Any:
        """An empty list for `_delivered`."""
        return []

    def _move_past(self, tracked: Sequence[Sequence[object]], rows_left: int | None) -> None:
        self._after = stored_key(self._key_of(tracked[-1]))
        self._changed.note_read(len(tracked), self._after)
        self._count.note_read(len(tracked), rows_left)

    def read_again(self, indexes: Sequence[int]) -> list[object]:
        keyset, items = self._keyset, list[object]()
        for start in range(0, 0 if self._source.is_other else len(indexes), ROWS_PER_QUERY):
            rows = [tuple(self._identity_of(index).values()) for index in indexes[start : start + ROWS_PER_QUERY]]
            statement = keyset.statement.where(*keyset.among(list(self._identity_of(0)), rows))
            pages = Pages(self._source, replace(keyset, statement=statement), (), self._through, ROWS_PER_QUERY)
            after = None
            while tracked := pages.take(items, after, ROWS_PER_QUERY):
                after = stored_key(tracked[-1])
        return items

    def progress(self) -> float | None:
        return self._count.share()

    def set_aside(self) -> AbstractContextManager[None]:
        delivered, self._delivered = self._delivered, self._new_list()
        self._pages.end_chunk(len(delivered))
        changed, count = self._changed.set_aside(), copy.copy(self._count)
        return back_at(self, _delivered=delivered, _after=self._after, _changed=changed, _count=count)

    def checkpoint(self) -> dict[str, object]:
        # This runs after the chunk's writes and before its commit. If a check fails, the writes are rolled back.
        if self._moved.labels and self._delivered and not self.may_repeat:
            seen = [tuple(each[: len(self._moved.labels)]) for each in self._delivered]
            with self._ctx.read_connection() as connection:
                self._moved.check(connection, seen, self._unread(table_dialect(connection)))
        self._check_keys()
        self._changed.end_chunk()
        if self._others is not None:
            self._others.check(list(map(self._key_of, self._delivered)))
        self._pages.end_chunk(len(self._delivered))
        self._delivered = self._new_list()
        position = Position(self._keyset.names, self._after, self._through)
        return position.dump() | self._source.dump() | self._count.dump()

    def locate(self, index: int) -> Origin:
        return self._origin_of(self._delivered[index])

    def _origin_of(self, tracked: Sequence[object]) -> Origin:
        values = zip(self._keyset.keys, self._key_of(tracked), strict=True)
        return Origin(", ".join(f"{key.column}={self._shown(key.column, value)}" for key, value in values))

    def key_of(self, index: int) -> object:
        return [self._shown(column, value) for column, value in self._identity_of(index).items()]

    def _identity_of(self, index: int) -> dict[Expression, object]:
        keyset = self._keyset
        found = dict(zip((key.column for key in keyset.keys), self._key_of(self._delivered[index]), strict=True))
        # Columns that only give the order may change, and the row is still the same one.
        return {column: found[column] for column in keyset.identity or found}

    def _check_keys(self) -> None:
        if self._changed.is_due:
            with self._ctx.read_connection() as connection:
                self._changed.check(connection)

    def _rows_left(self, whole: Keyset, column: Expression | None, dialect: TableDialect, after: StoredKey) -> Select:
        """Selects the rows of all partitions, except those that this reader has passed."""
        rows = whole.select(*whole.labels())
        if column is not None:
            return rows.where(~(in_range(column, self._ctx) & whole.between(dialect, None, after)))
        start, last = (None, None) if self._share is None else (self._share.start.after, self._share.last)
        assert self._through is not None
        return rows.where(whole.between(dialect, None, last or self._through), ~whole.between(dialect, start, after))

    def _keyset_of(self, ctx: StepContext, partition: Mapping[str, object], name: str | None = None) -> Keyset:
        """The keyset that the partition with these values would have."""
        return self._keyset_for(_as_partition(ctx, partition, name))

    def _keyset_for(self, ctx: StepContext) -> Keyset:
        return Keyset.of(resolve(self.select, ctx), self.key).led_by(self._leading)

    def _shown(self, column: Expression, value: Any) -> object:
        in_seconds = value is not None and column in self._keyset.timestamps
        return datetime.fromtimestamp(float(value), UTC) if in_seconds else value

    def _unread(self, dialect: TableDialect) -> Condition:
        """The condition for the rows that this reader, or that of another partition, may still read."""
        if self._share is not None and self._share.last is not None:
            return self._keyset.between(dialect, None, self._share.last)
        assert self._through is not None
        return self._keyset.between(dialect, self._after, self._through)

    def _key_of(self, tracked: Sequence[object]) -> Sequence[object]:
        return tracked[-len(self._keyset.keys) :]


def _as_partition(ctx: StepContext, partition: Mapping[str, object], name: str | None = None) -> StepContext:
    return cast(StepContext, PartitionContext(ctx, Params(dict(partition)), name))


def _last_key(connection: sa.Connection, keyset: Keyset) -> StoredKey | None:
    row = connection.execute(keyset.select(*keyset.labels()).order_by(*keyset.order(reverse=True)).limit(1)).first()
    return None if row is None else stored_key(row)
