"""Signs that a process has died, which show sooner than a missed heartbeat."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from batch_celery.db.database import Database
from batch_celery.model.raising import contextmanager


class LockFiles:
    """A locked file for each node. The kernel frees the lock when the node's process dies.

    It is used only if the database has no server, since all nodes are then on one host.
    """

    def __init__(self, database: Database) -> None:
        self.folder = None if database.dialect.has_server else Path(f"{database.url.database}-nodes")

    @contextmanager
    def hold(self, node_id: str) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        self.folder.mkdir(exist_ok=True)
        with (self.folder / node_id).open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                self.forget(node_id)

    def is_released(self, node_id: str) -> bool:
        """True only if the node's process is certainly gone."""
        if self.folder is None:
            return False
        try:
            with (self.folder / node_id).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def forget(self, node_id: str) -> None:
        if self.folder is not None:
            with suppress(OSError):
                os.unlink(self.folder / node_id)


class DyingProcesses:
    """Pool processes of this host that may be about to die.

    Each is evicted once it is dead, since the server may not notice the death and would keep its locks.
    """

    def __init__(self, database: Database, wait: float) -> None:
        self.database, self.wait = database, wait
        self._expected: dict[tuple[str, int], float] = {}

    def expect(self, node_id: str, pid: int) -> None:
        self._expected[node_id, pid] = time.monotonic() + self.wait

    def evict_dead(self) -> None:
        for (node_id, pid), until in self._expected.copy().items():
            if dead := is_dead(pid):
                self.database.evict(node_id, pid)
            if dead or time.monotonic() > until:
                self._expected.pop((node_id, pid), None)


def is_dead(pid: int) -> bool:
    """Whether a process of this host has ended, even if it is a child that has yet to be reaped."""
    try:
        os.kill(pid, 0)
        return hasattr(os, "waitid") and os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ProcessLookupError:
        return True
    except OSError:
        return False
