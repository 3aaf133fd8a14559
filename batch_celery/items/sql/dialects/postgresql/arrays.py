"""Spells a column's values as the elements of an array."""

from collections.abc import Callable, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any
from uuid import UUID

from batch_celery.items.sql.columns import HALF_UP, Values
from batch_celery.items.sql.dialects.spelling import spell_column, spell_texts

# For each Python type: the column types that read its text as an INSERT would cast the value, and how it is spelt.
PLAIN: dict[type, tuple[set[str], Callable[[Any], str]]] = {
    bool: ({"boolean"}, repr),
    int: ({"smallint", "integer", "bigint", "numeric"}, repr),
    float: ({"real", "double precision"}, repr),
    Decimal: ({"numeric"}, HALF_UP.to_sci_string),
    date: ({"date"}, lru_cache(1 << 14)(str)),  # Dates repeat, and are slow to format.
    datetime: ({"timestamp without time zone", "timestamp with time zone"}, datetime.isoformat),
    time: ({"time without time zone", "time with time zone"}, time.isoformat),
    UUID: ({"uuid"}, str),
}


def elements_of(column: Values) -> list[str]:
    """The values must all be text, or all of one of the `PLAIN` types."""
    (kind,) = column.types - {NoneType} or {str}
    if kind is not str:
        return spell_column(column, PLAIN[kind][1])
    return spell_texts(column, '"', '"\\', lambda text: '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"')


def array_of(elements: Sequence[str]) -> str:
    return f"{{{','.join(elements)}}}"
