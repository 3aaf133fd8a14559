"""Reads files whose columns stand at fixed positions."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self, Unpack

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.control import Control
from batch_celery.items.files.end_mark import Spelling, take_end_mark
from batch_celery.items.files.file_reader import FileReader
from batch_celery.items.files.file_source import MAX_RECORD_SIZE
from batch_celery.items.files.fixed_width.lines import FixedLayout, LineOptions
from batch_celery.items.files.fixed_width.mixed import MixedLayout
from batch_celery.items.files.fixed_width.records import Layouts, Places, RecordLayout, RecordTypes, Unit, check_unit
from batch_celery.items.files.fixed_width.unbroken import UnbrokenFile
from batch_celery.items.files.layouts import Layout
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.storage.settings import Paths, StorageOptions
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.values import Formats
from batch_celery.model.item_protocols import Late


class FixedWidthReader(FileReader):
    """Reads one record a line, with the padding taken off each value.

    `columns` gives each name its width, or its first and last position, counting from 1. `unit` says whether those
    are characters or bytes; without it they are characters, unless a line leaves a doubt. `header_lines` are left
    out. `ragged` says that lines have lost their trailing spaces, so that a short one is whole.

    For several kinds of record, `layouts` has the columns for each code, which starts at position `code_at`. Records
    whose layout is None are left out. `record_length` is for a file with no line ends. The other options are those
    of `CsvReader`.
    """

    def __init__(
        self,
        path: Late[Paths],
        row: RowType | None = None,
        *,
        columns: Places | RecordLayout | None = None,
        layouts: Layouts | None = None,
        code_at: int = 1,
        record_length: int | None = None,
        control: Control | None = None,
        unit: Unit = None,
        header_lines: int = 0,
        footer: int | None = None,
        allow_subtotals: bool = False,
        drop_records: bool = False,
        ragged: bool = False,
        encoding: str = "utf-8",
        date_format: str | None = None,
        decimal: str | None = None,
        max_record_size: int = MAX_RECORD_SIZE,
        **storage: Unpack[StorageOptions],
    ) -> None:
        super().__init__(path, None, Formats(date_format, decimal), encoding, footer, max_record_size, **storage)
        check_unit(unit, encoding)
        if header_lines < 0:
            raise DefinitionError(f"header_lines is a number of lines to leave out, so it cannot be {header_lines}.")
        self.header_lines, self.ragged, self.unit, self.record_length = header_lines, ragged, unit, record_length
        self.allow_subtotals, self.drop_records = allow_subtotals, drop_records
        self.types = types = RecordTypes("FixedWidthReader", columns, layouts, code_at)
        self._use_control(control)
        ends = {} if control is None else control.codes
        if control is not None:
            _check_control(control, types)
            self.header_lines = max(header_lines, control.header is not None)
        if layouts is not None and (self.footer or 0) > ("trailer" in ends.values()):
            raise DefinitionError("With layouts, leave footer out. Name the last record with Control(trailer=...).")
        for code, record in types.layouts.items():
            if row is not None and record.row is None and code not in ends:
                types.layouts[code] = record.with_row(row, code)
        self._longest = max(record.length for record in types.layouts.values())
        if record_length is not None and record_length < self._longest:
            raise DefinitionError(f"record_length is {record_length}, but a column ends at position {self._longest}.")
        self.row_spec = types.layouts[""].row_spec if layouts is None else None
        self.skips_header = self.header_lines > 0

    def giving_dicts(self) -> Self:
        reader = super().giving_dicts()
        reader.types = copy.copy(self.types)
        reader.types.layouts = {code: record.giving_dicts() for code, record in self.types.layouts.items()}
        return reader

    def open_text(self, name: str) -> TextFile:
        if self.record_length is not None:
            with ExitStack() as stack:
                file = UnbrokenFile(self.files.named(name), self.encoding, self.record_length, self.unit)
                stack.callback(file.close)
                if not file.has_line_ends():
                    stack.pop_all()
                    return file
        return super().open_text(name)

    def layout(self, file: TextFile) -> Layout:
        bom, lines, is_all = file.head()
        if not (lines or is_all) or (is_all and len(lines) == 1 and len(lines[0].rstrip()) >= 2 * self._longest):
            raise InputError(
                f"{file.path} is one line, and the columns end at position {self._longest}. If the file has no line "
                "ends, set record_length. If it has more columns, add them."
            )
        if len(lines) < self.header_lines:
            wanted = f"header_lines={self.header_lines}" if self.control is None else "its header"
            raise InputError(f"{file.path} has fewer lines than {wanted}. Check the file.")
        header = lines[: self.header_lines]
        spelling = take_end_mark(file, lines, is_all)
        numbered = list(enumerate(lines, 1))[self.header_lines :]
        body = [(number, line.rstrip("\r\n")) for number, line in numbered if line.strip()]
        if is_all and self.footer and spelling is None:
            del body[-self.footer :]
        options = LineOptions(self.unit, self.ragged, self.formats, spelling or Spelling())
        if "" in self.types.layouts:
            return FixedLayout(self.types.layouts[""], options, file, bom, header, dict(body[:200]))
        return MixedLayout(self.types, options, self.control, file, bom, header, body)

    def code_of(self, layout: Layout, record: str) -> str:
        assert isinstance(layout, MixedLayout)
        return layout.code_of(record)

    def fields_of(self, layout: Layout, record: str) -> Mapping[str | int, object]:
        assert isinstance(layout, MixedLayout)
        return layout.fields_of(record)


def _check_control(control: Control, types: RecordTypes) -> None:
    for code in [*control.codes, *control.counted_codes]:
        if code not in types.codes:
            raise DefinitionError(f"control names the record {code!r}, so layouts needs an entry for that code.")
    if not types.layouts.keys() - control.codes.keys():
        raise DefinitionError("layouts has only a header and a trailer. Add the layout of the records to read.")
    for code, reference in control.references():
        if code not in types.layouts or reference.field not in types.layouts[code].slices:
            raise DefinitionError(f"control has {reference}, so the layout {code!r} needs a column of that name.")
