"""Refuses the values that PostgreSQL would clip without an error."""

import re
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy.dialects import postgresql

from batch_celery.items.sql.columns import UnfitValue

_INTERVAL_UNITS = {"day": timedelta(days=1), "hour": timedelta(hours=1), "minute": timedelta(minutes=1)}
_NUMBER = re.compile(r"\s*[-+]?[0-9.]+\s*")


def check_bytes(texts: Sequence[str | None], size: int) -> None:
    """PostgreSQL clips what is too long for a `name` or a `"char"`."""
    for index, text in enumerate(texts):
        if text and len(text.encode(errors="replace")) > size:
            raise UnfitValue(f"{text!r:.60} is longer than the column's {size} bytes. Use a text column", index)


def fit_intervals(values: Sequence[object], fields: str) -> Sequence[object]:
    """PostgreSQL drops any part that is smaller than the type's last field, as the minutes in INTERVAL HOUR."""
    if unit := _INTERVAL_UNITS.get(last := fields.lower().split()[-1]):
        for index, value in enumerate(values):
            if isinstance(value, timedelta) and value % unit:
                raise UnfitValue(f"it holds whole {last}s, and {value} is not. Use a plain INTERVAL column", index)
    # A bare number counts in the last field. But a driver may cast it to a plain INTERVAL, where it means seconds.
    return [f"{each} {last}" if isinstance(each, str) and _NUMBER.fullmatch(each) else each for each in values]


def check_bits(values: Sequence[object], sql_type: postgresql.BIT) -> None:
    """The cast to BIT clips or pads a text of the wrong length."""
    if not (length := sql_type.length):
        return
    for index, value in enumerate(values):
        if isinstance(value, str) and (len(value) > length if sql_type.varying else len(value) != length):
            raise UnfitValue(f"{value!r:.60} has {len(value)} bits, and the column has {length}", index)
