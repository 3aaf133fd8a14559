"""How much of a chunk step is done, and how fast that grows."""

import time
from collections.abc import Callable
from typing import Any

from batch_celery.engine.commits import Pace
from batch_celery.errors import StepError
from batch_celery.model.item_protocols import Late, Reader, resolve
from batch_celery.model.steps import Chunk
from batch_celery.runtime.chunk.adapters import IterableReader
from batch_celery.runtime.claim import ClaimedUnit


class Progress:
    def __init__(self, claim: ClaimedUnit, step: Chunk) -> None:
        self._claim, self._step = claim, step
        self._total = claim.checkpoint.total
        self._at_start = claim.unit.progress or 0.0
        self._last: float | None = claim.unit.progress if claim.checkpoint.consumed else 0.0
        self._last_at = time.monotonic()

    def ask_total(self) -> None:
        """Call `total=`, unless the step has kept an answer. It may be slow, and may later count only what is left."""
        claim, step = self._claim, self._step
        if step.total is None or self._total is not None:
            return
        given: Late[object] = step.total
        total = resolve(given, claim.ctx)
        if total is not None and (isinstance(total, bool) or not isinstance(total, int) or total < 0):
            raise StepError(f"The total of step {step.name!r} must be a number of items or None, but is {total!r:.80}.")
        if total is not None:
            # With resume="start", the reader gives only what is left.
            self._total = total + (claim.checkpoint.consumed if step.resume == "start" else 0)

    def measure(self, reader: Reader[Any], share_read: Callable[[], float | None]) -> tuple[float | None, Pace]:
        """Before a commit: the share that is done, and what has been gained since the last one."""
        share, moment = self._share(reader, share_read), time.monotonic()
        if share is None:
            return None, Pace()
        # Leaving out the longest wait so far: one that comes once says nothing about the rest.
        checkpoint = self._claim.checkpoint
        waited, checkpoint.longest_wait = sorted((checkpoint.waited, checkpoint.longest_wait))
        checkpoint.waited = 0.0
        last, last_at, self._last, self._last_at = self._last, self._last_at, share, moment
        return share, Pace() if last is None or share < last else Pace(moment - last_at + waited, share - last)

    def _share(self, reader: Reader[Any], share_read: Callable[[], float | None]) -> float | None:
        checkpoint = self._claim.checkpoint
        checkpoint.total = self._total
        if self._total:
            return min(1.0, checkpoint.consumed / self._total)
        share = share_read()
        if share is not None and isinstance(reader, IterableReader) and not reader.counts:
            return self._at_start + (1 - self._at_start) * share
        return share
