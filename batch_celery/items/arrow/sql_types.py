"""The Arrow type of each column of a select."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from batch_celery.errors import DefinitionError
from batch_celery.items.arrow.values import exact_array
from batch_celery.items.files.writing.json_text import json_bytes
from batch_celery.items.sql.aliases import Expression, SqlType
from batch_celery.items.sql.dialects import TableDialect

_MOST_DIGITS = 76
_FIXED: list[tuple[Any, pa.DataType]] = [
    (sa.Boolean, pa.bool_()),
    (sa.Float, pa.float64()),
    (sa.String | sa.Uuid | sa.JSON, pa.string()),
    (sa.Date, pa.date32()),
    (sa.Interval | postgresql.INTERVAL, pa.duration("us")),
]


def sql_field(name: str, sql_type: SqlType, dialect: TableDialect) -> pa.Field:
    if (kind := _arrow_type(sql_type, dialect)) is not None:
        return pa.field(name, kind)
    if isinstance(_stored(sql_type), sa.Numeric):
        need, example = f"A decimal in Arrow needs a fixed precision of at most {_MOST_DIGITS}", "Numeric(38, 10)"
    else:
        need, example = "Arrow has no type for it", "String"
    raise DefinitionError(
        f"ArrowSqlReader cannot read column {name!r}, whose type is {sql_type!r}. {need}. Give it another type in the "
        f"select, as in cast(..., {example}).label({name!r}), or leave it out."
    )


def unrounded(column: Expression) -> Expression:
    """SQLAlchemy rounds some floats to decimals with ten places, such as a DOUBLE that was reflected from MySQL."""
    is_rounded = isinstance(column.type, sa.Float) and column.type.asdecimal
    return sa.type_coerce(column, sa.Double()) if is_rounded else column


def sql_array(field: pa.Field, sql_type: SqlType, values: Sequence[Any], faults: dict[int, str]) -> pa.Array:
    """The values that SQLAlchemy gave for a column. Those of a JSON column become JSON text."""
    if isinstance(_stored(sql_type), sa.JSON):
        values = [None if value is None else json_bytes(value).decode() for value in values]
    return exact_array(field.name, values, field.type, faults)


def _stored(sql_type: SqlType) -> SqlType:
    if isinstance(sql_type, postgresql.DOMAIN):
        return _stored(sql_type.data_type)
    is_wrapper = isinstance(sql_type, sa.TypeDecorator) and not isinstance(sql_type, sa.Interval)
    return _stored(sql_type.impl_instance) if is_wrapper else sql_type  # type: ignore[attr-defined]


def _arrow_type(given: SqlType, dialect: TableDialect) -> pa.DataType | None:
    kind = _stored(given)
    if (fixed := next((arrow for sql, arrow in _FIXED if isinstance(kind, sql)), None)) is not None:
        return fixed
    if isinstance(kind, sa.Integer):
        # SQLite's INTEGER, and a count or a sum anywhere, can have 64 bits.
        return pa.uint64() if isinstance(kind, sa.BigInteger) and getattr(kind, "unsigned", False) else pa.int64()
    if isinstance(kind, sa.Numeric):
        if not kind.asdecimal:
            return pa.float64()
        if not kind.precision or kind.precision > _MOST_DIGITS:
            return None
        return (pa.decimal128 if kind.precision <= 38 else pa.decimal256)(kind.precision, kind.scale or 0)
    if isinstance(kind, sa.DateTime):
        # A custom type may add the zone that the database does not store.
        has_zone = kind.timezone and (dialect.stores_time_zones or kind is not given)
        return pa.timestamp("us", "UTC" if has_zone else None)
    if isinstance(kind, sa.Time):
        return None if kind.timezone and dialect.stores_time_zones else pa.time64("us")
    if isinstance(kind, sa.ARRAY):
        element = None if isinstance(_stored(kind.item_type), sa.JSON) else _arrow_type(kind.item_type, dialect)
        for _ in range(0 if element is None else kind.dimensions or 1):
            element = pa.list_(element)
        return element
    return pa.binary() if isinstance(kind, sa.types._Binary) else None
