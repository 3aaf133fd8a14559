"""What all readers of text files share: many files, checkpoints, partitions and the origin of an item."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batch_celery.errors import InputError
from batch_celery.items.files.collector import collector_paused
from batch_celery.items.files.digests import MOST_PREFIXES, Digest
from batch_celery.items.files.file_source import FileSource
from batch_celery.items.files.layouts import Block, Faults, Layout, blank_end
from batch_celery.items.files.parsed_blocks import ParsedBlock
from batch_celery.items.files.restart.checkpoints import refit_files, refit_partitions
from batch_celery.items.files.restart.rereading import Outcome, check_formats, outcomes
from batch_celery.items.files.scanning import scan
from batch_celery.items.files.spans import (
    Span,
    check_framing,
    check_rendering,
    dump_span,
    framing,
    from_checkpoint,
    header_digest,
    load_span,
    to_checkpoint,
)
from batch_celery.items.files.storage.finding import InputFiles
from batch_celery.items.files.text_columns import BadValue
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.reading import BulkReader, find_delivered, numbered_partitions, share_read
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BadRecord, Origin, StoredPartition
from batch_celery.model.keys import Peeking, Unreadable


class FileReader(FileSource, Peeking[Any], BulkReader[Any]):
    """Reads blocks of whole records and hands out their items. A subclass gives the `Layout` of a file."""

    _file: TextFile | None = None
    _items: Sequence[object]
    _next: int
    """The index, in the current block, of the next record to deliver."""

    def partitions(self, ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, object]]:
        spans = self.bound(ctx).scan_files(grid_size)
        return numbered_partitions([{"file_span": dump_span(span)} for span in spans], "part")

    def changed_file(self, ctx: StepContext, name: str, fingerprint: str) -> str | None:
        return InputFiles(self.path, self.storage, ctx).changed(name, fingerprint)

    def replan(self, ctx: StepContext, partitions: Sequence[StoredPartition]) -> Mapping[str, object]:
        name, values, checkpoint, _ = partitions[0]
        if "file_span" in values:
            moved = refit_partitions(reader := self.bound(ctx), partitions)
            if moved and self.control is not None:
                reader.scan_files(1)
            return moved
        if checkpoint is None:
            return {name: None}  # Its files had no rows.
        spans = from_checkpoint(checkpoint)
        checkpoint = self.bound(ctx)._refit(spans, checkpoint["at"], is_completed=True)
        return {} if checkpoint is None else {name: checkpoint}

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        self.files = InputFiles(self.path, self.storage, ctx)
        if checkpoint is not None:
            spans = from_checkpoint(checkpoint)
        elif "file_span" in ctx.partition:
            spans = [load_span(ctx.partition["file_span"])]
        else:
            spans = self.scan_files(1)
        spans = self.files.follow(spans)
        self._execution = ctx.execution_id
        # Only a restart accepts a changed file. At a takeover, the file may still be being written. "by" is the
        # execution that made the checkpoint, so it differs only on a restart.
        if checkpoint is not None and "file_span" not in ctx.partition and checkpoint.get("by") != self._execution:
            checkpoint = self._refit(spans, checkpoint["at"])
            assert checkpoint is not None
            spans = from_checkpoint(checkpoint)
        self._spans = spans
        self._delivered: list[tuple[ParsedBlock, int, int]] = []
        index, offset, line = (0, spans[0].start, spans[0].line) if checkpoint is None else checkpoint["at"]
        for span in spans[:index]:
            if (finished := self.files.named(span.path)).exists():  # A finished file may have been archived.
                with finished.open() as file:
                    file.expect(span.fingerprint)
        self._open_span(index, offset, line)
        self._check_formats(offset, is_shared="file_span" in ctx.partition)

    def _refit(self, spans: list[Span], at: Sequence[int], *, is_completed: bool = False) -> dict[str, Any] | None:
        checkpoint = refit_files(self, spans, at, is_completed=is_completed)
        if self.control is not None and checkpoint is not None and from_checkpoint(checkpoint) != spans:
            self.scan_files(1)  # A mended file must meet its control totals too.
        return checkpoint

    def peek(self) -> Sequence[object]:
        if not self._advance_to_unread():
            return ()
        if not (self._faults and self._faults[-1][0] == self._next):
            return (self._items[self._next],)
        fault = self._faults[-1][1]
        if isinstance(error := self._parsed.error(self._next, fault), BadRecord):
            return (Unreadable(error, fault.fields if isinstance(fault, BadValue) else {}),)
        raise error from (None if isinstance(fault, ValueError) else fault)

    def read_into(self, items: list[Any], limit: int) -> None:
        while limit > 0 and (run := self.read_run(limit)) is not None:
            items += run
            limit -= len(run)

    def read_run(self, limit: int) -> Sequence[object] | None:
        """Up to `limit` items as a slice of their block, which stops before a bad record. None at the end."""
        if not self._advance_to_unread():
            return None
        first, parsed = self._next, self._parsed
        stop = min(first + limit, self._faults[-1][0] if self._faults else parsed.count)
        if stop == first:
            fault = self._faults[-1][1]
            error = parsed.error(first, fault)
            if isinstance(error, BadRecord):
                self._faults.pop()
                self._next += 1
            # The message already includes a ValueError's text. If it were chained, it would be reported as the root
            # cause, without the line number.
            raise error from (None if isinstance(fault, ValueError) else fault)
        self._delivered.append((parsed, first, stop - first))
        self._next = stop
        return self._items[first:stop]

    def checkpoint(self) -> dict[str, object]:
        self._delivered = []
        block = self._parsed.block
        unread = self._parsed.records[self._next].offset - block.offset if self._next < self._parsed.count else None
        self._add_to_digest(unread)
        span, read = self._store_digest(MOST_PREFIXES), self._digest.whole
        at = [self._index, span.start + read.size, span.line + read.lines]
        return to_checkpoint(self._spans, at) | {"by": self._execution}

    def locate(self, index: int) -> Origin:
        parsed, place = find_delivered(self._delivered, index)
        return parsed.origin(place)

    def progress(self) -> float:
        block, count = self._parsed.block, self._parsed.count
        offset = block.offset + len(block.data) * (self._next / count if count else 1)
        return share_read(self._spans, self._index, offset)

    def files_read(self) -> dict[str, str]:
        return {span.path: span.fingerprint for span in self._spans}

    def close(self) -> None:
        self._items = []  # The reader itself may live until the next full garbage collection.
        if self._file is not None:
            self._file.close()

    def outcomes(self, ctx: StepContext) -> Iterator[Outcome]:
        """Go through the whole input, without `open`: each record's line, with its item or else its error."""
        reader = self.bound(ctx)
        for span in reader.scan_files(1):
            yield from outcomes(reader, [span])

    def _check_formats(self, offset: int, *, is_shared: bool) -> None:
        """Go on with another `date_format` or `decimal` only if the rows that may be loaded still read the same."""
        for index, span in enumerate(self._spans[: self._index + 1]):
            if is_shared and not span.has_formats(self.formats):
                # The options changed while the step was running, and other partitions may be loading any row.
                assert self._file is not None
                (whole,) = self.scan_file(self._file, 1)
                check_formats(self, [span._replace(start=whole.start, line=whole.line, end=whole.end)])
            else:
                check_formats(self, [span if index < self._index else span._replace(end=offset)])
        self._spans = [span.with_formats(self.formats) for span in self._spans]

    def _open_span(self, index: int, offset: int, line: int) -> None:
        span = self._spans[index]
        if self._file is not None:
            self._file.close()
        file = self._file = self.open_text(span.path)
        file.expect(span.fingerprint)
        layout = self.layout(file)
        now, footer = framing(file, layout), self.footer or 0
        if now == span.framing and footer > span.footer:
            # A restart may raise `footer`, as when a totals row was found only on reading it. That is safe if the rows
            # to leave out have not been read yet.
            limit = self.max_record_size
            (whole,) = scan(file, layout, parts=1, footer=footer, limit=limit, allow_subtotals=True, drop_records=True)
            if offset <= (end := max(span.start, min(span.end, whole.end))):
                self.scan_file(file, 1)  # Run the checks that the scan above turned off.
                span = self._spans[index] = span._replace(end=end, footer=footer)
        check_framing(span, now, footer)
        check_rendering(span, file)
        digest = Digest(span.digest)
        if span.digest is None and offset > span.start:  # Version 0.1.0 stored no digest.
            for block in self.blocks_of(file, layout, span.start, span.line, offset):
                digest.add(block.data)
        self._spans[index] = span._replace(header=span.header or header_digest(file, layout), guesses=layout.guesses)
        self._index, self._digest, self._blank = index, digest, b""
        self._blocks = self.blocks_of(file, layout, offset, line, span.end)
        self._parse_block(span.path, layout, Block(b"", offset, line))

    def _parse_block(self, path: str, layout: Layout, block: Block) -> None:
        faults: Faults = {}
        with collector_paused():
            self._items = layout.parse(block.data, faults) if block.data else []
        self._faults = sorted(faults.items(), reverse=True)
        self._parsed = ParsedBlock(path, layout, block, len(self._items))
        self._next = self._digested = 0

    def _add_to_digest(self, stop: int | None = None) -> None:
        """Add the current block to the digest, up to the byte `stop`.

        Trailing empty lines are held back until a record follows them, so that a user may still add or remove them.
        """
        if data := self._parsed.block.data[self._digested : stop]:
            blank = blank_end(data, self._parsed.layout)
            self._digest.add(self._blank + data[: len(data) - len(blank)])
            self._digested, self._blank = self._digested + len(data), blank

    def _store_digest(self, most_prefixes: int) -> Span:
        span = self._spans[self._index] = self._spans[self._index]._replace(digest=self._digest.dump(most_prefixes))
        return span

    def _advance_to_unread(self) -> bool:
        while self._next == len(self._items):
            self._add_to_digest()
            if (block := next(self._blocks, None)) is not None:
                self._parse_block(self._parsed.path, self._parsed.layout, block)
            elif self._parsed.block.offset + len(self._parsed.block.data) < self._spans[self._index].end:
                # A generator that has raised yields nothing more. That must not be mistaken for the end of the input.
                raise InputError(f"Reading {self._parsed.path} broke off before its end. Restart the job.")
            elif self._index + 1 < len(self._spans):
                # Every checkpoint holds the digests of all finished files. With many files, keep each digest small.
                self._store_digest(max(1, 8 * MOST_PREFIXES // len(self._spans)))
                self._open_span(self._index + 1, *self._spans[self._index + 1].position)
            else:
                return False
        return True
