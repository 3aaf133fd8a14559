"""Writes skipped records as a workbook. Every cell is text, so nothing is run as a formula or loses its zeros."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import IO, Any

from batch_celery.errors import InvalidAction
from batch_celery.items.files.excel.opening import NEEDS_OPENPYXL
from batch_celery.items.files.excel.sheets import REASONS_SHEET, SKIPPED_SHEET
from batch_celery.items.files.export.original import Original
from batch_celery.model.results import SkipExport, SkippedItem
from batch_celery.model.text import storable

try:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
except ModuleNotFoundError as error:
    raise InvalidAction(NEEDS_OPENPYXL) from error

_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 1_048_576, 16_384, 32_767
# What XML cannot hold, and text that would be taken for the escape of that.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!)")
_LONG_NUMBER = re.compile(r"-?[1-9](\.[0-9]{1,14})?E\+(1[5-9]|[2-9][0-9])")


def check_possible(original: Original, count: int) -> None:
    if not original.is_table:
        raise InvalidAction("Only records of a CSV file or a workbook can be exported as a workbook. Export as text.")
    if original.title_lines + count + 2 > _MOST_ROWS:
        raise InvalidAction(f"A sheet cannot hold {count:,} records. Export as text.")


def fits(original: Original, skip: SkippedItem) -> bool:
    """openpyxl would silently cut a text that is too long for a cell."""
    if len(record := skip.record or "") * len("_x0000_") < _MOST_COLUMNS:
        return True
    cells = original.cells(record)
    return len(cells) <= _MOST_COLUMNS and all(len(_escaped(cell)) <= _MOST_CHARACTERS for cell in cells)


def write(file: IO[bytes], original: Original, export: SkipExport, reason: Callable[[SkippedItem], str]) -> None:
    book = Workbook(write_only=True)
    records, reasons = book.create_sheet(SKIPPED_SHEET), book.create_sheet(REASONS_SHEET)
    for column, width in {"A": 12, "B": 30, "D": 120}.items():
        reasons.column_dimensions[column].width = width
    above = [*[""] * original.title_lines, *filter(None, [original.header])]
    for record in [*above, *(skip.record or "" for skip in export.records)]:
        _append(records, original.cells(record), keeps_flaws=original.is_sheet)
    for mark in original.footer:
        _append(records, [mark])
    _append(reasons, ["Row", "File", "Line", "Reason"])
    numbered = [(str(row), skip) for row, skip in enumerate(export.records, len(above) + 1)]
    for row, skip in numbered + [("left out", skip) for skip in export.left_out]:
        _append(reasons, [row, skip.source or "", str(skip.line or ""), storable(reason(skip), 4000)])
    book.save(file)


def _append(sheet: Any, texts: Iterable[str], *, keeps_flaws: bool = False) -> None:
    """As text, a sheet's #N/A or its number with lost digits would load unmended. With `keeps_flaws`, they stay bad."""
    cells = [WriteOnlyCell(sheet, _escaped(text) or None) for text in texts]
    for cell in cells:
        # The format keeps what the user types there as text too.
        cell.number_format = "@"
        if cell.value is None:
            continue
        if keeps_flaws and _LONG_NUMBER.fullmatch(text := str(cell.value)):
            cell.value = float(text)
        else:
            cell.data_type = "e" if keeps_flaws and _ERROR.fullmatch(str(cell.value)) else "s"
    sheet.append(cells)


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
