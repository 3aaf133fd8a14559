"""Every use of psycopg 3's own API for users' tables; see `driver.DriverApi`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Loader, PyFormat, Transformer
from psycopg.pq import Format

from batch_celery.model.raising import contextmanager

DUMPER_MAY_QUERY = False


def can_copy() -> bool:
    return True


def copy(cursor: psycopg.Cursor, statement: str, blocks: Iterable[str | memoryview]) -> None:
    with cursor.copy(statement) as stream:
        for block in blocks:
            stream.write(block)


def text_dumper(raw: psycopg.Connection) -> Callable[[object], str | None]:
    transformer = Transformer(raw)

    def dump(value: object) -> str | None:
        dumped = transformer.get_dumper(value, PyFormat.TEXT).dump(value)
        return None if dumped is None else str(dumped, transformer.encoding)

    return dump


@contextmanager
def converting(raw: psycopg.Connection, type_oid: int, convert: Callable[[Any], object]) -> Iterator[None]:
    adapters = raw.adapters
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
