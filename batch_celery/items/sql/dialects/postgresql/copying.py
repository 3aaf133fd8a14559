"""Loads rows with PostgreSQL's COPY."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from datetime import date, datetime, time
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from batch_celery.items.sql.columns import HALF_UP, Values
from batch_celery.items.sql.dialects.names import qualified_name
from batch_celery.items.sql.dialects.postgresql import driver

_BLOCK_ROWS = 2000  # The server takes one block while the next is being formatted.
_MOST_DAYS = 1 << 15
_ESCAPES = (("\\", "\\\\"), ("\t", "\\t"), ("\n", "\\n"), ("\r", "\\r"))
# For these types, str() gives a text that COPY reads and that needs no escaping.
_SPELT_BY_STR = {bool, int, float, Decimal, date, datetime, time, UUID}

# COPY refuses views and row security, ignores rules, and overrides GENERATED ALWAYS where INSERT would refuse.
_COPYABLE_COLUMNS = sa.text(
    "SELECT attname FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid "
    "WHERE attrelid = to_regclass(:name) AND relkind IN ('r', 'p') AND NOT relhasrules "
    "AND NOT row_security_active(attrelid) AND attnum > 0 AND attidentity <> 'a' AND attgenerated = ''"
)


class Copier:
    """The `BulkLoader` of one table."""

    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        self._quote = connection.dialect.identifier_preparer.quote
        self._table = qualified_name(connection, table)
        self._copyable = set(connection.scalars(_COPYABLE_COLUMNS, {"name": self._table}))

    def covers(self, names: Iterable[str]) -> bool:
        return self._copyable.issuperset(names)

    def load_values(self, connection: sa.Connection, names: Sequence[str], columns: Sequence[Values]) -> None:
        blocks = _blocks(columns, driver.text_dumper(connection))
        if driver.dumper_may_query(connection) and any(_needs_dumper(types) for _, types in columns):
            blocks = _all_at_once(blocks)
        driver.copy(connection, self._statement(names, "FORMAT text"), blocks)

    def load_text(self, connection: sa.Connection, names: Sequence[str], blocks: Iterable[memoryview]) -> None:
        # The driver encodes text as the connection says, but it sends bytes as they are.
        driver.copy(connection, self._statement(names, "FORMAT text, ENCODING 'UTF8'"), blocks)

    def _statement(self, names: Sequence[str], options: str) -> str:
        # SQLAlchemy doubles a percent sign for the driver. COPY has no parameters, so the driver would not undo that.
        columns = ", ".join(map(self._quote, names)).replace("%%", "%")
        return f"COPY {self._table} ({columns}) FROM STDIN ({options})"


def _blocks(columns: Sequence[Values], driver_text: Callable[[object], str | None]) -> Iterator[str]:
    """The rows in COPY's text format. Each column is formatted in the fastest way that its types allow."""

    def dump(value: object) -> str:
        text = driver_text(value)
        return r"\N" if text is None else _escape(text)

    for start in range(0, len(columns[0].values), _BLOCK_ROWS):
        fields = []
        for values, types in columns:
            block = values[start : start + _BLOCK_ROWS]
            if types <= {str, NoneType}:
                fields.append(_texts(block, NoneType in types))
            elif types <= {date, NoneType}:
                fields.append(map(_DAYS.__getitem__, block))
            elif types <= _SPELT_BY_STR:
                fields.append(map(_speller(types), block))
            else:
                spell = dump if _needs_dumper(types) else _speller(types - {NoneType})
                fields.append([r"\N" if value is None else spell(value) for value in block])
        yield "\n".join(map("\t".join, zip(*fields, strict=True))) + "\n"


def _needs_dumper(types: Set[type]) -> bool:
    return not (types <= {str, NoneType} or types - {NoneType} <= _SPELT_BY_STR)


def _all_at_once(blocks: Iterator[str]) -> Iterator[str]:
    """Make every block when the first is asked for."""
    yield from list(blocks)


def _speller(types: Set[type]) -> Callable[[Any], str]:
    """A function that gives the same text as `str` for values of these types. `str` is slow to call."""
    if types <= {bool, int, float}:
        return repr
    return HALF_UP.to_sci_string if types == {Decimal} else str


class _Days(dict[date | None, str]):
    """The texts of dates, which repeat and are slow to format. A lookup takes a third of the time of `lru_cache`."""

    def __missing__(self, day: date | None) -> str:
        if len(self) >= _MOST_DAYS:
            self.clear()
        text = self[day] = r"\N" if day is None else str(day)
        return text


_DAYS = _Days()


def _texts(texts: Sequence[Any], has_nulls: bool) -> Iterable[str]:
    joined = "".join(filter(None, texts) if has_nulls else texts)
    if any(special in joined for special, _ in _ESCAPES):
        return [r"\N" if text is None else _escape(text) for text in texts]
    return [r"\N" if text is None else text for text in texts] if has_nulls else texts


def _escape(text: str) -> str:
    for special, escaped in _ESCAPES:
        text = text.replace(special, escaped)
    return text
