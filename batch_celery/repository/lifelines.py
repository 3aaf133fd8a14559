"""Things that a node holds for as long as its process lives, so that its death shows before its silence does."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy.exc import DBAPIError

from batch_celery.repository.database import Database


class FileLifelines:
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

    def is_cut(self, node_id: str) -> bool:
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


class Session:
    """On PostgreSQL: a connection that stays open, and hears notifications. Behind a pooler it can do neither."""

    def __init__(self, database: Database, *channels: str) -> None:
        self.database, self.channels = database, channels
        self.possible = database.is_postgresql
        self.pid: int | None = None
        self._raw: Any = None

    def open(self) -> bool:
        """Connect if need be, and say whether there is a session now."""
        if self._raw is None and self.possible:
            with suppress(DBAPIError, self.database.engine.dialect.loaded_dbapi.Error):
                pooled = self.database.engine.raw_connection()
                if pooled.info["pooled"]:
                    self.possible = False
                    pooled.close()
                    return False
                raw: Any = pooled.dbapi_connection
                pooled.detach()
                self._raw, self._keeper = raw, pooled
                for channel in self.channels:
                    raw.execute(f"LISTEN {channel}")
                self.pid = raw.info.backend_pid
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
            self._raw.pgconn.consume_input()
            while self._raw.pgconn.notifies():
                pass
        except self._raw.Error:
            self.close()

    def close(self) -> None:
        if self._raw is not None:
            self._raw.close()
        self._raw = self.pid = None
