"""Adds up columns of text, to see whether a row holds their totals."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from functools import lru_cache

from batch_celery.items import numbers

_UNIT = r"(?:[^\w\s()+\u2212.,-]|[A-Z]{3}|[A-Z]{1,2}\$|kr\.?|zł|Kč)?"
_AMOUNT = re.compile(
    rf"([-+\u2212(]?)\s*{_UNIT}\s*([-\u2212]?)([\d.,][\d.,'\u2019\s]*?)\s*(?:{_UNIT}|[a-z]{{1,3}}|CR)\s*([-)]?|DR)"
)
_DURATION = re.compile(r"(\d{1,9}):([0-5]\d)")
_MILLION = 1_000_000


@lru_cache(4096)
def amount(text: str) -> tuple[Decimal, Decimal] | None:
    """The number in a cell such as "$1,250", "(3.50)" or "2 kg": with a decimal point, and with a decimal comma."""
    if match := _DURATION.fullmatch(text.strip()):
        minutes = Decimal(int(match[1]) * 60 + int(match[2]))
        return minutes, minutes
    if not (match := _AMOUNT.fullmatch(text.strip())) or not (meanings := numbers.readings(match[3])):
        return None
    sign = -1 if match[1] not in ("", "+") or match[2] or match[4] else 1
    values = [sign * value for value in meanings.values()]
    return values[0], values[-1]


class Sum:
    """The sum of one column under one decimal mark."""

    def __init__(self) -> None:
        self.total = self.largest = Decimal(0)
        self.terms = 0
        """How many values are not zero."""
        self._size = self._step = 0

    def add(self, value: Decimal) -> None:
        if value:
            self.total += value
            self.largest = max(self.largest, abs(value))
            self.terms += 1
            units = int(abs(value) * _MILLION)
            self._size, self._step = self._size + units, math.gcd(self._step, units)

    def equals(self, value: Decimal) -> bool:
        """Whether the value is this sum, allowing for terms that were rounded after they were added up."""
        exponent = int(value.as_tuple().exponent)
        slack = Decimal(math.isqrt(self.terms)).scaleb(exponent) if exponent < 0 else 0
        return self.terms > 0 and abs(self.total - value) <= min(slack, abs(value) / 1000)

    def is_near(self, value: Decimal, times_largest: int) -> bool:
        """Whether the value could be a total that is out of date, and is too large for one more row."""
        is_large = abs(value) > self.largest * times_largest
        return self.terms > 1 and is_large and abs(self.total) / 2 <= abs(value) <= abs(self.total) * 2

    def odds(self) -> int:
        """The odds against a row matching this sum by chance: roughly how many values the row could have had."""
        if self.terms < 2 or not self.total or not self._step:
            return 1
        return self._size // self._step * (4 if self.terms > 2 else 1)
