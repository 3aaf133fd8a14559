"""Writes skipped records as a workbook. Every cell is text, so nothing is run as a formula or loses its zeros."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from batch_celery.errors import InvalidAction
from batch_celery.items.files.excel.opening import NEEDS_OPENPYXL
from batch_celery.items.files.excel.sheets import REASONS_SHEET, SKIPPED_SHEET
from batch_celery.items.files.export.original import Original
from batch_celery.model.results import SkipExport, SkippedItem
from batch_celery.model.text import storable

try:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.drawing.spreadsheet_drawing import SpreadsheetDrawing
    from openpyxl.worksheet._writer import WorksheetWriter
    from openpyxl.writer.excel import ExcelWriter
except ModuleNotFoundError as error:
    raise InvalidAction(NEEDS_OPENPYXL) from error

_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 1_048_576, 16_384, 32_767
# What XML cannot hold, and text that would be taken for the escape of that.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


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
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        records = _add_sheet(book, SKIPPED_SHEET, first, {})
        reasons = _add_sheet(book, REASONS_SHEET, second, {"A": 12, "B": 30, "D": 120})
        _fill(records, reasons, original, export, reason)
        records.close()
        reasons.close()
        with ZipFile(file, "w", ZIP_DEFLATED) as archive:
            _Writer(book, archive).write_data()


def _add_sheet(book: Workbook, name: str, spool: IO[bytes], widths: dict[str, int]) -> Any:
    """By itself, openpyxl spools a sheet to a file with a name. A kill would leave the records there."""
    sheet: Any = book.create_sheet(name)
    for column, width in widths.items():
        sheet.column_dimensions[column].width = width
    sheet._writer = WorksheetWriter(sheet, spool)
    sheet._writer.write_top()
    return sheet


class _Writer(ExcelWriter):
    """Saves the sheets of `_add_sheet`."""

    _archive: ZipFile

    def write_worksheet(self, ws: Any) -> None:
        ws._drawing, ws._rels, spool = SpreadsheetDrawing(), ws._writer._rels, ws._writer.out
        member = ZipInfo(ws.path[1:])
        member.compress_type, member.file_size = ZIP_DEFLATED, spool.tell()
        spool.seek(0)
        with self._archive.open(member, "w") as out:
            shutil.copyfileobj(spool, out)
        self.manifest.append(ws)


def _fill(
    records: Any, reasons: Any, original: Original, export: SkipExport, reason: Callable[[SkippedItem], str]
) -> None:
    above = [*[""] * original.title_lines, *filter(None, [original.header])]
    for record in [*above, *(skip.record or "" for skip in export.records)]:
        _append(records, original.cells(record), original.has_lost_value)
    for mark in original.footer:
        _append(records, [mark])
    _append(reasons, ["Row", "File", "Line", "Reason"])
    numbered = [(str(row), skip) for row, skip in enumerate(export.records, len(above) + 1)]
    for row, skip in numbered + [("left out", skip) for skip in export.left_out]:
        _append(reasons, [row, skip.source or "", str(skip.line or ""), storable(reason(skip), 4000)])


def _append(sheet: Any, texts: Iterable[str], has_lost_value: Callable[[str], bool] = lambda text: False) -> None:
    """A cell that has lost its value is written as the error or the number that it was, so that it stays bad."""
    cells = [WriteOnlyCell(sheet, _escaped(text) or None) for text in texts]
    for cell in cells:
        # The format keeps what the user types there as text too.
        cell.number_format = "@"
        if cell.value is None:
            continue
        if not has_lost_value(text := str(cell.value)):
            cell.data_type = "s"
        elif text.startswith("#"):
            cell.data_type = "e"
        else:
            cell.value = float(text.replace(",", "."))
    sheet.append(cells)


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
