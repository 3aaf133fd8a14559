"""Catches the values that a database would clip or round without an error."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from datetime import timedelta
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from batch_celery.db.dialects import MYSQL
from batch_celery.db.rejections import DataError

HALF_UP = Context(MAX_PREC, ROUND_HALF_UP)

_CENT = Decimal("0.01")
# Below these, a float of 4 or 8 bytes is exact to the hundredth.
_SINGLE_HOLDS_CENTS, _DOUBLE_HOLDS_CENTS = 2.0**17, 2.0**46
_SQLITE_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.ASCII | re.IGNORECASE)
_INTERVAL_UNITS = {"day": timedelta(days=1), "hour": timedelta(hours=1), "minute": timedelta(minutes=1)}


class UnfitValue(DataError):
    """A value does not fit its column. `index` is its item's place among those given to `write`."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(None, None, ValueError(message))
        self.args, self.index = (message,), index

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.index)


def check_length(texts: Sequence[Any], length: int, *, any_excess: bool) -> None:
    """PostgreSQL's cast of an array clips a text that is too long. MySQL clips only tabs and line ends.

    Standard SQL allows excess spaces.
    """
    if max(map(len, filter(None, texts)), default=0) > length:
        for index, text in enumerate(texts):
            excess = text and text[length:].strip(" ")
            if excess and (any_excess or excess.isspace()):
                problem = f"{text!r:.60} has {len(text)} characters, which is too long for {length}"
                raise UnfitValue(f"{problem}. Shorten it in the processor, or widen the column", index)


def check_bytes(texts: Sequence[Any], size: int) -> None:
    """PostgreSQL clips what is too long for a `name` or a `"char"`."""
    for index, text in enumerate(texts):
        if text and len(text.encode(errors="replace")) > size:
            raise UnfitValue(f"{text!r:.60} is longer than the column's {size} bytes. Use a text column", index)


def check_stays_text(texts: Sequence[Any]) -> None:
    """SQLite stores a number for text that looks like one, unless the column has text affinity."""
    for index, text in enumerate(texts):
        if text and _SQLITE_NUMBER.fullmatch(text):
            is_exact = text.removeprefix("-").isdigit() and len(text) < 19
            if (number := str(int(text)) if is_exact else f"{float(text):.15g}") != text:
                raise UnfitValue(f"SQLite would store {text!r:.60} as {number}. Declare the column as TEXT", index)


def check_interval(values: Sequence[Any], fields: str) -> None:
    """PostgreSQL drops what is smaller than an interval's last field."""
    if unit := _INTERVAL_UNITS.get(last := fields.lower().split()[-1]):
        for index, value in enumerate(values):
            if isinstance(value, timedelta) and value % unit:
                raise UnfitValue(f"it holds whole {last}s, and {value} is not. Use a plain INTERVAL column", index)


def check_bits(values: Sequence[Any], sql_type: Any) -> None:
    """MySQL stores the character codes of text. PostgreSQL's cast clips or pads it."""
    for index, value in enumerate(values):
        if not isinstance(value, str):
            continue
        if isinstance(sql_type, mysql.BIT):
            raise UnfitValue(f"it holds bits, and {value!r:.60} is text. Give an int", index)
        if sql_type.length and (len(value) > sql_type.length if sql_type.varying else len(value) != sql_type.length):
            raise UnfitValue(f"{value!r:.60} has {len(value)} bits, and the column has {sql_type.length}", index)


def check_places(number: Decimal, scale: int, index: int = 0) -> None:
    if number.is_finite() and HALF_UP.scaleb(number, scale).as_integer_ratio()[1] != 1:
        problem = f"{number} has more than the column's {scale} decimal places"
        raise UnfitValue(f"{problem}. Round it in the processor, or give the column more", index)


def fit_for_sqlite(numbers: Sequence[Any], scale: int | None) -> list[Any]:
    """SQLite ignores a column's scale and keeps a float. So round as the others do, and refuse to lose digits."""
    unit, quantize = Decimal(1).scaleb(-(2 if scale is None else scale)), HALF_UP.quantize
    rounded = list(numbers) if scale is None else [each and quantize(each, unit) for each in numbers]
    inexact = unit * 10**15
    if max(map(abs, filter(None, rounded)), default=0) >= inexact:
        for index, number in enumerate(rounded):
            if number and abs(number) >= inexact and Decimal(repr(float(number))) != number:
                raise UnfitValue(f"SQLite keeps about 15 digits, and {number} has more. Use a text column", index)
    return rounded


def is_single(sql_type: Any, dialect: str) -> bool:
    """Whether a reflected float type has 4 bytes."""
    return dialect != "sqlite" and isinstance(sql_type, sa.FLOAT if dialect in MYSQL else sa.REAL)


def check_float_digits(floats: Sequence[Any], originals: Sequence[Any], single: bool) -> None:
    """A float is approximate, but a count or an amount must come back as it was written."""
    safe = _SINGLE_HOLDS_CENTS if single else _DOUBLE_HOLDS_CENTS
    if max(map(abs, filter(None, floats)), default=0) < safe:
        return
    for index, (number, original) in enumerate(zip(floats, originals, strict=True)):
        # Larger numbers are measurements, and the database refuses those past its range.
        if number is None or isinstance(original, float) or not safe <= abs(number) < 1e20:
            continue
        written = _as_written(original, number)
        stored = Decimal(struct.unpack("f", struct.pack("f", number))[0] if single else number)
        if int(written.as_tuple().exponent) >= -2 and HALF_UP.quantize(stored, written) != written:
            changed = HALF_UP.quantize(stored, _CENT)
            raise UnfitValue(f"a float would store {written} as {changed}. Use a NUMERIC column", index)


def _as_written(original: Any, number: float) -> Decimal:
    try:
        return Decimal(original)
    except (ArithmeticError, TypeError, ValueError):  # It has a decimal comma, say.
        return Decimal(repr(number))


def fraction_digits(sql_type: Any, dialect: str) -> int:
    """How many digits of a second a reflected time type keeps."""
    if dialect in MYSQL:
        return getattr(sql_type, "fsp", None) or 0
    precision = getattr(sql_type, "precision", None)
    return 6 if precision is None or dialect == "sqlite" else int(precision)


def cut_fractions(times: Sequence[Any], digits: int, *, is_key: bool) -> Sequence[Any]:
    """PostgreSQL and MySQL round, which can move a time into the next day. Cutting a key could join two rows."""
    unit = 10 ** (6 - digits)
    cut = list(times)
    for index, value in enumerate(times):
        if excess := getattr(value, "microsecond", 0) % unit:
            if is_key:
                problem = f"{value} has more than the column's {digits} decimal places of a second"
                raise UnfitValue(f"{problem}. Cut it in the processor, or give the column more", index)
            cut[index] = value.replace(microsecond=value.microsecond - excess)
    return cut
