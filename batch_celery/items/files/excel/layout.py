"""Reads the rendering of a sheet with the header rules, checks and row types of CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from datetime import date, time
from decimal import Decimal

from batch_celery.errors import InputError
from batch_celery.items.files.csv.fields import Record
from batch_celery.items.files.csv.header import Header
from batch_celery.items.files.csv.reader import CsvLayout
from batch_celery.items.files.csv.syntax import Syntax
from batch_celery.items.files.excel import lines
from batch_celery.items.files.excel.lines import Cell, Flawed, Formatted, Number
from batch_celery.items.files.excel.sheets import SheetOptions
from batch_celery.items.files.layouts import NULL, Block, Faults, Layout
from batch_celery.items.files.text_columns import Columns, Sample
from batch_celery.items.numbers import could_be_grouped

SHEET_FRAMING = "rows of the sheet"

_NUMERIC = (int, float, Decimal)
_BAD_VALUES = {
    "error": "shows the error {}. Mend its formula, or type the value",
    "long": "holds the number {}, and Excel drops all digits after the 15th. Format it as text, and type it again",
    "date": "is formatted as a date, but {} is not one that Excel can show. Type the date again, or clear the cell",
}
_DOUBTS = {
    "formula": "has a formula that was never calculated. Open the workbook in Excel, and save it",
    "merged": (
        "is merged with the cell above it or to its left, so its value is in doubt. Unmerge it. Or set "
        "merged_cells='repeat' to give every row of a merged cell its value, or 'first' to give it to the first alone"
    ),
}


class SheetSyntax(Syntax):
    def records(self, text: str, limit: int | None = None) -> list[Record]:
        """The rows that are not blank, all as wide as the widest, as Excel would save them as CSV."""
        numbered = [(index, line) for index, line in enumerate(text.split("\n")) if line][:limit]
        rows = [list(map(lines.text_of, lines.cells_of(line))) for _, line in numbered]
        # The empty cells of a merged title do not widen the table.
        width = max((index + 1 for row in rows for index, text in enumerate(row) if text), default=0)
        return [
            Record(row[:width] + [""] * (width - len(row)), index, index + 1)
            for (index, _), row in zip(numbered, rows, strict=True)
        ]


class SheetHeader(Header):
    def find_syntax(self, delimiters: str) -> Syntax:
        return SheetSyntax(",", "", skip_spaces=False)

    def text_sample(self) -> Sample:
        """The sample without its number cells, which say nothing about how text cells spell numbers."""
        head, width = self.file.head()[1], len(self.names)
        rows = {line: _fitted(lines.cells_of(head[line - 1]), width) for line in self.sample}
        return {line: [cell if type(cell) is str else "" for cell in row] for line, row in rows.items()}


class SheetLayout(CsvLayout):
    def __init__(self, header: Header, columns: Columns, options: SheetOptions, decimal: str | None) -> None:
        """`options` name the sheet that was chosen."""
        super().__init__(header, columns)
        self._names, self._options = header.names, options
        self._mark = decimal or self.guesses.get("decimal", ".")
        kinds = {index: field.kind for index, field in columns.fields.items()}
        self._kinds = [kinds.get(index) for index in range(self.width)]
        self._used = set(kinds) or {index for index, name in enumerate(header.names) if name}

    def framing(self) -> str:
        options = self._options
        return (
            f"{Layout.framing(self)}, {SHEET_FRAMING} {options.sheet!r}, hidden_rows={options.hidden_rows!r}, "
            f"merged_cells={options.merged_cells!r}, null={self.syntax.null!r}"
        )

    def extents(self, data: bytes) -> list[tuple[int, int]]:
        return Layout.extents(self, data)

    def rows(self, data: bytes) -> list[list[str]]:
        return [list(map(lines.text_of, _fitted(row, self.width))) for row in _rows(data)]

    def as_shown(self, data: bytes) -> str:
        """The row as CSV. Read from that text, each cell gives the value that it gives here."""
        (row,) = _rows(data)
        width = max([self.width, *(index + 1 for index, cell in enumerate(row) if lines.text_of(cell))])
        kinds = self._kinds + [None] * (width - self.width)
        texts = [self._text(cell, kind, "0") for cell, kind in zip(_fitted(row, width), kinds, strict=True)]
        csv.writer(out := io.StringIO()).writerow(texts)
        return out.getvalue().removesuffix("\r\n")

    def with_numbers_as_text(self, record: str) -> str:
        """The row with its numbers spelt like the sheet's text cells, for a control total, which is parsed as text."""
        return lines.spell([self._text(cell, Decimal, "0") for cell in lines.cells_of(record)]).decode()

    def check_certain(self, block: Block) -> None:
        """Fail if a record needs an option, or the whole workbook needs to be saved again."""
        data = block.data
        if not (lines.may_be_flawed(data) or data.startswith(lines.HIDDEN) or b"\n" + lines.HIDDEN in data):
            return
        for number, line in enumerate(data.splitlines(), block.line):
            if line.startswith(lines.HIDDEN):
                raise InputError(
                    f"{self.file.path}, line {number}: the row is hidden, as by a filter. Set hidden_rows='read' to "
                    "load such rows, or 'skip' to leave them out. Or show all rows."
                )
            for index, cell in enumerate(lines.cells_of(line.decode()) if lines.may_be_flawed(line) else ()):
                if isinstance(cell, Flawed) and cell.flaw in _DOUBTS and index in self._used:
                    problem = f"cell {_letters(index)}{number} {_DOUBTS[cell.flaw]}"
                    raise InputError(f"{self.file.path}, line {number}: column {self._names[index]!r}: {problem}.")

    def split(self, data: bytes, faults: Faults) -> Sequence[Sequence[str]]:
        rows = _rows(data)
        for index, row in enumerate(rows):
            for position, cell in enumerate(row[self.width :], self.width):
                if text := lines.text_of(cell).strip():
                    faults[index] = ValueError(f"column {_letters(position)} has no name, but holds {text[:40]!r}")
            if len(row) != self.width:
                rows[index] = _fitted(row, self.width)
        columns = list(zip(*rows, strict=True))
        if lines.may_be_flawed(data):
            self._note_bad_values(columns, faults)
        texts = [
            [cell if type(cell) is str else self._text(cell, kind, "e0") for cell in column]
            for column, kind in zip(columns, self._kinds, strict=False)
        ]
        if (null := self.syntax.null) is not None:
            texts = [[NULL if text == null else text for text in column] for column in texts]
        return texts

    def _note_bad_values(self, columns: Sequence[Sequence[Cell]], faults: Faults) -> None:
        for position in sorted(self._used):
            for index, cell in enumerate(columns[position]):
                if not isinstance(cell, Flawed) or (cell.flaw == "long" and self._kinds[position] is float):
                    continue
                problem = _BAD_VALUES[cell.flaw].format(cell.text) if cell.flaw in _BAD_VALUES else _DOUBTS[cell.flaw]
                faults.setdefault(index, ValueError(f"column {self._names[position]!r}: the cell {problem}"))

    def _text(self, cell: Cell, kind: type | None, suffix: str) -> str:
        """The text from which a field of this type gets the cell's value.

        `suffix` goes after a number such as 1.234, whose mark could be taken to group thousands. It keeps the value.
        """
        if isinstance(cell, Formatted):
            cell = cell.value if kind in (_NUMERIC if isinstance(cell.value, Number) else (date, time)) else cell.text
        elif isinstance(cell, Flawed):
            cell = Number(cell.text) if cell.flaw == "long" else cell.text
        if kind not in _NUMERIC or not isinstance(cell, Number):
            return str(cell)
        is_doubtful = cell[-4:-3] == "." and could_be_grouped(cell)
        return cell.replace(".", self._mark) + ("0" if kind is int else suffix) * is_doubtful


def _rows(data: bytes) -> list[list[Cell]]:
    return [lines.cells_of(line) for line in data.decode().split("\n") if line]


def _fitted(row: list[Cell], width: int) -> list[Cell]:
    return [*row[:width], *[""] * (width - len(row))]


def _letters(index: int) -> str:
    """A column's name in Excel: A, B and so on."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)
