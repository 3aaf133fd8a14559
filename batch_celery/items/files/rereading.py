"""Compares two readings of one file, so that a restart with other options never mixes them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from batch_celery.errors import InputError

Outcome: TypeAlias = tuple[int, Any]
"""A record's line, with its item or else its error."""


def first_change(before: Iterator[Outcome], now: Iterator[Outcome]) -> int | None:
    """The first line that could be read before, and that now reads otherwise or not at all."""
    line, item = 0, None
    for old_line, old_item in _readable(before):
        while line < old_line:
            line, item = next(now, (old_line, None))
        if (line, item) != (old_line, old_item):
            return old_line
    return None


def _readable(outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
    with suppress(InputError):  # Options that the file as a whole does not fit have loaded nothing.
        yield from (outcome for outcome in outcomes if not isinstance(outcome[1], Exception))
