"""The header and the trailer that `control` names, and the totals that they state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Protocol, TypeAlias

from batch_celery.errors import InputError
from batch_celery.items.files.checks.left_out import is_end_mark
from batch_celery.items.files.control import Control, FromHeader, FromTrailer
from batch_celery.items.files.layouts import Block, Layout, RecordIndex
from batch_celery.items.files.text_files import TextFile

ToNumber: TypeAlias = Callable[[object], int | Decimal]


class Ends(Protocol):
    """Those of one file. Making one fails if the file lacks either."""

    is_export: bool
    """A file of skipped records has a few records of another file, and none of its totals."""

    def total(self, reference: FromHeader | FromTrailer, to_number: ToNumber) -> int | Decimal: ...

    def count(self, items: int) -> int:
        """The number of records that `Control.counts` includes, in a file with so many items."""


class _Reader(Protocol):
    def blocks_of(self, file: TextFile, layout: Layout, offset: int, line: int, end: int | None) -> Iterator[Block]: ...
    def code_of(self, layout: Layout, record: str) -> str: ...
    def fields_of(self, layout: Layout, record: str) -> Mapping[str | int, object]: ...


class EndRecords:
    """The first and the last record of a file of lines. Its items end at the offset `end`."""

    def __init__(self, reader: _Reader, control: Control, file: TextFile, layout: Layout, end: int) -> None:
        self._reader, self._control, self._file, self._layout = reader, control, file, layout
        self._above = [line.rstrip("\r\n") for line in file.head()[1][: layout.line - 1] if line.strip()]
        indexes = [RecordIndex(block, layout) for block in reader.blocks_of(file, layout, end, 0, None)]
        below = [index[place] for index in indexes for place in range(len(index))]
        self.is_export = bool(below) and is_end_mark(below[-1])
        self._records = {
            "header": "".join(self._above[:1]),
            "trailer": below[-1].data.decode().rstrip("\r\n") if below else "",
        }
        for code, word in () if self.is_export else control.codes.items():
            if not (record := self._records[word]) or reader.code_of(layout, record) != code:
                raise no_record(file.path, word, code, record and layout.as_shown(record.encode()))
        if not control.totals:  # A total shows joined files too, and lets a value be spelt like a code.
            self._check_not_joined(end)

    def total(self, reference: FromHeader | FromTrailer, to_number: ToNumber) -> int | Decimal:
        record = self._records[word := self._control.word_for(reference)]
        try:
            value = self._reader.fields_of(self._layout, record).get(reference.field)
            if value in (None, ""):
                raise ValueError(f"it has no value for {reference.field!r}")
            return to_number(value)
        except ValueError as error:
            shown = self._layout.as_shown(record.encode())
            raise InputError(f"{self._file.path}: the {word} {shown[:60]!r} cannot be read: {error}.") from None

    def count(self, items: int) -> int:
        if self._control.counts == "items" or self._control.count is None:
            return items
        return sum(map(self._is_counted, self._above)) + sum(self._is_counted(line) for _, line in self._lines(None))

    def _is_counted(self, line: str) -> bool:
        codes = self._control.counted_codes
        return not codes or self._reader.code_of(self._layout, line) in codes

    def _check_not_joined(self, end: int) -> None:
        for number, line in self._lines(end):
            for code, word in self._control.codes.items():
                if code.casefold() in line.casefold() and self._reader.code_of(self._layout, line) == code:
                    raise InputError(
                        f"{self._file.path}, line {number}: a {word} {code!r} stands among the records, as if two "
                        "files were joined. Mend the file or, if that is a record, give Control a count or a sum."
                    )

    def _lines(self, end: int | None) -> Iterator[tuple[int, str]]:
        """The first line of each record below the header, with its number."""
        layout = self._layout
        for block in self._reader.blocks_of(self._file, layout, layout.start, layout.line, end):
            # A record may take several lines, and a layout may pass over a line that is a record.
            inner = {line for first, stop in layout.extents(block.data) for line in range(first + 1, stop)}
            for index, line in enumerate(map(bytes.decode, block.data.splitlines())):
                if line.strip() and index not in inner:
                    yield block.line + index, line


def no_record(path: str, word: str, code: str, found: str) -> InputError:
    edge = "begins" if word == "header" else "ends"
    shown = f": it {edge} with {found[:60]!r}" if found else ""
    advice = "Check that the file is complete, and restart."
    if len(code) > 1 and code.casefold() in found.casefold():
        advice += " The code must stand at code_at or, in a table, be all of the first cell that is not empty."
    return InputError(f"{path} has no {word} {code!r}{shown}. {advice}")
