"""How far a reader of a table has come, without a count(*) that a quick job would never need."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from batch_celery.items.sql.reading.stored import StoredKey

CountSlice: TypeAlias = Callable[[StoredKey | None, int], tuple[int, StoredKey | None]]
"""Counts up to so many rows after a key. Gives their number, and the last one's key if more may follow."""

COUNT_AFTER = 2.0
"""The seconds for which a step reads before its rows are counted."""
_SHARE_OF_TIME = 0.2
_QUICK_SLICE = 0.1
_FIRST_PAGES = 5


class RowCount:
    """Counts the rows ahead of the reader in slices. One statement for all of them could outlast a time limit."""

    def __init__(self, checkpoint: Mapping[str, Any] | None, count_slice: CountSlice, page_size: int) -> None:
        saved = checkpoint or {"done": 0}
        self._done: int | None = saved.get("done")
        """None if version 0.1.0 began the step, and so did not note it."""
        self._total: int | None = saved.get("total")
        self._count_slice, self._size = count_slice, _FIRST_PAGES * page_size
        self._counted = 0
        self._counted_to: StoredKey | None = None
        # A step that often steps aside may never read for long at a time.
        self._next_at = time.monotonic() + (0.0 if checkpoint else COUNT_AFTER)

    def count_ahead(self, position: StoredKey | None) -> None:
        """Count one more slice, if that is due. `position` is the key of the last row that was read."""
        if self._total is not None or self._done is None or (began := time.monotonic()) < self._next_at:
            return
        if self._counted <= self._done:
            self._counted, self._counted_to = self._done, position
        while self._total is None and (took := time.monotonic() - began) < _QUICK_SLICE:
            rows, self._counted_to = self._count_slice(self._counted_to, self._size)
            self._counted += rows
            if self._counted_to is None:
                self._total = self._counted
            elif time.monotonic() - began - took < _QUICK_SLICE / 2:
                self._size *= 2
        self._next_at = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def note_read(self, rows: int, left: int | None) -> None:
        """`left` is the number of rows still to come, if the reader has fetched the last of them."""
        if self._done is not None:
            self._done += rows
            self._total = self._total if left is None else self._done + left

    def share(self) -> float | None:
        return None if self._done is None or not self._total else min(1.0, self._done / self._total)

    def dump(self) -> dict[str, int]:
        return {key: rows for key, rows in (("done", self._done), ("total", self._total)) if rows is not None}
