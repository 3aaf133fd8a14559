"""Makes items from rows of text, a whole column at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from typing import Any, TypeAlias

from batch_celery.errors import InputError
from batch_celery.items.evidence import Cell
from batch_celery.items.files.end_mark import UNCLEAR_DECIMAL, Spelling
from batch_celery.items.files.layouts import NULL, Faults
from batch_celery.items.files.rows import Field, RowSpec, reason
from batch_celery.items.mappings import dict_maker
from batch_celery.items.numbers import DecimalMark
from batch_celery.items.values import AmbiguousValue, Formats, column_parser, parser

Sample: TypeAlias = Mapping[int, Sequence[str]]
"""The cells of the first records of a file, by line."""


class BadValue(ValueError):
    """One value of a record is bad. Its other values stand in their places."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column
        self.fields: Mapping[str, object] = {}
        """The values that the record's item would have had, with None for the bad ones. Empty if that is not known."""


class Columns:
    """The columns of one file, matched to the fields of the row type. With no row type, items are dicts of text."""

    def __init__(self, names: Sequence[str], row_spec: RowSpec | None) -> None:
        self._names = names
        self._build = row_spec.build if row_spec else None
        self._keeps_values = row_spec is None or row_spec.build is None or row_spec.keeps_values
        self.fields = row_spec.match(names) if row_spec else {}
        self._used = list(self.fields) if row_spec else [index for index, name in enumerate(names) if name]
        keys = tuple(self.fields[index].name if row_spec else names[index] for index in self._used)
        self._make = dict_maker(keys)
        self._class = row_spec.positional_class(keys) if row_spec else None
        self._parsers: dict[int, ColumnParser] = {}
        self._row_spec = row_spec
        self.guesses: dict[str, str] = {}
        """What `choose_parsers` inferred from the sample, in the form of `Layout.guesses`."""
        self.has_nulls = False
        """Whether the file has a marker for NULL, which makes empty text a value."""
        self.spelling = Spelling()
        """What an export of skips says about its original. That counts for more than the sample."""

    def check(self, where: str, ignore_extra: bool | None) -> None:
        """Fail if a field has no column, or if a column's values would be dropped against the user's intent."""
        if self._row_spec is None:
            return
        absent = [field for field in self._row_spec.fields if field not in self.fields.values()]
        extra = [name for index, name in enumerate(self._names) if name and index not in self.fields]
        if (missing := [field.name for field in absent if field.required]) or not self.fields:
            raise InputError(
                f"{where}: the columns are {_some(self._names)}, without "
                f"{_some(missing or [field.name for field in absent])}. Mend the names, or replace them by setting "
                "columns, with header_line at the line of the header. If the file has no header, set columns alone."
            )
        # If a field has no column, an unknown column may be that field, misspelt.
        if extra and (ignore_extra is False or (ignore_extra is None and absent)):
            raise InputError(
                f"{where}: there is no place for {_some(extra)} among "
                f"{_some([field.name for field in self._row_spec.fields])}. Mend the names, or set ignore_extra=True "
                "to leave those values out."
            )

    def choose_parsers(self, path: str, formats: Formats, sample: Sample, mark_if_unseen: str | None) -> None:
        """The sample is the head of the file, so that every partition chooses the same parsers."""

        def cells(*columns: int) -> list[Cell]:
            return [Cell(line, row[index]) for line, row in sample.items() for index in columns]

        numeric = [index for index, field in self.fields.items() if field.kind in (int, float, Decimal)]
        try:
            if self.spelling.is_unclear:
                formats = replace(formats, usual_mark=DecimalMark(None))
            elif (mark := self.spelling.decimal) and not self.spelling.is_assumed:
                formats = replace(formats, usual_mark=DecimalMark(mark, is_shown=True, example="the original file"))
            else:
                formats = formats.with_inferred_decimal(cells(*numeric), mark or mark_if_unseen)
            if numeric and formats.decimal is None and formats.usual_mark.sign:
                self.guesses["decimal"] = formats.usual_mark.sign
                if formats.usual_mark.is_shown:
                    self.guesses["decimal shown"] = formats.usual_mark.sign
            elif numeric and formats.decimal is None:
                self.guesses[UNCLEAR_DECIMAL] = ""
            for index, field in self.fields.items():
                own = formats
                if field.kind in (date, datetime) and formats.date_format is None:
                    shown_dates = self.spelling.dates_of(index) + formats.with_inferred_dates(cells(index)).shown_dates
                    own = replace(formats, shown_dates=shown_dates)
                self.guesses |= {f"date_format {index} {shown}": shown for shown in own.shown_dates}
                own = replace(own, has_thousandths=field.has_thousandths)
                self._parsers[index] = ColumnParser(field, own, self.has_nulls)
        except AmbiguousValue as conflict:
            raise InputError(f"{path}, {conflict}.") from None

    def items(self, columns: Sequence[Sequence[str]], faults: Faults) -> Sequence[object]:
        values = [self._values(index, columns[index], faults) for index in self._used]
        if self._class is not None and not faults:
            with suppress(Exception):  # `build_all` finds the record at fault.
                if len(built := list(map(self._class, *values))) == len(values[0]):  # StopIteration would end the map.
                    return built
        items = self._make(values)
        for index, fault in faults.items() if self._keeps_values else ():
            if isinstance(fault, BadValue):
                fault.fields = items[index]
        return items if self._build is None else build_all(self._build, items, faults)

    def _values(self, index: int, texts: Sequence[str], faults: Faults) -> Sequence[object]:
        if self._parsers:
            return self._parsers[index](texts, self._names[index], faults)
        return [None if text == NULL else text for text in texts] if self.has_nulls else texts


