"""What a worker's main process tells its pool, through shared memory. No signal reaches a busy child."""

import mmap
import os
import struct
import tempfile
import time
import weakref
import zlib

from batch_celery.dispatch.continuation import task_slots

_BEAT = struct.Struct("d32s")
_CHECKSUM = struct.Struct("I")
_COPY = _BEAT.size + _CHECKSUM.size
_DRAINING = 2 * _COPY
_SIZE = _DRAINING + 1 + task_slots.SIZE
_PATH_VARIABLE = "_BATCH_CELERY_VITALS"


class SharedState:
    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = memory or mmap.mmap(-1, _SIZE)
        if memory is None:
            self.beat("", 0.0)
        self.batons = task_slots.Batons(self._memory, _DRAINING + 1)

    @classmethod
    def for_spawned_pool(cls) -> "SharedState":
        """Spawned children inherit no memory, so it goes in a file that they find through the environment."""
        descriptor, path = tempfile.mkstemp(prefix="batch-celery-")
        with open(descriptor, "r+b") as file:
            file.truncate(_SIZE)
            shared_state = cls(mmap.mmap(descriptor, _SIZE))
        shared_state.beat("", 0.0)
        os.environ[_PATH_VARIABLE] = path
        weakref.finalize(shared_state, os.unlink, path)
        return shared_state

    @classmethod
    def of_parent(cls) -> "SharedState | None":
        if (path := os.environ.get(_PATH_VARIABLE)) is None:
            return None
        with open(path, "r+b") as file:
            return cls(mmap.mmap(file.fileno(), _SIZE))

    def beat(self, node_id: str, moment: float) -> None:
        """Write two copies in turn, so that one is whole even if this process is frozen halfway."""
        data = _BEAT.pack(moment, node_id.encode())
        for start in (0, _COPY):
            self._memory[start : start + _COPY] = data + _CHECKSUM.pack(zlib.crc32(data))

    def drain(self) -> None:
        self._memory[_DRAINING] = 1

    @property
    def draining(self) -> bool:
        return bool(self._memory[_DRAINING])

    @property
    def node_id(self) -> str:
        return self._last_beat()[1]

    def beaten_at(self) -> float:
        return self._last_beat()[0]

    def reason_to_leave(self, node_id: str, silence_limit: float) -> str | None:
        """Why work that was claimed for `node_id` should not stay here, if it should not."""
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
