"""A chunk that is made of whole batches, such as Arrow's."""

from functools import partial
from typing import Any

from batch_celery.errors import StepError
from batch_celery.model.item_protocols import BatchReader
from batch_celery.model.waits import refuse_wait
from batch_celery.runtime.chunk.fault_policy import Phase
from batch_celery.runtime.chunk.idempotency import OneItemACall
from batch_celery.runtime.chunk.open_chunk import OpenChunk, replay_item_by_item
from batch_celery.runtime.chunk.parts import Parts


class BatchChunk(OpenChunk):
    """A batch that fails is halved, and processed again, until single rows are left."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._batches: list[tuple[int, Any, Any]] = []
        """The index of each batch's first row, the batch, and what the processor made of it."""

    def take(self, limit: int) -> int:
        assert isinstance(self.reader, BatchReader)
        retry = 1
        while True:
            try:
                batch = self.reader.read_batch(limit)
                break
            except Exception as error:
                if not self._read_failed(error, retry):
                    return 0
                retry += 1
        if batch is None:
            self.at_end = True
        elif len(batch):
            first, self.counts.read = self.counts.read, self.counts.read + len(batch)
            with self._in_scopes(needed=self.keys.may_split and self.step.processor is not None):
                self._take_batch(first, batch)
        return getattr(batch, "nbytes", None) or self.sizes.weigh([batch])

    def item_at(self, index: int) -> None:
        """A row of a batch has no object of its own. Only its origin identifies it."""

    def _take_batch(self, first: int, batch: Any) -> None:
        writes = self.transaction.writes
        self._batches += self._process(first, batch)
        self.cannot_split_write |= self.transaction.writes > writes

    def write(self) -> None:
        with self._in_scopes(needed=self.keys.may_split and not self.step.writes_built_in):
            for first, batch, result in self._batches:
                self._write_batch(first, batch, result)

    def _process(self, first: int, batch: Any, *, is_part: bool = False) -> list[tuple[int, Any, Any]]:
        results: list[Any] = []

        def process() -> None:
            results.append(self._call_processor(first, batch))

        try:
            error = self._try(process, "process", first, changes=(batch,), is_part=is_part)
        except OneItemACall:
            return self._process_rows(first, batch)
        if error is None:
            return [(first, batch, results[-1])]
        if self._gives_up("process", first, batch, error):
            return []
        return [done for index, half in split(first, batch) for done in self._process(index, half, is_part=True)]

    def _process_rows(self, first: int, batch: Any) -> list[tuple[int, Any, Any]]:
        return [done for row in range(len(batch)) for done in self._process(first + row, batch[row : row + 1])]

    def _call_processor(self, first: int, batch: Any) -> Any:
        if self.step.processor is None:
            return batch
        with self._calling("process", lambda: rows_of(first, batch)):
            result = self.step.processor(batch)
        refuse_wait(result, "processor", self.step.name)
        if result is not None and len(result) > len(batch):
            raise StepError(
                f"The processor of step {self.step.name!r} made {len(result)} rows out of {len(batch)}. "
                "A processor keeps or drops rows; add more in the writer."
            )
        return result

    def _write_batch(self, first: int, batch: Any, result: Any, *, is_part: bool = False) -> None:
        rows = 0 if result is None else len(result)
        write = partial(self._write, result, rows_of(first, batch), f"{first}-{len(batch)}")
        try:
            error = self._try(write, "write", first, changes=(result,), is_part=is_part) if rows else None
        except OneItemACall:
            if self.cannot_split_write:
                raise replay_item_by_item() from None
            for done in self._process_rows(first, batch):
                self._write_batch(*done)
            return
        if error is None:
            self.counts.written += rows
            self.counts.filtered += len(batch) - rows
        elif rows == len(batch) > 1 and not self.policy.is_skippable(error):
            self._name_bad_item(error, result, rows_of(first, batch))
            raise error
        elif self.cannot_split_write and self.policy.is_skippable(error):
            raise replay_item_by_item()
        elif not self._gives_up("write", first, batch, error):
            for index, half in split(first, batch):
                for done in self._process(index, half, is_part=True):
                    self._write_batch(*done, is_part=True)

    def _gives_up(self, phase: Phase, first: int, batch: Any, error: Exception) -> bool:
        if len(batch) == 1:
            self._reject(phase, first, batch.to_pylist()[0] if hasattr(batch, "to_pylist") else batch, error)
        elif not self.policy.is_skippable(error):
            raise error
        return len(batch) == 1


def rows_of(first: int, batch: Any) -> range:
    return range(first, first + len(batch))


def split(first: int, batch: Any) -> list[tuple[int, Any]]:
    middle = len(batch) // 2
    return [(first, batch[:middle]), (first + middle, batch[middle:])]
