"""Writers of CSV and JSON Lines files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Unpack

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.files.writing import csv_cells
from batch_celery.items.files.writing.file_writer import FileOptions, FileWriter, Header
from batch_celery.items.files.writing.json_text import json_bytes
from batch_celery.items.mappings import Record, as_mappings, as_rows, is_batch
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late

_BLOCK_ROWS = 1000
"""Each column takes a pass over the rows, so they should fit into the processor's cache."""


class JsonLinesWriter(FileWriter):
    """Writes one JSON value a line, in UTF-8. Dates, decimals and UUIDs become strings."""

    def __init__(
        self, path: Late[str | os.PathLike[str]], *, header: Header | None = None, **options: Unpack[FileOptions]
    ) -> None:
        super().__init__(path, header, "utf-8", **options)

    def _records(self, items: Sequence[object]) -> bytes:
        rows = (row._asdict() if hasattr(row, "_asdict") else row for row in as_rows(items))
        return b"\n".join(map(json_bytes, rows)) + b"\n"

    def _own_record(self, given: object) -> bytes:
        return self._records([given])


class CsvWriter(FileWriter):
    """Writes dicts, dataclasses or models as CSV.

    `columns` picks and orders the columns; without it they are those of the first item. Text that a spreadsheet
    would run as a formula gets an apostrophe in front, unless `escape_formulas` is False.

    `header=False` leaves the line of column names out. A function in its place gives a record to write above that
    line, which `column_names=False` then leaves out.
    """

    def __init__(
        self,
        path: Late[str | os.PathLike[str]],
        columns: Sequence[str] | None = None,
        *,
        header: bool | Header = True,
        column_names: bool = True,
        delimiter: str = ",",
        encoding: str = "utf-8",
        escape_formulas: bool = True,
        **options: Unpack[FileOptions],
    ) -> None:
        super().__init__(path, None if isinstance(header, int) else header, encoding, **options)
        if isinstance(columns, str) or (columns is not None and not columns):
            raise DefinitionError(f"CsvWriter's columns must be a list of names, not {columns!r}.")
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise DefinitionError(f"CsvWriter's delimiter must be one character such as ';', not {delimiter!r}.")
        self.columns = columns
        self.column_names = column_names and bool(header)
        self.delimiter = delimiter
        self.escape_formulas = escape_formulas

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        self._layout = [self.delimiter, self.encoding]
        self._columns: list[str] | None = list(self.columns) if self.columns else None
        if checkpoint and checkpoint["size"]:
            if checkpoint["layout"] != self._layout or self._columns not in (None, checkpoint["columns"]):
                raise StepError(
                    f"Step {ctx.step_name!r} began its file with the columns {checkpoint['columns']}, and the "
                    f"delimiter and encoding {checkpoint['layout']}. Restore those and restart. Or launch a new "
                    "instance, which repeats all of the work done so far."
                )
            self._columns = checkpoint["columns"]
        super().open(ctx, checkpoint)

    def _records(self, items: Sequence[object]) -> bytes:
        if is_batch(items):
            # Arrow is optional, and whoever made the batch has imported it.
            from batch_celery.items.arrow.csv_text import csv_text

            batch: Any = items
            data = csv_text(batch, self._columns_for([batch.schema.names]), self.delimiter, self._cells)
            return data if self.encoding == "utf-8" else self._encode(data.decode())
        records = as_mappings(items)
        columns = self._columns_for(records)
        blocks = (records[start : start + _BLOCK_ROWS] for start in range(0, len(records), _BLOCK_ROWS))
        return b"".join(self._lines(_column(block, name) for name in columns) for block in blocks if columns)

    def _columns_for(self, records: Sequence[Iterable[str]]) -> list[str]:
        columns = self._columns or list(dict.fromkeys(records[0]))
        if self.columns is None and (extra := set().union(*records).difference(columns)):
            raise StepError(
                f"An item has the keys {sorted(map(str, extra))}, which the first row of {self._name} lacks. "
                "List the columns to write with CsvWriter(path, columns=[...])."
            )
        self._columns = columns
        return columns

    def checkpoint(self) -> dict[str, object]:
        return super().checkpoint() | {"columns": self._columns, "layout": self._layout}

    def rewind(self, checkpoint: Mapping[str, Any]) -> None:
        super().rewind(checkpoint)
        self._columns = checkpoint["columns"]

    def _accept_part(self, name: str, part: Mapping[str, Any]) -> None:
        super()._accept_part(name, part)
        self._columns = self._columns or part["columns"]
        if part["columns"] != self._columns:
            raise StepError(
                f"Partition {name!r} wrote the columns {part['columns']}, but {self._name} has {self._columns}. List "
                "the columns with CsvWriter(path, columns=[...]), and launch a new instance."
            )

    def _own_record(self, given: object) -> bytes:
        if isinstance(given, str):
            if "\n" in given or "\r" in given:
                raise ValueError(f"{given!r:.80} holds a line end. Return one line, or a list of cells")
            return self._encode(f"{given}\r\n")
        if isinstance(given, list | tuple):
            return self._line(given)
        (record,) = as_mappings([given])
        # With no items, only `columns` can say where each value belongs.
        columns = self._columns or list(record)
        if extra := [name for name in record if name not in columns]:
            raise ValueError(f"{extra[0]!r} is not among the columns. Return a list of cells instead")
        return self._line(map(record.get, columns))

    def _head(self) -> bytes:
        if not (self._columns or self.make_header or self.make_trailer):
            return b""
        names = self._line(self._columns) if self._columns and self.column_names else b""
        return super()._head() + names

    def _line(self, values: Iterable[object]) -> bytes:
        return self._lines([[value] for value in values])

    def _lines(self, columns: Iterable[Sequence[object]]) -> bytes:
        return self._encode(csv_cells.lines(list(map(self._cells, columns)), self.delimiter))

    def _cells(self, values: Sequence[object]) -> Sequence[str]:
        return csv_cells.cells(values, escape_formulas=self.escape_formulas)


def _column(records: Sequence[Record], name: str) -> list[object]:
    try:
        return list(map(itemgetter(name), records))
    except KeyError:
        return [record.get(name) for record in records]
