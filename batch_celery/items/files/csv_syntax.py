"""The syntax of Python's csv module: parsing with it, and finding where its records end without parsing."""

from __future__ import annotations

import csv
import io
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from batch_celery.items.files.layouts import line_start

_limit_lock = threading.Lock()


class Record(NamedTuple):
    cells: list[str]
    first: int
    """The index of its first line."""
    stop: int


@dataclass(frozen=True)
class Syntax:
    delimiter: str
    quotechar: str
    skip_spaces: bool

    def rows(self, text: str) -> list[list[str]]:
        with self._reader(text) as reader:
            return list(reader)

    def columns(self, text: str, width: int) -> list[list[str]]:
        """The cells by column, or no columns unless every row has `width` cells."""
        # Rows are let go at once: kept for the length of a block, they cost the garbage collector as much as parsing.
        cells: list[str] = []
        with self._reader(text) as reader:
            for row in reader:
                if len(row) != width:
                    return []
                cells += row
        return [cells[index::width] for index in range(width)]

    def records(self, text: str, limit: int | None = None) -> list[Record]:
        """The rows that are not blank, with their lines."""

        def numbered(reader: Any) -> Iterator[Record]:
            first = 0
            for cells in reader:
                if not is_blank(cells):
                    yield Record(cells, first, reader.line_num)
                first = reader.line_num

        with self._reader(text) as reader:
            return list(islice(numbered(reader), limit))

    def cut(self, data: bytes, end: int) -> int:
        """The last line end before `end` that is not inside quotes. `data` starts with a record."""
        end = line_start(data, end)
        toggles = self._toggles(data, end)
        while len(toggles) % 2:
            end = line_start(data, toggles[-1])
            del toggles[bisect_left(toggles, end) :]
            toggles = toggles or self._toggles(data, end)
        return end

    def open_quote(self, data: bytes) -> int | None:
        toggles = self._toggles(data, len(data))
        return toggles[-1] if len(toggles) % 2 else None

    def _toggles(self, data: bytes, end: int) -> list[int]:
        """The quotes that open and close fields in turn, since the last point known to be outside quotes.

        Only a run of an odd number of quotes can change the state. Where a field could start, it opens one or closes
        one. Anywhere else it closes one or is a stray, and what follows is outside either way. Walking backward
        soon meets such a run, so the cost does not depend on the size of `data`.
        """
        toggles: list[int] = []
        quote, field_starts = self.quotechar.encode(), (self.delimiter.encode(), b"\n", b"\r")
        while quote and (last := data.rfind(quote, 0, end)) >= 0:
            end = last
            while end and data[end - 1] == quote[0]:
                end -= 1
            if (last - end) % 2 == 0:
                before = end
                while self.skip_spaces and data.endswith(b" ", 0, before):
                    before -= 1
                if before and not data.endswith(field_starts, 0, before):
                    break
                toggles.append(end)
        return toggles[::-1]

    @contextmanager
    def _reader(self, text: str) -> Iterator[Any]:
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter,
            quotechar=self.quotechar or None,
            quoting=csv.QUOTE_MINIMAL if self.quotechar else csv.QUOTE_NONE,
            skipinitialspace=self.skip_spaces,
        )
        # The module's limit on a field belongs to the whole process, so it is lifted only for this moment.
        with _limit_lock:
            earlier = csv.field_size_limit(max(len(text), csv.field_size_limit()))
            try:
                yield reader
            finally:
                csv.field_size_limit(earlier)


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
