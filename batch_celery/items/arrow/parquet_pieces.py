"""Builds a Parquet file by appending only, so that it can be staged, resumed and merged like a text file.

Arrow's writer keeps the footer in memory until it is closed, so no other process could go on with its file. Here each
write is a *piece*: two lengths, its row groups, and the footer that Arrow made for them. The file's own footer joins
those of the pieces. Readers go by its offsets, and never see what lies between the row groups.

Unfinished files hold pieces, so their layout is stored data.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyarrow import parquet

from batch_celery.items.arrow import thrift

MAGIC = b"PAR1"
_LENGTHS = struct.Struct("<QI")
_SAMPLE_ROWS = 4000

# The numbers of fields in parquet.thrift.
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_COLUMNS, _GROUP_OFFSET, _GROUP_ORDINAL = 1, 5, 7
_COLUMN_OFFSET, _COLUMN_DETAILS = 2, 3
_PAGE_OFFSETS = (9, 10, 11)


def piece(table: pa.Table, compression: str) -> bytes:
    sink = pa.BufferOutputStream()
    # A page index would hold offsets of its own, outside the footer.
    parquet.write_table(
        table,
        sink,
        compression=compression,
        use_dictionary=[name for place, name in enumerate(table.column_names) if _repeats(table[place])],
        write_page_index=False,
        write_page_checksum=True,
    )
    whole = memoryview(sink.getvalue()).cast("B")
    footer_size = int.from_bytes(whole[-8:-4], "little")
    content = whole[len(MAGIC) : -8]
    return _LENGTHS.pack(len(content) - footer_size, footer_size) + content


def footer(body: Iterable[bytes]) -> bytes:
    """What ends a file. `body` is all that precedes it: `MAGIC`, and at least one piece."""
    whole: thrift.Struct = {}
    groups, rows = [], 0
    # Damage to the body shows only at its end, so nothing is decoded before that.
    for offset, data in list(_footers(body)):
        own = thrift.decode(data)
        whole = whole or own
        rows += own[_FILE_ROWS][1]
        groups += [_moved(group, offset - len(MAGIC)) for group in own[_FILE_GROUPS][1][1]]
    whole[_FILE_ROWS][1], whole[_FILE_GROUPS][1][1] = rows, groups
    data = thrift.encode(whole)
    return data + len(data).to_bytes(4, "little") + MAGIC


def _repeats(column: pa.ChunkedArray) -> bool:
    """Whether a dictionary is worth making. For values that all differ, it doubles the time and adds to the size."""
    sample = column[:_SAMPLE_ROWS]
    try:
        return 2 * len(sample.unique()) <= len(sample)
    except pa.ArrowNotImplementedError:  # Lists and structs cannot be compared.
        return False


def _moved(group: thrift.Struct, distance: int) -> bytes:
    offsets = [group.get(_GROUP_OFFSET)]
    for column in group[_GROUP_COLUMNS][1][1]:
        offsets += [column.get(_COLUMN_OFFSET), *map(column[_COLUMN_DETAILS][1].get, _PAGE_OFFSETS)]
    for offset in offsets:
        if offset and offset[1]:  # Zero means that there is none.
            offset[1] += distance
    group.pop(_GROUP_ORDINAL, None)
    return thrift.encode(group)


def _footers(body: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The offset of each piece's row groups, and its footer."""
    stream = _Stream(body)
    stream.skip(len(MAGIC))
    while lengths := stream.read(_LENGTHS.size):
        groups_size, footer_size = _LENGTHS.unpack(lengths)
        offset = stream.position
        stream.skip(groups_size)
        yield offset, stream.read(footer_size)


class _Stream:
    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")
        self.position = 0

    def read(self, count: int) -> bytes:
        return b"".join(self._take(count))

    def skip(self, count: int) -> None:
        for _ in self._take(count):
            pass

    def _take(self, count: int) -> Iterator[memoryview]:
        while count and (rest := self._rest or memoryview(next(self._blocks, b""))):
            taken, self._rest = rest[:count], rest[count:]
            self.position, count = self.position + len(taken), count - len(taken)
            yield taken
