"""Looks in a file for records of which only the digest is known."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from batch_celery.items.files.digests import Digest, Mark, adler_joined
from batch_celery.items.files.layouts import Block, Layout, count_lines, read_blocks
from batch_celery.items.files.spans import Span
from batch_celery.items.files.text_files import HEAD_SIZE, TextFile

_BLOCK_SIZE = 1 << 13
_READ_SIZE = 1 << 20
_LINE_END = re.compile(rb"\r\n?|\n")


class Place(NamedTuple):
    offset: int
    line: int

    def after(self, mark: Mark) -> Place:
        return Place(self.offset + mark.length, self.line + mark.lines)


class Search:
    """The records of a file as it is now. `whole` is the span of all of them."""

    def __init__(self, whole: Span, layout: Layout, encoding: str, limit: int) -> None:
        self.start, self.end = Place(whole.start, whole.line), whole.end
        self._layout, self._limit = layout, limit
        # One open file for each place that is read, since going back in a compressed file means reading it anew.
        with ExitStack() as stack:
            files = [stack.enter_context(closing(TextFile(whole.path, encoding))) for _ in range(3)]
            for file in files:
                file.expect(whole.fingerprint)
            self._file, self._ahead, self._compared = files[0], _Text(files[1], whole), _Text(files[2], whole)
            self.close = stack.pop_all().close

    def candidates(self, start: Place, length: int, adler: int) -> Iterator[Place]:
        """The records from `start` on where `length` bytes have this Adler-32. The cost is that of one pass."""
        before, through = 1, 1
        for data in self._ahead.pieces(start.offset, length):
            through = zlib.adler32(data, through)
        for block in self._blocks(start, self.end):
            if block.offset + length > self.end + len(b"\r\n"):
                return
            ahead, first = self._ahead.read(block.offset + length, len(block.data)), 0
            for line, data in enumerate(block.data.splitlines(keepends=True), block.line):
                if adler_joined(before, adler, length) == through and self._layout.cut(block.data, first) == first:
                    yield Place(block.offset + first, line)
                stop = first + len(data)
                before, through, first = zlib.adler32(data, before), zlib.adler32(ahead[first:stop], through), stop

    def difference(self, start: Place, digests: Sequence[Digest]) -> range | None:
        """The first lines from `start` on that differ from what `digests` cover, one after the other."""
        lines, last = range(0), b""
        for digest in digests:
            found = previous = Mark()
            for mark in digest.marks:
                lines = range(start.line + previous.lines, start.line + mark.lines + mark.is_open)
                for data in self._compared.pieces(start.offset + previous.length, mark.length - previous.length):
                    found, last = found.after(data), data[-1:]
                if (found.crc, found.adler) != (mark.crc, mark.adler):
                    return lines
                previous = mark
            start = start.after(digest.whole)
        following = self._compared.read(start.offset, 1)
        if last == b"\r":
            return lines if following == b"\n" else None
        return None if last == b"\n" or following in b"\r\n" else range(start.line, start.line + 1)

    def record_starts(self, start: Place, offsets: Iterable[int]) -> Iterator[Place]:
        """For each of the ascending `offsets`, the last place from `start` up to it where a record can begin."""
        blocks, block = self._blocks(start, self.end), Block(b"", *start)
        for offset in offsets:
            while block.offset + len(block.data) <= offset and (following := next(blocks, None)):
                block = following
            end = min(offset - block.offset, len(block.data))
            cut = self._layout.cut(block.data, end - (end > 0 and block.data.startswith(b"\r\n", end - 1)))
            yield Place(block.offset + cut, block.line + count_lines(block.data[:cut]))

    def first_record(self, start: Place, end: int) -> int | None:
        """The line of the first record between `start` and `end`, if there is one."""
        for block in self._blocks(start, end):
            for first, _ in self._layout.extents(block.data):
                return block.line + first
        return None

    def _blocks(self, start: Place, end: int) -> Iterator[Block]:
        end = max(end, start.offset)
        return read_blocks(self._file, self._layout, *start, end=end, size=_BLOCK_SIZE, limit=self._limit)


class _Text:
    """Reads a span at any offset. Line ends follow it, because an editor may have dropped the last one."""

    def __init__(self, file: TextFile, span: Span) -> None:
        self._file, self._end = file, span.end
        file.seek(0)
        head = file.read(HEAD_SIZE)
        self._line_end = found[0] if (found := _LINE_END.search(head)) else b"\n"
        self._offset = len(head)

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        if offset < self._end:
            if offset < self._offset or self._file.is_plain:
                self._file.seek(offset)
            else:
                for skipped in range(self._offset, offset, _READ_SIZE):
                    self._file.read(min(_READ_SIZE, offset - skipped))
            data = self._file.read(min(size, self._end - offset))
            self._offset = offset + len(data)
        missing = size - len(data)
        return data + (self._line_end * missing)[:missing]

    def pieces(self, offset: int, length: int) -> Iterator[bytes]:
        for first in range(0, length, _READ_SIZE):
            yield self.read(offset + first, min(_READ_SIZE, length - first))
