"""A running digest of the committed records of a span, by which a restart finds them again in a mended file.

It is made of CRC-32 and Adler-32. Unlike a hash, these go on from a stored value, and Adler-32 can slide over a file.
All line ends count as the same, because an editor may change them when it saves a mended file.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

MOST_MARKS = 32
_MODULUS = 65521


class Mark(NamedTuple):
    """The digest of the first `lines` of a span."""

    size: int = 0
    """The bytes that they take in the file."""
    length: int = 0
    """The same with plain line ends, which is what the checksums cover."""
    lines: int = 0
    crc: int = 0
    adler: int = 1

    def after(self, data: bytes) -> Mark:
        text = with_plain_ends(data)
        sums = zlib.crc32(text, self.crc), zlib.adler32(text, self.adler)
        return Mark(self.size + len(data), self.length + len(text), self.lines + text.count(b"\n"), *sums)


class Digest:
    """The last mark covers everything. The earlier ones only narrow down where a change is."""

    def __init__(self, stored: str | None = None) -> None:
        self.marks = list(map(_load_prefix, (stored or "").split()))

    @property
    def whole(self) -> Mark:
        return self.marks[-1] if self.marks else Mark()

    def add(self, data: bytes) -> None:
        """Take in whole lines."""
        if data:
            self.marks.append(self.whole.after(data))
            self._thin(MOST_MARKS)

    def resized(self, size: int) -> Digest:
        """The digest of the same lines, which now take `size` bytes."""
        digest = Digest()
        digest.marks = [*self.marks[:-1], self.whole._replace(size=size)]
        return digest

    def dump(self, most_marks: int = MOST_MARKS) -> str:
        self._thin(most_marks)
        return " ".join(map(_dump_prefix, self.marks))

    def _thin(self, most: int) -> None:
        """Drop the marks whose neighbours are closest, so that the rest stay evenly spread."""
        while len(self.marks) > most:
            lengths = [0, *(mark.length for mark in self.marks)]
            distances = [after - before for before, after in zip(lengths, lengths[2:], strict=False)]
            del self.marks[distances.index(min(distances))]


def _dump_prefix(mark: Mark) -> str:
    return f"{mark.size:x}.{mark.length:x}.{mark.lines:x}.{mark.crc:x}.{mark.adler:x}"


def _load_prefix(stored: str) -> Mark:
    size, length, lines, crc, adler = (int(number, 16) for number in stored.split("."))
    return Mark(size=size, length=length, lines=lines, crc=crc, adler=adler)


def with_plain_ends(data: bytes) -> bytes:
    """End each line with a line feed, the last one too."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if not data or data.endswith(b"\n") else data + b"\n"


def adler_joined(first: int, second: int, second_length: int) -> int:
    """The Adler-32 of two texts end to end."""
    carried = (first & 0xFFFF) - 1
    low, high = (second & 0xFFFF) + carried, (second >> 16) + (first >> 16) + second_length * carried
    return high % _MODULUS << 16 | low % _MODULUS
