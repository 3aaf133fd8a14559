"""Refuses a table that cannot roll back."""

import sqlalchemy as sa

from batch_celery.db.dialects import dialect_of


def require_rollback(connection: sa.Connection, table: sa.Table) -> None:
    dialect_of(connection).require_rollback(connection, table)


def guard(connection: sa.Connection) -> None:
    dialect_of(connection).guard_writes(connection)
