"""Things that a node holds for as long as its process lives, so that its death shows before its silence does."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from batch_celery.db.database import Database


class LockFiles:
    """On SQLite, which is on one host: a locked file for each node. The kernel frees the lock when the holder dies."""

    def __init__(self, database: Database) -> None:
        self.folder = Path(f"{database.url.database}-nodes") if database.is_sqlite else None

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
    """Pool processes of this host that may be dying. The server may not hear of a death, and keep their locks."""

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


class Session:
    """On PostgreSQL: a connection that stays open, and hears notifications. Behind a pooler it can do neither."""

    def __init__(self, database: Database, *channels: str) -> None:
        self.database, self.channels = database, channels
        self.possible = database.is_postgresql
        self.pid: int | None = None
        self._raw: Any = None
        self._opened_at = self._heard_at = 0.0
        self._asked_at: float | None = None

    def open(self) -> bool:
        """Connect if need be, and say whether there is a session now."""
        if self._raw is not None:
            self._check()
        if self._raw is None and self.possible:
            with suppress(SQLAlchemyError, self.database.engine.dialect.loaded_dbapi.Error):
                pooled = self.database.engine.raw_connection()
                raw: Any = pooled.dbapi_connection
                if raw.is_pooled():
                    self.possible = False
                    pooled.close()
                    return False
                pooled.detach()
                self._raw, self._keeper = raw, pooled
                for channel in self.channels:
                    raw.execute(f"LISTEN {channel}")
                self._opened_at = self._heard_at = time.monotonic()
                self.pid, self._asked_at = raw.info.backend_pid, None
            if self.pid is None:
                self.close()
        return self._raw is not None

    def renew(self) -> None:
        """Replace the session if the server has ended it."""
        for _ in ("its last message", "the end of the stream"):
            if self._raw is not None:
                self.drain()
        self.open()

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def drain(self) -> None:
        """Take in what has arrived. A broken session closes, and the next `open` replaces it."""
        try:
            pgconn = self._raw.pgconn
            pgconn.consume_input()
            while self._asked_at is not None and not pgconn.is_busy():
                if pgconn.get_result() is None:
                    self._heard_at, self._asked_at = time.monotonic(), None
            while pgconn.notifies():
                pass
        except self._raw.Error:
            self._give_up()

    def close(self) -> None:
        if self._raw is not None:
            self._raw.close()
        self._raw = self.pid = None

    def _check(self) -> None:
        """A silent session looks like one that has no news, so it is sent an empty query. Nothing waits for that."""
        moment, bounds = time.monotonic(), self._raw.server.bounds
        if self._raw.server.read_only_at > self._opened_at:
            self.close()
        elif self._asked_at is None and moment - self._heard_at >= bounds.answer_within:
            self._asked_at = moment
            try:
                self._raw.pgconn.send_query(b"")
            except self._raw.Error:
                self._give_up()
        elif self._asked_at is not None and moment - self._asked_at >= bounds.answer_within:
            self.drain()
            if self._raw is not None and self._asked_at is not None:
                self._give_up()

    def _give_up(self) -> None:
        self._raw.server.disown(self._raw.session)
        self.close()
