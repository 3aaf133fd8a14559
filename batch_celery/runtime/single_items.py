"""Chunks for a step whose failed writes cannot simply be tried again in parts.

If the processor has written through `ctx`, a skipped item must take those rows with it: an order must not stay marked
as paid when its payment was skipped. If the writer has added changed objects to the session, the rollback has wiped
their changes. Either way the chunk is read afresh, and from then on each item is written as soon as it is processed.
"""

from typing import Any

from batch_celery.runtime.batch_chunk import BatchChunk, split
from batch_celery.runtime.open_chunk import ItemChunk
from batch_celery.runtime.tolerance import Phase


class SingleItemChunk(ItemChunk):
    def take(self, limit: int) -> None:
        first = self.counts.read
        for index, item in enumerate(self._read(limit), first):
            with self.transaction.item() as take_back:
                if not self._take_one(index, item):
                    take_back()

    def _take_one(self, index: int, item: Any) -> bool:
        if self.step.processor is not None:
            skips = self.counts.process_skips
            (item,) = self._process(self.step.processor, [item], index)
            if item is None:
                self.counts.filtered += skips == self.counts.process_skips
                return True
        with self._attempts():
            error = self._try_write([item], f"{index}-{index}")
        if error is not None:
            self._reject("write", index, item, error)
        self.counts.written += error is None
        return error is None


class SingleBatchChunk(BatchChunk):
    """Processing a batch and writing it are one attempt."""

    def _take_batch(self, first: int, batch: Any, retry: int | None = 1) -> None:
        phase: Phase = "process"
        rows = 0

        def process_and_write() -> None:
            nonlocal phase, rows
            phase = "process"
            result = self._checked(batch, self.step.processor(batch)) if self.step.processor else batch
            phase, rows = "write", 0 if result is None else len(result)
            if rows:
                self._write(result, f"{first}-{len(batch)}")

        if (error := self._try(process_and_write, retry=retry)) is None:
            self.counts.written += rows
            self.counts.filtered += len(batch) - rows
        elif not self._gives_up(phase, first, batch, error):
            for index, half in split(first, batch):
                self._take_batch(index, half, None)
