"""Every use of psycopg's own API for users' tables. psycopg is optional, so it is imported only where it is used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultExecutionContext

if TYPE_CHECKING:
    import psycopg
    from psycopg.abc import AdaptContext, Buffer

_COPY_DATA = "batch_copy_data"


def can_copy(connection: sa.Connection) -> bool:
    return connection.dialect.driver == "psycopg"


def enable_copy(engine: sa.Engine) -> None:
    """Call this before `copy`."""
    if not sa.event.contains(engine, "do_execute", _execute_copy):
        sa.event.listen(engine, "do_execute", _execute_copy)


def copy(connection: sa.Connection, statement: str, blocks: Iterable[str | memoryview]) -> None:
    """Run COPY FROM STDIN as a SQLAlchemy statement, so that its errors, events and logging are the usual ones."""
    connection.exec_driver_sql(statement, execution_options={_COPY_DATA: blocks})


def _execute_copy(
    cursor: psycopg.Cursor, statement: str, parameters: object, context: DefaultExecutionContext | None
) -> bool | None:
    """Returns True to tell SQLAlchemy that the statement has been run."""
    blocks = context.execution_options.get(_COPY_DATA) if context is not None else None
    if blocks is None:
        return None
    with cursor.copy(statement) as stream:
        for block in blocks:
            stream.write(block)
    return True


def text_dumper(connection: sa.Connection) -> Callable[[object], str | None]:
    """A function that gives the text that the driver would send for a value, or None for NULL."""
    from psycopg.adapt import PyFormat, Transformer

    transformer = Transformer(_driver_connection(connection))

    def dump(value: object) -> str | None:
        dumped = transformer.get_dumper(value, PyFormat.TEXT).dump(value)
        return None if dumped is None else str(dumped, transformer.encoding)

    return dump


@contextmanager
def converting(connection: sa.Connection, type_oid: int, convert: Callable[[Any], object]) -> Iterator[None]:
    """Within this, each value of the type that the connection returns goes through `convert`."""
    from psycopg.adapt import Loader
    from psycopg.pq import Format

    adapters = _driver_connection(connection).adapters
    usual = cast("type[Loader]", adapters.get_loader(type_oid, Format.TEXT))

    class ConvertingLoader(Loader):
        def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
            self.usual = usual(oid, context)

        def load(self, data: Buffer) -> object:
            return convert(self.usual.load(data))

    adapters.register_loader(type_oid, ConvertingLoader)
    try:
        yield
    finally:
        adapters.register_loader(type_oid, usual)


def _driver_connection(connection: sa.Connection) -> psycopg.Connection:
    return cast("psycopg.Connection", connection.connection.driver_connection)
