"""What keeps a whole repository from being read or written: locked tables, or a read-only database."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from batch_celery.db.database import Database
from batch_celery.db.diagnostics import Writability
from batch_celery.db.drivers.remote import Server
from batch_celery.db.drivers.silence import time_left, time_limit
from batch_celery.db.faults import TablesLocked
from batch_celery.errors import RepositoryUnavailable
from batch_celery.queries import locks
from batch_celery.repository import migrate, schema

T = TypeVar("T")

_FIRST_WAIT = 2.0


def unless_locked(database: Database, read: Callable[[], T]) -> T:
    """Call `read`, but raise `TablesLocked` if it is waiting for a lock on whole tables.

    A slow `read` is cut off, so that the server can be asked about locks. If there is none, `read` is called again with
    twice the time.
    """
    if database.server is None:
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
        try:
            if locked := _table_lock(database, database.server, writing=False):
                raise TablesLocked(locked) from None
        except database.server.driver.failure:
            break
    raise unanswered


def table_lock(database: Database, *, writing: bool) -> str | None:
    """A sentence that says who has locked the tables against reads or, with `writing`, against writes.

    None if they are not locked, or if the server gives no answer.
    """
    if database.server is not None:
        with suppress(database.server.driver.failure):
            return _table_lock(database, database.server, writing=writing)
    return None


def writability(database: Database) -> Writability:
    """Whether a new connection can write. It is taken to be able to if the server gives no answer."""
    if database.server is not None:
        with suppress(database.server.driver.failure), database.server.probe() as driver:
            return database.dialect.diagnostics.writability(driver)
    return Writability()


def _table_lock(database: Database, server: Server, *, writing: bool) -> str | None:
    tables = [*schema.metadata.tables, migrate.VERSION_TABLE]
    with server.probe() as driver:
        holders = database.dialect.diagnostics.table_lock(driver, tables, writing=writing)
    if holders is None:
        return None
    return (
        f"The batch_ tables in {database} are locked by {locks.name_holders(holders) or 'another session'}, "
        "as for a backup or a migration. Jobs go on once the lock is released."
    )
