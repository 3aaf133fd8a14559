"""What a worker's main process tells its pool, through shared memory. No signal reaches a busy child."""

import mmap
import os
import struct
import tempfile
import time
import weakref

from batch_celery.dispatch import batons

_LAYOUT = struct.Struct("d32s")
_DRAINING = _LAYOUT.size
_SIZE = _DRAINING + 1 + batons.SIZE
_PATH_VARIABLE = "_BATCH_CELERY_VITALS"


class Vitals:
    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = memory or mmap.mmap(-1, _SIZE)
        self.batons = batons.Batons(self._memory, _DRAINING + 1)

    @classmethod
    def for_spawned_pool(cls) -> "Vitals":
        """Spawned children inherit no memory, so it goes in a file that they find through the environment."""
        descriptor, path = tempfile.mkstemp(prefix="batch-celery-")
        with open(descriptor, "r+b") as file:
            file.truncate(_SIZE)
            vitals = cls(mmap.mmap(descriptor, _SIZE))
        os.environ[_PATH_VARIABLE] = path
        weakref.finalize(vitals, os.unlink, path)
        return vitals

    @classmethod
    def of_parent(cls) -> "Vitals | None":
        if (path := os.environ.get(_PATH_VARIABLE)) is None:
            return None
        with open(path, "r+b") as file:
            return cls(mmap.mmap(file.fileno(), _SIZE))

    def beat(self, node_id: str, moment: float) -> None:
        _LAYOUT.pack_into(self._memory, 0, moment, node_id.encode())

    def drain(self) -> None:
        self._memory[_DRAINING] = 1

    @property
    def draining(self) -> bool:
        return bool(self._memory[_DRAINING])

    @property
    def node_id(self) -> str:
        return str(_LAYOUT.unpack_from(self._memory)[1].rstrip(b"\0").decode())

    def reason_to_leave(self, node_id: str, silence_limit: float) -> str | None:
        """Why work that was claimed for `node_id` should not stay here, if it should not."""
        if self.draining:
            return "the worker was shutting down"
        if not node_id or time.monotonic() - _LAYOUT.unpack_from(self._memory)[0] > silence_limit:
            return "the worker could not record its heartbeat"
        return None if node_id == self.node_id else "the worker had been taken for dead"
