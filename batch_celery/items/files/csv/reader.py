"""Reads CSV files."""

from __future__ import annotations

import copy
import re
import string
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Self, Unpack

from batch_celery.errors import DefinitionError
from batch_celery.items.files.control import Control
from batch_celery.items.files.csv.fields import Record
from batch_celery.items.files.csv.header import DELIMITERS, Header, HeaderOptions
from batch_celery.items.files.file_reader import FileReader
from batch_celery.items.files.file_source import MAX_RECORD_SIZE
from batch_celery.items.files.layouts import NULL, Faults, Layout, TableLayout
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.storage.settings import Paths, StorageOptions
from batch_celery.items.files.text_columns import Columns
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.values import Formats
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late

_ESCAPES = set(string.punctuation) - set(DELIMITERS)


class CsvReader(FileReader):
    """Reads CSV as dicts of text, or typed by `row`: a dataclass, a pydantic model or a mapping of names to types.

    `path` is a file, a URL, a pattern or a list; a name that ends in .gz, .bz2, .xz or .zip is unpacked. `Storage`
    describes `storage_options`, `within` and `max_unpacked_size`. Options left at None are taken from
    the file, and where it is ambiguous the error names the one to set. `columns` names the columns of a file that
    has no header or, with `header_line`, replaces its names. `footer` is the number of last rows to leave out.
    `escapechar` makes the next character plain text, and an unquoted value that equals `null` is None.
    Subtotal rows are refused unless `allow_subtotals` is set, which reads them as data. A footer or header that looks
    like a record is refused unless `drop_records` is set, which leaves it out. `control` has the totals to check.
    """

    def __init__(
        self,
        path: Late[Paths],
        row: RowType | None = None,
        *,
        encoding: str = "utf-8",
        delimiter: str | None = None,
        quotechar: str = '"',
        escapechar: str | None = None,
        null: str | None = None,
        skip_spaces: bool | None = None,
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
        super().__init__(path, row, Formats(date_format, decimal), encoding, footer, max_record_size, **storage)
        if len(quotechar.encode()) > 1 or quotechar.isspace() or quotechar.isalnum():
            raise DefinitionError(f"quotechar must be one ASCII sign, or '' for no quoting, not {quotechar!r}.")
        if delimiter is not None and (len(delimiter) != 1 or delimiter in f"\r\n{quotechar}" or delimiter.isalnum()):
            raise DefinitionError(f"delimiter must be one sign other than the quote or a line end, not {delimiter!r}.")
        if escapechar is not None and (escapechar not in _ESCAPES or escapechar in (quotechar, delimiter)):
            raise DefinitionError(
                f"escapechar must be one ASCII sign other than the quote or a separator, not {escapechar!r}. "
                "A doubled quote needs none."
            )
        if null is not None and (not isinstance(null, str) or set(null) & set(f"\r\n{quotechar}{delimiter or ''}")):
            raise DefinitionError(f"null must be text without a quote, a separator or a line end, not {null!r}.")
        if header_line is not None and header_line < 1:
            raise DefinitionError(f"header_line counts from 1, so it cannot be {header_line}. With none, set columns.")
        if columns is not None:
            named = [name for name in columns if name]
            if isinstance(columns, str) or not named or len(set(named)) < len(named):
                raise DefinitionError(f"columns must be a list of different names, not {columns!r}.")
        self._use_control(control)
        if control is not None and control.header is not None and header_line is None:
            header_line = 1 if columns is not None else 2
        self.options = HeaderOptions(
            delimiter, quotechar, escapechar, null, skip_spaces, trim, header_line, columns, self.footer or 0
        )
        self.ignore_extra = ignore_extra
        self.allow_subtotals = allow_subtotals
        self.drop_records = drop_records
        self.skips_header = header_line is not None and (header_line > 1 or columns is not None)

    def column_names(self, ctx: StepContext) -> list[str]:
        """The names in the header of the first file that is not empty, without `open`."""
        reader = self.bound(ctx)
        for each in reader.files.find():
            with closing(reader.open_text(each.name)) as file:
                if names := self.read_header(file).names:
                    return [name for name in names if name]
        return []

    def with_fewer_markers(self) -> Sequence[Self]:
        readers, now = [], (self.options.escapechar, self.options.null)
        for escapechar, null in {(None, None), (now[0], None), (None, now[1])} - {now}:
            readers.append(reader := copy.copy(self))
            reader.options = replace(self.options, escapechar=escapechar, null=null)
        return readers

    def read_header(self, file: TextFile) -> Header:
        return Header(file, self.options, self.row_spec)

    def layout(self, file: TextFile) -> Layout:
        header = self.read_header(file)
        if not header.names:
            return Layout(header.start, header.line)  # The file is empty, so there is nothing to parse.
        columns = self.bind_columns(header.names)
        columns.check(header.where, self.ignore_extra)
        columns.has_nulls, columns.spelling = self.options.null is not None, header.spelling
        # Spreadsheets write semicolons where the decimal mark is a comma. In such a file, 1.234 may mean 1234.
        columns.choose_parsers(file.path, self.formats, header.sample, None if header.syntax.delimiter == ";" else ".")
        return self.make_layout(header, columns)

    def code_of(self, layout: Layout, record: str) -> str:
        assert self.control is not None
        first = next(filter(None, _cells(layout, record)), "").casefold()
        return next(
            (code for code in (*self.control.codes, *self.control.counted_codes) if code.casefold() == first), ""
        )

    def fields_of(self, layout: Layout, record: str) -> Mapping[str | int, object]:
        assert isinstance(layout, CsvLayout)
        cells = _cells(layout, record)
        fields: dict[str | int, object] = dict(zip(layout.names, cells, strict=False))
        fields |= {field.name: cells[index] for index, field in layout.columns.fields.items() if index < len(cells)}
        return fields | dict(enumerate(cells, 1))

    def bind_columns(self, names: Sequence[str]) -> Columns:
        """Make the object that turns cells into items. `ArrowCsvReader` overrides this."""
        return Columns(names, self.row_spec)

    def make_layout(self, header: Header, columns: Columns) -> Layout:
        """Make the object that splits a block into cells. `ArrowCsvReader` overrides this."""
        return CsvLayout(header, columns)


class CsvLayout(TableLayout):
    def __init__(self, header: Header, columns: Columns) -> None:
        super().__init__(header.file, header.start, header.line, header.text)
        self.syntax, self.columns, self.trim = header.syntax, columns, header.syntax.trim
        self.guesses, self.spelling = columns.guesses, header.spelling
        self._tail = header.file.tail()
        self.width = len(header.names)
        self.names = header.names
        self.unnamed = [index for index, name in enumerate(header.names) if not name]

    def may_repeat_header(self, data: bytes) -> bool:
        """Whether the block may hold a second header, as concatenated files do.

        A file of one column is not checked, since its column's name may also be a value.
        """
        return self.width > 1 and self.header is not None and self.header.encode() in data

    def framing(self) -> str:
        syntax = self.syntax
        spaces = " and spaces" if syntax.skip_spaces else ""
        markers = {"escapechar": syntax.escapechar, "null": syntax.null}
        return ", ".join(
            [super().framing(), f"separated by {syntax.delimiter!r}{spaces}", f"quoted by {syntax.quotechar!r}"]
            + [f"{name}={marker!r}" for name, marker in markers.items() if marker is not None]
        )

    def cut(self, data: bytes, end: int) -> int:
        return self.syntax.cut(data, end)

    def open_quote(self, data: bytes) -> int | None:
        return self.syntax.open_quote(data)

    def extents(self, data: bytes) -> list[tuple[int, int]]:
        return [(record.first, record.stop) for record in self.syntax.records(data.decode())]

    def rows(self, data: bytes) -> list[list[str]]:
        return [["" if cell == NULL else cell for cell in each.cells] for each in self.syntax.records(data.decode())]

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        if not (columns := self.split(data, faults)):
            return []
        if self.header and self.may_repeat_header(data):
            names = _bare(self.rows(self.header.encode())[0])
            for index, row in enumerate(zip(*columns, strict=True)):
                if _bare(row) == names:
                    faults[index] = ValueError("the header is repeated here. Remove the line")
        if self.trim:
            columns = [[cell.strip(" ") for cell in column] for column in columns]
        for position in self.unnamed:
            for index, cell in enumerate(columns[position]):
                if cell.strip() and cell != NULL:
                    faults[index] = ValueError(f"column {position + 1} has no name, but holds {cell[:40]!r}")
        return self.columns.items(columns, faults)

    def split(self, data: bytes, faults: Faults) -> Sequence[Sequence[str]]:
        """The cells of the records by column, or no columns if there is no record."""
        text = data.decode()
        columns: Sequence[Sequence[str]] = self.syntax.columns(text, self.width)
        # If some column has a value in every row, no row is blank.
        if not any(all(map(str.strip, column)) for column in columns):
            records = self.syntax.records(text)
            rows = [record.cells for record in records]
            notes = self._count_notes(data, records)
            for index, record in enumerate(records):
                if record.fault or len(record.cells) != self.width:
                    footer = notes if index >= len(records) - notes else 0
                    faults[index] = record.fault or self._wrong_width(len(record.cells), footer)
                    rows[index] = [""] * self.width
            return list(zip(*rows, strict=True))
        return columns

    def _count_notes(self, data: bytes, records: list[Record]) -> int:
        """How many text-only rows end the file. Only such rows justify the advice to set `footer`."""
        if not self._tail or not (data.endswith(self._tail) or self._tail.endswith(data)):
            return 0
        last = (record.cells for record in reversed(records))
        return len(list(takewhile(lambda cells: len(cells) == 1 and re.search(r"[^\W\d]{2}", cells[0]), last)))

    def _wrong_width(self, count: int, footer: int) -> ValueError:
        advice = f"Quote any value that holds {self.syntax.delimiter!r}" if count > self.width else "Add the rest"
        if footer:
            advice += f" or, if every file ends with such a note, set footer={footer}"
        return ValueError(f"the file has {self.width} columns and this row has {count}. {advice}")


def _cells(layout: Layout, record: str) -> list[str]:
    assert isinstance(layout, CsvLayout)
    return [cell.strip() for row in layout.rows(record.encode())[:1] for cell in row]


def _bare(cells: Sequence[str]) -> list[str]:
    # In concatenated files, a byte order mark precedes the header's first quote, so the parser keeps that quote.
    return [cell.strip('\ufeff"') for cell in cells if cell not in ("", NULL)]
