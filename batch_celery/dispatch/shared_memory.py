"""Memory that a worker's main process shares with its pool processes."""

import mmap
import os
import tempfile
import weakref
from dataclasses import dataclass


@dataclass(frozen=True)
class SharedMemory:
    """A forked process inherits the memory. For a spawned one it is in a file, whose path is in `variable`."""

    variable: str
    size: int

    def create(self, *, for_spawned_pool: bool) -> mmap.mmap:
        """Call this before the pool starts."""
        if not for_spawned_pool:
            return mmap.mmap(-1, self.size)
        descriptor, path = tempfile.mkstemp(prefix="batch-celery-")
        with open(descriptor, "r+b") as file:
            file.truncate(self.size)
            memory = mmap.mmap(descriptor, self.size)
        os.environ[self.variable] = path
        weakref.finalize(memory, os.unlink, path)
        return memory

    def of_parent(self) -> mmap.mmap | None:
        """The memory of the worker that spawned this process, or None if no worker did."""
        if (path := os.environ.get(self.variable)) is None:
            return None
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), self.size)
