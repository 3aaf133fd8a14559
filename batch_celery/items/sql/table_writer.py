"""Writes items into a table, in the chunk's transaction."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from types import NoneType
from typing import Any

import sqlalchemy as sa

from batch_celery.db.dialects import dialect_of
from batch_celery.errors import StepError
from batch_celery.items.mappings import Record, as_columns, as_mappings, as_rows, is_batch
from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.columns import UnfitValue, Values
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.dialects.protocols import BulkLoader, DirectInsert
from batch_celery.items.sql.writing.generated_ids import GeneratedIds
from batch_celery.items.sql.writing.sequences import Sequences
from batch_celery.items.sql.writing.target import Target
from batch_celery.items.sql.writing.target_column import TargetColumn
from batch_celery.items.sql.writing.unlogged import check_unlogged
from batch_celery.items.sql.writing.upsert import Upsert
from batch_celery.items.values import Formats
from batch_celery.model.caching import cached_property
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Writer, resolve

Columns = dict[TargetColumn, Sequence[object]]
Converted = dict[TargetColumn, Values]


class TableWriter(Writer[Any]):
    """Inserts dicts, dataclasses, models or Arrow batches: by COPY on PostgreSQL, by long INSERTs elsewhere.

    `table` is a name, a `Table` or an ORM class. `upsert` is True to update the rows whose primary key is there
    already, or names the columns of another unique key. `date_format` and `decimal` say how text is spelt.
    """

    sql_only = True

    def __init__(
        self,
        table: Late[str | sa.Table | type],
        *,
        upsert: bool | str | Sequence[str] = False,
        schema: Late[str | None] = None,
        date_format: Late[str | None] = None,
        decimal: Late[str | None] = None,
        copy: bool = True,
    ) -> None:
        self.table = table
        self.upsert = [upsert] if isinstance(upsert, str) else upsert
        self.schema = schema
        self.date_format = date_format
        self.decimal = decimal
        self.copy = copy

    def upsert_keys(self, ctx: StepContext) -> list[list[str]]:
        if not self.upsert:
            return []
        with ctx.read_connection() as connection:
            upsert = self._find_upsert(connection, self._find_target(connection, ctx))
        return [[column.name for column in upsert.key]]

    def key_collations(self, ctx: StepContext) -> list[tuple[str, str]]:
        if not self.upsert:
            return []
        with ctx.read_connection() as connection:
            target = self._find_target(connection, ctx)
            keys = {column.name for column in self._find_upsert(connection, target).key}
            found = table_dialect(connection).loose_collations(connection, target.table)
        return [(name, collation) for name, collation in found.items() if name in keys]

    def open(self, ctx: StepContext, checkpoint: object) -> None:
        self._ctx = ctx
        self._plans: dict[tuple[TargetColumn, ...], _Plan] = {}
        self._upsert: Upsert | None = None
        self._serial_key: Column | None = None
        """The column of the upsert's key that the database fills in, if there is one."""
        self._loader: BulkLoader | None = None
        self._has_written = checkpoint is not None
        self._generated = GeneratedIds.of_step(ctx, checkpoint) if self.upsert else GeneratedIds(None)
        with ctx.read_connection() as connection:
            self._target = target = self._find_target(connection, ctx)
            dialect_of(connection).require_rollback(connection, target.table)
            self._unlogged = check_unlogged(connection, target.table, ctx, checkpoint)
            self._sequences = Sequences(connection, target.table)
            if self.upsert:
                self._upsert = self._find_upsert(connection, target)
                for column in self._upsert.key:
                    target.columns[column.key].is_key = True
                    if column is target.table.autoincrement_column:
                        self._serial_key = column
            elif self.copy:
                self._loader = table_dialect(connection).bulk_loader(connection, target.table)

    def checkpoint(self) -> dict[str, object] | None:
        return (self._generated.checkpoint() or {}) | (self._unlogged if self._has_written else {}) or None

    def rewind(self, checkpoint: object) -> None:
        self._generated.rewind(checkpoint)

    def _find_target(self, connection: sa.Connection, ctx: StepContext) -> Target:
        formats = Formats(resolve(self.date_format, ctx), resolve(self.decimal, ctx))
        given: Any = resolve(self.table, ctx)
        return Target(connection, given, resolve(self.schema, ctx), formats)

    def _find_upsert(self, connection: sa.Connection, target: Target) -> Upsert:
        key = () if isinstance(self.upsert, bool) else target.match(self.upsert).values()
        return Upsert(connection, target.table, [each.column for each in key])

    def write(self, items: Sequence[Any]) -> None:
        self._has_written = True
        if is_batch(items) and self._copy_batch(items):
            return
        done = 0
        for count, columns in self._same_keys(as_rows(items)):
            try:
                converted = {column: column.convert(values) for column, values in columns.items()}
                for length, group in _split_at_empty_ids(count, converted):
                    self._target.check_key(group)
                    ids = {each.column: values.values for each, values in group.items()}
                    with self._sequences.passing(self._ctx.connection, ids):
                        self._store(length, group)
                    done += length
            except UnfitValue as error:
                error.index += done
                raise

    def _same_keys(self, items: Sequence[Any]) -> Iterator[tuple[int, Columns]]:
        """Group consecutive items that have the same keys. Returns each group's length and its columns."""
        records = items
        if (named := as_columns(items)) is None:
            records = as_mappings(items, only_assigned=bool(self._upsert))
            named = as_columns(records)
        if named is not None:
            return iter([(len(items), {column: named[key] for key, column in self._target.match(named).items()})])
        if self._target.reflected and not self._upsert:
            # Where leaving a column out means NULL, fill in None. Items with different keys can then share a statement.
            keys = {key for record in records for key in record}
            matched = {key: self._target.match([key])[key].column for key in keys}
            if len(set(matched.values())) == len(keys):
                nulls = dict.fromkeys(key for key, c in matched.items() if c.name in self._null_by_default)
                records = [{**nulls, **record} for record in records]
        return (self._transpose(list(group)) for _, group in groupby(records, lambda record: record.keys()))

    @cached_property
    def _null_by_default(self) -> set[str]:
        return self._target.null_by_default(self._ctx.connection)

    def _transpose(self, records: Sequence[Record]) -> tuple[int, Columns]:
        matched = self._target.match(records[0])
        return len(records), {column: list(map(itemgetter(key), records)) for key, column in matched.items()}

    def _store(self, count: int, given: Converted) -> None:
        connection, table = self._ctx.connection, self._target.table
        plan = self._plan(connection, tuple(given))
        item_keys = _keys(given)
        if self._serial_key is not None and self._serial_key.key in item_keys:
            self._generated.check(self._serial_key, given[self._target.columns[self._serial_key.key]].values)
        try:
            if plan.direct and (self._loader or plan.insert):
                given = given | {column: _default_values(column, count) for column in plan.defaults}
                bound = {column: column.bind(values) for column, values in given.items()}
                if self._bulk_load(connection, bound):
                    return
                if plan.insert and self._insert_directly(connection, plan.insert, bound):
                    return
            keys, dialect = _keys(given), table_dialect(connection)
            columns = [each.values if column.custom else dialect.as_parameters(each) for column, each in given.items()]
            tuples = zip(*columns, strict=True) if given else [()] * count
            rows = [dict(zip(keys, row, strict=True)) for row in tuples]
            if self._serial_key is not None and self._serial_key.key not in item_keys:
                self._generated.insert(connection, self._serial_key, rows)
            elif self._upsert:
                self._upsert.execute(connection, item_keys, rows)
            else:
                connection.execute(table.insert(), rows)
        except OverflowError as error:
            raise UnfitValue(f"A number is too large for table {table.name!r}: {error}") from None

    def _bulk_load(self, connection: sa.Connection, bound: Converted) -> bool:
        """Load the values in bulk if that stores what INSERT would. Returns whether it did."""
        loader, names = self._loader, _names(bound)
        if not loader or not loader.covers(names) or not all(c.needs_no_cast(v) for c, v in bound.items()):
            return False
        loader.load_values(connection, names, list(bound.values()))
        return True

    def _insert_directly(self, connection: sa.Connection, insert: DirectInsert, bound: Converted) -> bool:
        if insert.sends_text and not all(column.needs_no_cast(values) for column, values in bound.items()):
            return False
        return insert.execute(connection, [bound[self._target.columns[key]] for key in insert.keys])

    def _plan(self, connection: sa.Connection, given: tuple[TargetColumn, ...]) -> _Plan:
        if given in self._plans:
            return self._plans[given]
        table = self._target.table
        for column in self._upsert.key if self._upsert else ():
            if column is not table.autoincrement_column and not any(each.column is column for each in given):
                raise StepError(f"An item lacks {column.name!r}, which the upsert into {table.name!r} goes by.")
        defaults = [c for c in self._target.columns.values() if c not in given and c.column.default is not None]
        direct = (
            bool(given)
            and (self._serial_key is None or any(each.column is self._serial_key for each in given))
            and all(_is_simple_default(each.column.default) for each in defaults)
            and not any(each.column.type._has_bind_expression for each in (*given, *defaults))
        )
        plan = self._plans[given] = _Plan(direct, defaults)
        if direct and self._upsert:
            plan.insert = self._upsert.direct(connection, _keys(given), _keys(defaults))
        elif direct:
            plan.insert = table_dialect(connection).direct_insert(connection, table, _keys([*given, *defaults]))
        return plan

    def _copy_batch(self, batch: Any) -> bool:
        """Load an Arrow batch without making Python rows of it, if that stores the same. Returns whether it did."""
        from batch_celery.items.arrow.copying import extremes, has_empty_values, text_blocks

        columns = list(self._target.match(batch.schema.names).values())
        if len(columns) < batch.num_columns:
            raise StepError(f"A batch names a column twice: {batch.schema.names}. Rename one in the processor.")
        if not self._loader or not self._loader.covers(_names(columns)) or any(each.text_check for each in columns):
            return False
        serial = self._target.table.autoincrement_column
        arrays = list(zip(columns, batch.columns, strict=True))
        if any(each.column is serial and has_empty_values(array) for each, array in arrays):
            return False
        connection = self._ctx.connection
        plan = self._plan(connection, tuple(columns))
        if not plan.direct or not self._loader.covers(_names(plan.defaults)):
            return False
        defaults = {column: _default_values(column, len(batch)).values for column in plan.defaults}
        if (blocks := text_blocks(batch, columns, defaults)) is None:
            return False
        ids = {each.column: extremes(array, each) for each, array in arrays if each.column in self._sequences.columns}
        with self._sequences.passing(connection, ids):
            self._loader.load_text(connection, _names([*columns, *defaults]), blocks)
        return True


