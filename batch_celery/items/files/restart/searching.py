"""Looks in a file for records of which only the digest is known."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import NamedTuple

from batch_celery.items.files.digests import Digest, Prefix, adler_joined, with_plain_ends
from batch_celery.items.files.layouts import Block, Layout, count_lines, read_blocks
from batch_celery.items.files.spans import Span
from batch_celery.items.files.text_files import TextFile

_BLOCK_SIZE = 1 << 13
_LINES_AT_ONCE = 1000


class Position(NamedTuple):
    offset: int
    line: int


class Search:
    """The records of a file as it is now. `whole` is the span of all of them."""

    def __init__(self, whole: Span, layout: Layout, open_text: Callable[[str], TextFile], limit: int) -> None:
        self.start, self.end = Position(whole.start, whole.line), whole.end
        self._layout, self._limit, self.source_line = layout, limit, layout.source_line
        # A search reads at up to three places at once.
        with ExitStack() as stack:
            files = [stack.enter_context(closing(open_text(whole.path))) for _ in range(3)]
            for file in files:
                file.expect(whole.fingerprint)
            self._file, self._ahead, self._compared = files
            self.close = stack.pop_all().close

    def candidates(self, start: Position, lines: int, length: int, adler: int) -> Iterator[Position]:
        """Each record from `start` on that begins a range of `lines` lines with this Adler-32. It takes one pass."""
        ahead = self._lines(self._ahead, start)
        before, through = 1, _extend(Prefix(), ahead, lines).adler
        for block in self._blocks(start, self.end):
            first = 0
            for line, data in enumerate(block.data.splitlines(keepends=True), block.line):
                if adler_joined(before, adler, length) == through and self._layout.cut(block.data, first) == first:
                    yield Position(block.offset + first, line)
                if (following := next(ahead, None)) is None:
                    return
                before = zlib.adler32(with_plain_ends(data), before)
                through = zlib.adler32(with_plain_ends(following), through)
                first += len(data)

    def difference(self, start: Position, digests: Sequence[Digest]) -> range | None:
        """The first lines from `start` on that differ from what `digests` cover, one after the other."""
        lines, line = self._lines(self._compared, start), start.line
        for digest in digests:
            found = Prefix()
            for prefix in digest.prefixes:
                first = line + found.lines
                found = _extend(found, lines, prefix.lines - found.lines)
                if (found.length, found.crc, found.adler) != (prefix.length, prefix.crc, prefix.adler):
                    return range(first, line + prefix.lines)
            line += found.lines
        return None

    def positions_after(self, start: Position, counts: Iterable[int]) -> list[Position]:
        """The positions reached by advancing from `start` by each number of lines in turn."""
        lines, positions = self._lines(self._compared, start), [start]
        for count in counts:
            positions.append(
                Position(positions[-1].offset + sum(map(len, islice(lines, count))), positions[-1].line + count)
            )
        return positions[1:]

    def lines_left(self, start: Position) -> int:
        return sum(1 for _ in self._lines(self._compared, start))

    def record_starts(self, start: Position, offsets: Iterable[int]) -> Iterator[Position]:
        """For each of the ascending `offsets`, the last place from `start` up to it where a record can begin."""
        blocks, block = self._blocks(start, self.end), Block(b"", *start)
        for offset in offsets:
            while block.offset + len(block.data) <= offset and (following := next(blocks, None)):
                block = following
            end = min(offset - block.offset, len(block.data))
            cut = self._layout.cut(block.data, end - (end > 0 and block.data.startswith(b"\r\n", end - 1)))
            yield Position(block.offset + cut, block.line + count_lines(block.data[:cut]))

    def first_record(self, start: Position, end: int) -> int | None:
        """The line of the first record between `start` and `end`, if there is one."""
        for block in self._blocks(start, end):
            for first, _ in self._layout.extents(block.data):
                return block.line + first
        return None

    def _blocks(self, start: Position, end: int) -> Iterator[Block]:
        end = max(end, start.offset)
        return read_blocks(self._file, self._layout, *start, end=end, size=_BLOCK_SIZE, limit=self._limit)

    def _lines(self, file: TextFile, start: Position) -> Iterator[bytes]:
        end = max(self.end, start.offset)
        blocks = read_blocks(file, Layout(*start), *start, end=end, size=_BLOCK_SIZE, limit=self._limit)
        return chain.from_iterable(block.data.splitlines(keepends=True) for block in blocks)


def _extend(prefix: Prefix, lines: Iterator[bytes], count: int) -> Prefix:
    for done in range(0, count, _LINES_AT_ONCE):
        prefix = prefix.after(b"".join(islice(lines, min(_LINES_AT_ONCE, count - done))))
    return prefix
