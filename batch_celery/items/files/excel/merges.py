"""Merged cells. A sheet stores the value in the first cell alone, and lists the ranges after its last row."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator

from batch_celery.items.files.excel import lines
from batch_celery.items.files.excel.lines import Cell, Flawed


class Merges:
    """The merged ranges of a sheet. They are kept on disk, as every row may have some."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._scratch = scratch
        scratch.execute("CREATE TABLE merges (first_column, first_row, last_column, last_row)")

    def add(self, bounds: tuple[int | None, ...]) -> None:
        if None in bounds:
            raise ValueError("a merged range has no end")
        self._scratch.execute("INSERT INTO merges VALUES (?, ?, ?, ?)", bounds)

    def __bool__(self) -> bool:
        return self._scratch.execute("SELECT 1 FROM merges").fetchone() is not None

    def spread(self, rows: Iterator[bytes], *, repeats: bool) -> Iterator[bytes]:
        """Give the other cells of each range its value, or else mark them as merged. A blank row stays blank."""
        ranges = self._scratch.execute("SELECT * FROM merges ORDER BY first_row")
        upcoming = ranges.fetchone()
        # For each range that has begun: its columns, its first and last row, and what its other cells get.
        begun: list[tuple[range, int, int, Cell]] = []
        for number, row in enumerate(rows, 1):
            begun = [each for each in begun if each[2] >= number]
            if not begun and (upcoming is None or upcoming[1] > number):
                yield row
                continue
            cells = lines.cells_of(row.decode())
            while upcoming is not None and upcoming[1] <= number:
                left, top, right, bottom = upcoming
                if left <= len(cells) and (value := cells[left - 1]):
                    begun.append((range(left - 1, right), top, bottom, value if repeats else Flawed("", "merged")))
                upcoming = ranges.fetchone()
            for columns, top, _, value in begun if cells else ():
                # A value is repeated only downward. Sideways it would turn a title into a row of names.
                for column in columns[:1] if repeats else columns:
                    if (number, column) != (top, columns[0]):
                        cells += [""] * (column + 1 - len(cells))
                        cells[column] = value
            yield lines.HIDDEN * row.startswith(lines.HIDDEN) + lines.spell(cells) + b"\n"
