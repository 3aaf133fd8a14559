"""The syntax of a CSV file: parsing it, and finding where its records end without parsing."""

from __future__ import annotations

import csv
import io
import re
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from batch_celery.items.files.csv.fields import FieldParser, Record, SyntaxOptions, is_blank
from batch_celery.items.files.csv.splitting import split_columns
from batch_celery.items.files.layouts import line_start
from batch_celery.model.raising import contextmanager

_limit_lock = threading.Lock()


class Syntax(SyntaxOptions):
    """Parses with Python's csv module where that is right, since it is several times as fast as `FieldParser`."""

    def has_markers(self, text: str) -> bool:
        """Whether the text may hold an escape or a NULL."""
        return any(marker is not None and marker in text for marker in (self.escapechar, self.null))

    def columns(self, text: str, width: int) -> list[list[str]]:
        """The cells by column, or no columns unless every row is well formed and has `width` cells."""
        if self.has_markers(text):
            return []
        if not self.skip_spaces and (columns := split_columns(text, width, self.delimiter, self.quotechar)):
            return columns
        # Keep no list for each row. Collecting those as garbage would take as long as the parsing.
        cells: list[str] = []
        with suppress(csv.Error), self._reader(text) as reader:
            for row in reader:
                if len(row) != width:
                    return []
                cells += row
            return [cells[index::width] for index in range(width)]
        return []

    def records(self, text: str, limit: int | None = None) -> list[Record]:
        """The rows that are not blank, with their lines."""

        def numbered_partitions(reader: Any) -> Iterator[Record]:
            first = 0
            for cells in reader:
                if not is_blank(cells):
                    yield Record(cells, first, reader.line_num)
                first = reader.line_num

        if not self.has_markers(text):
            with suppress(csv.Error), self._reader(text) as reader:
                return list(islice(numbered_partitions(reader), limit))
        return list(islice(FieldParser(self).records(text), limit))

    def cut(self, data: bytes, end: int) -> int:
        """The last line end before `end` that is not inside quotes. `data` starts with a record."""
        data = self._without_escapes(data)
        end = line_start(data, end)
        toggles = self._toggles(data, end)
        while len(toggles) % 2:
            end = line_start(data, toggles[-1])
            del toggles[bisect_left(toggles, end) :]
            toggles = toggles or self._toggles(data, end)
        return end

    def open_quote(self, data: bytes) -> int | None:
        toggles = self._toggles(self._without_escapes(data), len(data))
        return toggles[-1] if len(toggles) % 2 else None

    def _without_escapes(self, data: bytes) -> bytes:
        """Put letters in the place of each escape sequence, so that its quote or line end is not taken for one."""
        if self.escapechar is None:
            return data
        escape = re.escape(self.escapechar.encode())
        return re.sub(escape + rb"(?:\r\n|.)", lambda match: b"x" * len(match[0]), data, flags=re.DOTALL)

    def _toggles(self, data: bytes, end: int) -> list[int]:
        """The offsets of the quotes that open and close fields, after the last point known to be outside quotes.

        Only a run of an odd number of quotes can open or close a field. At the start of a field, such a run may do
        either. Anywhere else it closes a field or is stray, so the text after it is outside quotes. The search goes
        backward and stops at the first run of that kind, so its cost does not depend on the size of `data`.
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
            strict=True,
        )
        # The module's limit on a field belongs to the whole process, so it is lifted only for this moment.
        with _limit_lock:
            earlier = csv.field_size_limit(max(len(text), csv.field_size_limit()))
            try:
                yield reader
            finally:
                csv.field_size_limit(earlier)
