"""A chunk of a `ForEach`. It is read ahead of the others, and is written once all of its calls have finished."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from batch_celery.engine.calls import State, StoredCall
from batch_celery.errors import StepError
from batch_celery.model import codec
from batch_celery.model.item_protocols import Origin, Reader
from batch_celery.model.keys import CheckingWrites
from batch_celery.model.results import Counts
from batch_celery.model.steps import Chunk
from batch_celery.runtime import ordering
from batch_celery.runtime.chunk.calls.call import Call
from batch_celery.runtime.chunk.calls.naming import Naming
from batch_celery.runtime.chunk.calls.records import ChangedRow
from batch_celery.runtime.chunk.fault_policy import Phase
from batch_celery.runtime.chunk.idempotency import Keys
from batch_celery.runtime.chunk.item_chunk import ItemChunk
from batch_celery.runtime.chunk.parts import Parts
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.orm.graph import states_in
from batch_celery.runtime.transaction.beside import refusal


class WriterKeys(Keys):
    """`ctx.idempotency_key` in the writer. It is made from the item's key, so the writer gets one item a call."""

    def __init__(self, claim: ClaimedUnit, step: Chunk, reader: Reader[Any]) -> None:
        super().__init__(claim, step, reader)
        self.resume, self.may_split = None, True

    def _name_one(self, phase: Phase, index: int) -> str:
        return str(self._item_at(index))

    def _name_many(self, indexes: Sequence[int]) -> str:
        return "many"


class CallChunk(ItemChunk):
    def __init__(self, parts: Parts, first: int, *, has_writer: bool) -> None:
        super().__init__(parts)
        self._first, self._has_writer = first, has_writer
        self.calls: list[Call] = []
        self.weight = 0
        self._reader_after: tuple[object, float | None] | None = None
        self.reader_at_its_end: AbstractContextManager[None] = nullcontext()
        """The block in which it is written and committed."""
        self._counted_before = 0
        """How many of its items an earlier commit has counted."""

    @property
    def is_finished(self) -> bool:
        return all(call.state != State.OPEN for call in self.calls)

    def read(self, size: int, naming: Naming, *, is_concurrent: bool) -> None:
        before = self._step_changes()
        items = self._read(size)
        if self._step_changes() != before:
            raise StepError(
                f"The reader of step {self.step.name!r} wrote to the database or to ctx.state. A ForEach commits "
                "while items are still open, so after a failure the reader would leave those out. Make that change "
                "in the writer."
            )
        if is_concurrent and any(state.session is not None for item in items for state in states_in(item)):
            raise refusal(
                self.step.name,
                "would get objects that belong to a session",
                "Read them with SqlReader(select(Model)), which gives detached objects.",
            )
        calls = [Call(item, self._position(index), self.reader.locate(index)) for index, item in enumerate(items)]
        naming.name(calls)
        if self.at_end and not self.claim.interruptions.told_to_stop:
            calls += naming.left_behind()
            self.counts.read = len(calls)
        self.calls, self.weight = calls, self.sizes.weigh(items)

    def note_position(self) -> None:
        """Let the reader go on before this chunk commits."""
        self._reader_after = copy.deepcopy(self.reader.checkpoint()), self.reader.progress()

    def set_aside(self) -> None:
        """The same, for a reader that must still check this chunk's writes."""
        self.reader_at_its_end = cast(CheckingWrites, self.reader).set_aside()

    def take(self, limit: int) -> int:
        """Take up the results. The chunk has all of its items already."""
        for index, call in enumerate(self.calls):
            if call.state == State.RETURNED and not self._has_writer:
                self._items.append(None)
            elif call.state == State.RETURNED and (result := self._checked_result(call)) is not None:
                self._items.append(result)
            else:
                self._dropped.add(index)
                if call.state == State.RETURNED:
                    self.counts.filtered += 1
                elif call.skip is not None:
                    self.rejected.append(call.skip)
                    self.counts.process_skips += 1
                else:
                    self._counted_before += 1
        return self.weight

    def new_counts(self) -> Counts:
        counts = super().new_counts()
        counts.read -= self._counted_before
        return counts

    def item_at(self, index: int) -> object:
        return self.calls[index].item

    def as_read(self, index: int) -> object:
        return self.calls[index].key

    def reader_checkpoint(self) -> object:
        return self._reader_after[0] if self._reader_after else super().reader_checkpoint()

    def reader_progress(self) -> float | None:
        return self._reader_after[1] if self._reader_after else super().reader_progress()

    def stored_calls(self) -> list[StoredCall]:
        partition, calls = self.claim.unit.partition_name, self.calls
        return [
            StoredCall(each.key, partition, each.identity, State.DONE) for each in calls if each.state != State.DONE
        ]

    def _locate(self, index: int) -> Origin | None:
        return self.calls[index].origin

    def _check_saved(self, items: Any, indexes: Sequence[int], sql_writes_before: int) -> None:
        """`LostChanges` has checked each call."""

    def _checked_result(self, call: Call) -> object:
        result, keys = call.result, self.claim.checkpoint.disjoint_keys
        if keys and call.item is not None and not isinstance(result, ChangedRow):
            return ordering.keeping_keys(lambda item: result, keys, self.step.name)(call.item)
        return result

    def _step_changes(self) -> tuple[int, str]:
        return self.transaction.writes, codec.dumps(self.claim.checkpoint.state, "ctx.state")
