"""Keeps an upsert from overwriting a row that the same step has inserted.

An item without an id gets a generated one. If a later item happens to have that id, it would replace the row.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.writing.stored import GENERATED_IDS, entries
from batch_celery.model.context import StepContext

_MOST_RANGES = 200  # They are saved with every commit.

Ranges = list[list[int]]


class GeneratedIds:
    """The ids that the database has generated for the step, as sorted ranges for each table."""

    def __init__(self, checkpoint: object, of_other_partitions: Iterable[object] = ()) -> None:
        self._own, self._others = _load([checkpoint]), _load(of_other_partitions)

    @classmethod
    def of_step(cls, ctx: StepContext, checkpoint: object) -> GeneratedIds:
        """Includes the ids of the other partitions. Those that may share an id run in order, so none is missed."""
        return cls(checkpoint, ctx.partition_writer_checkpoints(GENERATED_IDS) if ctx.partition_name else ())

    def checkpoint(self) -> dict[str, object] | None:
        return {GENERATED_IDS: dict(self._own)} if self._own else None

    def rewind(self, checkpoint: object) -> None:
        self._own = _load([checkpoint])

    def add(self, column: Column, ranges: Ranges) -> None:
        if ranges:
            self._own[column.table.fullname] = _merged([*self._own.get(column.table.fullname, ()), *ranges])

    def insert(self, connection: sa.Connection, column: Column, rows: list[dict[str, object]]) -> None:
        """Insert rows that have no id. This is no upsert, so a generated id that is taken is an error."""
        insert = column.table.insert()
        if column.default is not None or not table_dialect(connection).generates_ids_above_highest:
            self.add(column, [[each, each] for each in connection.scalars(insert.returning(column), rows)])
            return
        before = connection.scalar(sa.select(sa.func.coalesce(sa.func.max(column), 0)))
        connection.execute(insert, rows)
        new = sa.select(sa.func.min(column), sa.func.max(column)).where(column > before)
        self.add(column, [list(row) for row in connection.execute(new) if row[0] is not None])

    def check(self, column: Column, ids: Sequence[Any]) -> None:
        """Raise what a plain insert would if one of these explicit ids was generated."""
        name = column.table.fullname
        ranges = _joined(sorted([*self._own.get(name, ()), *self._others.get(name, ())]), 1)
        for each in map(int, ids) if ranges else ():
            place = bisect_right(ranges, each, key=itemgetter(0))
            if place and each <= ranges[place - 1][1]:
                problem = (
                    f"An item has the {column.name} {each}, which this step has already generated in "
                    f"{column.table.name!r} for an earlier item that had none. The upsert would replace that row. "
                    "Empty this item's id if it is a new row, then restart. Next time, put the items with ids first."
                )
                raise sa.exc.IntegrityError(None, None, ValueError(problem))


def _load(checkpoints: Iterable[object]) -> dict[str, Ranges]:
    found: dict[str, Ranges] = {}
    for table, ranges in entries(checkpoints, GENERATED_IDS):
        found.setdefault(table, []).extend(ranges)
    return found


def _merged(ranges: Ranges) -> Ranges:
    """Join the ranges that touch. If too many are left, join those with the smallest gaps too."""
    merged = _joined(sorted(ranges), 1)
    gap = 1
    while len(merged) > _MOST_RANGES:
        gap *= 2
        merged = _joined(merged, gap)
    return merged


def _joined(ranges: Ranges, gap: int) -> Ranges:
    joined: Ranges = []
    for low, high in ranges:
        if joined and low - joined[-1][1] <= gap:
            joined[-1][1] = max(high, joined[-1][1])
        else:
            joined.append([low, high])
    return joined
