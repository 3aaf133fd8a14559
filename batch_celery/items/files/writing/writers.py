"""Writers of CSV and JSON Lines files."""

from __future__ import annotations

import csv
import enum
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from types import NoneType
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.files.writing.output_path import OutputPath
from batch_celery.items.files.writing.partition_files import partition_path
from batch_celery.items.files.writing.staged_file import StagedFile
from batch_celery.items.mappings import as_mappings, as_rows
from batch_celery.model import fingerprints
from batch_celery.model.context import StepContext
from batch_celery.model.formulas import is_formula
from batch_celery.model.item_protocols import Late, Writer, resolve


class _FileWriter(Writer[Any]):
    _file: StagedFile

    def __init__(self, path: Late[str | os.PathLike[str]]) -> None:
        self.path = path

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        given: Any = resolve(self.path, ctx)
        path = partition_path(given, ctx.partition_name)
        if path.suffix in (".gz", ".zip", ".bz2", ".xz", ".zst"):
            raise StepError(f"{type(self).__name__} does not compress, so it cannot write {path}. Use a later step.")
        self._file, self._output = StagedFile(path, ctx), OutputPath(given, ctx)
        self._output.check()
        self._file.open(checkpoint)

    def checkpoint(self) -> dict[str, object]:
        return self._file.checkpoint()

    def rewind(self, checkpoint: Mapping[str, Any]) -> None:
        self._file.rewind(checkpoint["size"], checkpoint["crc"])

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        self._output.reserve()
        self._file.publish()

    def files_written(self) -> dict[str, str]:
        fingerprint = fingerprints.of_path(path := str(self._file.path))
        return {path: fingerprint} if fingerprint else {}

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class JsonLinesWriter(_FileWriter):
    """Writes one JSON value a line, in UTF-8. Dates, decimals and UUIDs become strings."""

    def write(self, items: Sequence[object]) -> None:
        rows = (row._asdict() if hasattr(row, "_asdict") else row for row in as_rows(items))
        self._file.append(b"\n".join(map(_json, rows)) + b"\n")


class CsvWriter(_FileWriter):
    """Writes dicts, dataclasses or models as CSV.

    `columns` picks and orders the columns; without it they are those of the first item. Text that a spreadsheet
    would run as a formula gets an apostrophe in front, unless `escape_formulas` is False.
    """

    def __init__(
        self,
        path: Late[str | os.PathLike[str]],
        columns: Sequence[str] | None = None,
        *,
        header: bool = True,
        delimiter: str = ",",
        encoding: str = "utf-8",
        escape_formulas: bool = True,
    ) -> None:
        super().__init__(path)
        if isinstance(columns, str) or (columns is not None and not columns):
            raise DefinitionError(f"CsvWriter's columns must be a list of names, not {columns!r}.")
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise DefinitionError(f"CsvWriter's delimiter must be one character such as ';', not {delimiter!r}.")
        self.columns = columns
        self.header = header
        self.delimiter = delimiter
        self.encoding = encoding
        self.escape_formulas = escape_formulas
        self._bom = "".encode(encoding)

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

    def write(self, items: Sequence[object]) -> None:
        records = as_mappings(items)
        columns = self._columns or list(records[0])
        if self.columns is None and (extra := set().union(*records).difference(columns)):
            raise StepError(
                f"An item has the keys {sorted(map(str, extra))}, which the first row of {self._file.path} lacks. "
                "List the columns to write with CsvWriter(path, columns=[...])."
            )
        cells = [self._cells([record.get(name) for record in records]) for name in columns]
        self._append(columns, zip(*cells, strict=True))
        self._columns = columns

    def checkpoint(self) -> dict[str, object]:
        return super().checkpoint() | {"columns": self._columns, "layout": self._layout}

    def rewind(self, checkpoint: Mapping[str, Any]) -> None:
        super().rewind(checkpoint)
        self._columns = checkpoint["columns"]

    def finish(self) -> None:
        if self._columns and not self._file.size:
            self._append(self._columns, [])
        super().finish()

    def _append(self, columns: list[str], rows: Iterable[Sequence[object]]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter)
        if self.header and not self._file.size:
            writer.writerow(self._cells(columns))
        writer.writerows(rows)
        data = text.getvalue().encode(self.encoding)
        self._file.append(data.removeprefix(self._bom) if self._file.size else data)

    def _cells(self, values: Sequence[Any]) -> Sequence[object]:
        types = set(map(type, values))
        if types <= {int, float, date, NoneType}:
            return values
        if types == {str} and not (self.escape_formulas and any(map(is_formula, values))):
            return values
        return list(map(self._cell, values))

    def _cell(self, value: object) -> object:
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, bool | Mapping | list | tuple):
            return _json(value).decode()
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Decimal):
            return format(value, "f")
        if isinstance(value, date | time):
            return value.isoformat()
        text = _json(value).decode()[1:-1] if isinstance(value, bytes) else str(value)
        return f"'{text}" if self.escape_formulas and is_formula(text) else text


def _json(value: object) -> bytes:
    try:
        return to_json(value, by_alias=False, bytes_mode="base64", inf_nan_mode="strings", fallback=_mapping)
    except PydanticSerializationError as error:
        raise ValueError(f"{value!r:.80} cannot be written as JSON: {error}") from None


def _mapping(value: object) -> object:
    try:
        return as_mappings([value])[0]
    except StepError:
        raise ValueError(f"{value!r:.80} cannot be written as JSON. Convert it in the processor.") from None
