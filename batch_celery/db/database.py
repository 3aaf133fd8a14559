"""Connections and transactions on one database."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, InvalidRequestError, SQLAlchemyError

from batch_celery.db import connections, forking, queued
from batch_celery.db.dialects import dialect_named, dialect_of
from batch_celery.db.drivers.effects import ChangeScope
from batch_celery.db.drivers.queues import Request
from batch_celery.db.drivers.remote import RemoteDriver, Server
from batch_celery.db.drivers.silence import Bounds, time_left
from batch_celery.db.faults import Busy, NoConnection, ReadOnly, is_contention, is_disconnect, is_read_only
from batch_celery.errors import BatchError, ConfigurationError, RepositoryUnavailable
from batch_celery.model.raising import contextmanager
from batch_celery.model.settings import Settings
from batch_celery.model.text import redact

log = logging.getLogger("batch_celery")

T = TypeVar("T")

reconnect_timeout: ContextVar[float] = ContextVar("batch_reconnect_timeout", default=0.0)
"""For how many seconds this thread keeps trying to reach a database that is down."""

_PAUSE = 0.25
_write_lock_holders: dict[tuple[int, sa.URL], sa.Connection] = {}
"""For databases with one writer: the connection that holds the write lock, by thread and URL."""


class SelfDeadlock(BatchError):
    """This thread asked for the database's only write lock while it was already holding it."""