@dataclass
class _Plan:
    """How to write items that have one set of keys."""

    direct: bool
    """Whether values can go straight to the driver, without SQLAlchemy's work on each row."""
    defaults: list[TargetColumn]
    """The columns that the items leave out, and for which the `Table` has a default."""
    insert: DirectInsert | None = None


def _split_at_empty_ids(count: int, columns: Converted) -> Iterator[tuple[int, Converted]]:
    """Group consecutive rows by whether they have an id, and leave the id's column out where they have none.

    An empty id asks for a generated one, and PostgreSQL generates it only if the column is left out.
    """
    serial = next((each for each in columns if each.column is each.column.table.autoincrement_column), None)
    if serial is None or NoneType not in columns[serial].types:
        yield count, columns
        return
    start = 0
    for empty, group in groupby(value is None for value in columns[serial].values):
        end = start + len(list(group))
        kept = [each for each in columns if not (empty and each is serial)]
        yield end - start, {each: Values.of(columns[each].values[start:end]) for each in kept}
        start = end


def _names(columns: Iterable[TargetColumn]) -> list[str]:
    return [each.column.name for each in columns]


def _keys(columns: Iterable[TargetColumn]) -> list[str]:
    return [each.column.key for each in columns]


def _is_simple_default(default: Any) -> bool:
    """Whether a column's default is a constant or a function of no arguments. Any other needs SQLAlchemy to run it.

    SQLAlchemy wraps a function of no arguments, so that its `arg` is not the user's function.
    """
    is_wrapped = default.is_callable and getattr(default.arg, "__globals__", {}).get("__name__") == sa.Column.__module__
    return bool(default.is_scalar or is_wrapped)


def _default_values(column: TargetColumn, count: int) -> Values:
    default: Any = column.column.default
    return column.convert([default.arg] * count if default.is_scalar else [default.arg(None) for _ in range(count)])
