"""Which Python type a SQL type stores, and how other values become text or JSON."""

from __future__ import annotations

import enum
import json
import math
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from numbers import Real
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from batch_celery.items.sql.aliases import SqlType
from batch_celery.items.sql.columns import HALF_UP
from batch_celery.model.json_strings import JsonString

# The first match counts: an Enum is also a String.
_KINDS: list[tuple[type[SqlType], type]] = [
    (sa.Enum, enum.Enum),
    (sa.String, str),
    (sa.Boolean, bool),
    (sa.Integer, int),
    (sa.Float, float),
    (sa.Numeric, Decimal),
    (sa.DateTime, datetime),
    (sa.Date, date),
    (sa.Time, time),
    (sa.Uuid, UUID),
    (sa.JSON, dict),
    (sa.ARRAY, list),
]


def kind_of(sql_type: SqlType | None) -> type | None:
    """The Python type that a SQL type stores, or None if it is not one that the writer converts to."""
    if isinstance(sql_type, mysql.TINYINT) and sql_type.display_width == 1:  # How MySQL stores a BOOLEAN.
        return bool
    if isinstance(sql_type, mysql.SET):  # It is a String, but SQLAlchemy takes Python sets for it.
        return None
    return next((kind for base, kind in _KINDS if isinstance(sql_type, base)), None)


def as_text(value: object, length: int | None) -> str:
    if isinstance(value, UUID) and length == 32:
        return value.hex  # How SQLAlchemy stores a Uuid where the database has no such type.
    if isinstance(value, bool | dict | list | JsonString):
        with suppress(TypeError):
            return json.dumps(value, ensure_ascii=False)  # MariaDB's JSON is a text column.
    elif isinstance(value, str | Real | date | time | UUID):
        return str(value)
    elif isinstance(value, Decimal):
        return format(value, "f")
    raise ValueError(f"the {type(value).__name__} {value!r:.60} is not text")


def _float(text: str) -> float:
    number = Decimal(text)
    if len(number.normalize(HALF_UP).as_tuple().digits) > 17 or not math.isfinite(number):
        raise ValueError(f"the JSON number {text:.60} would lose digits as a float. Write it in quotes")
    return float(text)


def parse_json(text: str) -> object:
    try:
        return json.loads(text, parse_float=_float)
    except json.JSONDecodeError as error:
        raise ValueError(f"{text!r:.60} is not JSON ({error}). Give a JSON string as json.dumps(text)") from None


def python_type_of(sql_type: SqlType) -> type:
    """`object` if the type does not say. SQLAlchemy 2.0 raises then."""
    try:
        return sql_type.python_type
    except NotImplementedError:
        return object
