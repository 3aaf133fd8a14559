"""How much to read at a time, for a step with no `size`."""

import sys
import time
from collections.abc import Mapping
from itertools import islice
from typing import Any

from batch_celery.runtime.snapshots import IMMUTABLE

MOST_ITEMS = 10_000
MOST_BATCH_ROWS = 50_000
"""Rows in batches cost so little that the commits would otherwise be a tenth of the work."""
MOST_SECONDS = 1.0
MOST_BYTES = 32 << 20
"""Of items in memory. A writer may need several times as much to send them."""

_MOST_SLICE = 200
_SLICE_BYTES = MOST_BYTES // 8
_WEIGHED = 100
_SLICE_SECONDS = 0.05
_GROWTH = 25


def first_size(most: int, *, trusted_writer: bool) -> int:
    """A write cannot be cut short, so a writer whose speed is unknown starts with one item."""
    return most if trusted_writer else 1


def next_size(most: int, planned: int, taken: int, seconds: float, weight: int) -> int:
    return _fitting(min(most, planned * _GROWTH), taken, seconds / MOST_SECONDS, weight / MOST_BYTES)


def weigh(item: Any, depth: int = 4) -> int:
    """About how many bytes an item takes. A large container is judged by its first entries."""
    size = sys.getsizeof(item)
    if not depth or type(item) in IMMUTABLE:
        return size
    if isinstance(item, Mapping):
        parts: Any = item.values()
    elif isinstance(item, list | tuple | set | frozenset):
        parts = item
    else:
        slots = [getattr(item, name, None) for name in getattr(item, "__slots__", ()) if not name.startswith("__")]
        parts = [*slots, *(each for name, each in getattr(item, "__dict__", {}).items() if name[:4] != "_sa_")]
    if IMMUTABLE.issuperset(map(type, first := list(islice(parts, _WEIGHED)))):
        held = sum(map(sys.getsizeof, first))
    else:
        held = sum(weigh(each, depth - 1) for each in first)
    return size + held * len(parts) // max(len(first), 1)


def _fitting(most: int, taken: int, *shares: float) -> int:
    """How many items fit, if `taken` of them used these shares of the time and of the memory."""
    return max(1, min(most, int(taken / max(*shares, 1e-6))))


class Slices:
    """A chunk is read and processed in slices, with a look at the clock after each."""

    def __init__(self) -> None:
        self.size = 1
        self.weight = 0
        self._began = self._lap = 0.0

    def start_chunk(self) -> None:
        self._began = self._lap = time.monotonic()
        self.weight = 0

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def lap(self, taken: int, weight: int) -> bool:
        """Note that a slice is done, and return whether the chunk has had its time or its memory."""
        moment = time.monotonic()
        shares = (moment - self._lap) / _SLICE_SECONDS, weight / _SLICE_BYTES
        self.size, self._lap = _fitting(min(_MOST_SLICE, self.size * _GROWTH), taken, *shares), moment
        self.weight += weight
        return moment - self._began >= MOST_SECONDS or self.weight >= MOST_BYTES
