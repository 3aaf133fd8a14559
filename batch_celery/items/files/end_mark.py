"""The last line of exported skips. It stands for the footer of their file, and says how that file spelt its values."""

from __future__ import annotations

import re
from typing import NamedTuple

from batch_celery.items.files.text_files import TextFile

END_MARK = "End of skipped records"

# The notes hold no separator or quote, so the line is one cell in any CSV file.
_MARKS = {".": "point", ",": "comma"}
_DATE_FORMAT = r"[%\w./ -]+"
_UNCLEAR = "decimal mark unclear"
_DECIMAL = re.compile(r" \((assumed )?decimal (point|comma)\)")
_DATES = re.compile(rf" \((?:column (\d+)|dates) as ({_DATE_FORMAT})\)")
_LINE = re.compile(rf"{END_MARK}(?:{_DECIMAL.pattern}|{_DATES.pattern}| \({_UNCLEAR}\))*")
_PADDING = ' ,;|\t"\r\n'

UNCLEAR_DECIMAL = "decimal unclear"
"""A key of `Layout.guesses`, with no value: no decimal mark could be assumed."""


class Spelling(NamedTuple):
    """How the original file spelt its numbers and dates. A few skipped records are too little to show that again."""

    decimal: str | None = None
    is_assumed: bool = False
    """Nothing in that file showed the decimal mark."""
    dates: frozenset[tuple[int, str]] = frozenset()
    """Formats, each with the number of its column from 1. The number 0 stands for all columns."""
    is_unclear: bool = False
    """That file could have had either mark, so a value such as 1.234 needs the `decimal` option."""

    def dates_of(self, index: int) -> tuple[str, ...]:
        return tuple(date_format for column, date_format in sorted(self.dates) if column in (0, index + 1))


def end_mark(spelling: Spelling) -> str:
    notes = [f"{'assumed ' * spelling.is_assumed}decimal {_MARKS[spelling.decimal]}"] if spelling.decimal else []
    notes += [_UNCLEAR] * spelling.is_unclear
    for column, date_format in sorted(spelling.dates):
        if re.fullmatch(_DATE_FORMAT, date_format):
            notes.append(f"{f'column {column}' if column else 'dates'} as {date_format}")
    return END_MARK + "".join(f" ({note})" for note in notes)


def read_end_mark(line: str) -> Spelling | None:
    """None if it is any other line. A spreadsheet may have added quotes and empty cells."""
    if not _LINE.fullmatch(line := line.strip(_PADDING)):
        return None
    dates = frozenset((int(column or 0), date_format) for column, date_format in _DATES.findall(line))
    if not (decimal := _DECIMAL.search(line)):
        return Spelling(dates=dates, is_unclear=_UNCLEAR in line)
    return Spelling("." if decimal[2] == _MARKS["."] else ",", bool(decimal[1]), dates)


def take_end_mark(file: TextFile, head: list[str], is_all: bool) -> Spelling | None:
    """What the file's last line says, if it is the mark. It is removed from `head`, where it would pass for a record.

    The end of a long file that is compressed or recoded is out of reach. The scan refuses such an export.
    """
    lines = head if is_all else [line.decode(errors="replace") for line in file.tail().splitlines()]
    for index in reversed(range(len(lines))):
        if lines[index].strip(_PADDING):
            if (spelling := read_end_mark(lines[index])) is not None:
                del lines[index:]
            return spelling
    return None
