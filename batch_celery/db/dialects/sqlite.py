"""SQLite."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from batch_celery.db.dialects.base import Dialect, DriverModule
from batch_celery.db.sqlite import deferred_constraints
from batch_celery.db.sqlite.errors import SQLiteErrors
from batch_celery.errors import ConfigurationError
from batch_celery.model.raising import contextmanager


class SQLite(Dialect):
    title = "SQLite"
    names = ("sqlite",)
    drivers = (DriverModule("pysqlite", "batch_celery.db.sqlite.sqlite3_driver", "sqlite3", "sqlite3"),)
    errors = SQLiteErrors()

    has_server = False
    has_one_writer = True
    write_lock_wait = 2.0
    begin_takes_write_lock = True
    reuses_rolled_back_ids = True

    now_sql = "strftime('%Y-%m-%d %H:%M:%f000', 'now')"
    now_plus_seconds_sql = "strftime('%Y-%m-%d %H:%M:%f000', 'now', {0} || ' seconds')"
    seconds_between_sql = "((julianday({1}) - julianday({0})) * 86400)"

    def normalize_url(self, url: sa.URL, setting: str) -> sa.URL:
        if not url.database or url.database == ":memory:" or url.database.startswith("file:"):
            raise ConfigurationError(
                f"{setting} must name a SQLite file that processes can share: sqlite:///batch.sqlite3"
            )
        return url.set(drivername="sqlite", database=os.path.realpath(url.database))

    def for_reading(self, url: sa.URL) -> sa.URL:
        return url.set(database=Path(url.database or "").as_uri()).update_query_dict({"mode": "ro", "uri": "true"})

    def file_of(self, connection: sa.Connection) -> str:
        return str(connection.exec_driver_sql("PRAGMA database_list").all()[0].file)

    @contextmanager
    def migrating(self, connection: sa.Connection) -> Iterator[None]:
        # Without this, ALTER TABLE fails if any view or trigger in the file is broken, even one of the user's own.
        was_on = connection.exec_driver_sql("PRAGMA writable_schema").scalar_one()
        connection.exec_driver_sql("PRAGMA writable_schema = ON")
        try:
            yield
        finally:
            connection.exec_driver_sql(f"PRAGMA writable_schema = {was_on}")

    def join_transaction(self, connection: sa.Connection) -> bool:
        raw: Any = connection.connection.dbapi_connection
        if not super().join_transaction(connection):
            # SQLAlchemy's recipe for SQLite switches the driver to autocommit, and begins at the first statement.
            connection.exec_driver_sql("SELECT 1").close()
        elif not raw.in_transaction:
            # The driver puts off BEGIN until the first write, and a savepoint outside a transaction commits by itself.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        return bool(raw.in_transaction)

    def is_in_autocommit(self, raw: Any) -> bool:
        return raw.isolation_level is None

    def upsert(self, table: sa.Table, row: dict[str, Any], key: list[str], update: dict[str, Any]) -> sa.Insert:
        return sqlite.insert(table).values(row).on_conflict_do_update(index_elements=key, set_=update)

    def known_violations(self, connection: sa.Connection) -> list[Any]:
        return deferred_constraints.violations(connection)

    def check_deferred(self, connection: sa.Connection, known: list[Any]) -> None:
        deferred_constraints.check(connection, known)
