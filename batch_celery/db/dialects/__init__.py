"""The differences between databases. To add a database, write a `Dialect` and a driver, and list the dialect here."""

import sqlalchemy as sa

from batch_celery.db.dialects.base import Dialect as Dialect
from batch_celery.db.dialects.mysql import MySQL
from batch_celery.db.dialects.postgresql import PostgreSQL
from batch_celery.db.dialects.sqlite import SQLite
from batch_celery.errors import ConfigurationError

DIALECTS: tuple[Dialect, ...] = (SQLite(), PostgreSQL(), MySQL())
BY_NAME = {name: dialect for dialect in DIALECTS for name in dialect.names}
BY_ALIAS = {alias: dialect for dialect in DIALECTS for alias in dialect.aliases}
MYSQL = MySQL.names


def dialect_named(name: str) -> Dialect:
    """The dialect for SQLAlchemy's name of a database, such as "postgresql"."""
    if name not in BY_NAME:
        raise ConfigurationError(f"The database {name!r} is not supported. Use one of {', '.join(BY_NAME)}.")
    return BY_NAME[name]


def dialect_of(connection: sa.Connection | sa.Engine) -> Dialect:
    """The dialect of any connection or SQLAlchemy engine, including one that the user made."""
    return dialect_named(connection.dialect.name)
