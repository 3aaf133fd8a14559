"""Keeps an upsert from replacing a new row of the same load, whose generated id a later item happens to have."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from batch_celery.model.context import StepContext

CHECKPOINT_KEY = "generated_ids"
_MOST_RANGES = 200  # They are saved with every commit.

Ranges = list[list[int]]


class GeneratedIds:
    """The ids that the step has had generated, as sorted ranges for each table."""

    def __init__(self, checkpoint: Any, of_other_partitions: Iterable[Any] = ()) -> None:
        self._own, self._others = _load([checkpoint]), _load(of_other_partitions)

    @classmethod
    def of_step(cls, ctx: StepContext, checkpoint: Any) -> GeneratedIds:
        """Partitions that may share an id run in order, so the earlier ones have committed all of theirs."""
        return cls(checkpoint, ctx.partition_writer_checkpoints(CHECKPOINT_KEY) if ctx.partition_name else ())

    def checkpoint(self) -> dict[str, Any] | None:
        return {CHECKPOINT_KEY: dict(self._own)} if self._own else None

    def rewind(self, checkpoint: Any) -> None:
        self._own = _load([checkpoint])

    def add(self, column: sa.Column[Any], ranges: Ranges) -> None:
        if ranges:
            self._own[column.table.fullname] = _merged([*self._own.get(column.table.fullname, ()), *ranges])

    def insert(self, connection: sa.Connection, column: sa.Column[Any], rows: list[dict[str, Any]]) -> None:
        """Insert rows that have no id. If the sequence is behind the table, that fails and replaces nothing."""
        insert = column.table.insert()
        if connection.dialect.name == "postgresql" or column.default is not None:
            self.add(column, [[each, each] for each in connection.scalars(insert.returning(column), rows)])
            return
        # AUTO_INCREMENT and SQLite go on from the highest id.
        before = connection.scalar(sa.select(sa.func.coalesce(sa.func.max(column), 0)))
        connection.execute(insert, rows)
        new = sa.select(sa.func.min(column), sa.func.max(column)).where(column > before)
        self.add(column, [list(row) for row in connection.execute(new) if row[0] is not None])

    def check(self, column: sa.Column[Any], ids: Sequence[Any]) -> None:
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


def _load(checkpoints: Iterable[Any]) -> dict[str, Ranges]:
    found: dict[str, Ranges] = {}
    for table, ranges in entries(checkpoints, CHECKPOINT_KEY):
        found.setdefault(table, []).extend(ranges)
    return found


def entries(checkpoints: Iterable[Any], key: str) -> Iterator[tuple[str, Any]]:
    """What writers have saved for each table under `key`. A `MultiWriter` nests the checkpoints of its writers."""
    for checkpoint in checkpoints:
        if isinstance(checkpoint, dict):
            yield from checkpoint.get(key, {}).items()
            yield from entries(checkpoint.values(), key)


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
