"""One chunk on its way from the reader to the writer, with its retries and skips.

Nothing is kept for each item until something raises. An item's *index* counts what the reader has delivered in this
chunk; its *position* counts from the start of the input, and includes records that could not be read.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from batch_celery.errors import StepError
from batch_celery.model.items import BadRecord, Origin, Reader, Writer
from batch_celery.model.results import Counts
from batch_celery.model.steps import Chunk
from batch_celery.runtime.adapters import IterableReader
from batch_celery.runtime.run import Run
from batch_celery.runtime.snapshots import snapshot
from batch_celery.runtime.tolerance import Phase, Rejected, Tolerance, origin_of


class Entangled(BaseException):
    """The chunk must be dropped and read again; see `runtime.single_items`."""


@dataclass(frozen=True)
class Parts:
    run: Run
    step: Chunk
    reader: Reader[Any]
    writer: Writer[Any]
    tolerance: Tolerance


class OpenChunk:
    def __init__(self, parts: Parts) -> None:
        self.run, self.step, self.tolerance = parts.run, parts.step, parts.tolerance
        self.reader, self.writer, self.transaction = parts.reader, parts.writer, parts.run.transaction
        self.counts = Counts()
        self.rejected: list[Rejected] = []
        self.at_end = False
        self._first = self.run.checkpoint.consumed + 1
        self._unread: list[int] = []
        """For each skipped read, how many items had been delivered before it."""
        self._entangled = False
        """The processor has written, or a failed write has wiped the items' changes."""
        self.run.piece = str(self._first)

    @property
    def taken(self) -> int:
        return self.counts.read + self.counts.read_skips

    def take(self, limit: int) -> None:
        """Read and process up to `limit` more items."""
        raise NotImplementedError

    def write(self) -> None:
        raise NotImplementedError

    def _read_failed(self, error: Exception, retry: int, *, moved: bool = False) -> bool:
        """Deal with a read's error, and return whether the same read is to be tried again."""
        # A generator that raised is finished, so going on would take its end for the end of the input.
        if isinstance(self.reader, IterableReader):
            raise error
        # Retrying a reader that has moved on would drop a record without a trace.
        if not (moved or isinstance(error, BadRecord)) and self.tolerance.retries_after(error, retry):
            return True
        if not self.tolerance.is_skippable(error):
            raise error
        self.tolerance.count_skip(error, "")
        self.rejected.append(Rejected("read", self._first + self.taken, None, error, origin_of(error)))
        self._unread.append(self.counts.read)
        self.counts.read_skips += 1
        return False

    def _reject(self, phase: Phase, index: int, item: Any, error: Exception) -> None:
        """Skip an item, or fail the step with an error that says where the item came from."""
        position, origin = self._position(index), self.reader.locate(index)
        where = _place(origin, position)
        if not self.tolerance.is_skippable(error):
            error.add_note(f"While handling the item{where}.")
            raise error
        self.tolerance.count_skip(error, where)
        self.rejected.append(Rejected(phase, position, item, error, origin))
        self.counts.process_skips += phase == "process"
        self.counts.write_skips += phase == "write"

    def _blame(self, error: Exception, items: Any, index_of: Callable[[int], int]) -> None:
        """Note which item causes a write's fatal error. The chunk is lost anyway, so it can be tried in halves."""
        if not (self.writer.sql_only and self.tolerance.may_be_about_an_item(error)):
            return

        def probe(low: int, high: int) -> Exception | None:
            try:
                self._write(items[low:high], "probe")
            except Exception as found:
                if not self.tolerance.may_be_about_an_item(found):
                    raise
                self.transaction.undo()
                return found
            return None

        try:
            self.transaction.rollback()
            self.transaction.attempt()
            low, high = 0, len(items)
            while (middle := (low + high) // 2) > low:
                low, high = (low, middle) if probe(low, middle) else (middle, high)
            if type(probe(low, high)) is type(error):
                index = index_of(low)
                error.add_note(f"While writing the item{_place(self.reader.locate(index), self._position(index))}.")
        except Exception as trouble:
            # The error at hand is the news, unless the task has just run out of time.
            if isinstance(trouble, self.run.host.time_limit_errors):
                raise

    def _position(self, index: int) -> int:
        return self._first + index + bisect_right(self._unread, index)

    @contextmanager
    def _attempts(self) -> Iterator[None]:
        if self.step.skip or self.step.retry:
            self.transaction.attempt()
        try:
            yield
        finally:
            self.transaction.no_attempts()

    def _try(self, action: Callable[[], object], *, retry: int | None = 1) -> Exception | None:
        """Run `action` so that nothing of a failed attempt is kept. Returns the error that outlasts the retries."""
        while True:
            try:
                action()
                self.transaction.keep()
                return None
            except Exception as error:
                if not (self.step.skip or self.step.retry):
                    return error
                self.transaction.undo()
                if retry is None or not self.tolerance.retries_after(error, retry):
                    return error
                retry += 1

    def _write(self, items: Any, piece: str) -> None:
        self.run.piece = f"{self._first}-{piece}"
        _ = self.run.ctx.state  # Has it put back after a failure, even if the writer kept it from `open`.
        mark = self.writer.checkpoint()
        may_repeat = (self.step.skip or self.step.retry) and isinstance(items, list)
        restore = snapshot(items if may_repeat and not self.writer.sql_only else ())
        try:
            self.writer.write(items)
            self.transaction.keep()
        except Exception:
            restore()
            self.writer.rewind(mark)
            raise

    def _halves(self, start: int, stop: int) -> Sequence[tuple[int, int]]:
        """How to narrow a failed write down. Writers with effects outside SQL see each item only once more."""
        if self.writer.sql_only and stop - start > 1:
            return ((start, (start + stop) // 2), ((start + stop) // 2, stop))
        return [(index, index + 1) for index in range(start, stop)]


class ItemChunk(OpenChunk):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._items: list[Any] = []
        self._dropped: set[int] = set()
        """The indexes of the items that were filtered out or skipped."""
        kind = type(self.reader)
        # A reader that delivers one item at a time and keeps no origins can be asked at any time where it is.
        self._watched = (
            self.step.retry is not None and kind.read_into is Reader.read_into and kind.locate is Reader.locate
        )

    def take(self, limit: int) -> None:
        first = self.counts.read
        items = self._read(limit)
        if self.step.processor is None:
            self._items += items
            return
        writes = self.transaction.writes
        results = self._process(self.step.processor, items, first)
        self._entangled |= self.transaction.writes > writes
        kept = [result for result in results if result is not None]
        self._items += kept
        if len(kept) < len(results):
            self._dropped.update(index for index, result in enumerate(results, first) if result is None)
            self.counts.filtered = len(self._dropped) - self.counts.process_skips

    def write(self) -> None:
        if not self._items:
            return
        with self._attempts():
            error = self._try_write(self._items, str(self.taken))
            if error is not None:
                indexes = [index for index in range(self.counts.read) if index not in self._dropped]
                if not self.tolerance.is_skippable(error):
                    self._blame(error, self._items, indexes.__getitem__)
                    raise error
                if self._entangled:
                    raise Entangled
                self._write_apart(indexes, 0, len(self._items))
        self.counts.written = len(self._items) - self.counts.write_skips

    def _try_write(self, items: list[Any], piece: str) -> Exception | None:
        attached = self.transaction.attached

        def write() -> None:
            if self.transaction.attached > attached:
                raise StepError(
                    f"The write of step {self.step.name!r} cannot be retried: its writer added changed objects of "
                    "another session to ctx.session, and the rollback wiped their changes. Save them with "
                    "ctx.session.merge(item) or OrmWriter(), then restart."
                )
            self._write(items, piece)

        error = self._try(write)
        self._entangled |= self.transaction.attached > attached
        return error

    def _read(self, limit: int) -> list[Any]:
        items: list[Any] = []
        until, retry = self.taken + limit, 1
        while (wanted := 1 if self._watched else until - self.taken) and self.taken < until:
            before, place = len(items), repr(self.reader.checkpoint()) if self._watched else None
            try:
                self.reader.read_into(items, wanted)
            except Exception as error:
                self.counts.read += len(items) - before
                retry = 1 if len(items) > before else retry
                moved = self._watched and repr(self.reader.checkpoint()) != place
                retry = retry + 1 if self._read_failed(error, retry, moved=moved) else 1
            else:
                self.counts.read, retry = self.counts.read + len(items) - before, 1
                if len(items) - before < wanted:
                    self.at_end = True
                    break
        return items

    def _process(self, processor: Callable[[Any], Any], items: list[Any], first: int) -> list[Any]:
        results: list[Any] = []
        append, transaction, pending = results.append, self.transaction, iter(items)
        if self.step.retry is not None:
            processor = partial(_process_or_restore, processor)
        with self._attempts():
            while len(results) < len(items):
                try:
                    for item in pending:
                        result = processor(item)
                        if transaction.touched:
                            transaction.keep()
                        append(result)
                except Exception as error:
                    append(self._process_again(processor, items[len(results)], first + len(results), error))
        return results

    def _process_again(self, processor: Callable[[Any], Any], item: Any, index: int, error: Exception) -> Any:
        results: list[Any] = [None]
        remaining: Exception | None = error
        if self.step.skip or self.step.retry:
            self.transaction.undo()
        if self.tolerance.retries_after(error, 1):
            remaining = self._try(lambda: results.append(processor(item)), retry=2)
        if remaining is None:
            return results[-1]
        self._reject("process", index, item, remaining)
        return None

    def _write_apart(self, indexes: list[int], start: int, stop: int) -> None:
        for low, high in self._halves(start, stop):
            piece = f"{indexes[low]}-{indexes[high - 1]}"
            error = self._try(partial(self._write, self._items[low:high], piece), retry=None)
            if error is not None and high - low == 1:
                self._reject("write", indexes[low], self._items[low], error)
            elif error is not None:
                if not self.tolerance.may_be_about_an_item(error):
                    raise error
                self._write_apart(indexes, low, high)


def _process_or_restore(processor: Callable[[Any], Any], item: Any) -> Any:
    restore = snapshot((item,))
    try:
        return processor(item)
    except Exception:
        restore()
        raise


def _place(origin: Origin | None, position: int) -> str:
    if origin is None or origin.source is None:
        return f" at position {position}"
    return f" in {origin.source}" + ("" if origin.line is None else f", line {origin.line}")
