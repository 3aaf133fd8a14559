"""Rounds or refuses the values that SQLite would store differently from the other databases."""

import re
from collections.abc import Sequence
from decimal import Decimal

from batch_celery.items.sql.columns import HALF_UP, UnfitValue

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.ASCII | re.IGNORECASE)


def has_numeric_affinity(declared: str) -> bool:
    """Whether a column of this declared type turns text into numbers. By SQLite's rules, even STRING does."""
    return "INT" in declared or not re.search("CHAR|CLOB|TEXT|BLOB|^ANY$|^$", declared)


def check_stays_text(texts: Sequence[str | None]) -> None:
    """Refuse a text such as "007", which a column with numeric affinity would give back as another text."""
    for index, text in enumerate(texts):
        if text and _NUMBER.fullmatch(text):
            is_exact = text.removeprefix("-").isdigit() and len(text) < 19
            if (number := str(int(text)) if is_exact else f"{float(text):.15g}") != text:
                raise UnfitValue(f"SQLite would store {text!r:.60} as {number}. Declare the column as TEXT", index)


def fit_decimals(numbers: Sequence[Decimal | None], scale: int | None) -> list[Decimal | None]:
    """SQLite ignores a column's scale and keeps a float. Round as other databases do, and refuse lost digits."""
    unit, quantize = Decimal(1).scaleb(-(2 if scale is None else scale)), HALF_UP.quantize
    rounded = list(numbers) if scale is None else [each and quantize(each, unit) for each in numbers]
    inexact = unit * 10**15
    if max(map(abs, filter(None, rounded)), default=0) >= inexact:
        for index, number in enumerate(rounded):
            if number and abs(number) >= inexact and Decimal(repr(float(number))) != number:
                raise UnfitValue(f"SQLite keeps about 15 digits, and {number} has more. Use a text column", index)
    return rounded
