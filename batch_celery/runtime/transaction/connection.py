"""The life of a step's connection: opened on first use, replaced if it dies while idle, and closed with the claim."""

import threading
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.connections import PING_AFTER, driver_of
from batch_celery.db.database import Database, as_statements
from batch_celery.db.drivers.effects import ChangeScope
from batch_celery.db.step_connections import library_sql
from batch_celery.runtime.transaction.guard import Guard


class StepConnection:
    def __init__(self, database: Database, guard: Guard) -> None:
        self.database, self._guard = database, guard
        self.current: sa.Connection | None = None
        self.has_begun = False
        """A transaction is open on the server."""
        self.is_broken = False
        """The connection or a transaction was lost, through no fault of the step."""
        self._driver: Any = None
        self._used_at = 0.0
        self._checkout = ExitStack()

    def get(self) -> sa.Connection:
        """The connection. One that is known to be dead is replaced, unless the step would lose something with it."""
        if self.current is None:
            self.current = self._checkout.enter_context(self.database.connect(lent=True))
            self.current.begin()
            self._driver, self._used_at = driver_of(self.current), time.monotonic()
            return self.current
        self._guard.check_not_closed(self.current)
        if self.current.invalidated and not self.has_begun and self._driver.altered is not ChangeScope.SESSION:
            self._reconnect(self.current)
        return self.current

    def live(self) -> sa.Connection:
        """Like `get`, but a connection that has been idle for long is tested first."""
        connection = self.get()
        idle_for, self._used_at = time.monotonic() - self._used_at, time.monotonic()
        if idle_for > PING_AFTER and not self.has_begun and self.database.dialect.has_server:
            with suppress(DBAPIError), as_statements(connection):
                self._driver.send("SELECT 1")
        return self.get()

    def can_lend(self, database: Database) -> bool:
        """Whether `live` would give a connection to `database` that is as good as one from its pool."""
        if self.current is None or self.current.closed or self.current.invalidated:
            return False
        is_ours = database is self.database and self._driver.thread == threading.get_ident()
        return is_ours and not self._driver.altered and self._driver.is_free()

    def check(self) -> None:
        """Raise `TransactionEnded` if user code has ended the transaction."""
        self._guard.check(self.current if self.has_begun else None)

    def begin(self) -> None:
        """Begin a transaction on the server. `get` must have been called."""
        connection = self.current
        assert connection is not None
        # The step may have made its session read-only, and SQLite then refuses to take the write lock.
        needs_own_settings = self.database.dialect.begin_takes_write_lock and self._driver.altered
        with self._guard.paused(), library_sql(connection) if needs_own_settings else nullcontext():
            self.database.begin(connection)
        self.has_begun, self._driver = True, driver_of(connection)

    def begin_writable(self) -> sa.Connection:
        """The connection, in a transaction that can write. Call it while the guard is paused."""
        connection = self.get()
        if not self.has_begun:
            self.begin()
        if self._driver.asked_read_only:
            with as_statements(connection):
                only_reads = self._driver.only_reads()
            # The step has made its transaction read-only, so there are no writes to keep with the checkpoint.
            if only_reads:
                self.database.commit(connection)
                self.begin()
        return connection

    def execute(self, statement: str) -> None:
        """Run one of the library's own statements."""
        with self._guard.paused():
            self.get().exec_driver_sql(statement)

    def repeat_settings(self, statements: list[list[Any]]) -> None:
        connection = self.live()
        with as_statements(connection), closing(self._driver.cursor()) as cursor:
            for statement, parameters in statements:
                cursor.execute(statement, parameters)

    def note_transaction_ended(self) -> None:
        self.has_begun, self._used_at = False, time.monotonic()

    def close(self) -> None:
        self._checkout.close()
        self.current, self.has_begun = None, False

    def _reconnect(self, connection: sa.Connection) -> None:
        with self._guard.paused():
            self.database.reconnect(connection)
        self.database.lend(connection)
        connection.begin()
        self._driver = driver_of(connection)
