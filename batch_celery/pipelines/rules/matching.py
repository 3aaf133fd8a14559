"""Comparing the parameters of two runs, where one may have as text what the other has as a date or a number."""

import json
import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from uuid import UUID

from pydantic import TypeAdapter, ValidationError

from batch_celery.model import codec

_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_READERS = [TypeAdapter[object](kind) for kind in (bool, UUID, int, Decimal, datetime, time, timedelta)]


def same(one: object, other: object) -> bool:
    # A job with no parameter model keeps a day as the text that was typed, while a job with a model has a date.
    if isinstance(other, str):
        one, other = other, one
    if isinstance(one, str) and not isinstance(other, str):
        with suppress(ValidationError):
            one = TypeAdapter(type(other)).validate_python(one)
    return codec.canonical({"": one}) == codec.canonical({"": other})


def search_texts(value: object) -> list[str]:
    """Texts for the database to filter by. object stored value that is the `same` contains at least one of them.

    An empty list means that this value cannot be filtered for.
    """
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
            # A job may have stored the text as an absolute or normalised path. Only its last part is sure to remain.
            return [json.dumps(name)[1:-1]] if (name := PurePath(value).name) else []
    return []


def _read(text: str) -> object:
    """The value that a job with typed parameters could have made of this text."""
    for reader in _READERS:
        with suppress(ValidationError):
            return reader.validate_python(text)
    return text
