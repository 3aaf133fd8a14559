"""Partitioners that cut a column's values or a span of days into ranges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import date, datetime, timedelta
from itertools import pairwise
from typing import Any, Literal

import sqlalchemy as sa

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.reading import Partitioner, Plan, numbered_partitions
from batch_celery.items.sql.aliases import Condition, Expression, Select
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.dialects.mysql import repeated_hour
from batch_celery.items.sql.reading.keyset import Keyset, bind_stored, check_comparable, raw
from batch_celery.items.sql.reading.source import ReadsDatabase, Source, SourceOption, check_option
from batch_celery.items.sql.reading.stored import ColumnRange, StoredKey, stored_key
from batch_celery.items.values import parser
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, resolve
from batch_celery.runtime.context import claim_of, running
from batch_celery.runtime.keyed.wrappers import innermost

_MOST_HOPS = 32
"""Up to this many shares are found with one query each."""


def key_ranges(column: Any, *, where: Any = None, database: SourceOption = None) -> Partitioner:
    """Cut `column` into ranges that hold equally many of the rows that match `where`, a condition or `fn(ctx)`.

    A partition has `start` (included) and `end` (not included). The first and last ranges are open, marked by None.
    The rows are counted in `database`, which by default is the one that the step's reader reads.
    """
    column = _column(column)
    check_option(database)

    def partitioner(ctx: StepContext, grid_size: int) -> dict[str, dict[str, object]]:
        rows = sa.select(column) if where is None else sa.select(column).where(resolve(where, ctx))
        with Source(database or _readers_database(), ctx).connect() as connection:
            return column_ranges(connection, rows, column, grid_size)

    return partitioner


def column_ranges(connection: sa.Connection, select: Select, column: Expression, parts: int) -> Plan:
    """Cut the rows of `select` into about `parts` ranges of `column`."""
    rows = select.with_only_columns(raw(column).label("value"), maintain_column_froms=True).where(column.is_not(None))
    check_comparable(connection, column, rows)
    if in_seconds := bool(table_dialect(connection).local_time_columns(connection, rows, [column])):
        rows = rows.add_columns(raw(repeated_hour.seconds(column)).label("seconds"))
    least = connection.execute(rows.order_by(column).limit(1)).first()
    found = quantiles(connection, rows, [column], parts, offset=1)
    cuts = [stored_key(row) for row in dict.fromkeys(found) if row != least]
    open_side: StoredKey = [None, None]
    ranges = [
        ColumnRange(str(column), start[0], end[0], [start[1], end[1]] if in_seconds else None)
        for start, end in pairwise([open_side, *cuts, open_side])
    ]
    return numbered_partitions([each.dump() for each in ranges])


def _readers_database() -> SourceOption:
    """The `database` of the reader of the step that is being partitioned, if it has one."""
    step = None if (ctx := running.get(None)) is None else getattr(claim_of(ctx).step, "step", None)
    reader = innermost(getattr(step, "reader", None))
    return reader.database if isinstance(reader, ReadsDatabase) else None


def date_ranges(
    start: Late[date | str],
    end: Late[date | str],
    *,
    every: Literal["day", "week", "month", "year"] | None = None,
    column: Any = None,
) -> Partitioner:
    """Cut the days from `start` up to but not including `end` into calendar periods, or else into `grid_size` parts.

    A partition is named after its first day, and has the dates `start` and `end`. If `column` is given, a
    `SqlReader` reads only the rows in which it is within those dates.
    """
    if every not in (None, *_BEGINS):
        raise DefinitionError(f"date_ranges' every must be one of {', '.join(_BEGINS)}, not {every!r}.")
    column_name = None if column is None else str(_column(column))

    def partitioner(ctx: StepContext, grid_size: int) -> dict[str, dict[str, object]]:
        first, stop = _day(resolve(start, ctx)), _day(resolve(end, ctx))
        if (count := (stop - first).days) <= 0:
            raise StepError(f"date_ranges' end, {stop}, must be after its start, {first}. The end is not included.")
        if every is None:
            starts = sorted({first + timedelta(count * part // grid_size) for part in range(grid_size)})
        else:
            starts = [first, *filter(_BEGINS[every], (first + timedelta(n) for n in range(1, count)))]
        return {str(a): ColumnRange(column_name, a, b).dump() for a, b in pairwise([*starts, stop])}

    return partitioner


def in_range(column: Any, ctx: StepContext) -> Condition:
    """The condition that `column` lies in the running partition's range. NULL belongs to an open first range."""
    if (bounds := ColumnRange.find(ctx.partition)) is None:
        raise StepError(f"Step {ctx.step_name!r} has no range. Partition it with key_ranges or date_ranges.")
    column = _column(column)
    in_seconds = bounds.seconds is not None and bounds.column_name == str(column)
    start, end = bounds.seconds if bounds.seconds and in_seconds else (bounds.start, bounds.end)

    def beyond(bound: Any, *, later: bool) -> Condition:
        value = raw(repeated_hour.seconds(column) if in_seconds else column)
        condition = value >= bind_stored(bound) if later else value < bind_stored(bound)
        return condition & repeated_hour.index_bound(column, bound, later=later) if in_seconds else condition

    below = sa.true() if end is None else beyond(end, later=False)
    within = sa.or_(below, column.is_(None)) if start is None else sa.and_(beyond(start, later=True), below)
    return _Range(column, within)


