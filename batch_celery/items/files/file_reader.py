"""What all readers of text files share: many files, checkpoints, partitions and the origin of an item."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from batch_celery.errors import InputError
from batch_celery.items.files.digests import MOST_MARKS, Digest
from batch_celery.items.files.file_source import FileSource
from batch_celery.items.files.layouts import Block, Faults, Layout, Places, blank_end
from batch_celery.items.files.restart.checkpoints import refit_files, refit_partitions
from batch_celery.items.files.restart.rereading import Outcome, check_formats, outcomes
from batch_celery.items.files.scanning import survey
from batch_celery.items.files.spans import (
    Span,
    check_framing,
    framing,
    from_checkpoint,
    header_digest,
    to_checkpoint,
    to_plan,
)
from batch_celery.items.files.text_files import TextFile, follow_path
from batch_celery.items.reading import BulkReader, find_delivered, numbered, share_read
from batch_celery.items.values import AmbiguousValue
from batch_celery.model.caching import cached_property
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BadRecord, Origin, StoredPartition


@dataclass
class _Page:
    """A parsed block without its items, which is all that is needed to say where they stood."""

    path: str
    layout: Layout
    block: Block
    count: int

    @cached_property
    def places(self) -> Places:
        return Places(self.block, self.layout, self.count)

    def origin(self, index: int) -> Origin:
        record = self.places[index]
        return Origin(self.path, record.line, record.data.decode().rstrip("\r\n"), self.layout.header)

    def error(self, index: int, fault: Exception) -> Exception:
        origin = self.origin(index)
        message = f"{self.path}, line {origin.line}: {str(fault).rstrip('.')}."
        is_about_record = isinstance(fault, ValueError) and not isinstance(fault, AmbiguousValue)
        return BadRecord(message, origin) if is_about_record else InputError(message)


class FileReader(FileSource, BulkReader[Any]):
    """Reads blocks of whole records and hands out their items. A subclass gives the `Layout` of a file."""

    _file: TextFile | None = None
    _next: int
    """The index in the page of the record to deliver next."""

    def partitions(self, ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, Any]]:
        return numbered([{"file_span": to_plan(span)} for span in self.scan_files(ctx, grid_size)], "part")

    def replan(self, ctx: StepContext, partitions: Sequence[StoredPartition]) -> Mapping[str, Any]:
        name, values, checkpoint, _ = partitions[0]
        if "file_span" in values:
            return refit_partitions(self, ctx, partitions)
        if checkpoint is None:
            return {name: None}  # Its files had no rows.
        spans = from_checkpoint(checkpoint)
        checkpoint = refit_files(self, spans, checkpoint["at"], is_completed=True)
        return {} if checkpoint is None else {name: checkpoint}

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        if checkpoint is not None:
            spans = from_checkpoint(checkpoint)
        elif "file_span" in ctx.partition:
            spans = [Span(*ctx.partition["file_span"])]
        else:
            spans = self.scan_files(ctx, 1)
        spans = follow_path(spans, self.path, ctx)
        self._execution = ctx.execution_id
        # Only a restart takes a changed file. At a takeover, someone may still be writing it.
        if checkpoint is not None and "file_span" not in ctx.partition and checkpoint.get("by") != self._execution:
            checkpoint = refit_files(self, spans, checkpoint["at"])
            spans = from_checkpoint(checkpoint)
        self._spans = spans
        self._delivered: list[tuple[_Page, int, int]] = []
        index, offset, line = (0, spans[0].start, spans[0].line) if checkpoint is None else checkpoint["at"]
        for span in spans[:index]:
            if os.path.exists(span.path):  # A finished file may have been archived.
                with closing(TextFile(span.path, self.encoding)) as file:
                    file.expect(span.fingerprint)
        self._enter(index, offset, line)
        self._check_formats(offset, is_shared="file_span" in ctx.partition)

    def read_into(self, items: list[Any], limit: int) -> None:
        while limit > 0 and (run := self.read_run(limit)) is not None:
            items += run
            limit -= len(run)

    def read_run(self, limit: int) -> Any:
        """Up to `limit` items as a slice of their block, which stops before a bad record. None at the end."""
        if not self._turn_page():
            return None
        first, page = self._next, self._page
        stop = min(first + limit, self._faults[-1][0] if self._faults else page.count)
        if stop == first:
            fault = self._faults[-1][1]
            error = page.error(first, fault)
            if isinstance(error, BadRecord):
                self._faults.pop()
                self._next += 1
            # The message holds all that a ValueError said, and as the root cause it would hide the line.
            raise error from (None if isinstance(fault, ValueError) else fault)
        self._delivered.append((page, first, stop - first))
        self._next = stop
        return self._items[first:stop]

    def checkpoint(self) -> Any:
        self._delivered = []
        block = self._page.block
        unread = self._page.places[self._next].offset - block.offset if self._next < self._page.count else None
        self._note_read(unread)
        span, read = self._store_digest(MOST_MARKS), self._digest.whole
        at = [self._index, span.start + read.size, span.line + read.lines]
        return to_checkpoint(self._spans, at) | {"by": self._execution}

    def locate(self, index: int) -> Origin:
        page, place = find_delivered(self._delivered, index)
        return page.origin(place)

    def progress(self) -> float:
        block, count = self._page.block, self._page.count
        offset = block.offset + len(block.data) * (self._next / count if count else 1)
        return share_read(self._spans, self._index, offset)

    def files_read(self) -> dict[str, str]:
        return {span.path: span.fingerprint for span in self._spans}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def outcomes(self, ctx: StepContext) -> Iterator[Outcome]:
        """Go through the whole input, without `open`: each record's line, with its item or else its error."""
        for span in self.scan_files(ctx, 1):
            yield from outcomes(self, [span])

    def _check_formats(self, offset: int, *, is_shared: bool) -> None:
        """Go on with another `date_format` or `decimal` only if the rows that may be loaded still read the same."""
        for index, span in enumerate(self._spans[: self._index + 1]):
            if is_shared and not span.has_formats(self.formats):
                # The options changed while the step was running, and other partitions may be loading any row.
                assert self._file is not None
                (whole,) = self.survey_file(self._file, 1)
                check_formats(self, [span._replace(start=whole.start, line=whole.line, end=whole.end)])
            else:
                check_formats(self, [span if index < self._index else span._replace(end=offset)])
        self._spans = [span.with_formats(self.formats) for span in self._spans]

    def _enter(self, index: int, offset: int, line: int) -> None:
        span = self._spans[index]
        self.close()
        file = self._file = TextFile(span.path, self.encoding)
        file.expect(span.fingerprint)
        layout = self.layout(file)
        now, footer = framing(file, layout), self.footer or 0
        if now == span.framing and footer > span.footer:
            # A totals row may come to light only when it is reached. Leaving it out is safe as long as it is unread.
            limit = self.max_record_size
            (whole,) = survey(
                file, layout, parts=1, footer=footer, limit=limit, allow_subtotals=True, drop_records=True
            )
            if offset <= (end := max(span.start, min(span.end, whole.end))):
                self.survey_file(file, 1)  # Only now do its checks matter.
                span = self._spans[index] = span._replace(end=end, footer=footer)
        check_framing(span, now, footer)
        digest = Digest(span.digest)
        if span.digest is None and offset > span.start:  # Version 0.1.0 kept none.
            for block in self.blocks_of(file, layout, span.start, span.line, offset):
                digest.add(block.data)
        self._spans[index] = span._replace(header=span.header or header_digest(file, layout), guesses=layout.guesses)
        self._index, self._digest, self._blank = index, digest, b""
        self._blocks = self.blocks_of(file, layout, offset, line, span.end)
        self._load(span.path, layout, Block(b"", offset, line))

    def _load(self, path: str, layout: Layout, block: Block) -> None:
        faults: Faults = {}
        self._items: Sequence[Any] = layout.parse(block.data, faults) if block.data else []
        self._faults = sorted(faults.items(), reverse=True)
        self._page = _Page(path, layout, block, len(self._items))
        self._next = self._noted = 0

    def _note_read(self, stop: int | None = None) -> None:
        """Add the page to the digest, up to the byte `stop`. Empty lines wait for a record, so that they may change."""
        if data := self._page.block.data[self._noted : stop]:
            blank = blank_end(data, self._page.layout)
            self._digest.add(self._blank + data[: len(data) - len(blank)])
            self._noted, self._blank = self._noted + len(data), blank

    def _store_digest(self, most_marks: int) -> Span:
        span = self._spans[self._index] = self._spans[self._index]._replace(digest=self._digest.dump(most_marks))
        return span

    def _turn_page(self) -> bool:
        while self._next == len(self._items):
            self._note_read()
            if (block := next(self._blocks, None)) is not None:
                self._load(self._page.path, self._page.layout, block)
            elif self._page.block.offset + len(self._page.block.data) < self._spans[self._index].end:
                # A generator that raised is finished, and that must not pass for the end of the input.
                raise InputError(f"Reading {self._page.path} broke off before its end. Restart the job.")
            elif self._index + 1 < len(self._spans):
                # Every checkpoint holds the digests of all finished files, so with many files each keeps few marks.
                self._store_digest(max(1, 8 * MOST_MARKS // len(self._spans)))
                self._enter(self._index + 1, *self._spans[self._index + 1].position)
            else:
                return False
        return True
