"""Checking deferred constraints before the commit does, so that the row which breaks one can be found."""

from typing import Any

import sqlalchemy as sa

from batch_celery.db.dialects import dialect_of


def known_violations(connection: sa.Connection) -> list[Any]:
    """The violations that are already stored. Pass them to `check`, which then ignores them."""
    return dialect_of(connection).known_violations(connection)


def check(connection: sa.Connection, known: list[Any]) -> None:
    """Raise what a commit would raise."""
    dialect_of(connection).check_deferred(connection, known)
