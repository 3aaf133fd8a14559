"""Control totals: a count of records, and exact sums of some of their fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import MAX_PREC, Decimal, localcontext
from typing import Any

from batch_celery.items.values import Formats, parser

_PLAIN_NUMBER = parser(Decimal, Formats(decimal="."))


@dataclass(frozen=True)
class Totals:
    """`count` is the number of records, without a header or a trailer. A sum of whole numbers is an int."""

    count: int
    sums: Mapping[str, int | Decimal]

    @classmethod
    def zero(cls, fields: Iterable[str]) -> Totals:
        return cls(0, dict.fromkeys(fields, 0))

    def __add__(self, other: Totals) -> Totals:
        sums = {name: exact_sum([total, other.sums[name]]) for name, total in self.sums.items()}
        return Totals(self.count + other.count, sums)

    def dump(self) -> dict[str, object]:
        return {"count": self.count, "sums": dict(self.sums)}

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Totals:
        return cls(stored["count"], stored["sums"])


def exact_sum(numbers: Sequence[int | Decimal]) -> int | Decimal:
    with localcontext(prec=MAX_PREC):
        return sum(numbers)


def exact_number(value: object) -> int | Decimal:
    """A float counts as the digits that it prints as. Raises ValueError for what is no finite number."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        value = _PLAIN_NUMBER(value) if "," not in value else value  # Its comma could mean two things.
    elif isinstance(value, float):
        value = Decimal(str(value))
    elif isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    if not (isinstance(value, Decimal) and value.is_finite()):
        raise ValueError(f"{value!r:.80} is not a number")
    return value
