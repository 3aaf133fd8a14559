"""Checking SQLite's deferred foreign keys before the commit does."""

import sqlite3
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

# SQLite cannot be asked for its pending violations, so the tables that may have some are searched.
_VIOLATIONS = sa.text(
    'SELECT found."table", found.parent, found.rowid, found.fkid '
    "FROM sqlite_master AS known, pragma_foreign_key_check(known.name) AS found "
    "WHERE known.type = 'table' AND known.sql LIKE '%DEFERRED%'"
)


def violations(connection: sa.Connection) -> list[Any]:
    """All rows that break a deferred foreign key, including those committed while foreign keys were off."""
    return list(connection.execute(_VIOLATIONS))


def check(connection: sa.Connection, known: list[Any]) -> None:
    if len(found := violations(connection)) > len(known):
        table, parent, *_ = next(iter(set(found) - set(known)), found[-1])
        problem = f"FOREIGN KEY constraint failed: a row of {table!r} refers to no row of {parent!r}"
        raise IntegrityError(None, None, sqlite3.IntegrityError(problem))
