"""A SQLAlchemy connection that runs our statements on Django's connection, inside Django's transaction."""

from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.drivers.base import Driver
from batch_celery.django import databases
from batch_celery.model.raising import contextmanager

_engines: dict[tuple[str, bool], sa.Engine] = {}


@contextmanager
def borrowed(connection: Any) -> Iterator[sa.Connection]:
    """The connection can neither begin nor end a transaction. Its errors become Django's, which the caller expects."""
    connection.ensure_connection()
    raw = connection.connection
    with connection.wrap_database_errors, ExitStack() as stack:
        if isinstance(raw, Driver):  # It is a step's, whose session settings must not apply to our statements.
            stack.enter_context(raw.own_statements())
        try:
            yield stack.enter_context(_connect(connection, _Borrowed(raw, connection.vendor)))
        except DBAPIError as error:
            raise (error.orig or error) from None


def _connect(connection: Any, raw: Any) -> sa.Connection:
    key = (databases.scheme_of(connection), getattr(connection, "mysql_is_mariadb", False))
    if key in _engines:
        return sa.Connection(_engines[key], raw)
    url = sa.make_url(f"{key[0]}://")
    dialect: Any = url.get_dialect()
    options = {"use_native_hstore": False} if connection.vendor == "postgresql" else {}
    # create_engine() would set the connection up its own way, for example by replacing Django's REGEXP on SQLite.
    engine = sa.Engine(sa.NullPool(lambda: raw), dialect(dbapi=connection.Database, **options), url)
    first = sa.Connection(engine, raw)
    engine.dialect.initialize(first)
    _engines[key] = engine
    return first


class _Borrowed:
    """Takes the place of a pooled connection. Only Django may commit, roll back or close the real one."""

    is_valid = True

    def __init__(self, raw: Any, vendor: str) -> None:
        self.dbapi_connection = self.driver_connection = raw
        self.info: dict[object, object] = {}
        self._vendor = vendor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dbapi_connection, name)

    def cursor(self) -> Any:
        """A cursor that gives times as SQLAlchemy expects them, and not as Django has set the connection to."""
        cursor = self.dbapi_connection.cursor()
        if self._vendor == "sqlite":
            cursor.row_factory = _with_times_as_text
        elif hasattr(cursor, "adapters"):
            from psycopg.types.datetime import TimestamptzLoader

            cursor.adapters.register_loader("timestamptz", TimestamptzLoader)
        return cursor

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    commit = rollback = close = _close_special = invalidate = _ignore


def _with_times_as_text(_: object, row: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(value.isoformat(" ") if isinstance(value, datetime) else value for value in row)
