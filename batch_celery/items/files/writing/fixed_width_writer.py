"""Writes files whose columns stand at fixed positions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Unpack

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.files.fixed_width.records import (
    TYPE_FIELD,
    Layouts,
    Places,
    RecordLayout,
    RecordTypes,
    Unit,
    check_unit,
    has_narrow_spaces,
)
from batch_celery.items.files.fixed_width.values import spell
from batch_celery.items.files.writing.file_writer import FileOptions, FileWriter, Header
from batch_celery.items.mappings import Record, as_mappings, as_rows
from batch_celery.items.sql.columns import UnfitValue
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late


class FixedWidthWriter(FileWriter):
    """Writes each item as one record. A value that does not fit its column is an `UnfitValue`, and is never cut.

    `columns`, `layouts`, `code_at` and `unit` are those of `FixedWidthReader`. Text is padded with spaces on the
    right, and numbers with zeros on the left. Every record is padded to `record_length`, which by default is that of
    the longest layout. With `line_end=""` the file has no line ends.
    """

    def __init__(
        self,
        path: Late[str | os.PathLike[str]],
        columns: Places | RecordLayout | None = None,
        *,
        layouts: Layouts | None = None,
        code_at: int = 1,
        unit: Unit = None,
        record_length: int | None = None,
        line_end: str = "\n",
        encoding: str = "utf-8",
        header: Header | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        super().__init__(path, header, encoding, **options)
        check_unit(unit, encoding)
        if line_end not in ("\n", "\r\n", "\r", ""):
            raise DefinitionError(f"line_end must be '\\n', '\\r\\n', '\\r', or '' for none, not {line_end!r}.")
        self.types = types = RecordTypes("FixedWidthWriter", columns, layouts, code_at)
        self.unit, self.line_end = unit, line_end
        self._places = {code: self._places_of(code) for code in types.layouts}
        longest = max(places[-1][1].stop for places in self._places.values())
        self.record_length = longest if record_length is None else record_length
        if self.record_length < longest:
            raise DefinitionError(f"record_length is {record_length}, but a column ends at position {longest}.")

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        if checkpoint and checkpoint["size"] and checkpoint.get("layout") != self._layout():
            raise StepError(
                f"Step {ctx.step_name!r} began its file with the layout {checkpoint.get('layout')}. Restore that and "
                "restart. Or launch a new instance, which repeats all of the work done so far."
            )
        super().open(ctx, checkpoint)

    def checkpoint(self) -> dict[str, object]:
        return super().checkpoint() | {"layout": self._layout()}

    def _records(self, items: Sequence[object]) -> bytes:
        lines = []
        for index, (item, values) in enumerate(zip(as_rows(items), as_mappings(items), strict=True)):
            try:
                lines.append(self._record(self._code_of(item, values), values))
            except ValueError as error:
                raise UnfitValue(f"{error}.", index) from None
        return self._encode("".join(lines))

    def _own_record(self, given: object) -> bytes:
        if not isinstance(given, str):
            return self._records([given])
        text, _ = spell(given, None, None)
        if (spare := self.record_length - self._size(text)) < 0:
            raise ValueError(f"{text!r:.80} is longer than the record_length, which is {self.record_length}")
        return self._encode(text + " " * spare + self.line_end)

    def _layout(self) -> list[object]:
        """All that decides where a value stands."""
        places = [
            [code, name, place.start + 1, place.stop, self.types.layouts[code].implied_decimals.get(name or "")]
            for code, columns in self._places.items()
            for name, place in columns
        ]
        return [self.encoding, self.line_end, self.record_length, places]

    def _places_of(self, code: str) -> list[tuple[str | None, slice]]:
        """The columns from left to right. The name None stands for the record's code."""
        own = self.types.code_columns.get(code)
        places: list[tuple[str | None, slice]] = [(None, self.types.place_of(code))] if code else []
        places += [(name, place) for name, place in self.types.layouts[code].slices.items() if name != own]
        places.sort(key=lambda each: each[1].start)
        for (one, first), (other, second) in pairwise(places):
            if second.start < first.stop:
                raise DefinitionError(f"The columns {one!r} and {other!r} overlap, so only one can be written.")
        return places

    def _code_of(self, item: object, values: Record) -> str:
        """The layout for an item: by its code, or else by its class, or else by its fields."""
        types = self.types
        for code, column in types.code_columns.items():
            if values.get(column or TYPE_FIELD, values.get(TYPE_FIELD)) == code:
                return code
        if types.code_columns and TYPE_FIELD in values:
            raise ValueError(f"The {TYPE_FIELD} {values[TYPE_FIELD]!r:.80} is none of {', '.join(types.layouts)}")
        fitting = [code for code, layout in types.layouts.items() if layout.row is type(item)] or [
            code for code in types.layouts if not self._missing(code, values)
        ]
        if len(fitting) > 1:
            raise StepError(
                f"An item with the fields {', '.join(values)} fits the layouts {' and '.join(map(repr, fitting))}. "
                f"Give it a field {TYPE_FIELD!r} with its code."
            )
        code = fitting[0] if fitting else min(types.layouts, key=lambda each: len(self._missing(each, values)))
        if (column := types.code_columns.get(code)) and column in values:
            raise ValueError(f"The {column} {values[column]!r:.80} is none of {', '.join(types.layouts)}")
        return code

    def _missing(self, code: str, values: Record) -> list[str]:
        return [name for name, _ in self._places[code] if name is not None and name not in values]

    def _record(self, code: str, values: Record) -> str:
        if missing := self._missing(code, values):
            raise StepError(
                f"An item has no {missing[0]!r} for its record{f' {code!r}' if code else ''}; it has "
                f"{', '.join(values)}. Give it that field, with None for an empty column. A filler needs no column."
            )
        layout, parts, end = self.types.layouts[code], [], 0
        for name, place in self._places[code]:
            text = code if name is None else self._cell(layout, name, values[name], place.stop - place.start)
            parts += [" " * (place.start - end), text]
            end = place.stop
        return "".join([*parts, " " * (self.record_length - end), self.line_end])

    def _cell(self, layout: RecordLayout, name: str, value: object, width: int) -> str:
        try:
            text, is_number = spell(value, layout.formats.get(name), layout.implied_decimals.get(name))
            if (spare := width - (size := self._size(text))) < 0:
                raise ValueError(f"{text!r:.80} takes {size} positions, and the column has {width}")
        except ValueError as error:
            raise ValueError(f"Column {name!r}: {error}") from None
        if not is_number:
            return text + " " * spare
        return " " * spare + text if name in layout.formats else text.zfill(width)

    def _size(self, text: str) -> int:
        if text.isascii():
            return len(text)
        size = len(self._encode(text))
        if self.unit is None and size != len(text) and has_narrow_spaces(self.encoding):
            raise StepError(
                f"{text!r:.80} has {len(text)} characters in {size} bytes of {self.encoding}, so its padding depends "
                "on which the widths count. Give FixedWidthWriter unit='bytes' or unit='characters'."
            )
        return size if self.unit == "bytes" else len(text)
