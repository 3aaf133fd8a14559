"""Finding the large containers that many items refer to and none changes, so that snapshots can pass over them.

Copying a lookup table, or a parent's collection of children, for each item would take quadratic time.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from batch_celery.errors import StepError

LARGE = 100
_TRIAL_ITEMS = 4
"""A container counts as a lookup table once this many items have left it unchanged."""


@dataclass
class _Table:
    value: Any
    item_type: type
    last_item: int
    items: int = 1
    contents: list[Any] = field(default_factory=list)
    is_changed: bool = False


class SharedTables:
    def __init__(self, contents_of: Callable[[Any, type], list[Any]]) -> None:
        self._contents_of = contents_of
        self._tables: dict[int, _Table] = {}
        self._last_item = 0

    def check_for(self, value: Any, item: Any) -> Callable[[], None] | None:
        """If an item's large container is a lookup table, return a check that it is still unchanged."""
        self._last_item = id(item)
        table = self._tables.setdefault(id(value), _Table(value, type(item), id(item)))
        if table.last_item != id(item) and not table.is_changed:
            table.items += 1
            if table.items == 2:
                table.contents = self._contents_of(value, table.item_type)
            elif table.items == 2 + _TRIAL_ITEMS:
                self._compare(table)
        table.last_item = id(item)
        return None if table.is_changed or table.items < 2 + _TRIAL_ITEMS else partial(self._check, table)

    def end_chunk(self) -> None:
        """Let go of the chunk's items. What the last of them held may be shared with the next chunk."""
        self._tables = {key: table for key, table in self._tables.items() if table.last_item == self._last_item}

    def _compare(self, table: _Table) -> None:
        present = self._contents_of(table.value, table.item_type)
        table.is_changed |= len(present) != len(table.contents) or not all(map(operator.is_, present, table.contents))

    def _check(self, table: _Table) -> None:
        self._compare(table)
        if table.is_changed:
            raise StepError(
                f"Many items share a {type(table.value).__name__} of {len(table.value):,} entries, which has changed "
                "and cannot be put back, so another attempt could give a wrong result. Keep it in ctx.state, or "
                "outside the items if it is only a cache. Then restart."
            )
