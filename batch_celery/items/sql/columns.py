"""The values that a chunk has for one column, and the error for a value that does not fit its column."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import MAX_PREC, ROUND_HALF_UP, Context
from typing import Any, NamedTuple

from batch_celery.db.rejections import DataError

HALF_UP = Context(MAX_PREC, ROUND_HALF_UP)
"""Rounds as databases do, and has no limit on the number of digits."""


class Values(NamedTuple):
    """One column of a chunk, with the types that occur in it."""

    values: Sequence[Any]
    types: set[type]

    @classmethod
    def of(cls, values: Sequence[Any]) -> Values:
        return cls(values, set(map(type, values)))


class UnfitValue(DataError):
    """A value does not fit its column. `index` is the position of its item among those given to `write`."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(None, None, ValueError(message))
        self.args, self.index = (message,), index

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type[UnfitValue], tuple[str, int]]:
        return type(self), (str(self), self.index)
