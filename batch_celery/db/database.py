"""Connections and transactions on one database."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, InvalidRequestError, SQLAlchemyError

from batch_celery.db import connections, forking
from batch_celery.db.dialects import MYSQL, dialect_of
from batch_celery.db.drivers.effects import Lasts
from batch_celery.db.drivers.silence import Bounds, time_left
from batch_celery.db.faults import Busy, NoConnection, ReadOnly, is_contention, is_disconnect, is_read_only
from batch_celery.errors import BatchError, ConfigurationError, RepositoryUnavailable
from batch_celery.model.settings import Settings
from batch_celery.model.text import redact

log = logging.getLogger("batch_celery")

T = TypeVar("T")

reconnect_timeout: ContextVar[float] = ContextVar("batch_patience", default=0.0)
"""For how many seconds this thread keeps trying to reach a database that is down."""

_MYSQL_USUAL = {"innodb_lock_wait_timeout": 3600, "idle_transaction_timeout": "DEFAULT"}
_PAUSE = 0.25
_sqlite_writers: dict[tuple[int, sa.URL], sa.Connection] = {}


class SelfDeadlock(BatchError):
    """This thread asked for SQLite's write lock while holding it."""


class Database:
    def __init__(self, url: sa.URL, setting: str, settings: Settings) -> None:
        self.url, self.setting = url, setting
        self.engine = connections.create_engine(url)
        self.dialect = dialect_of(self.engine)
        self.is_sqlite = self.engine.dialect.name == "sqlite"
        self.is_postgresql = self.engine.dialect.name == "postgresql"
        self.is_mysql = self.engine.dialect.name in MYSQL
        self.claim: ContextVar[str | None] = ContextVar("batch_claim", default=None)
        """In a step's own database: the claim that this thread works on, so that a later one can end its sessions."""
        self.server = (
            None if self.is_sqlite else connections.attach_server(self.engine, Bounds.of(settings), self.claim)
        )

    def __str__(self) -> str:
        return connections.describe(self.url)

    @contextmanager
    def connect(self, *, lent: bool = False) -> Iterator[sa.Connection]:
        """A connection on which each statement commits by itself, until `begin`. It is `lent` if it is for a step."""
        with ExitStack() as stack:
            if self.is_sqlite:
                stack.enter_context(forking.sqlite_use.taken())
            connection = self._reach(self.engine.connect)
            stack.enter_context(self.managing(connection))
            stack.callback(self.rollback, connection)
            if lent:
                self.lend(connection)
            yield connection

    @contextmanager
    def managing(self, connection: sa.Connection) -> Iterator[None]:
        """Close a connection on leaving, and report its loss as ours."""
        try:
            yield
        except DBAPIError as error:
            if is_disconnect(error) and connection.invalidated:
                raise self.unavailable(error) from error
            raise
        finally:
            connection.close()

    def lend(self, connection: sa.Connection) -> None:
        with as_statements(connection):
            connections.driver_of(connection).lend()

    def reconnect(self, connection: sa.Connection) -> None:
        """Put a new session behind a connection that has been lost."""
        self.rollback(connection)
        self._reach(lambda: connection.connection)

    @contextmanager
    def transaction(self, *, wait: bool = True, idle_limit: float | None = None) -> Iterator[sa.Connection]:
        """Commit on leaving. With `wait=False`, a lock that stays held for a second or two raises `Busy`.

        The server ends a transaction that is idle for `idle_limit` seconds, if it is PostgreSQL or MariaDB.
        """
        with self.connect() as connection:
            limits = self._limits(wait, idle_limit)
            try:
                self.begin(connection, wait=wait)
                if self.is_mysql and limits:
                    _set_session(connection, limits)
                elif self.is_postgresql:
                    for name, seconds in limits.items():
                        connection.exec_driver_sql(f"SET LOCAL {name} = '{seconds}s'")
                yield connection
                self.commit(connection)
            except DBAPIError as error:
                if not wait and is_contention(error):
                    raise Busy(f"Another process holds a lock in {self}.") from error
                raise
            finally:
                if self.is_mysql and limits and not connection.invalidated:
                    self.rollback(connection)
                    _set_session(connection, {name: _MYSQL_USUAL[name] for name in limits})

    def begin(self, connection: sa.Connection, *, wait: bool = True) -> None:
        writer = (threading.get_ident(), self.url)
        if self.is_sqlite and writer in _sqlite_writers:
            raise SelfDeadlock(
                f"This step already holds the write lock of {self}, and SQLite has only one. "
                "Pass connection=ctx.connection, or do this before using ctx.connection."
            )
        deadline = time.monotonic() + reconnect_timeout.get()
        for tries in range(1, 2**63):
            driver = connections.driver_of(connection)
            try:
                with as_statements(connection):
                    statement = driver.begin_statement()
                connection.exec_driver_sql(statement)
                break
            except DBAPIError as error:
                if wait and is_contention(error):
                    if tries == 15:
                        log.warning("Still waiting for the write lock of %s, which another process holds.", self)
                    continue
                # Nothing has happened on a connection that was found dead here, so a new one serves as well.
                if not connection.invalidated or driver.altered is Lasts.SESSION:
                    raise
                if tries > 1:
                    self._pause(error, deadline)
                self.reconnect(connection)
                if driver.lent:
                    self.lend(connection)
        if self.is_sqlite:
            _sqlite_writers[writer] = connection

    def commit(self, connection: sa.Connection) -> None:
        connection.commit()
        self._unlocked(connection)

    def rollback(self, connection: sa.Connection) -> None:
        """Never raises: a connection that cannot roll back is closed, which has the same effect."""
        try:
            connection.rollback()
            # After a commit that failed, SQLAlchemy takes the transaction for over, but SQLite may not.
            if not connection.invalidated and not connection.closed and connections.in_transaction(connection):
                connection.connection.rollback()
        except (SQLAlchemyError, self.engine.dialect.loaded_dbapi.Error):
            if not connection.closed:
                connection.invalidate()
                connection.rollback()
        finally:
            self._unlocked(connection)

    def evict(self, node_id: str, holder: int | str | None = None) -> None:
        """End the sessions of a node, or of one of its processes or claims, which would keep their locks for ever.

        Not being allowed to is no error, since a takeover may need none of those locks.
        """
        if self.is_sqlite:
            return
        try:
            with self.connect() as connection, as_statements(connection):
                connections.driver_of(connection).end_tagged(connections.tag(node_id, holder))
        except DBAPIError as error:
            log.warning(
                "Could not end the connections of node %s to %s, so it may keep its locks: %s. Let all workers log "
                "in as one database user.",
                node_id,
                self,
                str(error.orig).strip().partition("\n")[0],
            )

    def uptime(self) -> float:
        """Seconds since the server started."""
        if self.is_sqlite:
            return math.inf
        query = "SHOW GLOBAL STATUS LIKE 'Uptime'"
        if self.is_postgresql:
            query = "SELECT extract(epoch FROM now() - pg_postmaster_start_time())"
        with self.connect() as connection:
            return float(connection.exec_driver_sql(query).one()[-1])

    def unavailable(self, error: DBAPIError) -> RepositoryUnavailable:
        reason = redact(str(error.orig)).strip().partition("\n")[0]
        if is_read_only(error):
            return ReadOnly(f"Cannot write to the database {self}: {reason}. Point {self.setting} at the primary.")
        remedy = "its folder exists and is writable" if self.is_sqlite else "the server is running"
        return RepositoryUnavailable(
            f"Cannot use the database {self}: {reason}. Check {self.setting}, and that {remedy}."
        )

    def once_writable(self, work: Callable[[], T]) -> T:
        """Repeat `work` while the database is read-only, for as long as this thread would wait if it were down."""
        deadline = time.monotonic() + reconnect_timeout.get()
        while True:
            try:
                return work()
            except ReadOnly:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_PAUSE)

    def close(self) -> None:
        self.engine.dispose()
        if self.server is not None:
            self.server.forget_orphans()

    def _limits(self, wait: bool, idle_limit: float | None) -> dict[str, int]:
        """The server's names for these limits, and whole seconds."""
        limits = {}
        if not wait:
            limits["lock_timeout" if self.is_postgresql else "innodb_lock_wait_timeout"] = 1
        if idle_limit and self.is_postgresql:
            limits["idle_in_transaction_session_timeout"] = math.ceil(idle_limit)
        elif idle_limit and getattr(self.engine.dialect, "is_mariadb", False):
            limits["idle_transaction_timeout"] = math.ceil(idle_limit)
        return limits

    def _unlocked(self, connection: sa.Connection) -> None:
        writer = (threading.get_ident(), self.url)
        if self.is_sqlite and _sqlite_writers.get(writer) is connection:
            del _sqlite_writers[writer]

    def _reach(self, connect: Callable[[], T]) -> T:
        deadline = math.inf
        while True:
            try:
                return connect()
            except DBAPIError as error:
                failure = error
            except InvalidRequestError as error:  # New connections kept breaking as they were checked out.
                failure = DBAPIError(None, None, error)
            except TypeError as error:
                raise ConfigurationError(f"{self.setting} has an option that its driver lacks: {error}.") from None
            # From the first failure, or one silent connection could use up the time for all further tries.
            deadline = min(deadline, time.monotonic() + reconnect_timeout.get())
            self._pause(failure, deadline)

    def _pause(self, error: DBAPIError, deadline: float) -> None:
        if time.monotonic() >= deadline or time_left() <= 0:
            raise NoConnection(*self.unavailable(error).args) from None
        time.sleep(_PAUSE)


@contextmanager
def as_statements(connection: sa.Connection) -> Iterator[None]:
    """Have SQLAlchemy deal with the errors of what the driver sends by itself, and so notice a lost connection."""
    try:
        yield
    except connection.dialect.loaded_dbapi.Error as error:
        connection._handle_dbapi_exception(error, None, None, None, None)


def _set_session(connection: sa.Connection, values: Mapping[str, object]) -> None:
    connection.exec_driver_sql("SET " + ", ".join(f"SESSION {name} = {value}" for name, value in values.items()))
