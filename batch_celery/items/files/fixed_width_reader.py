"""Reads files whose columns stand at fixed positions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.file_reader import MAX_RECORD_SIZE, FileReader
from batch_celery.items.files.layouts import Faults, Layout
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.text_columns import Columns
from batch_celery.items.files.text_files import Paths, TextFile
from batch_celery.items.values import Formats
from batch_celery.model.items import Late


class FixedWidthReader(FileReader):
    """Reads one record a line, with the padding taken off each value.

    `columns` gives each name its width, or its first and last position, counting characters from 1. `header_lines`
    are left out. `ragged` says that lines have lost their trailing spaces, so that a short last number is whole. The
    other options are those of `CsvReader`.
    """

    def __init__(
        self,
        path: Late[Paths],
        row: RowType | None = None,
        *,
        columns: Mapping[str, int | tuple[int, int]],
        header_lines: int = 0,
        footer: int | None = None,
        ragged: bool = False,
        encoding: str = "utf-8",
        date_format: str | None = None,
        decimal: str | None = None,
        max_record_size: int = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(path, row, Formats(date_format, decimal), encoding, footer, max_record_size)
        self.slices: dict[str, slice] = {}
        last = 0
        for name, place in columns.items():
            first, last = (last + 1, last + place) if isinstance(place, int) else place
            if not name or not 1 <= first <= last:
                raise DefinitionError(f"Column {name!r} needs a name, and a width or positions from 1, not {place!r}.")
            self.slices[name] = slice(first - 1, last)
        if not columns or header_lines < 0:
            raise DefinitionError("FixedWidthReader needs at least one column, and header_lines of 0 or more.")
        if self.shape is not None:
            found = self.shape.match(list(columns)).values()
            if missing := [field.name for field in self.shape.fields if field not in found and field.required]:
                raise DefinitionError(f"columns gives no place for {', '.join(map(repr, missing))}, which row needs.")
        self.header_lines = header_lines
        self.ragged = ragged

    def layout(self, file: TextFile) -> Layout:
        bom, lines, _ = file.head()
        if len(lines) < self.header_lines:
            raise InputError(f"{file.path} has fewer lines than header_lines={self.header_lines}. Check the file.")
        header, body = "".join(lines[: self.header_lines]), lines[self.header_lines :][:200]
        columns = Columns(list(self.slices), self.shape)
        sample = [[line[place] for place in self.slices.values()] for line in body if line.strip()]
        columns.use(self.formats, sample, ".")
        layout = _FixedLayout(self, columns, bom, header)
        layout.sample = sample
        return layout


class _FixedLayout(Layout):
    def __init__(self, reader: FixedWidthReader, columns: Columns, bom: int, header: str) -> None:
        super().__init__(bom + len(header.encode()), reader.header_lines + 1, header.rstrip("\r\n") or None)
        self._columns = columns
        self._slices = list(reader.slices.values())
        self._length = max(place.stop for place in self._slices)
        # A number that is cut short would still be a number.
        typed = [] if reader.ragged else [index for index, field in columns.fields.items() if field.kind is not str]
        self._whole = [list(reader.slices.items())[index] for index in typed]

    def cells(self, record: bytes) -> Sequence[str]:
        return [record.decode()[place] for place in self._slices]

    def label(self, record: bytes) -> str:
        return record.decode().strip().split("  ")[0]

    def parse(self, data: bytes, faults: Faults) -> Sequence[Any]:
        lines = list(map(bytes.decode, filter(bytes.strip, data.splitlines())))
        if set(map(len, lines)) != {self._length}:
            for index, line in enumerate(lines):
                if problem := self._misfit(line):
                    faults[index] = ValueError(problem)
        texts = [list(map(str.strip, map(itemgetter(place), lines))) for place in self._slices]
        return self._columns.items(texts, faults)

    def _misfit(self, line: str) -> str | None:
        if line[self._length :].strip():
            return (
                f"the text goes on past position {self._length}, so its values may be shifted. "
                "If the file has more columns, add them to columns"
            )
        for name, place in self._whole:
            if place.start < len(line) < place.stop and line[place].strip():
                return (
                    f"column {name!r}: the line ends at position {len(line)}, so {line[place].strip()!r} may be cut "
                    "short. If lines have only lost their trailing spaces, set ragged=True"
                )
        return None
