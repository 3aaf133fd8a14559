"""How much to read at a time, for a step with no `size`."""

import time

MOST_ITEMS = 10_000
MOST_BATCH_ROWS = 50_000
"""Rows in batches cost so little that the commits would otherwise be a tenth of the work."""
MOST_SECONDS = 1.0

_MOST_SLICE = 500
_SLICE_SECONDS = 0.05
_GROWTH = 25


def first_size(most: int, *, trusted_writer: bool) -> int:
    """A write cannot be cut short, so a writer whose speed is unknown starts with one item."""
    return most if trusted_writer else 1


def next_size(most: int, planned: int, taken: int, seconds: float) -> int:
    fits = int(taken * MOST_SECONDS / max(seconds, 1e-6))
    return max(1, min(most, fits, planned * _GROWTH))


class Slices:
    """A chunk is read and processed in slices, with a look at the clock after each."""

    def __init__(self) -> None:
        self.size = 1
        self._began = self._lap = 0.0

    def start_chunk(self) -> None:
        self._began = self._lap = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def lap(self, taken: int) -> bool:
        """Note that a slice is done, and return whether the chunk has had its time."""
        moment = time.monotonic()
        fits = int(taken * _SLICE_SECONDS / max(moment - self._lap, 1e-6))
        self.size, self._lap = max(1, min(_MOST_SLICE, fits, self.size * _GROWTH)), moment
        return moment - self._began >= MOST_SECONDS
