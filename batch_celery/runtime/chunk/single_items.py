"""Chunks for a step whose failed writes cannot simply be tried again in parts.

If the processor has written through `ctx`, skipping an item must undo that SQL too. For example, an order must not stay
marked as paid when its payment was skipped. If the writer has added changed objects to the session, the rollback has
wiped their changes. Either way the chunk is read afresh, and from then on each item is written as soon as it is
processed.
"""

from typing import Any

from batch_celery.runtime.chunk.batch_chunk import BatchChunk, rows_of, split
from batch_celery.runtime.chunk.fault_policy import Phase
from batch_celery.runtime.chunk.idempotency import OneItemACall
from batch_celery.runtime.chunk.item_chunk import ItemChunk
from batch_celery.runtime.undo.snapshots import Snapshot


class SingleItemChunk(ItemChunk):
    def take(self, limit: int) -> int:
        first = self.counts.read
        # Such a reader loads each item when it is asked for, so the item shows what the earlier ones have written.
        items = self._read(1 if getattr(self.reader, "loads_on_demand", False) else limit)
        for index, item in enumerate(items, first):
            with self.scopes.around_item() as undo_item:
                as_read, since = Snapshot((item,), self.tables["process"]), len(self._objects.mementos)
                if not self._take_one(index, item):
                    undo_item()
                    self._objects.put_back([item], self._items[-1:], since)
                    as_read.restore(strict=False, checks_tables=True)
        return self.sizes.weigh(items)

    def write(self) -> None:
        """Each item has been written already."""

    def _take_one(self, index: int, item: object) -> bool:
        if self._processor is not None:
            skips = self.counts.process_skips
            (result,) = self._process(self._processor, [item], index)
            if result is None:
                with self._in_scopes():
                    if error := self._try(self._check_deferred, "process", index, may_retry=False):
                        self._reject("process", index, item, error)
                self._dropped.add(index)
                self.counts.filtered += skips == self.counts.process_skips
                return error is None
            item = result
        self._items.append(item)
        with self._in_scopes():
            error = self._try_write([item], (index,), f"{index}-{index}")
        if error is not None:
            self._reject("write", index, item, error)
        self.counts.written += error is None
        return error is None


class SingleBatchChunk(BatchChunk):
    """Processing a batch and writing it share one savepoint scope."""

    def _take_batch(self, first: int, batch: Any, *, is_part: bool = False) -> None:
        phase: Phase = "process"
        rows = 0

        def process_and_write() -> None:
            nonlocal phase, rows
            phase = "process"
            result = self._call_processor(first, batch)
            phase, rows = "write", 0 if result is None else len(result)
            if rows:
                self._write(result, rows_of(first, batch), f"{first}-{len(batch)}")

        try:
            error = self._try(process_and_write, "process", first, changes=(batch,), is_part=is_part)
        except OneItemACall:
            for index in range(len(batch)):
                self._take_batch(first + index, batch[index : index + 1])
            return
        if error is None:
            self.counts.written += rows
            self.counts.filtered += len(batch) - rows
        elif not self._gives_up(phase, first, batch, error):
            for index, half in split(first, batch):
                self._take_batch(index, half, is_part=True)
