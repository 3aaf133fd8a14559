"""Reads a sheet of an Excel workbook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Self, Unpack

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import dates
from batch_celery.items.files.control import Control
from batch_celery.items.files.csv.reader import CsvReader
from batch_celery.items.files.excel.layout import SheetHeader, SheetLayout
from batch_celery.items.files.excel.opening import NEEDS_OPENPYXL, render
from batch_celery.items.files.excel.sheets import HiddenRows, MergedCells, SheetOptions
from batch_celery.items.files.file_source import MAX_RECORD_SIZE
from batch_celery.items.files.layouts import Layout
from batch_celery.items.files.rendering import RenderedFile
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.spans import Span
from batch_celery.items.files.storage.settings import Paths, StorageOptions
from batch_celery.items.files.text_files import TextFile
from batch_celery.model.item_protocols import Late


class ExcelReader(CsvReader):
    """Reads one sheet of an xlsx or xlsm workbook, with the row types and header rules of `CsvReader`.

    `sheet` is needed if several sheets have rows. `hidden_rows` is "read" or "skip", and `merged_cells` is "repeat" or
    "first". Each is needed only if the records have such rows or cells. `date_format` and `decimal` are for cells that
    hold text. A line is the number of a row. The other options are those of `CsvReader`.
    """

    def __init__(
        self,
        path: Late[Paths],
        row: RowType | None = None,
        *,
        sheet: str | None = None,
        hidden_rows: HiddenRows | None = None,
        merged_cells: MergedCells | None = None,
        null: str | None = None,
        trim: bool | None = None,
        header_line: int | None = None,
        columns: Sequence[str] | None = None,
        footer: int | None = None,
        control: Control | None = None,
        allow_subtotals: bool = False,
        drop_records: bool = False,
        ignore_extra: bool | None = None,
        date_format: str | None = None,
        decimal: str | None = None,
        max_record_size: int = MAX_RECORD_SIZE,
        **storage: Unpack[StorageOptions],
    ) -> None:
        super().__init__(
            path,
            row,
            delimiter="\x1f",  # No text of a cell is ever split or unquoted.
            quotechar="",
            null=null,
            trim=trim,
            header_line=header_line,
            columns=columns,
            footer=footer,
            control=control,
            allow_subtotals=allow_subtotals,
            drop_records=drop_records,
            ignore_extra=ignore_extra,
            date_format=date_format,
            decimal=decimal,
            max_record_size=max_record_size,
            **storage,
        )
        if not (find_spec("openpyxl") and find_spec("defusedxml")):
            raise DefinitionError(NEEDS_OPENPYXL)
        if not dates.admits_iso(date_format):
            raise DefinitionError(f"date_format={date_format!r} would swap the day and the month of date cells.")
        self.sheet_options = SheetOptions(sheet, hidden_rows, merged_cells)

    def open_text(self, name: str) -> TextFile:
        return RenderedFile(self.files.named(name), partial(render, options=self.sheet_options), self.sheet_options)

    def with_fewer_markers(self) -> Sequence[Self]:
        return ()

    def read_header(self, file: TextFile) -> SheetHeader:
        if file.head()[1:] == ([], True):
            raise InputError(f"{file.path}: the sheet {_sheet(file)!r} is empty. Check the export that made it.")
        return SheetHeader(file, self.options, self.row_spec)

    def layout(self, file: TextFile) -> SheetLayout:
        header = self.read_header(file)
        columns = self.bind_columns(header.names)
        columns.check(header.where, self.ignore_extra)
        columns.has_nulls, columns.spelling = self.options.null is not None, header.spelling
        # A number is often stored as text because it had another decimal mark than Excel expected. So none is assumed.
        columns.choose_parsers(file.path, self.formats, header.text_sample(), None)
        return SheetLayout(header, columns, replace(self.sheet_options, sheet=_sheet(file)), self.formats.decimal)

    def fields_of(self, layout: Layout, record: str) -> Mapping[str | int, object]:
        assert isinstance(layout, SheetLayout)
        return super().fields_of(layout, layout.with_numbers_as_text(record))

    def scan_file(self, file: TextFile, parts: int) -> list[Span]:
        spans, layout = super().scan_file(file, parts), self.layout(file)
        for block in self.blocks_of(file, layout, spans[0].start, spans[0].line, spans[-1].end):
            layout.check_certain(block)
        return spans


def _sheet(file: TextFile) -> str:
    assert isinstance(file, RenderedFile)
    return str(file.details)
