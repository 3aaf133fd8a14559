"""Reads Parquet files as Arrow batches."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Unpack

import pyarrow as pa
from pyarrow import parquet

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.spans import START_OVER, StoredSpan
from batch_celery.items.files.storage.base import InputFile, OpenFile
from batch_celery.items.files.storage.finding import InputFiles
from batch_celery.items.files.storage.settings import Paths, Storage, StorageOptions
from batch_celery.items.reading import Plan, find_delivered, numbered_partitions, share_read
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BatchReader, Late, Origin, StoredPartition
from batch_celery.model.raising import contextmanager
from batch_celery.model.stored import Key, RecordFormat

_BATCH_ROWS = 50_000
_BATCH_BYTES = 16 << 20
_GROWTH = 16

_SPAN_FORMAT = RecordFormat(
    "span of a Parquet file",
    keys={"path": Key("path"), "start": Key("start"), "end": Key("end"), "fingerprint": Key("fingerprint")},
)


class _Span(NamedTuple):
    """A range of rows in one file."""

    path: str
    start: int
    end: int
    fingerprint: str


def _load_span(stored: StoredSpan) -> _Span:
    if not isinstance(stored, Mapping):  # Version 0.1.0 stored a list.
        stored = dict(zip(("path", "start", "end", "fingerprint"), stored, strict=True))
    return _Span(**_SPAN_FORMAT.load(stored))


class ParquetReader(BatchReader):
    """Reads a Parquet file, a pattern or a list of them, or only their `columns`. It splits them by row number."""

    def __init__(
        self, path: Late[Paths], columns: Sequence[str] | None = None, **storage: Unpack[StorageOptions]
    ) -> None:
        if "control" in storage:
            raise DefinitionError(
                "ParquetReader takes no control=. A Parquet file that is cut off is refused anyway. To compare its "
                "totals with others, do so in a step before this one."
            )
        self.path = self.local_files = path
        self.storage = Storage(**storage)
        self.columns = None if columns is None else list(columns)
        self._batches: Generator[pa.RecordBatch, None, None] | None = None
        self._index = self._row = 0

    def partitions(self, ctx: StepContext, grid_size: int) -> Plan:
        files = self._scan_files(InputFiles(self.path, self.storage, ctx))
        total, spans = sum(file.end for file in files) or 1, []
        for file in files:
            parts = max(1, min(file.end, round(grid_size * file.end / total)))
            bounds = [file.end * part // parts for part in range(parts + 1)]
            spans += [file._replace(start=start, end=end) for start, end in pairwise(bounds)]
        return numbered_partitions([{"row_span": _SPAN_FORMAT.dump(span)} for span in spans])

    def replan(self, ctx: StepContext, partitions: Sequence[StoredPartition]) -> dict[str, object]:
        name, values, checkpoint, _ = partitions[0]
        if checkpoint is None:
            return {} if "row_span" in values else {name: None}  # Its files had no rows.
        _check_unchanged(InputFiles(self.path, self.storage, ctx), list(map(_load_span, checkpoint["spans"])))
        return {}

    def changed_file(self, ctx: StepContext, name: str, fingerprint: str) -> str | None:
        return InputFiles(self.path, self.storage, ctx).changed(name, fingerprint)

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        files = self._files = InputFiles(self.path, self.storage, ctx)
        if checkpoint is not None:
            self._spans = list(map(_load_span, checkpoint["spans"]))
        else:
            self._spans = (
                [_load_span(ctx.partition["row_span"])] if "row_span" in ctx.partition else self._scan_files(files)
            )
        self._spans = files.follow(self._spans)
        self._index, self._row = (0, self._spans[0].start) if checkpoint is None else checkpoint["at"]
        _check_unchanged(files, self._spans[: self._index])
        self._rest: pa.RecordBatch | tuple[()] = ()
        self._delivered: list[tuple[str, int, int]] = []

    def read_batch(self, limit: int) -> pa.RecordBatch | None:
        while self._row == self._spans[self._index].end:
            if self._index + 1 == len(self._spans):
                return None
            self.close()
            self._index, self._row = self._index + 1, self._spans[self._index + 1].start
        span = self._spans[self._index]
        if not len(self._rest):
            self._batches = self._batches or self._read(span._replace(start=self._row))
            try:
                self._rest = next(self._batches)
            except BaseException:
                self.close()  # A retry opens the file again.
                raise
        batch, self._rest = self._rest[:limit], self._rest[limit:]
        self._delivered.append((span.path, self._row, len(batch)))
        self._row += len(batch)
        return batch

    def checkpoint(self) -> dict[str, object]:
        self._delivered = []
        return {"spans": list(map(_SPAN_FORMAT.dump, self._spans)), "at": [self._index, self._row]}

    def locate(self, index: int) -> Origin:
        path, row = find_delivered(self._delivered, index)
        return Origin(path, row + 1)

    def progress(self) -> float:
        return share_read(self._spans, self._index, self._row)

    def files_read(self) -> dict[str, str]:
        return {span.path: span.fingerprint for span in self._spans}

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _scan_files(self, files: InputFiles) -> list[_Span]:
        spans = []
        for each in files.own():
            with self._opened(each, None) as (file, content):
                spans.append(_Span(each.name, 0, content.metadata.num_rows, file.fingerprint()))
        return spans

    def _read(self, span: _Span) -> Generator[pa.RecordBatch, None, None]:
        _check_unchanged(self._files, [span])
        with self._opened(self._files.named(span.path), span.fingerprint) as (file, content):
            row, most = 0, _GROWTH
            for group in range(content.num_row_groups):
                sizes = content.metadata.row_group(group)
                if row + sizes.num_rows <= span.start:
                    row += sizes.num_rows
                    continue
                file.read_ahead_to(0)  # Arrow reads the columns in turn, each through a buffer of its own.
                # Parquet stores a repeated value once, so the stored size can be far below the size in memory. Start
                # with a small batch, and grow by the measured size.
                by_stored_size = _rows_that_fit(sizes.num_rows, sizes.total_byte_size)
                for batch in content.iter_batches(min(most, by_stored_size), [group], self.columns, use_threads=False):
                    most = min(_GROWTH * most, _rows_that_fit(len(batch), batch.nbytes))
                    content.reader.set_batch_size(min(most, by_stored_size))
                    file.read(0)  # Raises if the file has changed since it was opened.
                    if len(wanted := batch[max(0, span.start - row) : span.end - row]):
                        yield wanted
                    row += len(batch)
        raise InputError(f"{span.path} holds fewer rows than it claims. Fetch it again.")

    @contextmanager
    def _opened(self, source: InputFile, fingerprint: str | None) -> Iterator[tuple[OpenFile, parquet.ParquetFile]]:
        path = source.name
        with source.open() as file:
            if fingerprint is not None:
                file.expect(fingerprint)
            try:
                content = parquet.ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
                names = content.schema_arrow.names
                if missing := [name for name in self.columns or () if name not in names]:
                    raise InputError(f"{path} has no column {missing[0]!r}. It has {', '.join(names)}.")
                yield file, content
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{path} is not a whole Parquet file ({error}). Fetch it again.") from error


def _rows_that_fit(rows: int, size: int) -> int:
    """How many rows go into a batch, if `rows` of them take `size` bytes."""
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))


def _check_unchanged(files: InputFiles, spans: Sequence[_Span]) -> None:
    """A finished file may have been archived, so a missing one is left to `_read`."""
    for span in spans:
        if files.changed(span.path, span.fingerprint):
            raise InputError(
                f"{span.path} has changed since this job began to read it, so going on could lose or repeat rows. "
                f"Put the earlier file back and restart. Or {START_OVER}."
            )