class _Range(sa.Grouping[bool]):
    """A condition from `in_range`, which can be recognised in a select."""

    inherit_cache = True

    def __init__(self, column: Expression, condition: Condition) -> None:
        super().__init__(condition)
        self.ranged = column


def ranged_columns(statement: Select) -> list[Expression]:
    """The columns that the select's WHERE limits with `in_range`."""
    return [each.ranged for each in statement._where_criteria if isinstance(each, _Range)]


def share_ends(connection: sa.Connection, keyset: Keyset, parts: int) -> list[StoredKey]:
    """Cut the rows into `parts` shares, and return the last key of each but the final one.

    Rows that are equal in the keys that the user named stay in one share.
    """
    size = keyset.named or len(keyset.keys)
    rows, order = keyset.select(*keyset.labels()[:size]), keyset.order()
    is_primary_key = len(keyset.keys) == len(keyset.identity) == 1
    if is_primary_key and parts <= _MOST_HOPS:
        return _ends_by_index(connection, keyset, parts)
    if size == len(keyset.keys):
        return [stored_key(row) for row in quantiles(connection, rows, order, parts)]
    # Only the database knows which values are equal: its collation may ignore case.
    numbered_rows = rows.add_columns(sa.func.dense_rank().over(order_by=order[:size]).label("batch_group"))
    groups = {row[-1]: row[:-1] for row in quantiles(connection, numbered_rows, order[:size], parts)}
    ends = [stored_key(row) for row in groups.values()]
    # If the last end is that of all the rows, the final share would be empty.
    if (
        ends
        and not connection.execute(
            rows.where(keyset.compare(table_dialect(connection), ends[-1], after=True)).limit(1)
        ).first()
    ):
        ends.pop()
    return ends


def _ends_by_index(connection: sa.Connection, keyset: Keyset, parts: int) -> list[StoredKey]:
    """The same as `quantiles`, for a key that has an index. Passing over rows is far quicker than numbering them."""
    rows = keyset.select(*keyset.labels())
    total = connection.scalar(sa.select(sa.func.count()).select_from(rows.subquery())) or 0
    parts, ends = min(parts, total), list[StoredKey]()
    for start, end in pairwise(-(-total * part // parts) for part in range(parts)):
        rest = rows.where(keyset.compare(table_dialect(connection), ends[-1], after=True)) if ends else rows
        if row := connection.execute(rest.order_by(*keyset.order()).offset(end - start - 1).limit(1)).first():
            ends.append(stored_key(row))
    return ends


def quantiles(
    connection: sa.Connection, rows: Select, order: Sequence[Expression], parts: int, offset: int = 0
) -> list[Sequence[object]]:
    """Cut the rows into `parts` equal shares, and return the last row of each but the final one.

    With `offset` 1, return the row after each of those instead.
    """
    total = connection.scalar(sa.select(sa.func.count()).select_from(rows.subquery())) or 0
    parts = min(parts, total)
    if parts < 2:
        return []
    ranked = rows.add_columns(sa.func.row_number().over(order_by=order).label("batch_rank")).subquery()
    *columns, rank = ranked.columns
    # Row n ends a share where n * parts / total passes a whole number.
    place = rank - offset
    ends = (place * parts % total < parts, place > 0, place < total)
    return list(connection.execute(sa.select(*columns).where(*ends).order_by(rank)))


_BEGINS: dict[str, Callable[[date], bool]] = {
    "day": lambda day: True,
    "week": lambda day: day.weekday() == 0,
    "month": lambda day: day.day == 1,
    "year": lambda day: day.day == day.month == 1,
}


def _column(given: object) -> Expression:
    column = given.__clause_element__() if hasattr(given, "__clause_element__") else given
    if not isinstance(column, sa.ColumnElement):
        raise DefinitionError(f"A range needs a column, such as payments.c.id or Payment.id, not {given!r}.")
    return column


def _day(value: object) -> date:
    try:
        day = parser(date)(value) if isinstance(value, str) else value
    except ValueError:
        day = None
    if not isinstance(day, date) or isinstance(day, datetime):
        raise StepError(f"date_ranges needs dates, or text such as '2026-12-31', not {value!r}.")
    return day
