"""The chunk loop: read and process outside the transaction where possible, write and checkpoint inside it."""

import copy
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from batch_celery.errors import DefinitionError
from batch_celery.model.items import BatchReader, Reader, Writer
from batch_celery.model.results import Counts, Outcome
from batch_celery.model.status import Status, combine
from batch_celery.model.steps import Chunk
from batch_celery.repository import claims
from batch_celery.runtime import pacing
from batch_celery.runtime.adapters import FunctionWriter, IterableReader
from batch_celery.runtime.batch_chunk import BatchChunk
from batch_celery.runtime.conclusions import Conclusion, End, HandOver
from batch_celery.runtime.context import StepContext
from batch_celery.runtime.open_chunk import Entangled, ItemChunk, OpenChunk, Parts
from batch_celery.runtime.run import Run
from batch_celery.runtime.single_items import SingleBatchChunk, SingleItemChunk
from batch_celery.runtime.tolerance import Interrupted, Tolerance


def make_reader(step: Chunk, ctx: StepContext) -> Reader[Any]:
    source = step.reader if isinstance(step.reader, Reader) else step.reader(ctx)
    if isinstance(source, Reader):
        return copy.copy(source)
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise DefinitionError(
            f"The reader of step {step.name!r} must give a Reader or an iterable of items, but gave {source!r:.80}."
        )
    step.check_resume()
    if step.resume == "count" and isinstance(source, set | frozenset):
        raise DefinitionError(
            f"The reader of step {step.name!r} gave a set, whose order differs between processes, so resume='count' "
            "would lose some items and repeat others. Use sorted()."
        )
    return IterableReader(source, counts=step.resume == "count")


class ChunkLoop:
    def __init__(self, run: Run, step: Chunk) -> None:
        self.unit_run, self.step = run, step
        self.reader = make_reader(step, run.ctx)
        self.writer = copy.copy(step.writer) if isinstance(step.writer, Writer) else FunctionWriter(step.writer)
        skipped = claims.skip_count(run.host.repository, run.unit) if step.skip and run.unit.attempt > 1 else 0
        self.tolerance = Tolerance(run, step, skipped)
        self.most = pacing.MOST_BATCH_ROWS if isinstance(self.reader, BatchReader) else pacing.MOST_ITEMS
        self.slices = pacing.Slices()

    def run(self) -> Conclusion:
        run = self.unit_run
        with closing(self.reader), closing(self.writer):
            self.reader.open(run.ctx, run.checkpoint.reader)
            self.writer.open(run.ctx, run.checkpoint.writer)
            try:
                while self._next_chunk() or run.told_to_stop:
                    if interruption := run.interruption():
                        return interruption
            except Interrupted:
                run.roll_back()
                interruption = run.interruption()
                assert interruption is not None
                return interruption
            except Entangled:
                run.roll_back()
                run.checkpoint.singly = True
                run.commit(Counts())
                return HandOver("a write failed, so the chunk is read again and written item by item")
            run.checkpoint.files = dict(self.reader.files_read())
            if type(self.writer).finish is not Writer.finish:
                self._commit(Counts(), [], fenced=self.writer.finish)
        exit_code = self.step.skip.exit_code if self.step.skip and run.checkpoint.has_skipped else None
        return End(Outcome(Status.COMPLETED, combine(Status.COMPLETED, exit_code or Status.COMPLETED)))

    def _next_chunk(self) -> bool:
        """Commit one chunk, and return whether there may be another."""
        run, checkpoint = self.unit_run, self.unit_run.checkpoint
        size = self.step.size or checkpoint.size or pacing.first_size(self.most, trusted_writer=self.writer.sql_only)
        kinds = (BatchChunk, SingleBatchChunk) if isinstance(self.reader, BatchReader) else (ItemChunk, SingleItemChunk)
        kind: type[OpenChunk] = kinds[checkpoint.singly]
        chunk = kind(Parts(run, self.step, self.reader, self.writer, self.tolerance))
        self.slices.start_chunk()
        self._call("before_chunk")
        self._fill(chunk, size)
        chunk.write()

        skipped = []
        for rejected in sorted(chunk.rejected, key=lambda each: each.position):
            skipped.append(self.tolerance.record(rejected))
            self._call("on_skip", skipped[-1], rejected.item, rejected.error)
        self._call("after_chunk")
        if chunk.taken or run.told_to_stop:
            checkpoint.consumed += chunk.taken
            checkpoint.has_skipped |= bool(skipped)
            checkpoint.has_written |= bool(chunk.counts.written)
            if self.step.size is None:
                checkpoint.size = pacing.next_size(self.most, size, chunk.taken, self.slices.elapsed())
            chunk.counts.commits, chunk.counts.retries, self.tolerance.retries = 1, self.tolerance.retries, 0
            self._commit(chunk.counts, skipped)
        return not chunk.at_end

    def _fill(self, chunk: OpenChunk, size: int) -> None:
        whole = self.step.size is not None or isinstance(chunk, BatchChunk)
        while chunk.taken < size and not chunk.at_end:
            before = chunk.taken
            chunk.take(size - before if whole else min(self.slices.size, size - before))
            # A reader of batches checkpoints most cheaply where one of them ends, so a chunk is not topped up.
            if (self.slices.lap(chunk.taken - before) or chunk.taken >= pacing.MOST_ITEMS) and self._may_end_early():
                return

    def _may_end_early(self) -> bool:
        """The clock ends a repeated chunk elsewhere, which is safe only if nothing relies on `idempotency_key`."""
        checkpoint = self.unit_run.checkpoint
        return self.step.size is None and not checkpoint.keyed and (self.writer.sql_only or checkpoint.has_written)

    def _commit(self, counts: Counts, skipped: list[Any], **options: Any) -> None:
        run = self.unit_run
        self.writer.flush()
        run.checkpoint.reader, run.checkpoint.writer = self.reader.checkpoint(), self.writer.checkpoint()
        total_limit = self.step.skip.total_limit if self.step.skip else None
        run.commit(counts, skipped, self.reader.progress(), total_limit, **options)

    def _call(self, name: str, *arguments: Any) -> None:
        for hook in self.unit_run.hooks(name):
            hook(self.unit_run.ctx, *arguments)
