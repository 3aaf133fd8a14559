"""What a step that waits for files tells the job's later readers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from batch_celery.model.context import StepContext


class Arrival(NamedTuple):
    found: Mapping[str, Sequence[str]]
    """The names of the files to load, by the full path or pattern that was waited for."""
    check: Callable[[Collection[str]], None]
    """Call it with those that are about to be read. It fails if one no longer holds what was found."""
    order: int
    """Higher for a later wait."""


class AwaitsFiles:
    """A base of such a step."""

    def _arrival(self, ctx: StepContext) -> Arrival | None:
        """None unless it has found files, and the step of `ctx` has a reader."""
        raise NotImplementedError
