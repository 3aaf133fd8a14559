"""Updates many rows, each to its own values, with one statement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from batch_celery.items.sql.aliases import Column, SqlType
from batch_celery.items.sql.columns import Values
from batch_celery.items.sql.dialects.names import qualified_name
from batch_celery.items.sql.dialects.postgresql.arrays import array_of, elements_of

_MOST_CHARACTERS = 64 << 20  # An array may have 1 GB, and the server holds several copies.

# One statement updates its rows in any order. A trigger, or a function in a CHECK, may also see other rows than
# it would with a statement for each. So this gives no columns for a table on which that could show.
# With each column come its type, and whether a unique index would notice the order.
_COLUMNS = sa.text(
    """WITH constraints AS (
        SELECT * FROM pg_index WHERE indrelid = to_regclass(:table) AND (indisunique OR indisexclusion)
    )
    SELECT attname, typname, EXISTS (SELECT FROM constraints WHERE attnum = ANY(indkey))
    FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid JOIN pg_type ON pg_type.oid = atttypid
    WHERE attrelid = to_regclass(:table) AND attnum > 0 AND typnamespace = 'pg_catalog'::regnamespace
    AND relkind = 'r' AND NOT (relhassubclass OR relhasrules OR relrowsecurity)
    AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = attrelid AND NOT tgisinternal)
    AND NOT EXISTS (
        SELECT FROM pg_constraint JOIN pg_depend ON (classid, objid) = (pg_constraint.tableoid, pg_constraint.oid)
        WHERE conrelid = attrelid AND refclassid = 'pg_proc'::regclass
    )
    AND NOT EXISTS (
        SELECT FROM constraints JOIN pg_attribute part ON part.attrelid = indrelid
        WHERE indexprs IS NOT NULL OR indpred IS NOT NULL OR (part.attgenerated <> '' AND part.attnum = ANY(indkey))
    )"""
)


class _Kind(NamedTuple):
    """A type of value, the column types that may store it, and the type of the array that carries it."""

    value: type
    stored: tuple[str, ...]
    sent: SqlType


_INTEGERS = ("int2", "int4", "int8")
_KINDS: dict[type, _Kind] = {
    declared: kind
    for types, kind in (
        ((sa.SmallInteger, sa.SMALLINT), _Kind(int, _INTEGERS, sa.SmallInteger())),
        ((sa.Integer, sa.INTEGER), _Kind(int, _INTEGERS, sa.Integer())),
        ((sa.BigInteger, sa.BIGINT), _Kind(int, _INTEGERS, sa.BigInteger())),
        # A cast to the column's own type would clip a text that is too long.
        ((sa.String, sa.VARCHAR, sa.Text, sa.TEXT, sa.Unicode), _Kind(str, ("text", "varchar"), sa.Text())),
        ((sa.Numeric, sa.NUMERIC, sa.DECIMAL), _Kind(Decimal, ("numeric",), sa.Numeric())),
        ((sa.Float, sa.Double, sa.DOUBLE_PRECISION), _Kind(float, ("float8",), sa.Double())),
        ((sa.Boolean, sa.BOOLEAN), _Kind(bool, ("bool",), sa.Boolean())),
        ((sa.Date, sa.DATE), _Kind(date, ("date",), sa.Date())),
        ((sa.DateTime, sa.TIMESTAMP, postgresql.TIMESTAMP), _Kind(datetime, ("timestamp",), sa.DateTime())),
        ((sa.Uuid, sa.UUID), _Kind(UUID, ("uuid",), sa.Uuid())),
    )
    for declared in types
}
_WITH_ZONE = _Kind(datetime, ("timestamptz",), sa.DateTime(timezone=True))


class ArrayUpdater:
    """The `BulkUpdater` of one table. It sends each column as an array."""

    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        self._table = table
        rows = connection.execute(_COLUMNS, {"table": qualified_name(connection, table)}).all()
        self._stored = {name: stored for name, stored, _ in rows}
        self._unique = {name for name, _, is_unique in rows if is_unique}
        if not all(self._fills_rows_alike(column) for column in table.columns if column.onupdate is not None):
            self._stored.clear()

    def statement(
        self, key: Mapping[Column, Sequence[object]], changed: Mapping[Column, Sequence[object]]
    ) -> tuple[sa.Update, dict[str, str]] | None:
        if not self._unique.isdisjoint(column.name for column in changed):
            return None
        columns, arrays, texts = {**key, **changed}, [], dict[str, str]()
        for column, values in columns.items():
            if (kind := self._kind_of(column, values)) is None:
                return None
            texts[name := f"batch_array_{len(texts)}"] = array_of(elements_of(Values.of(values)))
            arrays.append(sa.cast(sa.bindparam(name, type_=sa.Text), postgresql.ARRAY(kind.sent)))
        if sum(map(len, texts.values())) > _MOST_CHARACTERS:
            return None
        rows = sa.func.unnest(*arrays).table_valued(*(f"c{n}" for n in range(len(arrays)))).render_derived()
        given = dict(zip(columns, rows.c, strict=True))
        update = self._table.update().where(*(column == given[column] for column in key))
        return update.values({column: given[column] for column in changed}), texts

    def _fills_rows_alike(self, column: Column) -> bool:
        """Whether its `onupdate` is a constant, or a call such as now(). A Python function must run for each row."""
        default: Any = column.onupdate
        is_now = default.is_clause_element and isinstance(default.arg, sa.sql.functions.now)
        return (default.is_scalar or is_now) and column.name not in self._unique

    def _kind_of(self, column: Column, values: Sequence[Any]) -> _Kind | None:
        kind = None if column.type._variant_mapping else _KINDS.get(type(column.type))
        if kind is None or not {kind.value, NoneType}.issuperset(map(type, values)):
            return None
        if kind.value is datetime:
            kind = _WITH_ZONE if getattr(column.type, "timezone", False) else kind
            if any((each.utcoffset() is not None) != (kind is _WITH_ZONE) for each in filter(None, values)):
                return None
        if kind.value is Decimal and not all(map(Decimal.is_finite, filter(None, values))):
            return None
        return kind if self._stored.get(column.name) in kind.stored else None
