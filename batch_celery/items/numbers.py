"""Numbers as people write them: with either decimal mark, and with thousands grouped."""

from __future__ import annotations

import re
from decimal import Decimal


class AmbiguousValue(ValueError):
    """The text has two meanings. The message names the option that settles it."""


def _spelling(mark: str, other: str) -> re.Pattern[str]:
    # Groups of two before the last group of three are the Indian way.
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{other} '\u2019\xa0\u202f])(?:(?:\d{{3}}(?P=gap))*|(?:\d\d(?P=gap))*)\d{{3}}"
    return re.compile(
        rf"(?P<sign>[-+\u2212])?(?=[{mark}]?\d)(?P<whole>\d*|{grouped})(?:[{mark}](?P<part>\d*))?"
        r"(?P<power>[eE][-+]?\d{1,4})?",
        re.ASCII,
    )


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_LONGEST = 1000


def parse_number(text: str, decimal: str | None, usual_mark: str | None) -> Decimal:
    """Read a number. `decimal` is the mark that the user stated; `usual_mark` is only what the input seems to use."""
    readings = _readings(text)
    if not readings:
        raise ValueError(f"{text[:60]!r} is not a number")
    if decimal is not None:
        if decimal not in readings:
            raise ValueError(f"{text!r} is not a number with decimal={decimal!r}")
        return readings[decimal]
    if len(set(readings.values())) == 2:
        if usual_mark is None or usual_mark not in text:
            raise ambiguous(text)
        return readings[usual_mark]
    if usual_mark is not None and usual_mark not in readings:
        # Taking it would be right for this value, but would hide that a "1.234" before it may have been misread.
        (mark,) = readings
        raise AmbiguousValue(
            f"{text!r} is a number only if the decimal mark is {mark!r}, but {usual_mark!r} was expected. "
            f"Set decimal={mark!r}, or decimal={usual_mark!r} if this value is a mistake"
        )
    return next(iter(readings.values()))


def evident_mark(text: str) -> str | None:
    """The decimal mark, if only one makes this text a number."""
    readings = _readings(text)
    return next(iter(readings)) if len(readings) == 1 else None


def could_be_grouped(text: str) -> bool:
    """Whether the text is like "1.000", whose mark may be either a decimal mark or a thousands separator."""
    return len(set(_readings(text).values())) == 2


def ambiguous(text: str) -> AmbiguousValue:
    readings = _readings(text)
    return AmbiguousValue(
        f"{text!r} is ambiguous. Set decimal='.' to read it as {readings['.']}, or decimal=',' for {readings[',']}"
    )


def _readings(text: str) -> dict[str, Decimal]:
    """The value under each decimal mark that fits."""
    readings = {}
    for mark, spelling in _SPELLINGS.items():
        if len(text) <= _LONGEST and (match := spelling.fullmatch(text.strip())):
            if match["gap"] and match["power"]:
                continue
            sign = "" if match["sign"] in (None, "+") else "-"
            whole = match["whole"].replace(match["gap"], "") if match["gap"] else match["whole"]
            readings[mark] = Decimal(f"{sign}{whole}.{match['part'] or ''}{match['power'] or ''}")
    return readings
