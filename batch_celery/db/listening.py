"""A connection that stays open to hear notifications."""

import time
from contextlib import suppress
from typing import cast

from sqlalchemy.exc import SQLAlchemyError

from batch_celery.db.database import Database
from batch_celery.db.drivers.remote import ListeningDriver


class ListeningSession:
    """Listens on some channels. Other nodes can see that it has ended, which shows a death sooner than silence does.

    It never opens if the database has no notifications, or is behind a connection pooler.
    """

    def __init__(self, database: Database, *channels: str) -> None:
        self.database, self.channels = database, channels
        self.possible = database.dialect.has_notifications
        self.pid: int | None = None
        """The server's process id for the session, while it is open."""
        self._driver: ListeningDriver | None = None
        self._opened_at = self._heard_at = 0.0
        self._pinged_at: float | None = None

    def open(self) -> bool:
        """Connect if need be, and say whether there is a session now."""
        if self._driver is not None:
            self._check(self._driver)
        if self._driver is None and self.possible:
            with suppress(SQLAlchemyError, self.database.engine.dialect.loaded_dbapi.Error):
                self._connect()
            if self.pid is None:
                self.close()
        return self._driver is not None

    def renew(self) -> None:
        """Replace the session if the server has ended it."""
        # The first read gets the server's last message. Only the second finds the end of the stream.
        self.drain()
        self.drain()
        self.open()

    def fileno(self) -> int:
        assert self._driver is not None
        return self._driver.fileno()

    def drain(self) -> None:
        """Read what has arrived, without waiting. A broken session closes, and the next `open` replaces it."""
        if (driver := self._driver) is None:
            return
        try:
            if driver.take_input(pinged=self._pinged_at is not None):
                self._heard_at, self._pinged_at = time.monotonic(), None
        except driver.failure:
            self._give_up(driver)

    def close(self) -> None:
        if self._driver is not None:
            self._driver.close()
        self._driver = self.pid = None

    def _connect(self) -> None:
        pooled = self.database.engine.raw_connection()
        driver = cast(ListeningDriver, pooled.dbapi_connection)
        if driver.is_pooled():
            self.possible = False
            pooled.close()
            return
        pooled.detach()
        # SQLAlchemy's wrapper is kept, so that collecting it cannot close the connection.
        self._driver, self._wrapper = driver, pooled
        self.pid, self._pinged_at = driver.listen(self.channels), None
        self._opened_at = self._heard_at = time.monotonic()

    def _check(self, driver: ListeningDriver) -> None:
        """Ping a quiet session, since a dead one looks just like one with no news. This never waits for the answer."""
        moment, limit = time.monotonic(), driver.server.bounds.answer_within
        if driver.server.read_only_at > self._opened_at:
            self.close()
        elif self._pinged_at is None and moment - self._heard_at >= limit:
            self._pinged_at = moment
            try:
                driver.send_ping()
            except driver.failure:
                self._give_up(driver)
        elif self._pinged_at is not None and moment - self._pinged_at >= limit:
            self.drain()
            if self._driver is not None and self._pinged_at is not None:
                self._give_up(driver)

    def _give_up(self, driver: ListeningDriver) -> None:
        driver.server.add_orphan(driver.session)
        self.close()
