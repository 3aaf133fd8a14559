"""What the main process and the pool process agree on."""

from typing import Any, NamedTuple

HEADER = "batch_continuation"
"""Holds the `Options`. A task without this header does not continue."""

MAX_SECONDS = 0.25
"""A continuation starts no unit after this long, so that the user's own tasks get the slot too."""
MAX_SECONDS_IN_WINDOW = MAX_SECONDS / 8
"""The same for a task from the broker. Other work waits behind a whole window of those, about eight for each slot."""


class Options(NamedTuple):
    entry: int
    """Where in `CurrentTasks` the pool process records its progress."""
    claim_filter: tuple[Any, ...]
    """The fields of the node's `ClaimFilter`."""
    sends_events: bool
    seconds: float
