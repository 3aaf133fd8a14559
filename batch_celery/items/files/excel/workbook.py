"""Opens a workbook with openpyxl, picks the sheet, and writes its rendering."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from datetime import date, time, timedelta
from typing import IO, Any
from xml.etree.ElementTree import Element

from openpyxl.reader.excel import ExcelReader as Package
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import to_excel
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS
from openpyxl.xml.functions import fromstring

from batch_celery.errors import InputError
from batch_celery.items.files.excel import lines
from batch_celery.items.files.excel.cells import cell_maker
from batch_celery.items.files.excel.lines import Cell, Flawed
from batch_celery.items.files.excel.merges import Merges
from batch_celery.items.files.excel.parts import MAIN, SharedStrings, elements, plain
from batch_celery.items.files.excel.sheets import SheetOptions, choose_sheet

_MOST_ROWS = 1 << 24
"""Sixteen times what Excel can show. Some exporters write more than it can."""
_LARGEST_PART = 1 << 25
"""For the parts that openpyxl reads whole."""
# openpyxl knows only the built-in formats that are the same in every language.
_ASIAN_FORMATS = dict.fromkeys([*range(27, 37), *range(50, 59), *range(71, 75), 81], "yyyy-mm-dd") | {
    **dict.fromkeys([32, 33, 75, 76, 78], "h:mm:ss"),
    77: "yyyy-mm-dd h:mm",
}
_FORMULA, _ROW, _MERGE = f"{MAIN}f", f"{MAIN}row", f"{MAIN}mergeCell"


def render(name: str, file: IO[bytes], options: SheetOptions, out: IO[bytes]) -> str:
    """Write a line for each row of the sheet, and return the sheet's name."""
    # A database without a name is a temporary file.
    with closing(sqlite3.connect("")) as scratch:
        workbook = _Workbook(name, file, scratch)
        sheet = choose_sheet(name, options.sheet, workbook.is_visible, workbook.has_rows)
        merges = Merges(scratch)
        written = 0
        for number, cells, is_hidden in workbook.rows(sheet, merges.add):
            if line := lines.spell(cells):
                if not written < number <= _MOST_ROWS:
                    raise ValueError(f"row {number} follows row {written}")
                out.write(b"\n" * (number - written - 1) + lines.HIDDEN * is_hidden + line + b"\n")
                written = number
        if merges and options.merged_cells != "first":
            _rewrite(out, lambda rows: merges.spread(rows, repeats=options.merged_cells == "repeat"))
        # This comes last, since a hidden row may hold the value of a merged cell that is shown.
        if options.hidden_rows == "read":
            _rewrite(out, lambda rows: (row.removeprefix(lines.HIDDEN) for row in rows))
        elif options.hidden_rows == "skip":
            _rewrite(out, lambda rows: (b"\n" if row.startswith(lines.HIDDEN) else row for row in rows))
    return sheet


def _rewrite(file: IO[bytes], change: Callable[[Iterator[bytes]], Iterator[bytes]]) -> None:
    with tempfile.TemporaryFile() as before:
        file.seek(0)
        shutil.copyfileobj(file, before)
        before.seek(0)
        file.seek(0)
        file.truncate()
        file.writelines(change(before))


class _Archive(zipfile.ZipFile):
    def read(self, name: str | zipfile.ZipInfo, pwd: bytes | None = None) -> bytes:
        with self.open(name) as part:
            data = part.read(_LARGEST_PART + 1)
        if len(data) > _LARGEST_PART:
            raise ValueError(f"its part {name} is larger than {_LARGEST_PART:,} bytes")
        return data


class _Workbook:
    def __init__(self, name: str, file: IO[bytes], scratch: sqlite3.Connection) -> None:
        package: Any = Package(file, read_only=True, keep_links=False)
        self._archive = package.archive = _Archive(file)
        package.read_manifest()
        package.read_workbook()
        root = fromstring(self._archive.read(package.parser.workbook_part_name))
        if not root.tag.startswith(MAIN):
            raise InputError(f"{name} is a Strict Open XML workbook. Save it as an ordinary Excel workbook (xlsx).")
        # A program that calculates no formulas stores 0 for each, and asks Excel to calculate them on opening.
        self._is_uncalculated = any(map(_is_set, (each.get("fullCalcOnLoad") for each in root.iter(f"{MAIN}calcPr"))))
        sheets = [(sheet, link) for sheet, link in package.parser.find_sheets() if link.Type.endswith("/worksheet")]
        self._parts = {sheet.name: link.target for sheet, link in sheets}
        self.is_visible = {sheet.name: sheet.state in (None, "visible") for sheet, _ in sheets}
        self._epoch = package.wb.epoch
        self._makers = [cell_maker(each, self._epoch) for each in self._number_formats() or ["General"]]
        strings = package.package.find(SHARED_STRINGS)
        with self._archive.open(strings.PartName[1:]) if strings else nullcontext() as stream:
            self._strings = SharedStrings(scratch, stream)

    def has_rows(self, sheet: str) -> bool:
        return any(lines.spell(cells) for _, cells, _ in self.rows(sheet, lambda bounds: None))

    def rows(self, sheet: str, on_merge: Callable[[Any], None]) -> Iterator[tuple[int, list[Cell], bool]]:
        """Each row's number and cells, and whether it is hidden. The size that the sheet declares is never used."""
        parser: Any = WorkSheetParser(None, self._strings, data_only=True)  # type: ignore[arg-type]
        with self._archive.open(self._parts[sheet]) as stream:
            for element in elements(stream, 2):
                if element.tag == _MERGE:
                    on_merge(range_boundaries(element.attrib["ref"]))
                elif element.tag == _ROW:
                    number, found = parser.parse_row(element)
                    parser.row_dimensions.clear()
                    cells: list[Cell] = []
                    for source, each in zip(element, found, strict=True):
                        if cell := self._cell(source, each["value"], each["data_type"], each["style_id"]):
                            cells += [""] * (each["column"] - len(cells))
                            cells[each["column"] - 1] = cell
                    yield number, cells, _is_set(element.get("hidden"))

    def _cell(self, source: Element, value: object, kind: str, style: int) -> Cell:
        if not value and (formula := source.find(_FORMULA)) is not None:
            is_empty_text = kind in ("str", "inlineStr") and len(source) > 1
            is_missing = value is None and not is_empty_text
            if is_missing or (self._is_uncalculated and kind != "b"):
                return Flawed(f"={formula.text or ''}", "formula")
        if value is None:
            return ""
        if isinstance(value, str):
            return Flawed(value, "error") if kind == "e" else plain(value)
        if isinstance(value, bool):
            return "TRUE" if value else "FALSE"
        if isinstance(value, date | time | timedelta):  # The workbook stores it in ISO form.
            if isinstance(value, date) and (value.year <= 1904 or not style):
                return str(value)
            value = to_excel(value, self._epoch)  # type: ignore[no-untyped-call]
        assert isinstance(value, int | float)
        return self._makers[style or 0](value)

    def _number_formats(self) -> list[str]:
        """The number format of each style."""
        if ARC_STYLE not in self._archive.namelist():
            return []
        root = fromstring(self._archive.read(ARC_STYLE))
        own = {int(each.attrib["numFmtId"]): each.get("formatCode") for each in root.iterfind(f"{MAIN}numFmts/*")}
        known = _ASIAN_FORMATS | BUILTIN_FORMATS | own
        return [known.get(int(each.get("numFmtId", 0))) or "General" for each in root.iterfind(f"{MAIN}cellXfs/*")]


def _is_set(flag: str | None) -> bool:
    return flag in ("1", "true")
