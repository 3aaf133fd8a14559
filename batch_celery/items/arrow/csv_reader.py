"""Reads CSV files as Arrow batches."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from batch_celery.errors import DefinitionError
from batch_celery.items.arrow.csv_columns import ArrowColumns, row_type
from batch_celery.items.files.csv_header import Header
from batch_celery.items.files.csv_reader import CsvReader, _CsvLayout
from batch_celery.items.files.layouts import Block, Faults, Layout, read_blocks
from batch_celery.items.files.text_files import Paths, TextFile
from batch_celery.model.items import BatchReader, Late

_BLOCK_SIZE = 1 << 21


class ArrowCsvReader(CsvReader, BatchReader):
    """A `CsvReader`, with all of its options, that gives record batches.

    `schema` is an Arrow schema or a mapping of names to Arrow types. Without one every column is text: types are
    never inferred.
    """

    def __init__(self, path: Late[Paths], schema: pa.Schema | Mapping[str, pa.DataType] | None = None, **options: Any):
        try:
            self.schema = None if schema is None else pa.schema(schema)
        except (TypeError, ValueError):
            raise DefinitionError(
                f"ArrowCsvReader's schema takes Arrow types, as in {{'id': pyarrow.int64()}}, not {schema!r}."
            ) from None
        super().__init__(path, None if self.schema is None else row_type(self.schema), **options)

    def layout(self, file: TextFile) -> Layout:
        header = Header(file, self.options, self.shape)
        columns = ArrowColumns(header.names, self.shape, self.schema)
        columns.check(header.where, self.ignore_extra)
        columns.use(self.formats, header.sample, None if header.syntax.delimiter == ";" else ".")
        return _ArrowLayout(header, columns)

    def read_batch(self, limit: int) -> Any:
        if self._next == len(self._items) and not self._turn_page():
            return None
        # A batch ends with its block, where a checkpoint costs nothing, or else before a bad record.
        stop = self._faults[-1][0] if self._faults else len(self._items)
        taken = _Taken()
        self.read_into(taken, max(1, min(limit, stop - self._next)))
        return taken[0]

    def _blocks_of(self, file: TextFile, layout: Layout, offset: int, line: int, end: int) -> Iterator[Block]:
        return read_blocks(file, layout, offset, line, end=end, size=_BLOCK_SIZE, limit=self.max_record_size)


class _Taken(list[Any]):
    """Keeps the slice of a batch whole, where a list would take its items one by one."""

    def __iadd__(self, batch: Any) -> _Taken:  # type: ignore[misc]
        self.append(batch)
        return self


class _ArrowLayout(_CsvLayout):
    def parse(self, data: bytes, faults: Faults) -> Any:
        columns = self._split(data)
        return super().parse(data, faults) if columns is None else self._columns.items(columns, faults)

    def _split(self, data: bytes) -> list[Any] | None:
        """The cells by column, or None where Arrow would not read them as Python's csv module does."""
        syntax, names = self._syntax, [str(place) for place in range(self._width)]
        if syntax.skip_spaces or not syntax.delimiter.isascii() or data.startswith(codecs.BOM_UTF8):
            return None
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                csv.ParseOptions(
                    delimiter=syntax.delimiter, quote_char=syntax.quotechar or False, newlines_in_values=True
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        # One column without a gap proves that no row is blank.
        if not any(pc.min(_widths(column)).as_py() for column in columns):
            blank = pc.equal(pc.max_element_wise(*map(_widths, columns)), 0)
            if not len(table) or pc.any(blank).as_py():
                return None
        return None if any(pc.max(_widths(columns[place])).as_py() for place in self._unnamed) else columns


def _widths(column: Any) -> Any:
    return pc.binary_length(pc.utf8_trim_whitespace(column))
