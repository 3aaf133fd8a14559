"""Reads CSV files as Arrow batches."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from batch_celery.errors import DefinitionError
from batch_celery.items.arrow.csv_columns import ArrowColumns, arrow_can_split, row_type
from batch_celery.items.files.csv.header import Header
from batch_celery.items.files.csv.reader import CsvLayout, CsvReader
from batch_celery.items.files.layouts import Faults, Layout
from batch_celery.items.files.storage.settings import Paths
from batch_celery.items.files.text_columns import Columns
from batch_celery.model.item_protocols import BatchReader, Late


class ArrowCsvReader(CsvReader, BatchReader):
    """A `CsvReader`, with all of its options, that gives record batches.

    `schema` is an Arrow schema or a mapping of names to Arrow types. Without one every column is text: types are
    never inferred.
    """

    block_size = 1 << 21
    _gives_batches = True

    def __init__(self, path: Late[Paths], schema: pa.Schema | Mapping[str, pa.DataType] | None = None, **options: Any):
        try:
            self.schema = None if schema is None else pa.schema(schema)
        except (TypeError, ValueError):
            raise DefinitionError(
                f"ArrowCsvReader's schema takes Arrow types, as in {{'id': pyarrow.int64()}}, not {schema!r}."
            ) from None
        super().__init__(path, None if self.schema is None else row_type(self.schema), **options)

    def for_totals(self) -> Self:
        reader = super().for_totals()
        reader._gives_batches = False
        return reader

    def bind_columns(self, names: Sequence[str]) -> Columns:
        return ArrowColumns(names, self.row_spec, self.schema) if self._gives_batches else super().bind_columns(names)

    def make_layout(self, header: Header, columns: Columns) -> Layout:
        return _ArrowLayout(header, columns) if self._gives_batches else super().make_layout(header, columns)

    def read_batch(self, limit: int) -> pa.RecordBatch | None:
        return self.read_run(limit)


class _ArrowLayout(CsvLayout):
    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        columns = self._split(data)
        return super().parse(data, faults) if columns is None else self.columns.items(columns, faults)

    def _split(self, data: bytes) -> list[pa.Array] | None:
        """The cells by column, or None where Arrow would not read them as Python's csv module does."""
        syntax, names = self.syntax, [str(place) for place in range(self.width)]
        if syntax.skip_spaces or not syntax.delimiter.isascii() or data.startswith(codecs.BOM_UTF8):
            return None
        if self.trim or self.may_repeat_header(data) or not arrow_can_split(syntax, data):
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
        # If some column has a value in every row, no row is blank.
        if not any(pc.min(_widths(column)).as_py() for column in columns):
            blank = pc.equal(pc.max_element_wise(*map(_widths, columns)), 0)
            if not len(table) or pc.any(blank).as_py():
                return None
        return None if any(pc.max(_widths(columns[place])).as_py() for place in self.unnamed) else columns


def _widths(column: pa.Array) -> pa.Array:
    return pc.binary_length(pc.utf8_trim_whitespace(column))
