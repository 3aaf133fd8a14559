"""The chunk loop: read and process outside the transaction where possible, write and checkpoint inside it."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import get_args

from sqlalchemy.exc import DBAPIError

from batch_celery.db.rejections import cause_of_rollback
from batch_celery.engine import commits
from batch_celery.errors import TransactionEnded
from batch_celery.model.item_protocols import BatchReader, Reader, Writer
from batch_celery.model.limits import NO_TIME_LIMIT
from batch_celery.model.results import Counts, Outcome, SkippedItem
from batch_celery.model.status import Status, combine
from batch_celery.model.steps import Chunk
from batch_celery.model.waits import refuse_wait
from batch_celery.runtime.chunk import pacing, throttle
from batch_celery.runtime.chunk.adapters import FunctionWriter, make_reader
from batch_celery.runtime.chunk.batch_chunk import BatchChunk
from batch_celery.runtime.chunk.effects import OutsideEffect
from batch_celery.runtime.chunk.fault_policy import (
    FaultPolicy,
    Phase,
    ReadAgain,
    Rejected,
    Retried,
    StepAside,
)
from batch_celery.runtime.chunk.idempotency import Keys
from batch_celery.runtime.chunk.item_chunk import ItemChunk
from batch_celery.runtime.chunk.open_chunk import OpenChunk
from batch_celery.runtime.chunk.parts import Parts
from batch_celery.runtime.chunk.progress import Progress
from batch_celery.runtime.chunk.repeats import Repeats
from batch_celery.runtime.chunk.single_items import SingleBatchChunk, SingleItemChunk
from batch_celery.runtime.chunk.statements import watching
from batch_celery.runtime.chunk.written_again import WrittenAgain
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Conclusion, End, HandOver, Sleep
from batch_celery.runtime.interruptions import Interrupted
from batch_celery.runtime.orm.conflicts import Conflict
from batch_celery.runtime.undo.shared_tables import SharedTables
from batch_celery.runtime.undo.snapshots import contents_of, members_of


class ChunkLoop:
    def __init__(self, claim: ClaimedUnit, step: Chunk) -> None:
        self.claim, self.step = claim, step
        self._limited = claim.worker.chunk_limit if claim.unit.soft_time_limit == NO_TIME_LIMIT else nullcontext
        with self._limited():
            self.reader = make_reader(step, claim.ctx)
        self.writer = copy.copy(step.writer) if isinstance(step.writer, Writer) else FunctionWriter(step.writer)
        skipped = commits.skip_count(claim.worker.repository, claim.unit) if step.skip and claim.unit.attempt > 1 else 0
        self.policy = FaultPolicy(claim, step, skipped)
        self.keys = Keys(claim, step, self.reader)
        has_batches = isinstance(self.reader, BatchReader)
        most_items = pacing.MOST_BUILT_IN_ITEMS if step.writes_built_in else pacing.MOST_ITEMS
        self.most = pacing.MOST_BATCH_ROWS if has_batches else most_items
        self._first_size = pacing.first_size(trusted_writer=self.writer.sql_only, has_batches=has_batches)
        self.tables = {phase: SharedTables(contents_of) for phase in get_args(Phase)}
        # For the processor, also notice changes to the objects inside a lookup table. For the reader and the writer
        # that would be a false alarm, since the processor changes those objects between their calls.
        self.tables["process"] = SharedTables(contents_of, members_of)
        self.sizes = pacing.SizeEstimator()
        self.slices = pacing.Slices()
        self.repeats = Repeats(claim, self._save)
        self.written_again = WrittenAgain(claim, step, self.reader, self.writer)
        self.progress = Progress(claim, step)
        self._total_skip_limit = self.policy.total_limit.count if self.policy.total_limit else None
        self._chunk: OpenChunk | None = None
        claim.objects.rule.note_processor(step.processor)

    def run(self) -> Conclusion:
        claim = self.claim
        with closing(self.keys), closing(self.reader), closing(self.writer):
            with self._limited():
                self.progress.ask_total()
            self.reader.open(claim.ctx, claim.checkpoint.reader)
            self.writer.open(claim.ctx, claim.checkpoint.writer)
            try:
                if interruption := self._run_chunks():
                    return interruption
            except StepAside as aside:
                if aside.retried is not None:
                    self._commit_retry(aside.retried)
                return Sleep(aside.wait)
            except Interrupted:
                return claim.interruptions.ending()
            except ReadAgain as again:
                self._save(again.changes)
                return HandOver(again.reason)
            except Conflict as conflict:
                return self.repeats.after_conflict(conflict)
            except OutsideEffect as effect:
                raise self.repeats.refusal(effect) from effect
            claim.checkpoint.files = dict(self.reader.files_read())
            if type(self.writer).finish is not Writer.finish:
                self.writer.before_finish()
                self._commit(Counts(), [], while_fenced=self.writer.finish)
            claim.checkpoint.outputs = dict(self.writer.files_written())
        exit_code = self.step.skip.exit_code if self.step.skip and claim.checkpoint.has_skipped else None
        return End(Outcome(Status.COMPLETED, combine(Status.COMPLETED, exit_code or Status.COMPLETED)))

    def _run_chunks(self) -> Conclusion | None:
        """Go on until the input ends, or until the claim must end with the conclusion that is returned."""
        claim = self.claim
        while self._next_chunk() or claim.interruptions.told_to_stop:
            if interruption := claim.interruptions.conclusion() or throttle.between_chunks(claim, self.step):
                return interruption
        return None

    def _planned_size(self) -> int:
        checkpoint = self.claim.checkpoint
        size = self.step.size or checkpoint.size or self._first_size
        if checkpoint.pinned and checkpoint.size:
            size = checkpoint.size
        elif not checkpoint.has_position_keys:
            size = self.repeats.size(size)
        return 1 if checkpoint.consumed < checkpoint.alone_until else size

    def _parts(self) -> Parts:
        helpers = (self.policy, self.keys, self.repeats, self.tables, self.sizes, self.written_again)
        return Parts(self.claim, self.step, self.reader, self.writer, *helpers)

    def _open_chunk(self, size: int) -> OpenChunk:
        kinds = (BatchChunk, SingleBatchChunk) if isinstance(self.reader, BatchReader) else (ItemChunk, SingleItemChunk)
        kind: type[OpenChunk] = kinds[self.claim.checkpoint.item_by_item]
        return kind(self._parts())

    def _next_chunk(self) -> bool:
        """Commit one chunk, and return whether there may be another."""
        claim, self.policy.has_finished_calls = self.claim, False
        self.repeats.start_chunk()
        size = self._planned_size()
        chunk = self._chunk = self._open_chunk(size)
        self.keys.start_chunk(chunk.as_read, may_end_early=self._may_end_early())
        self.slices.start_chunk()
        start = claim.checkpoint.consumed
        try:
            with self._limited(), claim.objects.chunk():
                self._run_chunk(chunk, size)
        except (Exception, Interrupted, StepAside, ReadAgain, Conflict, OutsideEffect):
            self.repeats.end = start + chunk.taken
            self._drop(chunk, size)
            raise
        self._chunk = None
        for tables in self.tables.values():
            tables.end_chunk()
        return not chunk.at_end

    def _run_chunk(self, chunk: OpenChunk, size: int) -> None:
        self._call("before_chunk")
        try:
            with self._reporting_statements():
                self._fill(chunk, size)
                chunk.write()
        except TransactionEnded as error:
            self._skip_after_rollback(chunk, error)
        self.written_again.check(chunk.written_as_read(), processor_wrote=chunk.cannot_split_write)

        claim, checkpoint = self.claim, self.claim.checkpoint
        skipped = self._announce_skips(chunk.rejected)
        self._call("after_chunk")
        if not (chunk.taken or claim.interruptions.told_to_stop):
            return
        checkpoint.consumed += chunk.taken
        self.keys.has_committed_many |= chunk.counts.written > 1
        checkpoint.has_skipped |= bool(skipped)
        checkpoint.has_written |= bool(chunk.counts.written)
        checkpoint.has_position_keys, checkpoint.open_calls, checkpoint.conflicts = False, [], 0
        if self.step.size is None:
            checkpoint.size = pacing.next_size(self.most, size, chunk.taken, self.slices.elapsed(), self.slices.weight)
        elif checkpoint.pinned:
            checkpoint.size = self.step.size
        chunk.counts.commits, chunk.counts.retries, self.policy.retries = 1, self.policy.retries, 0
        try:
            self._commit(chunk.new_counts(), skipped)
        except DBAPIError as error:
            if self._is_deferred(error):
                reason = "a row broke a deferred constraint, so the chunk is read again to find it"
                raise ReadAgain(
                    reason, checks_deferred=True, item_by_item=checkpoint.item_by_item or chunk.cannot_split_write
                ) from None
            raise

    def _announce_skips(self, all_rejected: Sequence[Rejected]) -> list[SkippedItem]:
        claim, skipped, suffix = self.claim, [], self.claim.key_suffix
        for rejected in sorted(all_rejected, key=lambda each: each.position):
            if rejected.is_repeat:
                continue
            skipped.append(self.policy.record(rejected))
            claim.key_suffix = f"skip-{rejected.position}"
            self._call("on_skip", skipped[-1], rejected.item, rejected.error)
        claim.key_suffix = suffix
        return skipped

    def _reporting_statements(self) -> AbstractContextManager[None]:
        if type(self.reader).before_statement is Reader.before_statement:
            return nullcontext()
        return watching(self.claim.transaction, self.reader.before_statement)

    def _skip_after_rollback(self, chunk: OpenChunk, error: TransactionEnded) -> None:
        """A row's rejection has rolled back the whole transaction. Such a row can be skipped only in its own chunk."""
        if (rejection := cause_of_rollback(error)) is None:
            raise error
        claim = self.claim
        is_stuck = not chunk.counts.read or (
            chunk.taken > 1 and claim.checkpoint.consumed < claim.checkpoint.alone_until
        )
        if is_stuck or not (self.policy.is_skippable(rejection) or self.writer.sql_only):
            raise rejection from None
        if chunk.taken > 1:
            reason = "a row rolled the transaction back, so the chunk is read again and committed item by item"
            # With resume="start", the reader gives the skipped items again first.
            again = self.policy.skipped if self.keys.resume == "start" else 0
            raise ReadAgain(reason, alone_until=claim.checkpoint.consumed + again + chunk.taken)
        claim.roll_back()
        self._call("before_chunk")  # Its writes were rolled back too.
        chunk.reject_only_item(rejection)

    def _is_deferred(self, error: DBAPIError) -> bool:
        """Whether the commit itself rejected a row, and it is worth writing the chunk again to find out which."""
        if error.statement is not None or self.claim.checkpoint.checks_deferred:
            return False
        return self.policy.is_skippable(error) or (
            self.writer.sql_only and self.step.processor is None and self.policy.may_be_about_an_item(error)
        )

    def _fill(self, chunk: OpenChunk, size: int) -> None:
        whole = self.step.size is not None or isinstance(chunk, BatchChunk)
        while chunk.taken < size and not chunk.at_end:
            before = chunk.taken
            weight = chunk.take(size - before if whole else min(self.slices.size, size - before))
            is_full = self.slices.lap(chunk.taken - before, weight)
            # A batch reader's checkpoint is cheapest at the end of a batch, so a large chunk is not filled up further.
            if (is_full or (whole and chunk.taken >= pacing.MOST_ITEMS)) and self._may_end_early():
                return

    def _may_end_early(self) -> bool:
        """Whether time or memory may end the chunk before it has its planned size.

        A repeat would then end at another item. That is safe only if no `idempotency_key` depends on the bounds.
        """
        checkpoint = self.claim.checkpoint
        is_pinned = checkpoint.pinned or checkpoint.has_position_keys
        return self.step.size is None and not is_pinned and (self.writer.sql_only or checkpoint.has_written)

    def _drop(self, chunk: OpenChunk, size: int) -> None:
        """Roll back, and note what it takes to repeat the chunk under the same idempotency keys."""
        claim, is_pinned = self.claim, self.claim.checkpoint.pinned
        claim.roll_back()
        chunk.drop()
        if self.keys.was_asked and is_pinned and not (claim.transaction.is_broken or claim.in_doubt):
            # A failure to save must not hide the error that dropped the chunk.
            with suppress(DBAPIError):
                self._save({"pinned": True, "size": size, "open_calls": self.keys.open_calls})

    def _save(self, changes: dict[str, object]) -> None:
        """Roll back, and commit only these changes to the attributes of the checkpoint."""
        claim = self.claim
        claim.roll_back()
        vars(claim.checkpoint).update(changes)
        claim.commit(Counts())

    def _commit_retry(self, retried: Retried) -> None:
        """Count a retry that the next claim makes."""
        claim = self.claim
        claim.roll_back()
        claim.checkpoint.retried, claim.checkpoint.retried_in = retried.counts, claim.unit.id
        self.policy.announce_retry(retried.error, retried.retry)
        claim.commit(Counts(retries=self.policy.retries))

    def _commit(
        self, counts: Counts, skipped: list[SkippedItem], while_fenced: Callable[[], None] | None = None
    ) -> None:
        claim, chunk = self.claim, self._chunk
        self.writer.flush()
        claim.checkpoint.reader = chunk.reader_checkpoint() if chunk else self.reader.checkpoint()
        claim.checkpoint.writer, calls = self.writer.checkpoint(), chunk.stored_calls() if chunk else ()
        throttle.check_position(self.step, claim.checkpoint.reader)
        progress, pace = self.progress.measure(self.reader, chunk.reader_progress if chunk else self.reader.progress)
        claim.commit(
            counts, skipped, progress, self._total_skip_limit, pace=pace, calls=calls, while_fenced=while_fenced
        )

    def _call(self, name: str, *arguments: object) -> None:
        for hook in self.claim.hooks(name):
            with self.repeats.calling(name):
                refuse_wait(hook(self.claim.ctx, *arguments), f"{name} listener", self.step.name)
