"""Numbers as people write them: with either decimal mark, and with thousands grouped."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import NamedTuple


class AmbiguousValue(ValueError):
    """The text has two meanings. The message names the option that settles it."""


class DecimalMark(NamedTuple):
    """The decimal mark of an input for which the user stated none."""

    sign: str | None = "."
    """None if it could be either."""
    is_shown: bool = False
    """Whether the input's own values prove it. Otherwise it is only assumed."""
    example: str = ""
    """The first value that fits only one mark, and its line, for error messages."""


ASSUMED_POINT = DecimalMark()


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


def parse_number(text: str, decimal: str | None, usual: DecimalMark, *, has_thousandths: bool = True) -> Decimal:
    """Read a number. `decimal` is the mark that the user stated; `usual` is only what the input seems to use.

    Without `has_thousandths` the value counts things or cents, so "1.000" is not assumed to be a fraction.
    """
    meanings = readings(text)
    if not meanings:
        raise ValueError(f"{text[:60]!r} is not a number")
    if decimal is not None:
        if decimal not in meanings:
            raise ValueError(f"{text!r} is not a number with decimal={decimal!r}")
        return meanings[decimal]
    if len(set(meanings.values())) == 2:
        if usual.sign is not None and (usual.is_shown or (has_thousandths and usual.sign in text)):
            return meanings[usual.sign]
        doubt = f". Too few values show the mark, such as {usual.example}" if usual.example else ""
        raise AmbiguousValue(f"{ambiguous(text)}{doubt}")
    if usual.sign is not None and usual.sign not in meanings:
        # This value fits only the other mark. Accepting it would hide that an earlier "1.234" may have been misread.
        (mark,) = meanings
        source = f"{usual.example} has {usual.sign!r}" if usual.example else f"{usual.sign!r} was expected"
        raise AmbiguousValue(
            f"{text!r} is a number only if the decimal mark is {mark!r}, but {source}. "
            f"Set decimal={mark!r}, or decimal={usual.sign!r} if this value is a mistake"
        )
    return next(iter(meanings.values()))


def could_be_grouped(text: str) -> bool:
    """Whether the text is like "1.000", whose mark may be either a decimal mark or a thousands separator."""
    return len(set(readings(text).values())) == 2


def ambiguous(text: str) -> AmbiguousValue:
    meanings = readings(text)
    return AmbiguousValue(
        f"{text!r} is ambiguous. Set decimal='.' to read it as {meanings['.']}, or decimal=',' for {meanings[',']}"
    )


def readings(text: str) -> dict[str, Decimal]:
    """The value under each decimal mark that fits."""
    meanings = {}
    for mark, spelling in _SPELLINGS.items():
        if len(text) <= _LONGEST and (match := spelling.fullmatch(text.strip())):
            if match["gap"] and match["power"]:
                continue
            sign = "" if match["sign"] in (None, "+") else "-"
            whole = match["whole"].replace(match["gap"], "") if match["gap"] else match["whole"]
            meanings[mark] = Decimal(f"{sign}{whole}.{match['part'] or ''}{match['power'] or ''}")
    return meanings
