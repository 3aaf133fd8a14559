"""The transaction that user code shares with the step's checkpoint."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from batch_celery.db import step_connections, storage_engines
from batch_celery.db.connections import PING_AFTER, driver_of, in_transaction
from batch_celery.db.database import Database, as_statements
from batch_celery.db.drivers.effects import Lasts
from batch_celery.errors import TransactionEnded
from batch_celery.runtime.orm.loaded import LoadedObjects

if TYPE_CHECKING:
    from batch_celery.runtime.orm.session import StepSession

_START = r"(?:\s|--[^\n]*\n|/\*.*?\*/)*+"
_ENDING = r"COMMIT|END|ABORT|ROLLBACK(?!\s+(?:(?:WORK|TRANSACTION)\s+)?TO\b)|START\s+TRANSACTION|PREPARE\s+TRANSACTION"
_MYSQL_ENDING = r"BEGIN(?!\s+NOT)|(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY)|ALTER|RENAME|TRUNCATE|LOCK|GRANT"
_ENDS = re.compile(rf"{_START}(?:{_ENDING})\b", re.IGNORECASE | re.DOTALL)
_ENDS_ON_MYSQL = re.compile(rf"{_START}(?:{_ENDING}|{_MYSQL_ENDING})\b", re.IGNORECASE | re.DOTALL)
_READS = re.compile(rf"{_START}\(*(?:SELECT|SAVEPOINT|RELEASE|ROLLBACK)\b", re.IGNORECASE | re.DOTALL)
_SAVEPOINT = "batch_attempt"
_ITEM_SAVEPOINT = "batch_item"


class StepTransaction:
    """One connection for the life of a unit. Its transactions begin on first use, and only the engine ends them.

    An *attempt* is a piece of user code that may be skipped or retried. It gets a savepoint only if it touches SQL.
    """

    def __init__(self, database: Database, step: str, *, transactional: bool = True) -> None:
        self.database, self.step, self.transactional = database, step, transactional
        self.is_open = False
        self.touched = False
        """The attempt has done something that `keep` or `undo` must deal with."""
        self.broken = False
        """The connection or the transaction was lost through no fault of the step."""
        self.writes = 0
        """How many statements of user code may have changed something."""
        self.attached = 0
        """How many objects with unsaved changes were added to the session from outside. `undo` wipes those changes."""
        self.objects = LoadedObjects()
        self._resources, self._shield = ExitStack(), ExitStack()
        self._thread = threading.get_ident()
        self._driver: Any = None
        self._used_at = 0.0
        self._connection: sa.Connection | None = None
        self._session: StepSession | None = None
        self._guarded = self._ours = self._attempting = self._saved = self._began_in_attempt = False
        self._violation: TransactionEnded | None = None
        self._restores: dict[object, Callable[[], None]] = {}

    @property
    def connection(self) -> sa.Connection:
        """The connection, for user code."""
        connection = self._connect()
        if self.transactional:
            if not self._guarded:
                self._guard(connection)
            self._touch(connection)
        return connection

    @property
    def session(self) -> "StepSession":
        connection = self.connection
        if self._session is None:
            from batch_celery.runtime.orm.session import StepSession

            mode: Any = "create_savepoint" if self.transactional else "rollback_only"
            self._session = StepSession(connection, self.objects, join_transaction_mode=mode, expire_on_commit=False)
            sa.event.listen(self._session, "after_transaction_create", self._session_used)
            sa.event.listen(self._session, "detached_to_persistent", self._note_attached)
        return self._session

    @property
    def is_used(self) -> bool:
        """Whether user code may have left something to commit, or to be refused."""
        return self.is_open or self._violation is not None or self._session is not None

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A connection for user code that begins no transaction. It has the step's session, and takes no other."""
        if self.is_open:
            yield self.connection
        elif threading.get_ident() != self._thread:
            with self.database.connect(lent=True) as connection:
                yield connection
        else:
            with step_connections.view_of(self.database, self.live(), self.step) as connection:
                yield connection

    def can_lend(self, database: Database) -> bool:
        """Whether `live` would give a connection to `database` that is as good as one from its pool."""
        if self._connection is None or self._connection.closed or self._connection.invalidated:
            return False
        is_ours = database is self.database and self._driver.thread == threading.get_ident()
        return is_ours and not self._driver.altered and self._driver.is_free()

    def repeat_settings(self, statements: list[list[Any]]) -> None:
        """Make the settings that an earlier owner made in its session."""
        connection = self.live()
        with as_statements(connection), closing(self._driver.cursor()) as cursor:
            for statement, parameters in statements:
                cursor.execute(statement, parameters)

    def attempt(self) -> None:
        """From here until `no_attempts`, each `keep` or `undo` ends one attempt and starts the next."""
        self.flush()
        self._attempting = True

    def no_attempts(self) -> None:
        self._attempting = False

    def protect(self, key: object, snapshot: Callable[[], Callable[[], None]]) -> None:
        """Have something in memory put back if the attempt is undone. `snapshot` returns the way to do that."""
        if self._attempting and key not in self._restores:
            self._restores[key] = snapshot()
            self.touched = True

    def keep(self) -> None:
        self.flush()
        if self._saved:
            self._execute(f"RELEASE SAVEPOINT {_SAVEPOINT}")
        self._next_attempt()

    def undo(self) -> None:
        self._check()
        for restore in self._restores.values():
            restore()
        # New objects keep their ids through a rollback, and SQLite would give the same ones to the next writer.
        if self._began_in_attempt and not (self._saved and self._session is not None):
            self.rollback()
        else:
            try:
                if self._session is not None:
                    self._session.rollback()
                if self._saved:
                    self._execute(f"ROLLBACK TO SAVEPOINT {_SAVEPOINT}")
                    self._execute(f"RELEASE SAVEPOINT {_SAVEPOINT}")
            except SQLAlchemyError:
                self.broken = True  # MySQL answers a deadlock by rolling everything back.
                raise
        self._next_attempt()

    @contextmanager
    def item(self) -> Iterator[Callable[[], None]]:
        """A savepoint around several attempts. Gives a function that takes back all of their SQL."""
        self.flush()
        self._touch(self._connect())
        self._execute(f"SAVEPOINT {_ITEM_SAVEPOINT}")

        def take_back() -> None:
            self._execute(f"ROLLBACK TO SAVEPOINT {_ITEM_SAVEPOINT}")
            if self._session is not None:
                self._session.expire_all()

        yield take_back
        self.flush()
        self._execute(f"RELEASE SAVEPOINT {_ITEM_SAVEPOINT}")

    def take(self) -> sa.Connection:
        """Hand the transaction, begun if need be, to the engine. `commit` or `rollback` must follow."""
        self._attempting = False
        self.flush()
        self._check()
        connection = self._connect()
        self._ours = True
        if not self.is_open:
            self._begin(connection)
        if self._driver.asked_read_only and self._only_reads(connection):
            self.database.commit(connection)
            self._begin(connection)
        self._shield.enter_context(step_connections.own_sql(connection))
        return connection

    def give_back(self) -> None:
        """After `take`: put the step's own settings in force again, for its code or its deferred triggers."""
        self._shield.close()

    def commit(self) -> None:
        assert self._connection is not None
        self.give_back()
        self.database.commit(self._connection)
        self._reset(self._connection)

    def rollback(self) -> None:
        if (connection := self._connection) is None:
            return
        self._ours = True
        with suppress(SQLAlchemyError):
            self.give_back()
        self.broken |= connection.invalidated
        if self._session is not None:
            with suppress(SQLAlchemyError):
                self._session.rollback()
        self.database.rollback(connection)
        self._violation = None
        self._reset(connection)

    def close(self) -> None:
        self._ours = True
        with self._resources:
            with suppress(SQLAlchemyError):
                self.give_back()
            if self._session is not None:
                with suppress(SQLAlchemyError):
                    self._session.discard()
        self._connection = self._session = None
        self.is_open = self._guarded = self._ours = False

    def _connect(self) -> sa.Connection:
        if self._connection is not None and self._connection.closed:
            raise self._ended("closed ctx.connection")
        if self._connection is None:
            self._connection = self._resources.enter_context(self.database.connect(lent=True))
            self._connection.begin()
            self._driver, self._used_at = driver_of(self._connection), time.monotonic()
        elif self._connection.invalidated and not self.is_open and self._driver.altered is not Lasts.SESSION:
            self._reconnect(self._connection)
        return self._connection

    def live(self) -> sa.Connection:
        """The connection, replaced if it has died while it was idle."""
        connection = self._connect()
        idle_for, self._used_at = time.monotonic() - self._used_at, time.monotonic()
        if idle_for > PING_AFTER and not (self.is_open or self.database.is_sqlite):
            with suppress(DBAPIError), as_statements(connection):
                self._driver.send("SELECT 1")
        return self._connect()

    def _only_reads(self, connection: sa.Connection) -> bool:
        with as_statements(connection):
            return bool(self._driver.only_reads())

    def _reconnect(self, connection: sa.Connection) -> None:
        ours, self._ours = self._ours, True
        try:
            self.database.reconnect(connection)
        finally:
            self._ours = ours
        self.database.lend(connection)
        connection.begin()
        self._driver = driver_of(connection)

    def _reset(self, connection: sa.Connection) -> None:
        self.is_open = self._ours = False
        self._used_at = time.monotonic()
        self._next_attempt()
        if self._session is not None:
            self._session.expire_all()
        if connection.closed or connection.invalidated:
            self.close()
        else:
            # Nothing goes to the server. It keeps a session that user code holds on to from owning the transaction.
            connection.begin()

    def _next_attempt(self) -> None:
        self.touched = self._saved = self._began_in_attempt = False
        self._restores.clear()

    def _begin(self, connection: sa.Connection) -> None:
        ours, self._ours = self._ours, True
        try:
            # SQLite refuses to begin under PRAGMA query_only.
            with (
                step_connections.own_sql(connection)
                if self.database.is_sqlite and self._driver.altered
                else nullcontext()
            ):
                self.database.begin(connection)
        finally:
            self._ours = ours
        self.is_open, self._driver = True, driver_of(connection)

    def _touch(self, connection: sa.Connection) -> None:
        self._check()
        if not self.is_open:
            self._begin(connection)
            self._began_in_attempt = self._attempting
            self.touched |= self._attempting
        if self._attempting and not self._saved and (self.database.is_sqlite or not self._began_in_attempt):
            self._execute(f"SAVEPOINT {_SAVEPOINT}")
            self.touched = self._saved = True

    def _session_used(self, *event: Any) -> None:
        # Adding or changing an object sends no SQL yet, and may go through a session that user code has kept.
        # Even with no attempts: an item's work is flushed, so that a later item's rollback() cannot take it along.
        self.touched = True

    def _note_attached(self, session: object, instance: Any) -> None:
        self.attached += sa.inspect(instance).modified

    def flush(self) -> None:
        if self._session is not None and self._session.in_transaction():
            self._session.commit()

    def _execute(self, statement: str) -> None:
        ours, self._ours = self._ours, True
        try:
            self._connect().exec_driver_sql(statement)
        finally:
            self._ours = ours

    def _check(self) -> None:
        if self._violation is not None:
            raise self._violation
        connection = self._connection
        if self.is_open and connection is not None:
            if connection.closed:
                raise self._ended("closed ctx.connection")
            if not connection.invalidated and not in_transaction(connection):
                raise self._ended("ended the transaction through the driver, or ran a statement that does so")

    def _guard(self, connection: sa.Connection) -> None:
        ends = _ENDS_ON_MYSQL if self.database.is_mysql else _ENDS

        def before_statement(_: Any, cursor: Any, statement: str, *rest: Any) -> None:
            if not self._ours:
                if ends.match(statement):
                    raise self._ended(f"ran {' '.join(statement.split()[:2])}, which ends the transaction")
                self._touch(connection)
                self.writes += not _READS.match(statement)

        def before_commit(_: Any) -> None:
            if not self._ours:
                raise self._ended("called commit() on ctx.connection")

        def before_rollback(_: Any) -> None:
            if not self._ours:
                self._ended("called rollback() on ctx.connection")

        sa.event.listen(connection, "before_cursor_execute", before_statement)
        sa.event.listen(connection, "commit", before_commit)
        sa.event.listen(connection, "rollback", before_rollback)
        if self.database.is_mysql:
            storage_engines.guard(connection)
        self._guarded = True

    def _ended(self, deed: str) -> TransactionEnded:
        # Kept, so that the step fails even if user code catches it.
        self._violation = TransactionEnded(
            f"Step {self.step!r} {deed}. The step commits its own writes, together with its checkpoint. Use "
            "ctx.connection.begin_nested() for a part that may fail, and a tasklet with transactional=False for "
            "statements that commit by themselves."
        )
        return self._violation
