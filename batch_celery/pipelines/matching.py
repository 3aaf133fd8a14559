"""Comparing the parameters of two runs, where one may have as text what the other has as a date or a number."""

import json
import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import TypeAdapter, ValidationError

from batch_celery.model import codec

_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_READERS = [TypeAdapter[Any](kind) for kind in (bool, UUID, int, Decimal, datetime, time, timedelta)]


def same(one: Any, other: Any) -> bool:
    # A job with no model for its parameters has a day as the text that was typed, and one with a model has a date.
    if isinstance(other, str):
        one, other = other, one
    if isinstance(one, str) and not isinstance(other, str):
        with suppress(ValidationError):
            one = TypeAdapter(type(other)).validate_python(one)
    return codec.canonical({"": one}) == codec.canonical({"": other})


def clues(value: Any) -> list[str]:
    """Texts of which the stored form of the same value holds one, for the database to filter by. There may be none."""
    if isinstance(value, str) and _DAY.fullmatch(value):
        return [value]
    if isinstance(value, str):
        value = _read(value)
    match value:
        case bool():
            return []
        case int():
            return [str(abs(value))]
        case datetime() if date.min < value.date() < date.max:
            # In another time zone it can be the day before or after.
            return [str(value.date() + timedelta(days)) for days in (-1, 0, 1)]
        case date():
            return [value.isoformat()[:10]]
        case UUID():
            return [value.hex[:8], value.hex[:8].upper()]
        case str() | PurePath():
            # As a path, text is made absolute or tidied, but keeps its last part.
            return [json.dumps(name)[1:-1]] if (name := PurePath(value).name) else []
    return []


def _read(text: str) -> Any:
    """What text could mean to a job that has a type for it."""
    for reader in _READERS:
        with suppress(ValidationError):
            return reader.validate_python(text)
    return text
