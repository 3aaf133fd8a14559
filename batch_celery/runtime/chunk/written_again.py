"""Fails a step with `resume="start"` whose reader gives written items again, before they are committed twice."""

import re
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from batch_celery.errors import StepError
from batch_celery.model.item_protocols import Reader, Writer
from batch_celery.model.raising import contextmanager
from batch_celery.model.steps import Chunk
from batch_celery.runtime.chunk.adapters import IterableReader
from batch_celery.runtime.chunk.identity import digest, own_id
from batch_celery.runtime.chunk.statements import watching
from batch_celery.runtime.claim import ClaimedUnit

_REMEMBERED = 20
# On MySQL, the first write to a table is preceded by a query for its storage engine.
_NO_DATA = re.compile(r"^\s*(BEGIN|START|SET|SHOW|SAVEPOINT|RELEASE|ROLLBACK)\b|\binformation_schema\.", re.IGNORECASE)
_PLAIN_INSERT = re.compile(r"\s*INSERT\s+INTO\b(?!.*\b(CONFLICT|DUPLICATE|SELECT)\b)", re.IGNORECASE | re.DOTALL)


class WrittenAgain:
    """Compares the first items that a claim writes with the first that the step ever wrote."""

    def __init__(self, claim: ClaimedUnit, step: Chunk, reader: Reader[Any], writer: Writer[Any]) -> None:
        self._claim, self._step, self._writer = claim, step, writer
        items = reader.items if isinstance(reader, IterableReader) else None
        self._is_on = items is not None and step.resume == "start"
        self._length = len(items) if isinstance(items, Sized) else None
        self._expected = list(claim.checkpoint.first_written) if self._is_on else []
        """Emptied once the reader has given something else."""
        self._matched = 0
        self._inserts: set[bool] = set()
        """Whether each statement of the writer was a plain INSERT."""

    def switch_off(self) -> None:
        self._is_on, self._expected = False, []

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._expected:
            yield
            return
        with watching(self._claim.transaction, self._note):
            yield

    def check(self, written: Iterable[object], *, processor_wrote: bool) -> None:
        """Call it before each commit, with the written items as they were read."""
        checkpoint = self._claim.checkpoint
        if not self._is_on or (not self._expected and len(checkpoint.first_written) >= _REMEMBERED):
            return
        items = list(islice(written, _REMEMBERED))
        names = [digest(item)[:12] for item in items]
        if not checkpoint.first_written:
            checkpoint.first_length = self._length
        checkpoint.first_written = (checkpoint.first_written + names)[:_REMEMBERED]
        expected = self._expected[self._matched : self._matched + len(names)]
        if expected and names[: len(expected)] == expected:
            self._matched += len(expected)
            # A processor's SQL may be what makes the write safe to repeat.
            if self._is_beyond_chance(items[0]) and not processor_wrote and self._only_adds():
                raise StepError(
                    f"The reader of step {self._step.name!r} began again with items that are already written, such "
                    f"as {items[0]!r:.80}, and the writer would add them twice. With resume='start' it must give only "
                    "what is left. Have it leave out what is written, or make the writer an upsert, then restart."
                )
        if names and (names[: len(expected)] != expected or self._matched == len(self._expected)):
            self._expected = []

    def _is_beyond_chance(self, item: object) -> bool:
        """Whether the match is no coincidence. The remaining input may begin with a value that equals a written one."""
        is_as_long = self._length is not None and self._length == self._claim.checkpoint.first_length
        return own_id(item) is not None or is_as_long or len(set(self._expected[: self._matched])) > 1

    def _only_adds(self) -> bool:
        if self._step.writes_built_in and not self._claim.objects.are_saved:
            return not self._writer.upsert_keys(self._claim.ctx)
        return self._inserts == {True}

    def _note(self, connection: object, statement: str) -> None:
        if not _NO_DATA.search(statement):
            self._inserts.add(bool(_PLAIN_INSERT.match(statement)))
