"""Every use of psycopg2's own API for users' tables; see `driver.DriverApi`."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import Any

from psycopg2 import _psycopg, extensions, extras  # type: ignore[import-untyped]

DUMPER_MAY_QUERY = True

_NUMBER_OR_BOOLEAN = re.compile(r"[-+.\deE]+|true|false")
_STRING = re.compile(r"(?P<escaped>E?)'(?P<text>(?:[^']|'')*+)'(?:::\w+)?")


def can_copy() -> bool:
    """psycopg2 refuses COPY once the app has set a wait callback, as psycogreen and eventlet do."""
    return extensions.get_wait_callback() is None


def copy(cursor: Any, statement: str, blocks: Iterable[str | memoryview]) -> None:
    rest = iter(blocks)
    first = list(islice(rest, 1))  # Making it may need the connection, which COPY will occupy.
    source = _Source(chain(first, rest), extensions.encodings[cursor.connection.encoding])
    try:
        cursor.copy_expert(statement, source)
    except extensions.QueryCanceledError:
        if source.error is None:
            raise
        raise source.error from None


class _Source:
    """Blocks as a file. psycopg2 reports a failed read as a cancelled query, so the real error is kept."""

    def __init__(self, blocks: Iterator[str | memoryview], encoding: str) -> None:
        self._blocks, self._encoding = filter(None, blocks), encoding
        self.error: Exception | None = None

    def read(self, size: int) -> bytes:
        try:
            block = next(self._blocks, "")
            return block.encode(self._encoding) if isinstance(block, str) else bytes(block)
        except Exception as error:
            self.error = error
            raise


def text_dumper(raw: Any) -> Callable[[object], str | None]:
    return _Dumper(raw).dump


class _Dumper:
    """psycopg2 adapts a value to SQL, and COPY needs its text. The server works out what is more than a literal."""

    def __init__(self, raw: Any) -> None:
        self._cursor, self._encoding = raw.cursor(), extensions.encodings[raw.encoding]

    def dump(self, value: Any) -> str | None:
        if value is None or type(value) is str:
            return value
        adapter = extensions.adapt(value)
        if isinstance(adapter, extensions.Binary):
            return None if adapter.adapted is None else f"\\x{bytes(adapter.adapted).hex()}"
        if isinstance(adapter, _psycopg.List):
            return "{" + ",".join(map(self._element, value)) + "}"
        if isinstance(adapter, extras.HstoreAdapter):
            return ",".join(f"{self._element(key)}=>{self._element(each)}" for key, each in value.items())
        return self._evaluated(self._cursor.mogrify("%s", [value]).decode(self._encoding).strip())

    def _element(self, value: object) -> str:
        if (text := self.dump(value)) is None:
            return "NULL"
        return text if isinstance(value, list) else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    def _evaluated(self, sql: str) -> str | None:
        if _NUMBER_OR_BOOLEAN.fullmatch(sql):
            return sql
        if literal := _STRING.fullmatch(sql):
            text = literal["text"].replace("''", "'")
            return text.replace("\\\\", "\\") if literal["escaped"] else text
        self._cursor.execute(f"SELECT ({sql})::text")
        evaluated: str | None = self._cursor.fetchone()[0]
        return evaluated


def converting(raw: Any, type_oid: int, convert: Callable[[Any], object]) -> AbstractContextManager[None]:
    """This is for times in the repeated hour. psycopg2 gives every time a fixed offset, so they already differ."""
    return nullcontext()
