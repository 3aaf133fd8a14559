"""Checking deferred constraints before the commit does, so that the row which breaks one can be found."""

import sqlite3
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

# SQLite cannot be asked for its pending violations, so the tables that may have some are searched.
_ORPHANS = sa.text(
    'SELECT found."table", found.parent, found.rowid, found.fkid '
    "FROM sqlite_master AS known, pragma_foreign_key_check(known.name) AS found "
    "WHERE known.type = 'table' AND known.sql LIKE '%DEFERRED%'"
)


def known_violations(connection: sa.Connection) -> list[Any]:
    """Those that were committed while SQLite's foreign keys were off. They are no fault of a later write."""
    return list(connection.execute(_ORPHANS)) if connection.dialect.name == "sqlite" else []


def check(connection: sa.Connection, known: list[Any]) -> None:
    """Raise what a commit would. MySQL defers nothing."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        connection.exec_driver_sql("SET CONSTRAINTS ALL DEFERRED")
    elif len(found := known_violations(connection)) > len(known):
        table, parent, *_ = next(iter(set(found) - set(known)), found[-1])
        problem = f"FOREIGN KEY constraint failed: a row of {table!r} refers to no row of {parent!r}"
        raise IntegrityError(None, None, sqlite3.IntegrityError(problem))
