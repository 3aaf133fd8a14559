"""A chunk that is made of whole batches, such as Arrow's."""

from functools import partial
from typing import Any

from batch_celery.errors import StepError
from batch_celery.model.items import BatchReader
from batch_celery.runtime.open_chunk import Entangled, OpenChunk, Parts
from batch_celery.runtime.tolerance import Phase


class BatchChunk(OpenChunk):
    """A batch that fails is halved, and processed again, until single rows are left."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._batches: list[tuple[int, Any, Any]] = []
        """The index of each batch's first row, the batch, and what the processor made of it."""

    def take(self, limit: int) -> None:
        assert isinstance(self.reader, BatchReader)
        retry = 1
        while True:
            try:
                batch = self.reader.read_batch(limit)
                break
            except Exception as error:
                if not self._read_failed(error, retry):
                    return
                retry += 1
        if batch is None:
            self.at_end = True
        elif len(batch):
            first, self.counts.read = self.counts.read, self.counts.read + len(batch)
            with self._attempts():
                self._take_batch(first, batch)

    def _take_batch(self, first: int, batch: Any) -> None:
        writes = self.transaction.writes
        self._batches += self._process(first, batch, retry=1)
        self._entangled |= self.transaction.writes > writes

    def write(self) -> None:
        with self._attempts():
            for first, batch, result in self._batches:
                self._write_batch(first, batch, result, retry=1)

    def _process(self, first: int, batch: Any, *, retry: int | None) -> list[tuple[int, Any, Any]]:
        results, processor = [batch], self.step.processor
        error = processor and self._try(lambda: results.append(processor(batch)), retry=retry)
        if error is None:
            return [(first, batch, self._checked(batch, results[-1]))]
        if self._gives_up("process", first, batch, error):
            return []
        return [done for index, half in split(first, batch) for done in self._process(index, half, retry=None)]

    def _checked(self, batch: Any, result: Any) -> Any:
        if result is not None and len(result) > len(batch):
            raise StepError(
                f"The processor of step {self.step.name!r} made {len(result)} rows out of {len(batch)}. "
                "A processor keeps or drops rows; add more in the writer."
            )
        return result

    def _write_batch(self, first: int, batch: Any, result: Any, *, retry: int | None) -> None:
        rows = 0 if result is None else len(result)
        error = self._try(partial(self._write, result, f"{first}-{len(batch)}"), retry=retry) if rows else None
        if error is None:
            self.counts.written += rows
            self.counts.filtered += len(batch) - rows
        elif rows == len(batch) > 1 and not self.tolerance.is_skippable(error):
            self._blame(error, result, first.__add__)
            raise error
        elif self._entangled and self.tolerance.is_skippable(error):
            raise Entangled
        elif not self._gives_up("write", first, batch, error):
            for index, half in split(first, batch):
                for done in self._process(index, half, retry=None):
                    self._write_batch(*done, retry=None)

    def _gives_up(self, phase: Phase, first: int, batch: Any, error: Exception) -> bool:
        if len(batch) == 1:
            self._reject(phase, first, batch.to_pylist()[0] if hasattr(batch, "to_pylist") else batch, error)
        elif not self.tolerance.is_skippable(error):
            raise error
        return len(batch) == 1


def split(first: int, batch: Any) -> list[tuple[int, Any]]:
    middle = len(batch) // 2
    return [(first, batch[:middle]), (first + middle, batch[middle:])]
