"""Finds lookup tables: large containers that many items refer to and none changes. Snapshots need not copy them.

Copying a lookup table, or a parent's collection of children, for each item would take quadratic time.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from batch_celery.errors import StepError

LARGE = 100
_TRIAL_ITEMS = 4
"""A container counts as a lookup table once this many items have left it unchanged."""

Members = dict[int, tuple[Any, dict[str, Any]]]
"""By id, the mapped objects and the other items in a table, each with the values of its fields."""


@dataclass
class _Table:
    value: Any
    item_type: type
    last_item: int
    items: int = 1
    contents: list[Any] = field(default_factory=list)
    members: Members = field(default_factory=dict)
    first_reached: list[int] = field(default_factory=list)
    """The ids of the objects that the first item referred to directly. `members` was not yet filled then."""
    next_comparison: int = 2 + _TRIAL_ITEMS
    is_changed: bool = False


class SharedTables:
    def __init__(
        self,
        contents_of: Callable[[Any, type], list[Any]],
        members_of: Callable[[list[Any], type], Members] | None = None,
    ) -> None:
        self.watches_members = members_of is not None
        self._contents_of, self._members_of = contents_of, members_of
        self._watched: list[Members] = []
        self._new: list[_Table] = []
        self._tables: dict[int, _Table] = {}
        self._last_item = 0

    def check_for(self, value: object, item: object) -> Callable[[], None] | None:
        """If an item's large container is a lookup table, return a check that it is still unchanged."""
        self._last_item = id(item)
        if (table := self._tables.get(id(value))) is None:
            table = self._tables[id(value)] = _Table(value, type(item), id(item))
            self._new += [table] if self.watches_members else []
        if table.last_item != id(item) and not table.is_changed:
            table.items += 1
            if table.items == 2:
                table.contents = self._contents_of(value, table.item_type)
                table.members = self._members_of(table.contents, table.item_type) if self._members_of else {}
                for each in table.first_reached:
                    table.members.pop(each, None)
                self._watched += [table.members] if table.members else []
            elif table.items == table.next_comparison:
                table.next_comparison *= 2
                self._compare(table)
        table.last_item = id(item)
        return None if table.is_changed or table.items < 2 + _TRIAL_ITEMS else partial(self._check, table)

    def note_reached(self, ids: Collection[int]) -> None:
        """Stop watching the members that an item refers to directly. That item may change them, and has a snapshot."""
        while self._new:
            self._new.pop().first_reached = list(ids)
        for members in self._watched:
            for each in ids:
                members.pop(each, None)

    def end_chunk(self) -> None:
        """Forget the chunk's tables. Those of its last item are kept, because the next chunk may share them."""
        self._tables = {key: table for key, table in self._tables.items() if table.last_item == self._last_item}
        self._watched = [table.members for table in self._tables.values() if table.members]

    def _compare(self, table: _Table) -> None:
        present = self._contents_of(table.value, table.item_type)
        table.is_changed |= len(present) != len(table.contents) or not all(map(operator.is_, present, table.contents))
        # A mapped object may have loaded or expired fields meanwhile.
        table.is_changed |= any(
            (now := vars(member).get(name, value)) is not value and now != value
            for member, values in table.members.values()
            for name, value in values.items()
        )

    def _check(self, table: _Table) -> None:
        self._compare(table)
        if table.is_changed:
            raise StepError(
                f"Many items share a {type(table.value).__name__} of {len(table.value):,} entries, which has changed "
                "and cannot be put back, so a retry or a skip could give a wrong result. Keep it in ctx.state, or "
                "outside the items if it is only a cache. Then restart."
            )
