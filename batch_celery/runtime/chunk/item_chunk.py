"""A chunk of single items, with its retries and skips."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

from batch_celery.errors import StepError
from batch_celery.model.item_protocols import Reader, is_ours
from batch_celery.model.waits import Wait, refuse_wait
from batch_celery.runtime import ordering
from batch_celery.runtime.chunk import identity
from batch_celery.runtime.chunk.adapters import IterableReader
from batch_celery.runtime.chunk.idempotency import OneItemACall
from batch_celery.runtime.chunk.open_chunk import OpenChunk, replay_item_by_item
from batch_celery.runtime.chunk.parts import Parts
from batch_celery.runtime.orm.conflicts import Conflict
from batch_celery.runtime.orm.graph import states_in
from batch_celery.runtime.orm.json_columns import mark_objects
from batch_celery.runtime.undo.snapshots import Snapshot, are_flat_dicts, is_flat


class ItemChunk(OpenChunk):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._read_items: list[object] = []
        self._items: list[object] = []
        """What is to be written."""
        self._dropped: set[int] = set()
        """The indexes of the items that were filtered out or skipped."""
        self._names = identity.Names(by_all_fields=self.keys.resume == "start")
        """Empty if no user code runs, or if positions name the items."""
        self._snapshot = Snapshot(tables=self.tables["read"])
        self._objects, self._added_before = self.orm.objects, self.orm.added_with_changes
        self._processor = self.step.processor
        for wrap in self.claim.processor_wrappers:
            self._processor = self._processor and wrap(self._processor)
        if self._processor is not None and (keys := self.claim.checkpoint.disjoint_keys):
            self._processor = ordering.keeping_keys(self._processor, keys, self.step.name)
        kind = type(self.reader)
        # Before a read is retried, the checkpoint shows whether the reader has moved. Only a reader that gives one item
        # at a time and keeps no origins may be asked for its checkpoint in the middle of a chunk.
        self._checks_position = (
            self.step.retry is not None and kind.read_into is Reader.read_into and kind.locate is Reader.locate
        )

    def take(self, limit: int) -> int:
        first = self.counts.read
        items = self._read(limit)
        if self._processor is None:
            self._items += items
            return self.sizes.weigh(items)
        writes = self.transaction.writes
        results = self._process(self._processor, items, first)
        self.cannot_split_write |= self.transaction.writes > writes
        kept, kinds = results, set(map(type, results))  # Far quicker than a look at each result.
        if Wait in kinds:
            for result in results:
                refuse_wait(result, "processor", self.step.name)
        if NoneType in kinds:
            kept = [result for result in results if result is not None]
        self._items += kept
        if len(kept) < len(results):
            self._dropped.update(index for index, result in enumerate(results, first) if result is None)
            self.counts.filtered = len(self._dropped) - self.counts.process_skips
        return self.sizes.weigh(items) + (self.sizes.weigh(kept) if kept and kept[-1] is not items[-1] else 0)

    def write(self) -> None:
        if not self._items:
            return
        if self._objects.share_sql(self._items):
            raise Conflict("several of its items set one column to SQL expressions", item_by_item=True)
        indexes: Sequence[int] = range(self.counts.read)
        if self._dropped:
            indexes = [index for index in indexes if index not in self._dropped]
        with self._in_scopes(needed=self.keys.may_split and not self.step.writes_built_in):
            is_written = False
            if "write" not in self.keys.one_item_a_call or self.claim.checkpoint.open_calls:
                with suppress(OneItemACall):
                    self._write_together(indexes)
                    is_written = True
            if not is_written:
                self.cannot_split_write = self.cannot_split_write or self._objects.share_changes(self._items)
                self._write_apart(indexes, [(place, place + 1) for place in range(len(indexes))], is_part=False)
        self.counts.written = len(self._items) - self.counts.write_skips

    def item_at(self, index: int) -> object:
        return self._read_items[index]

    def as_read(self, index: int) -> object:
        return (self._names or self._read_items)[index]

    def written_as_read(self) -> Iterator[object]:
        skipped = {each.position - self._first for each in self.rejected}
        yield from map(self.as_read, sorted(set(range(self.counts.read)) - self._dropped - skipped))

    def drop(self) -> None:
        self._objects.put_back(self._read_items, self._items)
        self._snapshot.restore(strict=False)

    def _check_saved(self, items: Any, indexes: Sequence[int], sql_writes_before: int) -> None:
        objects = self._objects
        if not objects.are_all_saved and (objects.rule.write_checks or states_in(self._read_items[0])):
            with_sources = [*items, *map(self.item_at, indexes)]
            copied = items if is_ours(type(self.step.writer)) else ()
            objects.check_write(with_sources, sql_writes_before, is_part=len(items) < len(self._items), copied=copied)

    def _write_together(self, indexes: Sequence[int]) -> None:
        if (error := self._try_write(self._items, indexes, str(self.taken))) is None:
            return
        if not self.policy.is_skippable(error):
            self._name_bad_item(error, self._items, indexes)
            raise error
        if self.cannot_split_write or self._objects.share_changes(self._items):
            raise replay_item_by_item()
        self._write_apart(indexes, self._halves(0, len(indexes)), is_part=True)

    def _write_apart(self, indexes: Sequence[int], parts: list[tuple[int, int]], *, is_part: bool) -> None:
        """Write these ranges of the items, narrowing a failure down to the items that cause it."""
        pending = parts[::-1]
        postponed: dict[int, Exception] = {}
        has_advanced = False
        while pending:
            low, high = pending.pop()
            suffix = f"{indexes[low]}-{indexes[high - 1]}"
            error = self._try_write(self._items[low:high], indexes[low:high], suffix, is_part=is_part)
            if error is None:
                has_advanced = bool(postponed) or has_advanced
            elif self.cannot_split_write and self.policy.is_skippable(error):
                raise replay_item_by_item()
            elif high - low > 1:
                if not self.policy.may_be_about_an_item(error):
                    raise error
                pending += self._halves(low, high)[::-1]
            elif error is self._deferred_error:
                # Its row may refer to a later one of the chunk, which a deferred constraint allows.
                postponed[low] = error
            else:
                self._reject("write", indexes[low], self._items[low], error)
            if not pending and has_advanced:
                pending, postponed, has_advanced = [(place, place + 1) for place in reversed(postponed)], {}, False
        for place, error in postponed.items():
            self._reject("write", indexes[place], self._items[place], error)

    def _halves(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts in which to repeat a failed write. A writer with outside effects gets each item only once more."""
        if self.writer.sql_only and stop - start > 1:
            return [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
        return [(place, place + 1) for place in range(start, stop)]

    def _try_write(
        self, items: list[object], indexes: Sequence[int], suffix: str, *, is_part: bool = False
    ) -> Exception | None:
        added_before = self.orm.added_with_changes

        def write() -> None:
            if self.orm.added_with_changes > added_before:
                raise StepError(
                    f"The write of step {self.step.name!r} cannot be retried: its writer added changed objects of "
                    "another session to ctx.session, and the rollback wiped their changes. Save them with "
                    "ctx.session.merge(item) or OrmWriter(), then restart."
                )
            self._write(items, indexes, suffix)

        try:
            changes = () if self.step.writes_built_in else items
            error = self._try(write, "write", indexes[0], changes=changes, tables=self.tables["write"], is_part=is_part)
        except OneItemACall:
            if self.orm.added_with_changes > added_before:
                raise replay_item_by_item() from None
            raise
        self.cannot_split_write |= error is not None and self.orm.added_with_changes > added_before
        return error

    def _read(self, limit: int) -> list[object]:
        items: list[object] = []
        until, retry = self.taken + limit, 1
        while (wanted := 1 if self._checks_position else until - self.taken) and self.taken < until:
            before, place = len(items), repr(self.reader.checkpoint()) if self._checks_position else None
            try:
                self.reader.read_into(items, wanted)
            except Exception as error:
                self.counts.read += len(items) - before
                retry = 1 if len(items) > before else retry
                moved = self._checks_position and repr(self.reader.checkpoint()) != place
                retry = retry + 1 if self._read_failed(error, retry, moved=moved) else 1
            else:
                self.counts.read, retry = self.counts.read + len(items) - before, 1
                if len(items) - before < wanted:
                    self.at_end = True
                    break
        self._read_items += items
        mark_objects(items)  # A reader of the user's may have loaded them.
        if self.keys.resume != "count" and not self.step.is_built_in:
            self._names.add(items)
        # A list in memory gives the very same objects when the chunk is read again.
        if self._has_policy and isinstance(self.reader, IterableReader):
            self._snapshot.add_items(items)
        return items

    def _process(self, processor: Callable[[Any], Any], items: list[object], first: int) -> list[object]:
        results: list[object] = []
        scopes, pending = self.scopes, iter(items)
        retries, skips = self.step.retry is not None, self.step.skip is not None and not are_flat_dicts(items)
        snapshot = nothing = Snapshot()
        may_restore = retries or skips
        may_save = self._objects.are_saved or not self.step.writes_built_in
        processor = self._objects.watching(processor, items, may_save=may_save)
        with self._in_scopes(), self._calling("process", lambda: (first + len(results),)):
            while len(results) < len(items):
                try:
                    for item in pending:
                        if may_restore:
                            # A skipped item is not used again, so its changes matter only if other items can see them.
                            restores = retries or not is_flat(item)
                            snapshot = Snapshot((item,), self.tables["process"]) if restores else nothing
                        result = processor(item)
                        if scopes.is_touched:
                            scopes.keep()
                        results.append(result)
                    break
                except Exception as error:
                    index = len(results)
                    is_retried = self._process_failed(items[index], first + index, error, snapshot)
                # Outside the handler, or the first error would pass for the cause of the next and forbid its skip.
                results.append(self._process_again(processor, items[index], first + index) if is_retried else None)
        return results

    def _process_failed(self, item: object, index: int, error: Exception, snapshot: Snapshot) -> bool:
        """Deal with the error of an item's first call, and return whether it is to be tried again."""
        if self._has_policy:
            self.scopes.undo()
            # The processor added changed objects to the session, so the rollback may have wiped other items' changes.
            if self.orm.added_with_changes > self._added_before and not self.claim.checkpoint.item_by_item:
                raise replay_item_by_item()
        self.policy.has_finished_calls |= index > 0
        if self.policy.retries_after(error, 1, "process", self._position(index)):
            snapshot.restore()
            return True
        snapshot.restore(strict=False, checks_tables=self.policy.is_skippable(error))
        self._reject("process", index, item, error)
        return False

    def _process_again(self, processor: Callable[[Any], Any], item: object, index: int) -> object:
        results: list[object] = []
        error = self._try(lambda: results.append(processor(item)), "process", index, changes=(item,), retries_used=1)
        if error is None:
            return results[-1]
        self._reject("process", index, item, error)
        return None
