"""Refuses values that a database would clip or round without an error. Dialects have more checks of their own."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from batch_celery.items.sql.columns import HALF_UP, UnfitValue

_CENT = Decimal("0.01")
# Below these, a float of 4 or 8 bytes is exact to the hundredth.
_SINGLE_HOLDS_CENTS, _DOUBLE_HOLDS_CENTS = 2.0**17, 2.0**46


def check_length(texts: Sequence[str | None], length: int, *, any_excess: bool) -> None:
    """Refuse a text that would be clipped to `length`. Losing only spaces is allowed, as in standard SQL.

    With `any_excess`, the database would clip anything. Without, it clips only whitespace and refuses the rest itself.
    """
    if max(map(len, filter(None, texts)), default=0) > length:
        for index, text in enumerate(texts):
            excess = text and text[length:].strip(" ")
            if text and excess and (any_excess or excess.isspace()):
                problem = f"{text!r:.60} has {len(text)} characters, which is too long for {length}"
                raise UnfitValue(f"{problem}. Shorten it in the processor, or widen the column", index)


def check_places(number: Decimal, scale: int, index: int = 0) -> None:
    if number.is_finite() and HALF_UP.scaleb(number, scale).as_integer_ratio()[1] != 1:
        problem = f"{number} has more than the column's {scale} decimal places"
        raise UnfitValue(f"{problem}. Round it in the processor, or give the column more", index)


def check_float_digits(floats: Sequence[float | None], originals: Sequence[object], single: bool) -> None:
    """Refuse a count or an amount of money that a float column would give back as another number.

    `originals` are the values as the items had them. One that was a float already is approximate, and is accepted.
    """
    safe = _SINGLE_HOLDS_CENTS if single else _DOUBLE_HOLDS_CENTS
    if max(map(abs, filter(None, floats)), default=0) < safe:
        return
    for index, (number, original) in enumerate(zip(floats, originals, strict=True)):
        # A number from 1e20 up is taken for a measurement. The database refuses it if it is out of range.
        if number is None or isinstance(original, float) or not safe <= abs(number) < 1e20:
            continue
        written = _as_written(original, number)
        stored = Decimal(_as_single(number) if single else number)
        if int(written.as_tuple().exponent) >= -2 and HALF_UP.quantize(stored, written) != written:
            changed = HALF_UP.quantize(stored, _CENT)
            raise UnfitValue(f"a float would store {written} as {changed}. Use a NUMERIC column", index)


def round_ties(floats: Sequence[float | None]) -> list[float | None]:
    """Round each double that is halfway between two floats of 4 bytes to the even one, as a cast does.

    Its shortest text is a little above or below it. So it could round the other way wherever it is sent as text.
    """
    # Such a double has exactly 25 significant bits. The database is left to refuse what is out of range.
    return [
        _as_single(each) if each and math.frexp(each)[0] * 2**25 % 2 == 1 and 1e-38 < abs(each) < 3e38 else each
        for each in floats
    ]


def _as_single(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _as_written(original: Any, number: float) -> Decimal:
    try:
        return Decimal(original)
    except (ArithmeticError, TypeError, ValueError):  # It has a decimal comma, say.
        return Decimal(repr(number))


def cut_fractions(times: Sequence[Any], digits: int, *, is_key: bool) -> Sequence[Any]:
    """Cut the seconds to `digits` decimal places. The database would round, which can move a time into the next day.

    In an upsert's key, such a time is refused instead, because cutting could make two keys equal.
    """
    unit = 10 ** (6 - digits)
    cut = list(times)
    for index, value in enumerate(times):
        if excess := getattr(value, "microsecond", 0) % unit:
            if is_key:
                problem = f"{value} has more than the column's {digits} decimal places of a second"
                raise UnfitValue(f"{problem}. Cut it in the processor, or give the column more", index)
            cut[index] = value.replace(microsecond=value.microsecond - excess)
    return cut