def build_all(build: Callable[[dict[str, object]], object], rows: list[Any], faults: Faults) -> list[object]:
    """Replace each dict that is not at fault with the user's own type."""
    for index, values in enumerate(rows):
        if index not in faults:
            try:
                rows[index] = build(values)
            except Exception as error:
                faults[index] = as_fault(error)
    return rows


def as_fault(error: Exception, column: str | None = None) -> Exception:
    """Add the column to an error. Only a ValueError means a bad record. Any other is a bug, and stops the step."""
    message = reason(error) if column is None else f"column {column!r}: {reason(error)}"
    if isinstance(error, ValueError):
        if isinstance(error, AmbiguousValue):
            return AmbiguousValue(message)
        return ValueError(message) if column is None else BadValue(message, column)
    fault = RuntimeError(message)
    fault.__cause__ = error
    return fault


class ColumnParser:
    """Converts one column: all at once if it is clean, else value by value."""

    def __init__(self, field: Field, formats: Formats, has_nulls: bool) -> None:
        self._field = field
        self._has_nulls = has_nulls
        self._one = parser(field.kind or str, formats)
        self._all = column_parser(field.kind or str, formats)

    def __call__(self, texts: Sequence[str], name: str, faults: Faults) -> Sequence[object]:
        field = self._field
        # Empty text stays "" for a str field with no default that cannot be None. If the file has a NULL marker, it
        # stays "" for every str field.
        takes_empty = field.kind is str and (self._has_nulls or not (field.nullable or field.default))
        if self._has_nulls and not takes_empty:
            texts = ["" if text == NULL else text for text in texts]
        if field.kind is not None and not (self._has_nulls and NULL in texts):
            with suppress(Exception):  # The loop below finds the values at fault.
                if takes_empty or all(texts):
                    return self._convert(texts)
                take = iter(self._convert(list(filter(None, texts)))).__next__
                return [take() if text else field.empty() for text in texts]
        values: list[object] = [None] * len(texts)
        for index, text in enumerate(texts):
            try:
                if text == NULL or not (takes_empty or (text if field.kind is str else text.strip())):
                    values[index] = field.empty()
                else:
                    values[index] = field.convert(self._one(text)) if field.convert else self._one(text)
            except Exception as error:
                faults.setdefault(index, as_fault(error, name))
        return values

    def _convert(self, texts: Sequence[str]) -> Sequence[object]:
        values = self._all(texts)
        return list(map(self._field.convert, values)) if self._field.convert else values


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    return shown if len(names) <= 20 else f"{shown} and {len(names) - 20} more"
