"""The chunks of a `ForEach` that have been read and have yet to commit."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from batch_celery.engine.calls import State
from batch_celery.errors import DefinitionError, Superseded
from batch_celery.model.for_each import ForEach
from batch_celery.model.item_protocols import BatchReader, Reader, is_ours
from batch_celery.model.keys import CheckingWrites
from batch_celery.model.results import causes
from batch_celery.runtime.chunk import pacing
from batch_celery.runtime.chunk.calls.call import Call
from batch_celery.runtime.chunk.calls.call_chunk import CallChunk
from batch_celery.runtime.chunk.calls.naming import Naming
from batch_celery.runtime.chunk.parts import Parts
from batch_celery.runtime.keyed.wrappers import Wrapper

_LARGEST_CHUNK = 500
_MOST_OPEN = 2_000
"""How many items may wait behind a call that is slow, or is being retried."""
_GROWTH = 4


class ReadAhead:
    def __init__(self, parts: Parts, step: ForEach, save: Callable[[], None]) -> None:
        if isinstance(parts.reader, BatchReader):
            raise DefinitionError(
                f"Step {step.name!r} calls a function for each item, but {type(parts.reader).__name__} gives whole "
                "batches. Use a reader of single items, such as CsvReader."
            )
        self._parts, self._step = parts, step
        self._naming = Naming(parts.claim, step, parts.reader, save)
        self._go_on = _way_to_go_on(parts.reader) if step.concurrency > 1 else None
        if isinstance(parts.reader, CheckingWrites):
            # In a partition, the row may have moved into another. And `key=` may give it another key.
            parts.reader.may_repeat = step.key is None and not parts.claim.unit.is_partition
        self.chunks: deque[CallChunk] = deque()
        self.error: Exception | None = None
        """What the next chunk could not be read for. The step fails with it once the chunks before have committed."""
        self.size = min(step.concurrency, _LARGEST_CHUNK)
        """About a second's work. With concurrency=1 it stays 1, so that each item shows what the last one wrote."""
        self._finished, self._since = 0, time.monotonic()

    def wants_more(self, waiting: int, size: int) -> bool:
        """`waiting` is the number of calls that are ready to start."""
        chunks, concurrency = self.chunks, self._step.concurrency
        if self.error is not None or not chunks:
            return self.error is None
        if chunks[-1].at_end or self._go_on is None or waiting >= max(size, concurrency):
            return False
        has_room = sum(each.taken for each in chunks) < _MOST_OPEN + 2 * max(size, concurrency)
        return has_room and sum(each.weight for each in chunks) < pacing.MOST_BYTES

    def read(self, size: int) -> list[Call]:
        """Read another chunk, and return the calls that are to be made for it."""
        claim = self._parts.claim
        first = claim.checkpoint.consumed + sum(each.taken for each in self.chunks) + 1
        chunk = CallChunk(self._parts, first, has_writer=self._step.has_writer)
        try:
            chunk.read(size, self._naming, is_concurrent=self._step.concurrency > 1)
            if self._go_on is not None:
                self._go_on(chunk)
        except Superseded:
            raise
        except Exception as error:
            if claim.transaction.is_broken or any(isinstance(e, claim.worker.time_limit_errors) for e in causes(error)):
                raise
            claim.roll_back()
            self.error = error
            return []
        self.chunks.append(chunk)
        calls = [call for call in chunk.calls if call.state == State.OPEN]
        self.note_finished(chunk.taken - len(calls))
        return calls

    def note_finished(self, count: int = 1) -> None:
        self._finished += count
        elapsed = time.monotonic() - self._since
        if self._step.concurrency > 1 and (elapsed >= pacing.MOST_SECONDS or self._finished >= 2 * self.size):
            fitting = int(self._finished * pacing.MOST_SECONDS / max(elapsed, 1e-6))
            least = 1 if self._go_on else self._step.concurrency
            self.size = min(_LARGEST_CHUNK, max(least, min(_GROWTH * self.size, fitting)))
            self._finished, self._since = 0, time.monotonic()

    def note_committed(self) -> list[Call]:
        """Forget the first chunk, and return its calls."""
        calls = self.chunks.popleft().calls
        self._naming.note_committed(calls)
        return calls

    def drop(self) -> None:
        while self.chunks:
            self.chunks.pop().drop()


def _way_to_go_on(reader: Reader[Any]) -> Callable[[CallChunk], None] | None:
    """What to do with a chunk before the next is read. None if the next must wait for its commit.

    A reader that watches the step's statements checks the chunk's rows in `checkpoint`, so that must follow the write.
    """
    layers = [reader]
    while isinstance(layers[-1], Wrapper):
        layers.append(layers[-1].reader)
    if type(layers[-1]).before_statement is Reader.before_statement:
        return CallChunk.note_position
    can_go_back = all(isinstance(each, CheckingWrites) and is_ours(type(each).checkpoint) for each in layers)
    return CallChunk.set_aside if can_go_back else None
