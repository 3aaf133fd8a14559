"""Reads files whose columns stand at fixed positions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Literal

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.evidence import nearly_all
from batch_celery.items.files.file_reader import FileReader
from batch_celery.items.files.file_source import MAX_RECORD_SIZE
from batch_celery.items.files.layouts import Faults, Layout, TableLayout
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.text_columns import Columns
from batch_celery.items.files.text_files import Paths, TextFile
from batch_celery.items.values import AmbiguousValue, Formats
from batch_celery.model.item_protocols import Late


class FixedWidthReader(FileReader):
    """Reads one record a line, with the padding taken off each value.

    `columns` gives each name its width, or its first and last position, counting from 1. `unit` says whether those
    are characters or bytes; without it they are characters, unless a line leaves a doubt. `header_lines` are left
    out. `ragged` says that lines have lost their trailing spaces, so that a short one is whole. The other options are
    those of `CsvReader`.
    """

    def __init__(
        self,
        path: Late[Paths],
        row: RowType | None = None,
        *,
        columns: Mapping[str, int | tuple[int, int]],
        unit: Literal["characters", "bytes"] | None = None,
        header_lines: int = 0,
        footer: int | None = None,
        allow_subtotals: bool = False,
        drop_records: bool = False,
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
        if unit not in (None, "characters", "bytes"):
            raise DefinitionError(f"unit must be 'characters' or 'bytes', not {unit!r}.")
        if unit == "bytes" and not _has_narrow_spaces(encoding):
            raise DefinitionError(f"unit='bytes' does not work with {encoding}. Give the widths in characters.")
        if self.row_spec is not None:
            found = self.row_spec.match(list(columns)).values()
            if missing := [field.name for field in self.row_spec.fields if field not in found and field.required]:
                raise DefinitionError(f"columns gives no place for {', '.join(map(repr, missing))}, which row needs.")
        self.header_lines = header_lines
        self.ragged = ragged
        self.unit = unit
        self.allow_subtotals = allow_subtotals
        self.drop_records = drop_records
        self.skips_header = header_lines > 0

    def layout(self, file: TextFile) -> Layout:
        bom, lines, is_all = file.head()
        if len(lines) < self.header_lines:
            raise InputError(f"{file.path} has fewer lines than header_lines={self.header_lines}. Check the file.")
        header = "".join(lines[: self.header_lines])
        numbered = list(enumerate(lines, 1))[self.header_lines :]
        body = [(number, line.rstrip("\r\n")) for number, line in numbered if line.strip()]
        if is_all and self.footer:
            del body[-self.footer :]
        sample = dict(body[:200])
        columns = Columns(list(self.slices), self.row_spec)
        layout = _FixedLayout(self, file, columns, bom, header, list(sample.values()))
        columns.choose_parsers(
            file.path, self.formats, {number: layout.split(line) for number, line in sample.items()}, "."
        )
        layout.guesses = columns.guesses
        return layout


class _FixedLayout(TableLayout):
    def __init__(
        self, reader: FixedWidthReader, file: TextFile, columns: Columns, bom: int, header: str, sample: list[str]
    ) -> None:
        super().__init__(file, bom + len(header.encode()), reader.header_lines + 1, header.rstrip("\r\n") or None)
        self._columns, self._encoding, self._ragged = columns, file.encoding, reader.ragged
        self._in_bytes = reader.unit == "bytes"
        self._unit_is_unknown = reader.unit is None and _has_narrow_spaces(file.encoding)
        self._slices = list(reader.slices.values())
        self._length = max(place.stop for place in self._slices)
        # Typed columns must be complete, because a truncated number would still parse.
        typed = [index for index, field in columns.fields.items() if field.kind is not str]
        self._whole = [list(reader.slices.items())[index] for index in typed]
        self._padded_to = self._find_padding([line for line in sample if line.isascii() or not self._unit_is_unknown])

    def split(self, line: str) -> list[str]:
        return self._split_bytes(line, "replace") if self._in_bytes else [line[place] for place in self._slices]

    def rows(self, data: bytes) -> list[list[str]]:
        return list(map(self.split, _lines(data)))

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        lines = _lines(data)
        by_character = data.isascii() or not self._in_bytes
        is_even = set(map(len, lines)) == {self._length} and (data.isascii() or self._padded_to in (0, self._length))
        if not (by_character and is_even):
            for index, line in enumerate(lines):
                if fault := self._ambiguous_unit(line) or self._misfit(line):
                    faults[index] = fault
        if by_character or not lines:
            texts = [list(map(str.strip, map(itemgetter(place), lines))) for place in self._slices]
        else:
            texts = [list(map(str.strip, column)) for column in zip(*map(self.split, lines), strict=True)]
        return self._columns.items(texts, faults)

    def _find_padding(self, sample: list[str]) -> int:
        """The length to which the file pads its lines, or 0 if it does not seem to."""
        for length, count in Counter(sorted(map(self._size, sample), reverse=True)).most_common(1):
            has_spaces = any(line.endswith(" ") and self._size(line) == length for line in sample)
            if count * 2 >= len(sample) if has_spaces else length >= self._length and nearly_all(count, len(sample)):
                return length
        return 0

    def _size(self, line: str) -> int:
        return len(line.encode(self._encoding) if self._in_bytes else line)

    def _split_bytes(self, line: str, errors: str = "strict") -> list[str]:
        data = line.encode(self._encoding)
        return [data[place].decode(self._encoding, errors) for place in self._slices]

    def _ambiguous_unit(self, line: str) -> ValueError | None:
        """The error for a line whose values differ depending on whether the widths count bytes or characters."""
        full = self._padded_to or self._length
        if not self._unit_is_unknown or line.isascii() or len(line) == full:
            return None
        data = line.encode(self._encoding)
        if data[self._length :].strip():
            return None
        try:
            if list(map(str.strip, self._split_bytes(line))) == list(map(str.strip, self.split(line))):
                return None
        except UnicodeDecodeError:
            if len(data) != full:
                return None
        return AmbiguousValue(
            f"the line has {len(line)} characters in {len(data)} bytes, and its values depend on which the widths "
            "count. Set unit='bytes' or unit='characters'"
        )

    def _misfit(self, line: str) -> ValueError | None:
        units = line.encode(self._encoding) if self._in_bytes else line
        size = len(units)
        if units[self._length :].strip():
            return ValueError(
                f"the text goes on past position {self._length}, so its values may be shifted. "
                "If the file has more columns, add them to columns"
            )
        if self._in_bytes:
            try:
                self._split_bytes(line)
            except UnicodeDecodeError:
                return ValueError("a column ends inside a character, so the values may be shifted. Mend the line")
        # A line whose length in bytes is the padded length is complete. `_ambiguous_unit` has already checked that both
        # units give the same values.
        if self._ragged or (self._unit_is_unknown and len(line.encode(self._encoding)) == self._padded_to > size):
            return None
        # In a file with padded lines, a short line is damaged. Do not suggest `ragged`, which would hide that.
        advice = "Mend it" if self._padded_to else "If lines have only lost their trailing spaces, set ragged=True"
        for name, place in self._whole:
            if place.start < size < place.stop and units[place].strip():
                value = self.split(line)[self._slices.index(place)].strip()
                return ValueError(
                    f"column {name!r}: the line ends at position {size}, so {value!r} may be cut short. {advice}"
                )
        if size < min(self._padded_to, self._length):
            return ValueError(
                f"the line ends at position {size} and the others at {self._padded_to}, so its values may be shifted "
                "or cut short. Mend it or, if it has only lost its trailing spaces, set ragged=True"
            )
        return None


def _lines(data: bytes) -> list[str]:
    return list(map(bytes.decode, filter(bytes.strip, data.splitlines())))


def _has_narrow_spaces(encoding: str) -> bool:
    """Whether a space is one byte, as it is not in UTF-16."""
    return len("  ".encode(encoding)) - len(" ".encode(encoding)) == 1
