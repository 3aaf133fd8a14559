"""What a worker's main process and its pool tell each other. They share memory, as a busy one reads no messages."""

import mmap
import struct
import time
import zlib
from typing import Self

from batch_celery.dispatch.shared_memory import SharedMemory

# The memory holds two copies of the last heartbeat, each with a checksum, and then one byte for each flag.
_BEAT = struct.Struct("d32s")
_CHECKSUM = struct.Struct("I")
_COPY = _BEAT.size + _CHECKSUM.size
_DRAINING = 2 * _COPY
_NEW_SLEEPER = _DRAINING + 1
_MEMORY = SharedMemory("_BATCH_CELERY_SHARED_STATE", _NEW_SLEEPER + 1)


class SharedState:
    """The node's id, its last heartbeat, and whether it is shutting down."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    @classmethod
    def create(cls, *, for_spawned_pool: bool = False) -> Self:
        shared_state = cls(_MEMORY.create(for_spawned_pool=for_spawned_pool))
        shared_state.beat("", 0.0)
        return shared_state

    @classmethod
    def of_parent(cls) -> Self | None:
        """The state of the worker that spawned this process, or None if no worker did."""
        memory = _MEMORY.of_parent()
        return None if memory is None else cls(memory)

    def beat(self, node_id: str, moment: float) -> None:
        """Write the two copies one after the other, so that one is whole even if this process is frozen halfway."""
        data = _BEAT.pack(moment, node_id.encode())
        for start in (0, _COPY):
            self._memory[start : start + _COPY] = data + _CHECKSUM.pack(zlib.crc32(data))

    def drain(self) -> None:
        self._memory[_DRAINING] = 1

    @property
    def draining(self) -> bool:
        return bool(self._memory[_DRAINING])

    def note_sleeper(self) -> None:
        self._memory[_NEW_SLEEPER] = 1

    def take_sleeper_note(self) -> bool:
        """Whether a unit has gone to sleep in this worker since the last call."""
        if is_noted := bool(self._memory[_NEW_SLEEPER]):
            self._memory[_NEW_SLEEPER] = 0
        return is_noted

    @property
    def node_id(self) -> str:
        return self._last_beat()[1]

    def beaten_at(self) -> float:
        return self._last_beat()[0]

    def reason_to_leave(self, node_id: str, silence_limit: float) -> str | None:
        """Why work that was claimed under `node_id` must move to another worker. None if it may stay."""
        if self.draining:
            return "the worker was shutting down"
        moment = time.monotonic()
        beaten_at, current_id = self._last_beat()
        if not node_id or moment - beaten_at > silence_limit:
            return "the worker could not record its heartbeat"
        return None if node_id == current_id else "the worker had been taken for dead"

    def _last_beat(self) -> tuple[float, str]:
        while True:
            for start in (0, _COPY):
                copy = self._memory[start : start + _COPY]
                if _CHECKSUM.unpack_from(copy, _BEAT.size)[0] == zlib.crc32(copy[: _BEAT.size]):
                    moment, node_id = _BEAT.unpack_from(copy)
                    return moment, node_id.rstrip(b"\0").decode()
