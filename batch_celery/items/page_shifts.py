"""Detects items that have moved into a numbered page that was already read. They would never be read."""

import re
from collections.abc import Sequence
from typing import Any

from batch_celery.items.page_identity import PageIdentity

MOST_ITEMS = 20_000
"""A larger page is not checked, since its items' digests would make every checkpoint too large."""

_NUMBER = re.compile(r"(\d{1,18})")
_FIRST_CHECKS = 3
_PAGES_PER_CHECK = 10


def is_numbered(cursor: object, following: object, size: int) -> bool:
    """Whether the cursors are page numbers or offsets.

    Other cursors are not fetched again: their pages do not shift, and some can be used only once.
    """
    old, new = (_NUMBER.split(str(each)) for each in (cursor, following))
    numbers = list(map(int, new[1::2]))
    if old[::2] != new[::2]:  # The first page often goes without its number.
        words = re.search(r"(?i)(page|offset|skip|start)\w*\W+\d", str(following))
        return bool(words or str(following).isdigit()) and not {1, 2, size, size + 1}.isdisjoint(numbers)
    steps = {number - int(earlier) for earlier, number in zip(old[1::2], numbers, strict=True)} - {0}
    return bool(steps) and steps <= {1, size}


def has_shifted(before: dict[str, Any], again: Sequence[object], following: Sequence[object]) -> bool:
    """Whether a page has lost items and gained others, which the `following` page does not have either."""
    old, now = set(before["names"]), set(PageIdentity(again, before["fields"]).names())
    later = set(PageIdentity(following, before["fields"]).names())
    return bool(old - now - later) and bool(now - old - later)


class RefetchBudget:
    """Limits how many pages are fetched twice: the first few, and then about one in ten."""

    def __init__(self) -> None:
        self._credit = _FIRST_CHECKS * _PAGES_PER_CHECK

    @property
    def is_left(self) -> bool:
        return self._credit >= _PAGES_PER_CHECK

    def count_page(self, *, was_checked: bool) -> None:
        self._credit += 1 - was_checked * _PAGES_PER_CHECK
