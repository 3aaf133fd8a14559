"""Turns text into typed values. What could mean two things is an error, never a guess."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal, InvalidOperation
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

from batch_celery.errors import DefinitionError
from batch_celery.items import dates, numbers
from batch_celery.items.evidence import Cell, infer_option
from batch_celery.items.numbers import AmbiguousValue as AmbiguousValue


@dataclass(frozen=True)
class Formats:
    """How the input spells dates and numbers, where that cannot be told from the values."""

    date_format: str | None = None
    """A `strptime` format such as "%d/%m/%Y". A time of day may follow the date."""
    decimal: str | None = None
    """The decimal mark, "." or ",". The other one may then group thousands."""
    usual_mark: numbers.DecimalMark = numbers.ASSUMED_POINT
    """Without `decimal`: the mark that the input seems to use."""
    shown_dates: tuple[str, ...] = ()
    """Without `date_format`: the formats that the column's own dates prove."""
    has_thousandths: bool = True
    """False for a column of cents, where "1.000" may well be a thousand."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DefinitionError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.date_format is not None and not dates.is_complete(self.date_format):
            raise DefinitionError(
                f"date_format must give the day, month and year, as '%d/%m/%Y' does, but it is {self.date_format!r}."
            )

    def with_inferred_decimal(self, sample: Sequence[Cell], otherwise: str | None) -> Formats:
        """Infer the decimal mark from a sample. An unclear sample gives `otherwise`, unless it contradicts that."""
        if self.decimal is not None:
            return self
        marked = (cell for cell in sample if "." in cell.text or "," in cell.text)
        sign, is_clear, example = infer_option(marked, numbers.readings, "decimal")
        if not is_clear:
            sign = otherwise if sign in (None, otherwise) else None
        return replace(self, usual_mark=numbers.DecimalMark(sign, is_clear, example))

    def with_inferred_dates(self, sample: Sequence[Cell]) -> Formats:
        """Take the order of day and month from a sample of one column that proves it."""
        if self.date_format is not None:
            return self
        # 31.01.2024 says nothing about 01/02/2024, which comes from another source.
        by_separators: dict[str, list[Cell]] = {}
        for cell in sample:
            if spelling := next(iter(dates.orders(cell.text)), None):
                by_separators.setdefault(re.sub(r"%\w", "", spelling), []).append(cell)
        inferences = [infer_option(cells, dates.orders, "date_format") for cells in by_separators.values()]
        return replace(self, shown_dates=tuple(each.choice for each in inferences if each.choice and each.is_clear))


def parser(python_type: type, formats: Formats = Formats()) -> Callable[[str], object]:
    """Return a function from text to `python_type`, which must be one of `TYPES`.

    It raises ValueError for a bad or empty value, and its subclass `AmbiguousValue` where an option would settle it.
    """
    if python_type is str:
        return str
    full = _full_parser(python_type, formats)
    if (fast_path := _fast_path(python_type, formats)) is None:
        return full
    convert, is_clean = fast_path[0], re.compile(fast_path[1], re.ASCII).fullmatch

    def parse(text: str) -> object:
        if is_clean(text):
            try:
                return convert(text)
            except ValueError:
                pass  # The full parser raises a better error.
        return full(text)

    return parse


def column_parser(python_type: type, formats: Formats) -> Callable[[Sequence[str]], Sequence[Any]]:
    """Like `parser`, for many values at once: a clean column is converted without a Python call per value."""
    if python_type is str:
        return lambda texts: texts
    parse = parser(python_type, formats)
    if (fast_path := _fast_path(python_type, formats)) is None:
        return lambda texts: list(map(parse, texts))
    convert, is_clean = fast_path[0], re.compile(fast_path[1].encode()).fullmatch

    def parse_column(texts: Sequence[str]) -> Sequence[Any]:
        if all(map(is_clean, _shapes(texts))):
            with suppress(ValueError, ArithmeticError):
                return list(map(convert, texts))
        return list(map(parse, texts))

    return parse_column


def _shapes(texts: Sequence[str]) -> set[bytes]:
    """The texts with every digit made a zero. A column has only a few distinct shapes, and often just one."""
    lines = "\n".join(texts).encode().translate(_ZEROS) + b"\n"
    first = lines[: lines.index(b"\n") + 1]
    is_uniform = len(lines) == len(first) * len(texts) and lines == first * len(texts)
    return {first[:-1]} if is_uniform else set(lines[:-1].split(b"\n"))


TYPES = (str, int, float, Decimal, bool, date, datetime, time, UUID)

_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_EXACT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX, clamp=0, traps=[InvalidOperation])
"""Its `create_decimal` gives the same numbers as `Decimal`, and is faster."""
_CLOCK = r"\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d(:\d\d)?)?"
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def _fast_path(python_type: type, formats: Formats) -> tuple[Callable[[str], object], str] | None:
    """A built-in conversion, and a pattern of the texts that are safe for it. Alone it would accept "1_0" or "nan"."""
    if python_type is int:
        return int, r"-?\d{1,99}"
    if python_type in (float, Decimal) and (mark := formats.decimal or formats.usual_mark.sign) != ",":
        convert = float if python_type is float else _EXACT.create_decimal
        if mark and (formats.decimal or formats.usual_mark.is_shown or formats.has_thousandths):
            return convert, r"-?\d{1,99}(\.\d+)?"
        return convert, r"-?\d{1,99}(\.(\d\d?|\d{4,}))?"
    if dates.admits_iso(formats.date_format):
        if python_type is date:
            return date.fromisoformat, r"\d{4}-\d\d-\d\d"
        if python_type is datetime:
            return datetime.fromisoformat, rf"\d{{4}}-\d\d-\d\d([T ]{_CLOCK})?"
    return (time.fromisoformat, _CLOCK) if python_type is time else None


def _full_parser(python_type: type, formats: Formats) -> Callable[[str], object]:
    has_thousandths = formats.has_thousandths and python_type is not int
    number = partial(
        numbers.parse_number, decimal=formats.decimal, usual=formats.usual_mark, has_thousandths=has_thousandths
    )
    parsers: dict[type, Callable[[str], object]] = {
        int: lambda text: _whole(number(text), text),
        float: lambda text: _finite(number(text), text),
        Decimal: number,
        bool: lru_cache(64)(_boolean),
        date: lru_cache(4096)(partial(dates.parse_date, date_format=formats.date_format, shown=formats.shown_dates)),
        datetime: partial(dates.parse_datetime, date_format=formats.date_format, shown=formats.shown_dates),
        time: dates.parse_time,
        UUID: _uuid,
    }
    if python_type not in parsers:
        known = ", ".join(kind.__name__ for kind in TYPES)
        raise DefinitionError(f"Text cannot be converted to {python_type!r}. Use one of {known}.")
    return parsers[python_type]


def _whole(number: Decimal, text: str) -> int:
    if int(number.as_tuple().exponent) > 0:
        raise ValueError(f"{text!r} is not a whole number written in full; a spreadsheet may have rounded it")
    if number != number.to_integral_value():
        raise ValueError(f"{text!r} is not a whole number")
    return int(number)


def _finite(number: Decimal, text: str) -> float:
    value = float(number)
    if not math.isfinite(value) or (number and not value):
        raise ValueError(f"{text!r} is out of range for a float")
    return value


def _boolean(text: str) -> bool:
    value = _BOOLEANS.get(text.strip().lower())
    if value is None:
        raise ValueError(f"{text[:60]!r} is not true or false (also taken: yes/no, y/n, t/f, 1/0)")
    return value


def _uuid(text: str) -> UUID:
    if not re.fullmatch(r"\{?[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}\}?", text.strip()):
        raise ValueError(f"{text[:60]!r} is not a UUID")
    return UUID(text.strip())
