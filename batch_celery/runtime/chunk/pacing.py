"""How much to read at a time, for a step with no `size`."""

import random
import sys
import time
from collections import deque
from collections.abc import Collection, Mapping
from itertools import chain, islice
from typing import Any

from batch_celery.runtime.undo.snapshots import IMMUTABLE, are_flat_dicts

MOST_ITEMS = 10_000
MOST_BUILT_IN_ITEMS = 20_000
"""For a built-in writer. More would save more commits, but would take a worker past 150 MB."""
MOST_BATCH_ROWS = 50_000
"""Rows in batches are so cheap that, with `MOST_ITEMS`, commits would be a tenth of the work."""
MOST_SECONDS = 1.0
MOST_BYTES = 32 << 20
"""The limit for a chunk's items in memory. A writer may need several times as much to send them."""

_MOST_SLICE = 200
_SLICE_BYTES = MOST_BYTES // 8
_WEIGHED = 100
_SAMPLE = 12
_HEAVY = 4096
_DEPTH = 4
_SLICE_SECONDS = 0.05
_GROWTH = 25


def first_size(*, trusted_writer: bool, has_batches: bool) -> int:
    """A write cannot be cut short, so a writer whose speed is unknown starts with one item."""
    if not trusted_writer:
        return 1
    return MOST_BATCH_ROWS if has_batches else MOST_ITEMS


def next_size(most: int, planned: int, taken: int, seconds: float, weight: int) -> int:
    return _fitting(min(most, planned * _GROWTH), taken, seconds / MOST_SECONDS, weight / MOST_BYTES)


def weigh(item: object) -> int:
    """About how many bytes one item takes."""
    return _weigh(item, _DEPTH, {}, {})


class SizeEstimator:
    """Estimates how many bytes items take. A heavy object that they share, such as a lookup table, is left out."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._heavy: deque[dict[int, object]] = deque([{}, {}], maxlen=2)
        """The heavy objects that the last two calls found. Calls alternate between items as read and as processed."""

    def weigh(self, items: list[Any]) -> int:
        sample = items if len(items) <= _SAMPLE else self._sample(items)
        if are_flat_dicts(sample):
            # `sys.getsizeof` gives nearly the same, and takes four times as long.
            total = sum([each.__sizeof__() for each in chain(sample, *map(dict.values, sample))])
        else:
            earlier = self._heavy[0] | self._heavy[1]
            self._heavy.append({})
            total = sum(_weigh(item, _DEPTH, earlier, self._heavy[1]) for item in sample)
        return total * len(items) // max(len(sample), 1)

    def _sample(self, items: list[Any]) -> list[Any]:
        """A random item from each of equal parts. A fixed stride could miss large items that come at intervals."""
        count, fraction = len(items), self._random.random
        return [items[(part * count + int(fraction() * count)) // _SAMPLE] for part in range(_SAMPLE)]


def _weigh(value: object, depth: int, earlier: dict[int, object], heavy: dict[int, object]) -> int:
    """A large container is judged by its first entries. `heavy` collects the heavy objects within the item, by id."""
    size = sys.getsizeof(value)
    if not depth or type(value) in IMMUTABLE:
        return size
    if id(value) in heavy or id(value) in earlier:
        heavy[id(value)] = value
        return 0
    parts = _parts(value)
    if IMMUTABLE.issuperset(map(type, first := list(islice(parts, _WEIGHED)))):
        held = sum(map(sys.getsizeof, first))
    else:
        held = sum(_weigh(each, depth - 1, earlier, heavy) for each in first)
    size += held * len(parts) // max(len(first), 1)
    if size > _HEAVY and depth < _DEPTH:
        heavy[id(value)] = value
    return size


def _parts(value: object) -> Collection[object]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ()) if not name.startswith("__")]
    return [*slots, *(each for name, each in getattr(value, "__dict__", {}).items() if name[:4] != "_sa_")]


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
        """Note that a slice is done, and return whether the chunk has used up its time or its memory."""
        moment = time.monotonic()
        shares = (moment - self._lap) / _SLICE_SECONDS, weight / _SLICE_BYTES
        self.size, self._lap = _fitting(min(_MOST_SLICE, self.size * _GROWTH), taken, *shares), moment
        self.weight += weight
        return moment - self._began >= MOST_SECONDS or self.weight >= MOST_BYTES
