"""One chunk on its way from the reader to the writer: what chunks of items and of batches share.

An item's *index* counts what the reader has delivered in this chunk. Its *position* counts from the start of the input,
and includes records that could not be read.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from batch_celery.db import deferred_constraints
from batch_celery.engine.calls import StoredCall
from batch_celery.model.item_protocols import BadRecord, Origin
from batch_celery.model.raising import add_note, contextmanager
from batch_celery.model.results import Counts
from batch_celery.model.waits import refuse_wait
from batch_celery.runtime.chunk.adapters import IterableReader
from batch_celery.runtime.chunk.bad_items import find_bad_item
from batch_celery.runtime.chunk.fault_policy import Phase, ReadAgain, Rejected, origin_of, place_of
from batch_celery.runtime.chunk.idempotency import OneItemACall
from batch_celery.runtime.chunk.parts import Parts
from batch_celery.runtime.undo.shared_tables import SharedTables
from batch_celery.runtime.undo.snapshots import Snapshot


class OpenChunk:
    def __init__(self, parts: Parts) -> None:
        self.claim, self.step, self.policy, self.keys = parts.claim, parts.step, parts.policy, parts.keys
        self.reader, self.writer, self.transaction = parts.reader, parts.writer, parts.claim.transaction
        self.scopes, self.orm = self.transaction.scopes, parts.claim.orm
        self.repeats, self.written_again = parts.repeats, parts.written_again
        self.tables, self.sizes = parts.tables, parts.sizes
        self.counts = Counts()
        self.rejected: list[Rejected] = []
        self.at_end = False
        self.cannot_split_write = False
        """The processor has run SQL, or the items' changes cannot be saved apart; see `single_items`."""
        self._first = self.claim.checkpoint.consumed + 1
        self._unread: list[int] = []
        """For each skipped read, how many items had been delivered before it."""
        self._has_policy = bool(self.step.skip or self.step.retry)
        self._given_up: set[type[Exception]] = set()
        """The errors that a call has still raised after its last retry."""
        self._deferred_error: Exception | None = None
        self._known_violations: list[Any] = []
        self.claim.key_suffix = str(self._first)
        if self.claim.checkpoint.checks_deferred:
            with self.claim.ctx.read_connection() as connection:
                self._known_violations = deferred_constraints.known_violations(connection)

    @property
    def taken(self) -> int:
        return self.counts.read + self.counts.read_skips

    def new_counts(self) -> Counts:
        """The counts without the skips that an earlier claim has counted."""
        counts = replace(self.counts)
        for rejected in self.rejected:
            if rejected.is_repeat:
                counts.read -= 1
                counts.process_skips -= rejected.phase == "process"
                counts.write_skips -= rejected.phase == "write"
        return counts

    def take(self, limit: int) -> int:
        """Read and process up to `limit` more items. Returns about how many bytes they take."""
        raise NotImplementedError

    def write(self) -> None:
        raise NotImplementedError

    def item_at(self, index: int) -> object:
        """The item that the reader gave."""
        raise NotImplementedError

    def as_read(self, index: int) -> object:
        """What identifies that item, as it was before user code could change it."""
        return None

    def written_as_read(self) -> Iterator[object]:
        """`as_read` of each item that was written."""
        return iter(())

    def reader_checkpoint(self) -> object:
        """Where the reader stands after this chunk. Ask after the write."""
        return self.reader.checkpoint()

    def reader_progress(self) -> float | None:
        return self.reader.progress()

    def stored_calls(self) -> list[StoredCall]:
        """The rows of `batch_call` that commit with it."""
        return []

    def drop(self) -> None:
        """The chunk was rolled back, and may be read again."""

    def reject_only_item(self, error: Exception) -> None:
        self._reject("write", 0, self.item_at(0), error)

    def _read_failed(self, error: Exception, retry: int, *, moved: bool = False) -> bool:
        """Deal with a read's error, and return whether the same read is to be tried again."""
        # A generator that raised is finished, so going on would take its end for the end of the input.
        if isinstance(self.reader, IterableReader):
            raise error
        # Retrying a reader that has moved on would drop a record without a trace.
        may_retry = not (moved or isinstance(error, BadRecord))
        if may_retry and self.policy.retries_after(error, retry, "read", self._first + self.taken):
            return True
        if not self.policy.is_skippable(error):
            raise error
        self.policy.count_skip(error, "")
        self.rejected.append(Rejected("read", self._first + self.taken, None, error, origin_of(error)))
        self._unread.append(self.counts.read)
        self.counts.read_skips += 1
        return False

    def _reject(self, phase: Phase, index: int, item: object, error: Exception) -> None:
        """Skip an item, or fail the step with an error that says where the item came from."""
        position, origin = self._position(index), self._locate(index)
        where = place_of(origin, position)
        if not self.policy.is_skippable(error):
            add_note(error, f"While handling the item{where}.")
            raise error
        is_repeat = self.keys.resume == "start" and self.policy.was_skipped(self.as_read(index))
        if not is_repeat:
            self.policy.count_skip(error, where)
        self.rejected.append(Rejected(phase, position, item, error, origin, is_repeat))
        self.counts.process_skips += phase == "process"
        self.counts.write_skips += phase == "write"

    def _name_bad_item(self, error: Exception, items: Any, indexes: Sequence[int]) -> None:
        """Name the item in a note on a write's fatal error."""
        if not (self.writer.sql_only and self.policy.may_be_about_an_item(error)):
            return

        def write(part: slice) -> None:
            self._write(items[part], indexes[part], "probe")

        if (found := find_bad_item(self.policy, write, len(items), error)) is not None:
            index = indexes[found]
            add_note(error, f"While writing the item{place_of(self._locate(index), self._position(index))}.")

    def _locate(self, index: int) -> Origin | None:
        return self.reader.locate(index)

    def _position(self, index: int) -> int:
        return self._first + index + bisect_right(self._unread, index)

    @contextmanager
    def _in_scopes(self, *, needed: bool = False) -> Iterator[None]:
        if self._has_policy or needed:
            self.scopes.start()
        try:
            yield
        finally:
            self.scopes.stop()

    @contextmanager
    def _calling(self, phase: Phase, indexes: Callable[[], Sequence[int]]) -> Iterator[None]:
        """Around user code: `ctx.idempotency_key` names the items at these indexes."""
        self.claim.name_items = lambda: self.keys.name(phase, indexes())
        is_built_in = phase == "write" and self.step.writes_built_in
        try:
            with nullcontext() if is_built_in else self.repeats.calling(phase):
                yield
        except BaseException as error:
            raise self.keys.call_failed() or error  # noqa: B904
        else:
            self.keys.call_returned()
            self.policy.has_finished_calls |= not is_built_in
        finally:
            self.claim.name_items = None

    def _try(
        self,
        action: Callable[[], object],
        phase: Phase,
        index: int,
        *,
        changes: Sequence[Any] = (),
        tables: SharedTables | None = None,
        retries_used: int = 0,
        is_part: bool = False,
        may_retry: bool = True,
    ) -> Exception | None:
        """Run `action` with retries, and undo each call that fails. Returns the last error, or None on success.

        `index` is that of its first item, and `changes` are the items that it may change in place.
        `is_part` is for a part of a call that has failed. An error that used up its retries there gets no more.
        """
        # Code that uses `ctx.idempotency_key` nearly always does so at once, so later chunks need no snapshot.
        restores = self._has_policy or (self.keys.may_split and not self.keys.has_committed_many)
        snapshot = Snapshot(changes if restores else (), tables)
        work, position = f"{phase} part" if is_part else phase, self._position(index)
        while True:
            try:
                action()
                self.scopes.keep()
                return None
            except OneItemACall:
                if not restores:
                    raise ReadAgain("it has begun to use ctx.idempotency_key, and so gets one item a call") from None
                self.scopes.undo()
                snapshot.restore()
                raise
            except Exception as error:
                if not self._has_policy:
                    return error
                self.scopes.undo()
                has_retries = may_retry and not (is_part and type(error) in self._given_up)
                again = has_retries and self.policy.retries_after(error, retries_used + 1, work, position)
                if again or self.policy.is_skippable(error):
                    snapshot.restore()
                if not again:
                    self._given_up.add(type(error))
                    return error
                retries_used += 1

    def _write(self, items: Any, indexes: Sequence[int], suffix: str) -> None:
        self.claim.key_suffix = f"{self._first}-{suffix}"
        # Reading the state has it put back after a failure, even if the writer has kept a reference since `open`.
        _ = self.claim.ctx.state
        mark, sql_writes = self.writer.checkpoint(), self.transaction.sql_writes
        try:
            with self.written_again.writing(), self.orm.objects.write():
                with self._calling("write", lambda: indexes):
                    write: Callable[[Any], object] = self.writer.write  # A user's method may return anything.
                    refuse_wait(write(items), "writer", self.step.name)
                self.orm.objects.release()
                self._check_saved(items, indexes, sql_writes)
                self._check_deferred()
                self.scopes.keep()
        except (Exception, OneItemACall):
            self.writer.rewind(mark)
            raise

    def _check_saved(self, items: Any, indexes: Sequence[int], sql_writes_before: int) -> None:
        """Refuse a write that has lost changes to loaded objects."""

    def _check_deferred(self) -> None:
        if self.claim.checkpoint.checks_deferred and self.transaction.is_used:
            self.scopes.flush()
            try:
                deferred_constraints.check(self.transaction.connection, self._known_violations)
            except Exception as error:
                self._deferred_error = error
                raise


def replay_item_by_item() -> ReadAgain:
    return ReadAgain("a write failed, so the chunk is read again and written item by item", item_by_item=True)
