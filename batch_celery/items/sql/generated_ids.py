"""Keeps an upsert from replacing a new row of the same load, whose generated id a later item happens to have."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

CHECKPOINT_KEY = "generated_ids"
_MOST_RANGES = 200  # They are saved with every commit.

Ranges = list[list[int]]


class GeneratedIds:
    """The ids that the step has had generated for one column, as sorted ranges."""

    def __init__(self, column: sa.Column[Any], checkpoints: Iterable[Any]) -> None:
        self.column = column
        self._ranges = _merged([each for checkpoint in checkpoints for each in self._find(checkpoint)])

    def checkpoint(self) -> dict[str, Any] | None:
        return {CHECKPOINT_KEY: {self.column.table.fullname: self._ranges}} if self._ranges else None

    def rewind(self, checkpoint: Any) -> None:
        self._ranges = list(self._find(checkpoint))

    def insert(self, connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
        """Insert rows that have no id. If the sequence is behind the table, that fails and replaces nothing."""
        insert = self.column.table.insert()
        if connection.dialect.name == "postgresql" or self.column.default is not None:
            new = [[each, each] for each in connection.scalars(insert.returning(self.column), rows)]
        else:
            # AUTO_INCREMENT and SQLite go on from the highest id.
            highest = sa.select(sa.func.coalesce(sa.func.max(self.column), 0))
            before = connection.execute(highest).scalar_one()
            connection.execute(insert, rows)
            after = sa.select(sa.func.min(self.column), sa.func.max(self.column)).where(self.column > before)
            new = [list(row) for row in connection.execute(after) if row[0] is not None]
        self._ranges = _merged([*self._ranges, *new])

    def check(self, ids: Sequence[int]) -> None:
        """Raise what a plain insert would if one of these explicit ids was generated."""
        for each in ids if self._ranges else ():
            place = bisect_right(self._ranges, each, key=itemgetter(0))
            if place and each <= self._ranges[place - 1][1]:
                problem = (
                    f"An item has the {self.column.name} {each}, which this step has already generated in "
                    f"{self.column.table.name!r} for an earlier item that had none. The upsert would replace that row. "
                    "Empty this item's id if it is a new row, then restart. Next time, put the items with ids first."
                )
                raise sa.exc.IntegrityError(None, None, ValueError(problem))

    def _find(self, checkpoint: Any) -> Iterator[list[int]]:
        """A `MultiWriter` nests the checkpoints of its writers."""
        if isinstance(checkpoint, dict):
            yield from checkpoint.get(CHECKPOINT_KEY, {}).get(self.column.table.fullname, ())
            for nested in checkpoint.values():
                yield from self._find(nested)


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
