"""Reads the rows of a SELECT in pages, by key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.reading import BulkReader, numbered
from batch_celery.items.sql.changed_keys import ChangedKeys
from batch_celery.items.sql.collations import loose_collations
from batch_celery.items.sql.keyset import Keyset, stored_key
from batch_celery.items.sql.moved_rows import MovedRows
from batch_celery.items.sql.other_partitions import OtherPartitions
from batch_celery.items.sql.pages import Pages
from batch_celery.items.sql.partitioners import in_range, ranged_columns, share_ends
from batch_celery.items.sql.selects import field_name, source_columns
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Origin, resolve
from batch_celery.model.params import Params


class SqlReader(BulkReader[Any]):
    """Reads a select, or `fn(ctx)` giving one: objects if it selects one ORM class, and otherwise dicts.

    Each page begins after the last row's key, so the job may change or delete the rows that it reads. A change that
    would bring a row round again fails the chunk. The key is `key` or the ORDER BY, followed by the primary key.
    """

    def __init__(self, select: Late[sa.SelectBase], *, key: Any = (), page_size: int = 2000) -> None:
        if page_size < 1:
            raise DefinitionError(f"SqlReader's page_size must be at least 1, not {page_size}.")
        self.select = select
        self.key = list(key) if isinstance(key, list | tuple) else [key]
        self.page_size = page_size

    def partitions(self, ctx: StepContext, grid_size: int) -> dict[str, dict[str, Any]]:
        keyset = Keyset.of(resolve(self.select, ctx), self.key)
        with ctx.read_connection() as connection:
            keyset.find_timestamps(connection)
            keyset.check(connection)
            bounds = [None, *share_ends(connection, keyset, grid_size), _last_key(connection, keyset)]
        whole = {"key": keyset.names, "last": bounds[-1]}
        return numbered([{**whole, "after": after, "through": through} for after, through in pairwise(bounds)])

    def partition_keys(self, ctx: StepContext, partition: Mapping[str, Any]) -> list[list[str]]:
        keyset = self._keyset_of(ctx, partition)
        if _is_share(partition):
            # Plans of version 0.1.0 end their shares at whole keys, and so may cut through the named ones.
            size = min(len(partition[end] or keyset.keys) for end in ("after", "through"))
            groups = [[key.column for key in keyset.keys[:size]]]
        elif (column := _range_column(keyset, partition)) is not None:
            groups = [[column]]
        else:
            groups = [[column] for column in ranged_columns(keyset.statement)]
        if not groups:
            return []
        groups.append(keyset.identity)
        fields = [[field_name(keyset.statement, column) for column in group] for group in groups if group]
        return [list(group) for group in dict.fromkeys(map(tuple, fields)) if all(group)]

    def key_collations(self, ctx: StepContext, partition: Mapping[str, Any]) -> dict[str, str]:
        statement = self._keyset_of(ctx, partition).statement
        found: dict[str, str] = {}
        columns = source_columns(statement)
        with ctx.read_connection() as connection:
            for table in {each.table for each in columns if isinstance(each.table, sa.Table)}:
                loose = loose_collations(connection, table)
                found |= {field_name(statement, each): loose[each.name] for each in table.c if each.name in loose}
        return found

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        self._ctx = ctx
        watched: Any = _WatchedContext(ctx, ctx.partition, ctx.partition_name)
        self._keyset = keyset = Keyset.of(resolve(self.select, watched), self.key)
        saved, is_share = checkpoint, _is_share(ctx.partition)
        column = None if is_share else _range_column(keyset, ctx.partition)
        with ctx.read_connection() as connection:
            keyset.find_timestamps(connection, *([] if column is None else [column]))
        self._moved = MovedRows(keyset, column)
        whole = replace(keyset)
        if is_share:
            saved = checkpoint or ctx.partition
        elif column is not None:
            keyset.statement = keyset.statement.where(in_range(column, ctx))
        elif ctx.partition_name is not None and not watched.knows_partition:
            raise DefinitionError(
                f"Every partition of step {ctx.step_name!r} would read all of the rows. Partition by a column of the "
                "select's own tables, or give SqlReader a function of ctx that filters by ctx.partition."
            )
        if saved is None:
            # Rows added later are left for the next run, so a job that adds to its own source still ends.
            with ctx.read_connection() as connection:
                keyset.check(connection)
                saved = {"key": keyset.names, "after": None, "through": _last_key(connection, keyset)}
        elif saved["key"] != keyset.names:
            raise InputError(
                f"Step {ctx.step_name!r} began reading in the order {saved['key']}, but its key is now {keyset.names}. "
                "Restore the key and restart. Or undo what the job has written, and launch with --new, which "
                "repeats the whole job."
            )
        self._after, self._through = saved["after"], saved["through"]
        self._pages = Pages(ctx, keyset, self._moved.labels, self._through, self.page_size)
        self._delivered: list[Sequence[Any]] = []
        """For each item, what `MovedRows` watches and then its key."""
        is_own = ctx.partition_name is not None and not is_share and column is None
        self._others = OtherPartitions(ctx, keyset, partial(self._keyset_of, ctx)) if is_own else None
        self._changed = ChangedKeys(keyset, self._after, None if is_own else partial(self._rows_left, whole, column))

    def before_statement(self, connection: sa.Connection, statement: str) -> None:
        self._changed.before_statement(connection, statement)
        if self._others is not None:
            self._others.before_statement(statement)

    def read_into(self, items: list[Any], limit: int) -> None:
        self._check_keys()
        while limit and (marks := self._pages.take(items, self._after, limit)):
            self._delivered += marks
            self._after = stored_key(self._key_of(marks[-1]))
            self._changed.note_read(len(marks), self._after)
            limit -= len(marks)

    def checkpoint(self) -> dict[str, Any]:
        # This comes after the chunk's writes and before its commit, so a failure here leaves nothing doubled.
        if self._moved.labels and self._delivered:
            seen = [tuple(mark[: len(self._moved.labels)]) for mark in self._delivered]
            with self._ctx.read_connection() as connection:
                self._moved.check(connection, seen, self._unread(connection.dialect))
        self._check_keys()
        self._changed.end_chunk()
        if self._others is not None:
            self._others.check(list(map(self._key_of, self._delivered)))
        self._pages.end_chunk(len(self._delivered))
        self._delivered = []
        return {"key": self._keyset.names, "after": self._after, "through": self._through}

    def locate(self, index: int) -> Origin:
        values = zip(self._keyset.keys, self._key_of(self._delivered[index]), strict=True)
        return Origin(", ".join(f"{key.column}={self._shown(key.column, value)}" for key, value in values))

    def _check_keys(self) -> None:
        if self._changed.is_due:
            with self._ctx.read_connection() as connection:
                self._changed.check(connection)

    def _rows_left(self, whole: Keyset, column: Any, dialect: sa.Dialect, after: Any) -> Any:
        """Selects the rows of all partitions, but for those that this reader has passed."""
        partition = self._ctx.partition
        rows = whole.select(*whole.labels())
        if column is not None:
            return rows.where(~(in_range(column, self._ctx) & whole.between(dialect, None, after)))
        start, last = (partition["after"], partition.get("last")) if _is_share(partition) else (None, None)
        return rows.where(whole.between(dialect, None, last or self._through), ~whole.between(dialect, start, after))

    def _keyset_of(self, ctx: StepContext, partition: Mapping[str, Any], name: str | None = None) -> Keyset:
        watched: Any = _WatchedContext(ctx, Params(dict(partition)), name)
        return Keyset.of(resolve(self.select, watched), self.key)

    def _shown(self, column: Any, value: Any) -> Any:
        in_seconds = value is not None and column in self._keyset.timestamps
        return datetime.fromtimestamp(float(value), UTC) if in_seconds else value

    def _unread(self, dialect: sa.Dialect) -> sa.ColumnElement[bool]:
        """The condition for the rows that this reader, or that of another partition, may still come to."""
        partition = self._ctx.partition
        if "through" in partition and "last" in partition:
            return self._keyset.between(dialect, None, partition["last"])
        return self._keyset.between(dialect, self._after, self._through)

    def _key_of(self, mark: Sequence[Any]) -> Sequence[Any]:
        return mark[-len(self._keyset.keys) :]


class _WatchedContext:
    """Passes for `ctx`, and notes whether the function that makes the select asks which partition it is in."""

    def __init__(self, ctx: StepContext, partition: Params, name: str | None) -> None:
        self._ctx, self._own, self.knows_partition = ctx, {"partition": partition, "partition_name": name}, False

    def __getattr__(self, name: str) -> Any:
        self.knows_partition |= name in self._own
        return self._own[name] if name in self._own else getattr(self._ctx, name)


def _is_share(partition: Mapping[str, Any]) -> bool:
    """Whether the reader made this partition itself."""
    return {"key", "after", "through"} <= partition.keys()


def _range_column(keyset: Keyset, partition: Mapping[str, Any]) -> Any:
    """The select's own column by which `key_ranges` or `date_ranges` cut the rows, if any."""
    columns = source_columns(keyset.statement) if {"start", "end"} <= partition.keys() else []
    return next((each for each in columns if str(each) == partition.get("column")), None)


def _last_key(connection: sa.Connection, keyset: Keyset) -> list[Any] | None:
    row = connection.execute(keyset.select(*keyset.labels()).order_by(*keyset.order(reverse=True)).limit(1)).first()
    return None if row is None else stored_key(row)
