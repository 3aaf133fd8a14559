"""Makes workbooks with two libraries, which store text, dates and formulas in different ways."""

import zipfile

import openpyxl
import xlsxwriter
from openpyxl.utils.datetime import CALENDAR_MAC_1904

MAKERS = ["xlsxwriter", "openpyxl"]
_FORMATS = {"date": "yyyy-mm-dd", "datetime": "yyyy-mm-dd h:mm:ss", "time": "h:mm:ss", "timedelta": "[h]:mm:ss"}


def workbook(folder, sheets, name="in.xlsx", *, maker="xlsxwriter", merged=(), hidden=(), is_1904=False):
    """`sheets` is a list of rows, or such lists by name. A cell is a value, or a value and its number format.

    `merged` has ranges such as "A1:B1". `hidden` has the numbers of rows and the names of sheets.
    """
    sheets = sheets if isinstance(sheets, dict) else {"Data": sheets}
    cells = {
        title: [
            (row, column, *(cell if isinstance(cell, tuple) else (cell, _FORMATS.get(type(cell).__name__))))
            for row, values in enumerate(rows)
            for column, cell in enumerate(values)
            if cell is not None
        ]
        for title, rows in sheets.items()
    }
    (_with_openpyxl if maker == "openpyxl" else _with_xlsxwriter)(folder / name, cells, merged, hidden, is_1904)
    return folder / name


def _with_xlsxwriter(path, sheets, merged, hidden, is_1904):
    with xlsxwriter.Workbook(path, {"date_1904": is_1904, "in_memory": True}) as book:
        for title, cells in sheets.items():
            sheet = book.add_worksheet(title)
            sheet.hide() if title in hidden else sheet.activate()
            for cell_range in merged:
                sheet.merge_range(cell_range, "")
            for row in (each for each in hidden if isinstance(each, int)):
                sheet.set_row(row - 1, options={"hidden": True})
            for row, column, value, number_format in cells:
                sheet.write(
                    row, column, value, book.add_format({"num_format": number_format}) if number_format else None
                )


def _with_openpyxl(path, sheets, merged, hidden, is_1904):
    book = openpyxl.Workbook()
    book.remove(book.active)
    book.epoch = CALENDAR_MAC_1904 if is_1904 else book.epoch
    for title, cells in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row, column, value, number_format in cells:
            sheet.cell(row + 1, column + 1, value).number_format = number_format or "General"
        for cell_range in merged:
            sheet.merge_cells(cell_range)
        for row in (each for each in hidden if isinstance(each, int)):
            sheet.row_dimensions[row].hidden = True
    book.save(path)


def patched(path, old, new, part="xl/worksheets/sheet1.xml"):
    """Change the XML of one part, to get what other programs write."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in parts[part], parts[part]
    parts[part] = parts[part].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return path
