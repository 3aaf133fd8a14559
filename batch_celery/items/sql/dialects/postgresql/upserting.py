"""Upserts many rows with one statement, which takes each column as an array.

COPY into a temporary table is no faster. It would also need a privilege, and add to the catalog with every chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from types import NoneType
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from batch_celery.db.error_codes import sqlstate_of
from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.columns import Values
from batch_celery.items.sql.dialects import raw_cursor
from batch_celery.items.sql.dialects.names import qualified_name
from batch_celery.items.sql.dialects.on_conflict import update_on_conflict
from batch_celery.items.sql.dialects.postgresql import driver
from batch_celery.items.sql.dialects.postgresql.arrays import PLAIN, array_of, elements_of

_FEWEST_ROWS = 10  # With fewer to a statement, nothing is gained.
_BLOCK_ROWS = 1000
_MOST_CHARACTERS = 16 << 20  # An array may have 1 GB, and the server holds several copies.
# These errors mean that the rows need a statement each. Keys that differ in Python may be equal in the table, as under
# citext or after a trigger. Outside a transaction, there can be no savepoint to go back to in that case.
_ROW_AFFECTED_TWICE, _NO_TRANSACTION = "21000", "25P01"

# These arrays are parsed as they arrive. Any other comes as text[], because arrays of arrays do not exist.
# A float is a double until it is stored, as in an INSERT.
_ARRAYS = {name: name for names, _ in PLAIN.values() for name in names} | {"real": "double precision"}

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
# its own length, so it has no type here. Nor has an INTERVAL DAY or the like, since a cast takes "1" for a second.
# Last, whether a foreign key refers to the column, or to a generated one.
_COLUMNS = sa.text(
    """SELECT attname, CASE WHEN NOT EXISTS (
        SELECT FROM pg_type WHERE oid IN (atttypid, own.typelem) AND typtype = 'd'
    ) AND (atttypid <> 'interval'::regtype OR atttypmod = -1) THEN format_type(atttypid, -1) END, EXISTS (
        SELECT FROM pg_constraint JOIN pg_attribute AS far ON far.attrelid = confrelid AND far.attnum = ANY(confkey)
        WHERE confrelid IN (SELECT relid FROM pg_partition_tree(to_regclass(:table)) UNION SELECT to_regclass(:table))
        AND (far.attname = pg_attribute.attname OR far.attgenerated <> '')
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
    if not set(key) <= set(columns) or any(_may_read_tables(connection, each) for each in also_set.values()):
        return None
    if not connection.scalar(_ROWS_ARE_INDEPENDENT, name):
        return None
    found = connection.execute(_COLUMNS, name).all()
    types = {name: sql_type for name, sql_type, _ in found if sql_type}
    referred_to = {name for name, _, is_referred_to in found if is_referred_to}
    if any(c.name not in types for c in columns) or any(table.c[k].name in referred_to for k in (*changed, *also_set)):
        return None
    stored = [types[column.name] for column in columns]
    insert = postgresql.insert(table).from_select(columns, _unnested(stored), include_defaults=False)
    statement = raw_cursor.compile_insert(connection, update_on_conflict(insert, key, changed, also_set))
    return ArrayUpsert(statement, columns, key, stored)


def _may_read_tables(connection: sa.Connection, expression: Any) -> bool:
    """Whether it has a subquery, or calls any function but now(). Those would not see the statement's earlier rows."""
    return "(" in str(expression.compile(connection)).lower().replace("now()", "")


def _unnested(types: Sequence[str]) -> sa.TextualSelect:
    # In the select list, unnest() streams. In FROM it would store each array as a table first.
    values = []
    for number, name in enumerate(types):
        element = f"unnest(CAST(:batch_{number} AS {_ARRAYS.get(name, 'text')}[]))"
        values.append(element if name in _ARRAYS else "CAST({} AS {})".format(element, name.replace(":", r"\:")))
    return sa.text(f"SELECT {', '.join(values)}").columns(*(sa.column(f"c{n}") for n in range(len(types))))


class ArrayUpsert:
    """The `DirectInsert` of an upsert. `types` are those that the database has for the columns."""

    sends_text = True

    def __init__(self, statement: str, columns: Sequence[Column], key: Sequence[Column], types: Sequence[str]) -> None:
        self.keys: Sequence[str] = [column.key for column in columns]
        self._statement, self._types = statement, types
        self._key_places = [self.keys.index(column.key) for column in key]
        self._has_given_up = False

    def execute(self, connection: sa.Connection, columns: Sequence[Values]) -> bool:
        count = len(columns[0].values)
        if count < _FEWEST_ROWS or self._has_given_up or not all(map(_needs_no_cast, columns, self._types)):
            return False
        dump = driver.text_dumper(connection)
        columns = [column if _is_plain(column) else _dumped(column, dump) for column in columns]
        starts = _starts_without_repeats([columns[place].values for place in self._key_places])
        if len(starts) * _FEWEST_ROWS > count:
            return False
        blocks = _blocks(columns, [*starts, count])
        try:
            with connection.begin_nested():
                raw_cursor.run(connection, self._statement, lambda cursor, sql: cursor.executemany(sql, blocks))
        except sa.exc.DBAPIError as error:
            if sqlstate_of(error.orig) not in (_ROW_AFFECTED_TWICE, _NO_TRANSACTION):
                raise
            self._has_given_up = True  # The next chunk is likely to fail in the same way.
            return False
        return True


def _needs_no_cast(column: Values, sql_type: str) -> bool:
    return all(sql_type in PLAIN[kind][0] for kind in column.types if kind in PLAIN)


def _is_plain(column: Values) -> bool:
    kind, *others = column.types - {NoneType} or {str}
    return not others and (kind is str or kind in PLAIN)


def _dumped(column: Values, dump: Callable[[object], str | None]) -> Values:
    return Values.of([None if value is None else dump(value) for value in column.values])


def _starts_without_repeats(key_columns: Sequence[Sequence[object]]) -> list[int]:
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


def _blocks(columns: Sequence[Values], bounds: Sequence[int]) -> Iterator[dict[str, str]]:
    """The parameters of each statement. psycopg has the server run one while the next is being spelt."""
    for first, end in pairwise(bounds):
        for start in range(first, end, _BLOCK_ROWS):
            rows = slice(start, min(start + _BLOCK_ROWS, end))
            yield from _arrays([elements_of(Values(column.values[rows], column.types)) for column in columns])


def _arrays(columns: Sequence[Sequence[str]]) -> Iterator[dict[str, str]]:
    """The parameters of one statement for these elements, or of several if they are large."""
    arrays = {f"batch_{number}": array_of(elements) for number, elements in enumerate(columns)}
    half = len(columns[0]) // 2
    if not half or sum(map(len, arrays.values())) <= _MOST_CHARACTERS:
        yield arrays
        return
    del arrays
    yield from _arrays([elements[:half] for elements in columns])
    yield from _arrays([elements[half:] for elements in columns])
