"""What keeps a whole repository from being read or written: locked tables, or a read-only database."""

import itertools
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar

from batch_celery.db.database import Database
from batch_celery.db.drivers.silence import time_left, time_limit
from batch_celery.db.faults import TablesLocked, is_contention
from batch_celery.errors import RepositoryUnavailable
from batch_celery.queries import locks
from batch_celery.repository import migrate, schema

T = TypeVar("T")

_FIRST_WAIT = 2.0
# A lock that is only asked for holds up those who come after it too.
_POSTGRESQL_HOLDERS = """
    SELECT DISTINCT pid, usename, application_name FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND relation IN (SELECT to_regclass(name) FROM unnest(%s::text[]) name) AND mode = ANY(%s) ORDER BY 1"""
_AGAINST_READS = ["AccessExclusiveLock"]
_AGAINST_WRITES = [*_AGAINST_READS, "ExclusiveLock", "ShareRowExclusiveLock", "ShareLock"]
_POSTGRESQL_READ_ONLY = """
    SELECT pg_is_in_recovery() OR setting = 'on', source IN ('user', 'database user', 'client')
    FROM pg_settings WHERE name = 'default_transaction_read_only'"""
_MYSQL_READ_ONLY = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('read_only', 'tx_read_only', 'transaction_read_only')"


def unless_locked(database: Database, read: Callable[[], T]) -> T:
    """Call `read`, perhaps several times. Raises `TablesLocked` where it would wait for a lock on whole tables."""
    if database.is_sqlite:
        return read()
    for doublings in itertools.count():
        with time_limit(_FIRST_WAIT * 2**doublings):
            try:
                return read()
            except RepositoryUnavailable as error:
                if time_left() > 0 or isinstance(error, TablesLocked):
                    raise
                unanswered = error
        if time_left() <= 0:
            break
        assert database.server is not None
        try:
            if locked := _table_lock(database, writing=False):
                raise TablesLocked(locked) from None
        except database.server.driver.failure:
            break
    raise unanswered


def table_lock(database: Database, *, writing: bool) -> str | None:
    """A sentence, if the tables are locked against reads or, with `writing`, writes. None if the server won't say."""
    if database.server is not None:
        with suppress(database.server.driver.failure):
            return _table_lock(database, writing=writing)
    return None


def read_only(database: Database) -> tuple[bool, bool]:
    """Whether a new connection cannot write, and whether that may be so for this login alone."""
    if database.server is not None:
        with suppress(database.server.driver.failure), database.server.errand() as connection:
            if database.is_mysql:
                return any(value != "OFF" for _, value in _rows(connection, _MYSQL_READ_ONLY)), False
            ((is_read_only, is_own),) = _rows(connection, _POSTGRESQL_READ_ONLY)
            return is_read_only, is_own
    return False, False


def _table_lock(database: Database, *, writing: bool) -> str | None:
    assert database.server is not None
    tables = [*schema.metadata.tables, migrate.VERSION_TABLE]
    locked = f"The batch_ tables in {database} are locked"
    goes_on = "as for a backup or a migration. Jobs go on once the lock is released."
    with database.server.errand() as connection:
        if database.is_postgresql:
            holders = _rows(connection, _POSTGRESQL_HOLDERS, tables, _AGAINST_WRITES if writing else _AGAINST_READS)
            return f"{locked} by {locks.name_holders(holders)}, {goes_on}" if holders else None
        # MariaDB lists table locks only with a plugin, so this asks for one itself.
        _rows(connection, "SET lock_wait_timeout = 0")
        try:
            _rows(connection, f"SELECT 1 FROM {', '.join(tables)} WHERE FALSE{' FOR UPDATE' if writing else ''}")
        except database.server.driver.failure as error:
            return f"{locked} by another session, {goes_on}" if is_contention(error) else None
    return None


def _rows(connection: Any, query: str, *values: Any) -> list[Any]:
    with closing(connection.cursor()) as cursor:
        cursor.execute(query, values or None)
        return list(cursor.fetchall())
