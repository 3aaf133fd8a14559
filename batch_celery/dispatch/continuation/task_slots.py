"""Shared memory through which a pool process tells the main process which task it has moved on to."""

import json
import mmap
import struct
import zlib
from collections import deque
from typing import Any

_COUNT = 256
_EACH = 8192
_HEADER = struct.Struct("II")

SIZE = _COUNT * _EACH


class Batons:
    """The main process lends a numbered cell to a request. The process that runs the request writes to it."""

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._memory, self._offset = memory, offset
        self._free = deque(range(_COUNT))

    def lend(self) -> int | None:
        if not self._free:
            return None
        number = self._free.popleft()
        self.write(number, None)
        return number

    def give_back(self, number: int) -> None:
        self._free.append(number)

    def write(self, number: int, value: Any) -> None:
        data, start = json.dumps(value, ensure_ascii=False).encode(), self._offset + number * _EACH
        self._memory[start : start + _HEADER.size + len(data)] = _HEADER.pack(len(data), zlib.crc32(data)) + data

    def read(self, number: int) -> Any:
        """None if nothing has been written, or if the writer is in the middle of it."""
        start = self._offset + number * _EACH
        length, checksum = _HEADER.unpack_from(self._memory, start)
        data = self._memory[start + _HEADER.size : start + _HEADER.size + min(length, _EACH)]
        return json.loads(data) if zlib.crc32(data) == checksum else None
