"""A running digest of a span's committed records. A restart uses it to find them again in a mended file.

It uses CRC-32 and Adler-32, because these can be continued from a stored value and a hash cannot. Adler-32 also works
as a rolling checksum for the search. All kinds of line end count as equal, since editors change them.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

MOST_PREFIXES = 32
_MODULUS = 65521


class Prefix(NamedTuple):
    """The digest of the first `lines` of a span."""

    size: int = 0
    """Their size in the file, in bytes."""
    length: int = 0
    """Their size with every line end as one line feed. The checksums cover that form."""
    lines: int = 0
    crc: int = 0
    adler: int = 1

    def after(self, data: bytes) -> Prefix:
        text = with_plain_ends(data)
        sums = zlib.crc32(text, self.crc), zlib.adler32(text, self.adler)
        return Prefix(self.size + len(data), self.length + len(text), self.lines + text.count(b"\n"), *sums)


class Digest:
    """Digests of ever longer prefixes of a span. The last covers it all, and the others help to locate a change."""

    def __init__(self, stored: str | None = None) -> None:
        self.prefixes = list(map(_load_prefix, (stored or "").split()))

    @property
    def whole(self) -> Prefix:
        return self.prefixes[-1] if self.prefixes else Prefix()

    def add(self, data: bytes) -> None:
        """Extend the digest by `data`, which must be whole lines."""
        if data:
            self.prefixes.append(self.whole.after(data))
            self._thin(MOST_PREFIXES)

    def resized(self, size: int) -> Digest:
        """The digest of the same lines, which now take `size` bytes."""
        digest = Digest()
        digest.prefixes = [*self.prefixes[:-1], self.whole._replace(size=size)]
        return digest

    def dump(self, most_prefixes: int = MOST_PREFIXES) -> str:
        self._thin(most_prefixes)
        return " ".join(map(_dump_prefix, self.prefixes))

    def _thin(self, most: int) -> None:
        """Keep at most `most` prefixes. Drop those with the closest neighbours, so the rest stay evenly spread."""
        while len(self.prefixes) > most:
            lengths = [0, *(prefix.length for prefix in self.prefixes)]
            distances = [after - before for before, after in zip(lengths, lengths[2:], strict=False)]
            del self.prefixes[distances.index(min(distances))]


def _dump_prefix(prefix: Prefix) -> str:
    return f"{prefix.size:x}.{prefix.length:x}.{prefix.lines:x}.{prefix.crc:x}.{prefix.adler:x}"


def _load_prefix(stored: str) -> Prefix:
    size, length, lines, crc, adler = (int(number, 16) for number in stored.split("."))
    return Prefix(size=size, length=length, lines=lines, crc=crc, adler=adler)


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