class Database:
    def __init__(self, url: sa.URL, setting: str, settings: Settings, *, read_only: bool = False) -> None:
        self.url, self.setting, self.read_only = url, setting, read_only
        driver = connections.load_driver(url)
        self.engine = connections.create_engine(
            dialect_named(url.get_backend_name()).for_reading(url) if read_only else url, driver
        )
        self.dialect = dialect_of(self.engine)
        self.claim: ContextVar[str | None] = ContextVar("batch_claim", default=None)
        """In a step database: the tag of the claim that this thread works on. A later owner evicts by that tag."""
        self.server: Server | None = None
        if issubclass(driver, RemoteDriver):
            self.server = connections.attach_server(self.engine, driver, Bounds.of(settings), self.claim)

    def __str__(self) -> str:
        return connections.describe(self.url)

    @contextmanager
    def connect(self, *, lent: bool = False) -> Iterator[sa.Connection]:
        """A connection on which each statement commits by itself, until `begin`.

        Pass `lent=True` if a step's code will use it; see `Driver`.
        """
        with ExitStack() as stack:
            if not self.dialect.has_server:
                stack.enter_context(forking.embedded_database_use.taken())
            connection = self._connect_with_retries(self.engine.connect)
            stack.enter_context(self.managing(connection))
            stack.callback(self.rollback, connection)
            if lent:
                self.lend(connection)
            yield connection

    @contextmanager
    def managing(self, connection: sa.Connection) -> Iterator[None]:
        """Close a connection on leaving. If it was lost, raise RepositoryUnavailable in place of the driver's error."""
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
        """Make a lost connection usable again, on a new session."""
        self.rollback(connection)
        self._connect_with_retries(lambda: connection.connection)

    @contextmanager
    def transaction(self, *, wait: bool = True, idle_limit: float | None = None) -> Iterator[sa.Connection]:
        """Commit on leaving. With `wait=False`, a lock that stays held for a second or two raises `Busy`.

        The server ends a transaction that is idle for `idle_limit` seconds, if it is PostgreSQL or MariaDB.
        """
        with self.connect() as connection, self._in_transaction(connection, wait, idle_limit, self.begin):
            yield connection

    def transact(self, work: Callable[[sa.Connection], T], *, wait: bool = True, idle_limit: float | None = None) -> T:
        """Call `work` in a `transaction`, whose BEGIN travels with the first statements if the driver has a queue.

        A dead connection is then found only in `work`, which is called again on a new one.
        """
        deadline = time.monotonic() + reconnect_timeout.get()
        begins: list[Request] = []

        def begin(connection: sa.Connection, *, wait: bool) -> None:
            if (queue := queued.queue_of(connection)) is None:
                self.begin(connection, wait=wait)
            else:
                begins.append(queue.add_command(connections.driver_of(connection).begin_statement()))

        is_first = True
        while True:
            begins.clear()
            with self.connect() as connection:
                try:
                    with self._in_transaction(connection, wait, idle_limit, begin):
                        result = work(connection)
                        # Only a transaction whose COMMIT has not been sent may be repeated.
                        if begins and not begins[0].is_answered:
                            queued.flush(connection)
                        return result
                except DBAPIError as error:
                    if not (begins and not begins[0].is_answered and connection.invalidated):
                        raise
                    if not is_first:
                        self._pause_or_give_up(error, deadline)
                    is_first = False

    @contextmanager
    def _in_transaction(
        self, connection: sa.Connection, wait: bool, idle_limit: float | None, begin: Callable[..., None]
    ) -> Iterator[None]:
        limits = self.dialect.limits(connection, None if wait else 1, math.ceil(idle_limit) if idle_limit else None)
        try:
            begin(connection, wait=wait)
            for statement in limits.after_begin:
                queued.send_command(connection, statement)
            yield
            self.commit(connection)
        except DBAPIError as error:
            if not wait and is_contention(error):
                raise Busy(f"Another process holds a lock in {self}.") from error
            raise
        finally:
            if limits.after_end and not connection.invalidated:
                self.rollback(connection)
                for statement in limits.after_end:
                    connection.exec_driver_sql(statement)

    def begin(self, connection: sa.Connection, *, wait: bool = True) -> None:
        writer = (threading.get_ident(), self.url)
        if self.dialect.has_one_writer and writer in _write_lock_holders:
            raise SelfDeadlock(
                f"This step already holds the write lock of {self}, and {self.dialect.title} has only one. "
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
                # A connection that is found dead at BEGIN has lost no work, so it can be replaced. The exception is one
                # whose session a step has changed.
                if not connection.invalidated or driver.altered is ChangeScope.SESSION:
                    raise
                if tries > 1:
                    self._pause_or_give_up(error, deadline)
                self.reconnect(connection)
                if driver.lent:
                    self.lend(connection)
        if self.dialect.has_one_writer:
            _write_lock_holders[writer] = connection

    def commit(self, connection: sa.Connection) -> None:
        connection.commit()
        self._forget_write_lock(connection)

    def rollback(self, connection: sa.Connection) -> None:
        """Never raises: a connection that cannot roll back is closed, which has the same effect."""
        try:
            connection.rollback()
            # After a failed commit, SQLAlchemy believes that the transaction is over. On SQLite it may still be open.
            if not connection.invalidated and not connection.closed and connections.in_transaction(connection):
                connection.connection.rollback()
        except (SQLAlchemyError, self.engine.dialect.loaded_dbapi.Error):
            if not connection.closed:
                connection.invalidate()
                connection.rollback()
        finally:
            self._forget_write_lock(connection)

    def evict(self, node_id: str, holder: int | str | None = None) -> None:
        """End the sessions of a node, or of one of its processes or claims, to free their locks.

        Lacking the permission is only logged, since a takeover may need none of those locks.
        """
        if not self.dialect.has_server:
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
        if (query := self.dialect.uptime_query) is None:
            return math.inf
        with self.connect() as connection:
            return float(connection.exec_driver_sql(query).one()[-1])

    def unavailable(self, error: DBAPIError) -> RepositoryUnavailable:
        reason = redact(str(error.orig)).strip().partition("\n")[0]
        if is_read_only(error):
            return ReadOnly(f"Cannot write to the database {self}: {reason}. Point {self.setting} at the primary.")
        of_file = "the file exists and is readable" if self.read_only else "its folder exists and is writable"
        remedy = "the server is running" if self.dialect.has_server else of_file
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

    def _forget_write_lock(self, connection: sa.Connection) -> None:
        writer = (threading.get_ident(), self.url)
        if self.dialect.has_one_writer and _write_lock_holders.get(writer) is connection:
            del _write_lock_holders[writer]

    def _connect_with_retries(self, connect: Callable[[], T]) -> T:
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
            # The time counts from the first failure. Otherwise one silent try could use it all up.
            deadline = min(deadline, time.monotonic() + reconnect_timeout.get())
            self._pause_or_give_up(failure, deadline)

    def _pause_or_give_up(self, error: DBAPIError, deadline: float) -> None:
        if time.monotonic() >= deadline or time_left() <= 0:
            raise NoConnection(*self.unavailable(error).args) from None
        time.sleep(_PAUSE)


@contextmanager
def as_statements(connection: sa.Connection) -> Iterator[None]:
    """Treat errors of direct calls to the driver as SQLAlchemy treats those of statements.

    It then wraps them, and notices a lost connection.
    """
    try:
        yield
    except connection.dialect.loaded_dbapi.Error as error:
        connection._handle_dbapi_exception(error, None, None, None, None)
