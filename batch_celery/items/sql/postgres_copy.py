"""PostgreSQL's COPY, run as a SQLAlchemy statement so that its errors, events and logging are the usual ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from batch_celery.items.sql.catalog import qualified_name
from batch_celery.items.sql.columns import TargetColumn, Values

_DATA = "batch_copy_data"
_BLOCK_ROWS = 1000  # The server takes one block while the next is being formatted.
_ESCAPES = (("\\", "\\\\"), ("\t", "\\t"), ("\n", "\\n"), ("\r", "\\r"))
_SPELT_BY_STR = {bool, int, float, Decimal, date, datetime, time, UUID}

# COPY refuses views and row security, ignores rules, and overrides GENERATED ALWAYS where INSERT would refuse.
_COPYABLE_COLUMNS = sa.text(
    "SELECT attname FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid "
    "WHERE attrelid = to_regclass(:name) AND relkind IN ('r', 'p') AND NOT relhasrules "
    "AND NOT row_security_active(attrelid) AND attnum > 0 AND attidentity <> 'a' AND attgenerated = ''"
)


class Copier:
    """Copies rows into one table, where that stores what INSERT would."""

    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        self._quote = connection.dialect.identifier_preparer.quote
        self._table = qualified_name(connection, table)
        self._copyable = set(connection.scalars(_COPYABLE_COLUMNS, {"name": self._table}))
        if not sa.event.contains(connection.engine, "do_execute", _execute):
            sa.event.listen(connection.engine, "do_execute", _execute)

    def covers(self, columns: Iterable[TargetColumn]) -> bool:
        return all(each.column.name in self._copyable for each in columns)

    def copy(self, connection: sa.Connection, columns: Sequence[TargetColumn], bound: Sequence[Values]) -> bool:
        """Copy the values and return True, or return False if they need the casts that INSERT makes."""
        if not self.covers(columns) or not all(map(_needs_no_cast, columns, bound)):
            return False
        self.send(connection, columns, _blocks(bound, connection.connection.driver_connection), "text")
        return True

    def send(
        self, connection: sa.Connection, columns: Sequence[TargetColumn], blocks: Iterable[Any], form: str
    ) -> None:
        # COPY has no parameters, so a percent sign is not doubled.
        names = ", ".join(self._quote(each.column.name) for each in columns).replace("%%", "%")
        # Arrow's bytes are always UTF-8, while psycopg encodes text as the connection says.
        options = "FORMAT csv, ENCODING 'UTF8'" if form == "csv" else f"FORMAT {form}"
        statement = f"COPY {self._table} ({names}) FROM STDIN ({options})"
        connection.exec_driver_sql(statement, execution_options={_DATA: blocks})


def _execute(cursor: Any, statement: str, parameters: Any, context: Any) -> bool | None:
    blocks = context.execution_options.get(_DATA) if context is not None else None
    if blocks is None:
        return None
    with cursor.copy(statement) as copy:
        for block in blocks:
            copy.write(block)
    return True


def _needs_no_cast(column: TargetColumn, bound: Values) -> bool:
    if column.kind is list:
        return isinstance(column.type.item_type, sa.String) or bound.types == {NoneType}
    if column.kind is None:
        binary = isinstance(column.type, sa.LargeBinary)
        return binary or bound.types <= {str, timedelta, NoneType}
    return not column.custom or column.kind is dict or column.is_native(bound)


def _blocks(columns: Sequence[Values], driver_connection: Any) -> Iterator[str]:
    from psycopg.adapt import PyFormat, Transformer

    transformer = Transformer(driver_connection)

    def dump(value: Any) -> str:
        dumped = transformer.get_dumper(value, PyFormat.TEXT).dump(value)
        return r"\N" if dumped is None else _escape(str(dumped, transformer.encoding))

    for start in range(0, len(columns[0].values), _BLOCK_ROWS):
        fields = []
        for values, types in columns:
            block = values[start : start + _BLOCK_ROWS]
            if types <= {str, NoneType}:
                fields.append(_texts(block, NoneType in types))
            elif types <= {date, NoneType}:
                fields.append(map(_day, block))
            elif types <= _SPELT_BY_STR:
                fields.append(map(str, block))
            else:
                spell = str if types - {NoneType} <= _SPELT_BY_STR else dump
                fields.append([r"\N" if value is None else spell(value) for value in block])
        yield "\n".join(map("\t".join, zip(*fields, strict=True))) + "\n"


@lru_cache(1 << 14)
def _day(day: date | None) -> str:
    return r"\N" if day is None else str(day)


def _texts(texts: Sequence[Any], nulls: bool) -> Iterable[str]:
    joined = "".join(filter(None, texts) if nulls else texts)
    if any(special in joined for special, _ in _ESCAPES):
        return [r"\N" if text is None else _escape(text) for text in texts]
    return [r"\N" if text is None else text for text in texts] if nulls else texts


def _escape(text: str) -> str:
    for special, escaped in _ESCAPES:
        text = text.replace(special, escaped)
    return text
