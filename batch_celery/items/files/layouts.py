"""What the file readers need to know about a format, and how a file is cut into blocks of whole records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from batch_celery.errors import InputError
from batch_celery.items.files.end_mark import Spelling
from batch_celery.items.files.text_files import TextFile

NULL = "\udc00"
"""The cell for the NULL marker. Decoded text never holds a lone surrogate."""

Faults: TypeAlias = dict[int, Exception]
"""The errors of a block's bad records, by index. A bad record still takes up its index in the list of items."""


class Block(NamedTuple):
    """Whole records, with the offset and line number at which they start."""

    data: bytes
    offset: int
    line: int


class Layout:
    """How one file is divided into records and parsed. This base class has one record a line, and skips blank lines."""

    def __init__(self, start: int, line: int, header: str | None = None) -> None:
        self.start = start
        """The offset after the header."""
        self.line = line
        self.header = header
        self.guesses: dict[str, str] = {}
        """Option values that were inferred from the first rows. A key is the option's name, then any detail."""
        self.spelling = Spelling()
        """What the last line says, if the file is an export of skips."""

    def framing(self) -> str:
        """The settings that decide where records start. Stored offsets are valid only while these stay the same.

        Checkpoints store this text and compare it, so its wording must never change.
        """
        return f"records from line {self.line}"

    def as_shown(self, data: bytes) -> str:
        """A record or the header, as messages and skips give it."""
        return data.decode().rstrip("\r\n")

    def source_line(self, line: int) -> int:
        """The line in the user's file. It differs only in a rendering."""
        return line

    def place(self, line: int) -> str:
        """Where a record is, for a message."""
        return f"line {line}"

    def cut(self, data: bytes, end: int) -> int:
        """The length of the whole records in `data[:end]`."""
        return line_start(data, end)

    def open_quote(self, data: bytes) -> int | None:
        """Where a quote opens that `data` does not close."""
        return None

    def extents(self, data: bytes) -> list[tuple[int, int]]:
        """For each record that is not blank, the range of lines that it takes."""
        return [(index, index + 1) for index, line in enumerate(data.splitlines()) if line.strip()]

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        """An item for each record that is not blank."""
        raise NotImplementedError


class TableLayout(Layout):
    """The layout of a format that can have a totals row."""

    def __init__(self, file: TextFile, start: int, line: int, header: str | None) -> None:
        super().__init__(start, line, header)
        self.file = file

    def rows(self, data: bytes) -> list[list[str]]:
        """The cells of each record that is not blank."""
        raise NotImplementedError


class RecordIndex:
    """Finds a block's records by index. It is built only for a checkpoint or an error, which keeps reading fast."""

    def __init__(self, block: Block, layout: Layout, count: int | None = None) -> None:
        self._block = block
        self._starts = [0, *accumulate(map(len, block.data.splitlines(keepends=True)))]
        """Where each line starts, and where the last one ends."""
        self._extents = None if count == len(self._starts) - 1 else layout.extents(block.data)

    def __len__(self) -> int:
        return len(self._starts) - 1 if self._extents is None else len(self._extents)

    def __getitem__(self, index: int) -> Block:
        first, stop = (index, index + 1) if self._extents is None else self._extents[index]
        block, last = self._block, len(self._starts) - 1
        start, end = self._starts[min(first, last)], self._starts[min(stop, last)]
        return Block(block.data[start:end], block.offset + start, block.line + first)


def line_start(data: bytes, position: int) -> int:
    feed = data.rfind(b"\n", 0, position) + 1
    return max(feed, data.rfind(b"\r", feed, position) + 1)


def count_lines(data: bytes) -> int:
    """The number of line ends of any kind."""
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def blank_end(data: bytes, layout: Layout) -> bytes:
    """The empty lines at the end of `data`, unless the format takes them for records."""
    end = len(data)
    while end and data[end - 1] in b"\r\n":
        end -= 1
    blank = data[end and end + 1 + data.startswith(b"\r\n", end) :]
    return b"" if blank and layout.extents(blank) else blank


def read_blocks(
    file: TextFile, layout: Layout, offset: int, line: int, *, end: int | None, size: int, limit: int
) -> Iterator[Block]:
    """Blocks of about `size` bytes from `offset`, where a record starts. No record may be longer than `limit`."""
    file.seek(offset, end)
    data = b""
    while True:
        # Doubling keeps the cost of a long record linear.
        wanted = min(max(size, len(data)), limit + 1 - len(data))
        more = file.read(wanted if end is None else min(wanted, end - offset - len(data)))
        if not more:
            break
        data += more
        # A last \r may be half of a line end.
        if length := layout.cut(data, len(data) - data.endswith(b"\r")):
            block, data = Block(data[:length], offset, line), data[length:]
            yield block
            offset, line = offset + length, line + count_lines(block.data)
        elif len(data) > limit:
            cause = "" if layout.open_quote(data) is None else " It opens a quote that may never be closed."
            raise InputError(
                f"{file.path}, line {line}: the record is longer than the limit of {limit:,} bytes.{cause} "
                "Mend the file or, if the record is right, raise max_record_size."
            )
    if (quote := layout.open_quote(data)) is not None:
        raise InputError(
            f"{file.path}, line {line + count_lines(data[:quote])}: a quote opens here and is never closed. "
            "Mend the file or, if its quotes are plain text, set quotechar=''."
        )
    if data:
        yield Block(data, offset, line)
