"""The chunk loop of a `ForEach`. It writes and commits as any other, but gets its chunks from `Calls`."""

from collections.abc import Sequence
from contextlib import suppress

from batch_celery.engine.calls import StoredCall
from batch_celery.model.for_each import ForEach
from batch_celery.model.results import Counts
from batch_celery.runtime.chunk.calls.call_chunk import CallChunk, WriterKeys
from batch_celery.runtime.chunk.calls.calls import Calls
from batch_celery.runtime.chunk.fault_policy import Rejected
from batch_celery.runtime.chunk.loop import ChunkLoop
from batch_celery.runtime.chunk.open_chunk import OpenChunk
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Conclusion
from batch_celery.runtime.interruptions import Interrupted


class CallLoop(ChunkLoop):
    def __init__(self, claim: ClaimedUnit, step: ForEach) -> None:
        super().__init__(claim, step)
        self.keys = WriterKeys(claim, step, self.reader)
        self.written_again.switch_off()  # Items that come again are known by their keys, and are passed over.
        self.calls = Calls(self._parts(), step, self._commit_calls)

    def run(self) -> Conclusion:
        with self.claim.worker.repository.framework.watching_calls(self.claim.ctx):
            return super().run()

    def _run_chunks(self) -> Conclusion | None:
        with self.calls.running():
            if (interruption := super()._run_chunks()) is not None:
                self.calls.halt()
                with suppress(Interrupted):
                    while self._next_chunk():
                        pass
            return interruption

    def _next_chunk(self) -> bool:
        has_more = super()._next_chunk()
        self.calls.note_committed()
        return has_more

    def _planned_size(self) -> int:
        checkpoint = self.claim.checkpoint
        is_alone = checkpoint.consumed < checkpoint.alone_until or checkpoint.item_by_item
        return 1 if is_alone else self.repeats.size(self.step.size or self.calls.input.size)

    def _open_chunk(self, size: int) -> OpenChunk:
        with self._limited(), self._reporting_statements():
            return self.calls.next_chunk(size)

    def _run_chunk(self, chunk: OpenChunk, size: int) -> None:
        assert isinstance(chunk, CallChunk)
        with chunk.reader_at_its_end:
            super()._run_chunk(chunk, size)

    def _fill(self, chunk: OpenChunk, size: int) -> None:
        chunk.take(size)

    def _commit_calls(self, rows: Sequence[StoredCall], rejected: Sequence[Rejected]) -> None:
        """Commit what has become of calls whose chunks are still open."""
        claim, skipped = self.claim, self._announce_skips(rejected)
        claim.checkpoint.has_skipped |= bool(skipped)
        counts = Counts(
            read=len(skipped), process_skips=len(skipped), retries=self.policy.retries, commits=int(bool(rows))
        )
        claim.commit(counts, skipped, total_skip_limit=self._total_skip_limit, calls=rows)
        self.policy.retries = 0
