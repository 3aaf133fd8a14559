"""Upserts many rows with one statement, which takes each column as an array.

COPY into a temporary table is no faster. It would also need a privilege, and add to the catalog with every chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from types import NoneType
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from batch_celery.db.error_codes import sqlstate_of
from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.columns import HALF_UP, Values
from batch_celery.items.sql.dialects.names import qualified_name
from batch_celery.items.sql.dialects.on_conflict import update_on_conflict
from batch_celery.items.sql.dialects.postgresql import driver
from batch_celery.items.sql.dialects.spelling import spell_column, spell_texts

_FEWEST_ROWS = 10  # With fewer to a statement, nothing is gained.
_MOST_CHARACTERS = 16 << 20  # An array may have 1 GB, and the server holds several copies.
_ROW_AFFECTED_TWICE = "21000"

# For each Python type: the column types that read its text as an INSERT would cast the value, and how it is spelt.
_PLAIN: dict[type, tuple[set[str], Callable[[Any], str]]] = {
    bool: ({"boolean"}, repr),
    int: ({"smallint", "integer", "bigint", "numeric"}, repr),
    float: ({"real", "double precision"}, repr),
    Decimal: ({"numeric"}, HALF_UP.to_sci_string),
    date: ({"date"}, lru_cache(1 << 14)(str)),  # Dates repeat, and are slow to format.
    datetime: ({"timestamp without time zone", "timestamp with time zone"}, datetime.isoformat),
    time: ({"time without time zone", "time with time zone"}, time.isoformat),
    UUID: ({"uuid"}, str),
}
# These arrays are parsed as they arrive. Any other comes as text[], because arrays of arrays do not exist.
# A float is a double until it is stored, as in an INSERT.
_ARRAYS = {name: name for names, _ in _PLAIN.values() for name in names} | {"real": "double precision"}

# Whether one statement for many rows does what a statement for each row would. It does not with anything that runs once
# for a statement, waits for its end, or reads the table as it was at its start (as a STABLE function does).
# In `tgtype`, the bits 20 mean ON INSERT or ON UPDATE, and the bits 3 mean BEFORE and FOR EACH ROW.
_ROWS_ARE_INDEPENDENT = sa.text(
    """WITH tables (id) AS (SELECT relid FROM pg_partition_tree(to_regclass(:table)) UNION SELECT to_regclass(:table))
    SELECT bool_and(relkind IN ('r', 'p') AND NOT relhasrules AND NOT row_security_active(id)
        AND NOT EXISTS (
            SELECT FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid WHERE tgrelid = id AND NOT tgisinternal
            AND tgtype & 20 <> 0
            AND NOT (tgtype & 3 = 3 AND provolatile = 'v')
        ) AND NOT EXISTS (
            SELECT FROM pg_constraint WHERE conrelid = id
            AND (confrelid IN (SELECT * FROM tables) OR contype <> 'f' AND condeferrable)
        ) AND NOT EXISTS (
            SELECT FROM pg_depend JOIN pg_proc ON refclassid = 'pg_proc'::regclass AND pg_proc.oid = refobjid
            WHERE provolatile = 's' AND (classid, objid) IN (
                SELECT tableoid, oid FROM pg_attrdef WHERE adrelid = id
                UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE conrelid = id
            )
        )
    ) FROM tables JOIN pg_class ON pg_class.oid = id"""
)
# Each column's type without its length, since a cast to varchar(3) clips what an INSERT refuses. A domain would bring
# its own length, so it has no type here. Last, whether a foreign key refers to the column.
_COLUMNS = sa.text(
    """SELECT attname, CASE WHEN NOT EXISTS (
        SELECT FROM pg_type WHERE oid IN (atttypid, own.typelem) AND typtype = 'd'
    ) THEN format_type(atttypid, -1) END, EXISTS (
        SELECT FROM pg_constraint WHERE confrelid = attrelid AND attnum = ANY(confkey)
    ) FROM pg_attribute JOIN pg_type AS own ON own.oid = atttypid WHERE attrelid = to_regclass(:table) AND attnum > 0"""
)


def array_upsert(
    connection: sa.Connection,
    columns: Sequence[Column],
    key: Sequence[Column],
    changed: Sequence[str],
    also_set: Mapping[str, object],
) -> ArrayUpsert | None:
    """None if the table needs a statement for each row."""
    table = columns[0].table
    name = {"table": qualified_name(connection, table)}
    if not set(key) <= set(columns) or not connection.scalar(_ROWS_ARE_INDEPENDENT, name):
        return None
    found = connection.execute(_COLUMNS, name).all()
    types = {name: sql_type for name, sql_type, _ in found if sql_type}
    referred_to = {name for name, _, is_referred_to in found if is_referred_to}
    if any(c.name not in types for c in columns) or any(table.c[k].name in referred_to for k in (*changed, *also_set)):
        return None
    stored = [types[column.name] for column in columns]
    insert = postgresql.insert(table).from_select(columns, _unnested(stored), include_defaults=False)
    return ArrayUpsert(update_on_conflict(insert, key, changed, also_set), columns, key, stored)


def _unnested(types: Sequence[str]) -> sa.TextualSelect:
    names = [f"batch_{number}" for number in range(len(types))]
    pairs = list(zip(names, types, strict=True))
    values = ", ".join(f"CAST({name} AS {_ARRAYS.get(each, each)})" for name, each in pairs).replace(":", r"\:")
    arrays = ", ".join(f"CAST(:{name} AS {_ARRAYS.get(each, 'text')}[])" for name, each in pairs)
    select = sa.text(f"SELECT {values} FROM unnest({arrays}) AS batch_rows ({', '.join(names)})")
    return select.columns(*map(sa.column, names))


class ArrayUpsert:
    """The `DirectInsert` of an upsert. `types` are those that the database has for the columns."""

    sends_text = True

    def __init__(
        self, statement: sa.Insert, columns: Sequence[Column], key: Sequence[Column], types: Sequence[str]
    ) -> None:
        self.keys: Sequence[str] = [column.key for column in columns]
        self._statement, self._types = statement, types
        self._key_places = [self.keys.index(column.key) for column in key]
        self._has_hidden_repeats = False

    def execute(self, connection: sa.Connection, columns: Sequence[Values]) -> bool:
        count = len(columns[0].values)
        if count < _FEWEST_ROWS or self._has_hidden_repeats or not all(map(_needs_no_cast, columns, self._types)):
            return False
        dump = driver.text_dumper(connection)
        elements = [_elements(column, dump) for column in columns]
        starts = _starts_without_repeats([elements[place] for place in self._key_places])
        if len(starts) * _FEWEST_ROWS > count:
            return False
        arrays = [each for start, end in pairwise([*starts, count]) for each in _arrays(elements, start, end)]
        try:
            with connection.begin_nested():
                connection.execute(self._statement, arrays)
        except sa.exc.DBAPIError as error:
            if sqlstate_of(error.orig) != _ROW_AFFECTED_TWICE:
                raise
            # Keys that are spelt differently were equal, as under citext or after a trigger. That will happen again.
            self._has_hidden_repeats = True
            return False
        return True


def _needs_no_cast(column: Values, sql_type: str) -> bool:
    return all(sql_type in _PLAIN[kind][0] for kind in column.types if kind in _PLAIN)


def _elements(column: Values, dump: Callable[[object], str | None]) -> list[str]:
    """The values as they are written in an array."""
    kinds = column.types - {NoneType}
    if len(kinds) == 1 and (plain := _PLAIN.get(next(iter(kinds)))):
        return spell_column(column, plain[1])
    if not kinds <= {str}:
        column = Values.of([None if value is None else dump(value) for value in column.values])
    return spell_texts(column, '"', '"\\', lambda text: '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"')


def _starts_without_repeats(key_columns: Sequence[Sequence[str]]) -> list[int]:
    """The rows at which a statement must start, because one statement may not have the same key twice."""
    keys: Sequence[object] = key_columns[0] if len(key_columns) == 1 else list(zip(*key_columns, strict=True))
    starts, seen = [0], set[object]()
    if len(set(keys)) < len(keys):
        for index, key in enumerate(keys):
            if key in seen:
                starts.append(index)
                seen.clear()
            seen.add(key)
    return starts


def _arrays(elements: Sequence[Sequence[str]], start: int, end: int) -> Iterator[dict[str, str]]:
    """The parameters of one statement for these rows, or of several if the rows are large."""
    arrays = {f"batch_{number}": f"{{{','.join(each[start:end])}}}" for number, each in enumerate(elements)}
    if end - start == 1 or sum(map(len, arrays.values())) <= _MOST_CHARACTERS:
        yield arrays
        return
    del arrays
    middle = (start + end) // 2
    yield from _arrays(elements, start, middle)
    yield from _arrays(elements, middle, end)
