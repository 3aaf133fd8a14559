"""What users' tables need of a driver's own API. The drivers are optional, so each is imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol, cast

import sqlalchemy as sa

from batch_celery.items.sql.dialects import raw_cursor


class DriverApi(Protocol):
    """The functions of the modules `with_psycopg` and `with_psycopg2`. `raw` is the driver's connection."""

    DUMPER_MAY_QUERY: bool

    def can_copy(self) -> bool: ...

    def copy(self, cursor: Any, statement: str, blocks: Iterable[str | memoryview]) -> None: ...

    def text_dumper(self, raw: Any) -> Callable[[object], str | None]: ...

    def converting(self, raw: Any, type_oid: int, convert: Callable[[Any], object]) -> AbstractContextManager[None]: ...


def can_copy(connection: sa.Connection) -> bool:
    return _api(connection.dialect).can_copy()


def copy(connection: sa.Connection, statement: str, blocks: Iterable[str | memoryview]) -> None:
    """Run COPY FROM STDIN as a SQLAlchemy statement, so that its errors, events and logging are the usual ones."""
    raw_cursor.run(connection, statement, partial(_api(connection.dialect).copy, blocks=blocks))


def text_dumper(connection: sa.Connection) -> Callable[[object], str | None]:
    """A function that gives the text that the driver would send for a value, or None for NULL."""
    return _api(connection.dialect).text_dumper(connection.connection.driver_connection)


def dumper_may_query(connection: sa.Connection) -> bool:
    """If so, `text_dumper` can be used only up to the first block of a COPY."""
    return _api(connection.dialect).DUMPER_MAY_QUERY


def converting(
    connection: sa.Connection, type_oid: int, convert: Callable[[Any], object]
) -> AbstractContextManager[None]:
    """Within this, each value of the type that the connection returns goes through `convert`."""
    return _api(connection.dialect).converting(connection.connection.driver_connection, type_oid, convert)


def _api(dialect: sa.Dialect) -> DriverApi:
    return cast(DriverApi, importlib.import_module(f"{__package__}.with_{dialect.driver}"))
