"""Shared memory through which a pool process tells the main process which task it is running now."""

import json
import mmap
import struct
import zlib
from collections import deque
from typing import Any, Self, TypedDict

from batch_celery.dispatch.shared_memory import SharedMemory

_ENTRIES = 256
_ENTRY_SIZE = 8192
_HEADER = struct.Struct("II")
"""The length and the checksum of the JSON that follows."""
_MEMORY = SharedMemory("_BATCH_CELERY_CURRENT_TASKS", _ENTRIES * _ENTRY_SIZE)


class Progress(TypedDict, total=False):
    """How far a continuation has got. It is empty during the first task."""

    task: tuple[str, str, str, list[Any]]
    """The id, the name, the printed arguments and the arguments of the latest task."""
    unconfirmed_task_id: str
    """A task that will not run. A unit may have been claimed for it, and could not be given back."""


class CurrentTasks:
    """The main process allocates a numbered entry to a request. The process that runs the request writes to it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._free = deque(range(_ENTRIES))

    @classmethod
    def create(cls, *, for_spawned_pool: bool) -> Self:
        return cls(_MEMORY.create(for_spawned_pool=for_spawned_pool))

    @classmethod
    def of_parent(cls) -> Self:
        """For a spawned pool process that has been given an entry."""
        memory = _MEMORY.of_parent()
        assert memory is not None
        return cls(memory)

    def allocate(self) -> int | None:
        """None if every entry is in use."""
        if not self._free:
            return None
        entry = self._free.popleft()
        self.write(entry, {})
        return entry

    def release(self, entry: int) -> None:
        self._free.append(entry)

    def write(self, entry: int, progress: Progress) -> None:
        data, start = json.dumps(progress, ensure_ascii=False).encode(), entry * _ENTRY_SIZE
        self._memory[start : start + _HEADER.size + len(data)] = _HEADER.pack(len(data), zlib.crc32(data)) + data

    def read(self, entry: int) -> Progress:
        """Empty if the pool process is in the middle of a write."""
        start = entry * _ENTRY_SIZE
        length, checksum = _HEADER.unpack_from(self._memory, start)
        data = self._memory[start + _HEADER.size : start + _HEADER.size + min(length, _ENTRY_SIZE)]
        progress: Progress = json.loads(data) if zlib.crc32(data) == checksum else {}
        return progress
