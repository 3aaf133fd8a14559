"""What the library needs to know about a database."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import sqlalchemy as sa

from batch_celery.db import sql_text
from batch_celery.db.diagnostics import Diagnostics
from batch_celery.db.drivers.base import Driver
from batch_celery.db.drivers.setting_log import Setting
from batch_celery.db.error_codes import ErrorCodes


class DriverModule(NamedTuple):
    """Where a driver's `Connection` class is. It is imported on first use, since its package may not be installed."""

    name: str
    """SQLAlchemy's name for the driver, as in postgresql+psycopg://."""
    path: str
    package: str
    """What to install."""
    module: str
    """What that package is imported as."""

    def is_installed(self) -> bool:
        try:
            importlib.import_module(self.module)
        except ImportError:
            return False
        return True

    def load(self) -> type[Driver]:
        connection_class: type[Driver] = importlib.import_module(self.path).Connection
        return connection_class


class Limits(NamedTuple):
    """The statements that limit the waits of one transaction."""

    after_begin: Sequence[str] = ()
    after_end: Sequence[str] = ()


class Dialect:
    """One kind of database, whichever driver reaches it. A subclass overrides what differs from these defaults."""

    title: ClassVar[str]
    """Its name in messages."""
    names: ClassVar[tuple[str, ...]]
    """SQLAlchemy's names for it, with which a URL starts."""
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other names with which hosts start their URLs."""
    drivers: ClassVar[tuple[DriverModule, ...]]
    """If a URL names none, the first that is installed is used."""
    extra: ClassVar[str | None] = None
    """The extra of batch-celery that installs a driver, for an app that has none."""
    errors: ClassVar[ErrorCodes]
    diagnostics: ClassVar[Diagnostics] = Diagnostics()

    has_server: ClassVar[bool] = True
    """Connections can be lost, and can end each other's sessions. Otherwise the database is a file on this host."""
    has_one_writer: ClassVar[bool] = False
    """One write lock covers the whole database."""
    write_lock_wait: ClassVar[float] = 0.0
    """With one writer: for how many seconds a statement waits for that lock."""
    begin_takes_write_lock: ClassVar[bool] = False
    """So a session that a step has made read-only cannot begin a transaction."""
    has_notifications: ClassVar[bool] = False
    """A session can listen on a channel. Its drivers are then `ListeningDriver`s."""
    can_select_and_update_at_once: ClassVar[bool] = False
    """One statement can choose rows, lock them, update them and return them."""
    reuses_rolled_back_ids: ClassVar[bool] = False
    """After a rollback, the next writer gets the ids that the rolled-back rows had."""
    streaming_blocks_connection: ClassVar[bool] = False
    """While a result is being streamed, the connection can run no other statement."""

    syntax: ClassVar[sql_text.Syntax] = sql_text.STANDARD
    timestamp_type: ClassVar[sa.types.TypeEngine[Any]] = sa.DateTime(timezone=True)
    long_text_type: ClassVar[sa.types.TypeEngine[Any]] = sa.Text()

    # Templates of SQL expressions. {0} and {1} stand for the arguments.
    now_sql: ClassVar[str]
    now_plus_seconds_sql: ClassVar[str]
    seconds_between_sql: ClassVar[str]
    position_in_sql: ClassVar[str] = "instr({0}, {1})"
    session_is_gone_sql: ClassVar[str | None] = None
    """Whether the `ListeningSession` with the process id {0} has ended."""

    uptime_query: ClassVar[str | None] = None
    """Its last column is the seconds since the server started."""
    lock_schema: ClassVar[str | None] = None
    """Waits until no other process is changing tables. Not needed with one writer."""
    unlock_schema: ClassVar[str | None] = None
    """Needed if that lock outlasts its transaction."""

    def driver_for(self, url: sa.URL) -> DriverModule | None:
        """The driver that a URL asks for, or None if that one is not supported."""
        name = url.drivername.partition("+")[2]
        if not name:
            return next((driver for driver in self.drivers if driver.is_installed()), self.drivers[0])
        named = next((driver for driver in self.drivers if driver.name == name), None)
        # One driver can pose as another, as after pymysql.install_as_MySQLdb().
        actual = getattr(sys.modules.get(named.module), "__name__", None) if named else None
        return next((driver for driver in self.drivers if driver.module == actual), named)

    def for_reading(self, url: sa.URL) -> sa.URL:
        """A form of a checked URL with which connecting neither creates nor changes the database."""
        return url

    def normalize_url(self, url: sa.URL, setting: str) -> sa.URL:
        """The URL in the form in which it is compared and used. Raises ConfigurationError if it cannot serve."""
        return url

    def file_of(self, connection: sa.Connection) -> str | None:
        """The path of the connection's database, if that is a file."""
        return None

    def limits(self, connection: sa.Connection, lock_wait: int | None, idle: int | None) -> Limits:
        """Limit the seconds for which a transaction waits for a lock, and those for which it may be idle."""
        return Limits()

    def migrating(self, connection: sa.Connection) -> AbstractContextManager[None]:
        """Surrounds the migration scripts."""
        return nullcontext()

    def join_transaction(self, connection: sa.Connection) -> bool:
        """Get a caller's own connection ready for a savepoint. False if it is in autocommit, with nothing to join."""
        raw: Any = connection.connection.dbapi_connection
        return getattr(raw, "in_transaction", False) or not self.is_in_autocommit(raw)

    def is_in_autocommit(self, raw: Any) -> bool:
        """Whether a driver's connection commits each statement by itself."""
        return bool(raw.autocommit)

    def ends_transaction(self, statement: str) -> bool:
        return self.syntax.ends_transaction.match(statement) is not None

    def upsert(self, table: sa.Table, row: dict[str, Any], key: list[str], update: dict[str, Any]) -> sa.Insert:
        """A statement that inserts `row` or, if its unique `key` is taken, applies `update` to the existing row."""
        raise NotImplementedError

    def notify_statement(self, channel: str) -> str | None:
        """What wakes the channel's listeners when the transaction commits. None without notifications."""
        return None

    def with_notification(self, insert: sa.Insert, channel: str) -> sa.Insert:
        """Make an INSERT do the same, with no further round trip."""
        return insert

    def insert_many(
        self, connection: sa.Connection, table: sa.Table, shared: dict[str, Any], columns: dict[str, Sequence[Any]]
    ) -> None:
        """Insert rows in order. All have the values in `shared`, and each has one value of each of the `columns`."""
        rows = zip(*columns.values(), strict=True)
        connection.execute(table.insert(), [shared | dict(zip(columns, row, strict=True)) for row in rows])

    def encodable(self, connection: sa.Connection, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The rows, with escapes in place of the characters that the database cannot store."""
        return rows

    def with_values(self, connection: sa.Connection, setting: Setting) -> list[Setting]:
        """A recorded statement that changed session settings, with their present values in place of expressions."""
        return [setting]

    def known_violations(self, connection: sa.Connection) -> list[Any]:
        """The violations of deferred constraints that are already stored, and so are no fault of a later write."""
        return []

    def check_deferred(self, connection: sa.Connection, known: list[Any]) -> None:
        """Raise now what a commit would raise for a deferred constraint. `known` is from `known_violations`."""

    def require_rollback(self, connection: sa.Connection, table: sa.Table) -> None:
        """Raise `StepError` if a write to the table could not be rolled back."""

    def guard_writes(self, connection: sa.Connection) -> None:
        """From now on, apply `require_rollback` to each table that the connection is about to write to."""
