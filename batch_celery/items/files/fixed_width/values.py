"""Spells a value for a fixed-width column. What would lose a digit or a character is an error."""

from __future__ import annotations

import enum
import re
from datetime import date, time
from decimal import MAX_PREC, Context, Decimal
from uuid import UUID

from batch_celery.items.files.fixed_width.records import ValueFormat
from batch_celery.items.totals import exact_number

_EXACT = Context(MAX_PREC)
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]")


def spell(value: object, spelling: ValueFormat | None, implied_decimals: int | None) -> tuple[str, bool]:
    """The text without padding, and whether it is a number. Raises ValueError for a value that cannot be written."""
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or (value == "" and implied_decimals is not None):
        return "", False
    if implied_decimals is not None:
        value = _without_mark(value, implied_decimals)
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if callable(spelling):
        if not isinstance(text := spelling(value), str):
            raise ValueError(f"its format gave {text!r:.80}, which is not text")
    elif is_number:
        text = _number(exact_number(value), spelling)
    else:
        text = _other(value, spelling)
    if found := _CONTROL_CHARACTER.search(text):
        raise ValueError(f"{text!r:.80} holds the control character {found[0]!r}, which would break the record")
    return text, is_number


def _without_mark(value: object, places: int) -> int:
    scaled = Decimal(exact_number(value)).scaleb(places, _EXACT)
    if scaled != scaled.to_integral_value():
        raise ValueError(f"{value} has more than {places} decimal places. Round it in the processor")
    return int(scaled)


def _number(number: int | Decimal, spelling: str | None) -> str:
    if spelling is None:
        return format(Decimal(number), "f")
    if spelling.endswith("d") and number == int(number):
        return format(int(number), spelling)
    text = format(Decimal(number), spelling)
    # Padding and separators are left out of the comparison, so that only the precision counts.
    if (precision := re.search(r"\.\d+[a-zA-Z]?$", spelling)) and Decimal(
        format(Decimal(number), precision[0])
    ) != number:
        raise ValueError(f"the format {spelling!r} would round {number}. Round it in the processor")
    return text


def _other(value: object, spelling: str | None) -> str:
    if isinstance(value, date | time):
        return format(value, spelling) if spelling else value.isoformat()
    if isinstance(value, bool):
        value = str(value).lower()
    if not isinstance(value, str | UUID):
        raise ValueError(f"a {type(value).__name__} has no text of its own. Give the column a function in formats")
    if str(value) not in (text := format(str(value), spelling or "")):
        raise ValueError(f"the format {spelling!r} would cut {value!r:.80}")
    return text
