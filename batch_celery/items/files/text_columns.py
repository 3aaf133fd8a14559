"""Makes items from rows of text, a whole column at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias

from batch_celery.errors import InputError
from batch_celery.items.evidence import Cell
from batch_celery.items.files.layouts import NULL, Faults
from batch_celery.items.files.rows import Field, Shape, reason
from batch_celery.items.values import AmbiguousValue, Formats, column_parser, parser

Sample: TypeAlias = Mapping[int, Sequence[str]]
"""The cells of the first records of a file, by line."""


class Columns:
    """The columns of one file, bound to the fields of the row type. Without one, items are dicts of text."""

    def __init__(self, names: Sequence[str], shape: Shape | None) -> None:
        self._names = names
        self._build = shape.build if shape else None
        self.fields = shape.match(names) if shape else {}
        self._used = list(self.fields) if shape else [index for index, name in enumerate(names) if name]
        self._make = _dict_maker(tuple(self.fields[index].name if shape else names[index] for index in self._used))
        self._parsers: dict[int, _Parser] = {}
        self._shape = shape
        self.guesses: dict[str, str] = {}
        """What `use` took from the sample, as `Layout.guesses` holds it."""
        self.has_nulls = False
        """Whether the file has a marker for NULL, which makes empty text a value."""

    def check(self, where: str, ignore_extra: bool | None) -> None:
        """Fail if a field has no column, or if a column's values would be dropped against the user's intent."""
        if self._shape is None:
            return
        absent = [field for field in self._shape.fields if field not in self.fields.values()]
        extra = [name for index, name in enumerate(self._names) if name and index not in self.fields]
        if (missing := [field.name for field in absent if field.required]) or not self.fields:
            raise InputError(
                f"{where}: the columns are {_some(self._names)}, without "
                f"{_some(missing or [field.name for field in absent])}. Mend the names, or replace them by setting "
                "columns, with header_line at the line of the header. If the file has no header, set columns alone."
            )
        # Beside an absent field, an unknown column may well be that field misspelt.
        if extra and (ignore_extra is False or (ignore_extra is None and absent)):
            raise InputError(
                f"{where}: there is no place for {_some(extra)} among "
                f"{_some([field.name for field in self._shape.fields])}. Mend the names, or set ignore_extra=True to "
                "leave those values out."
            )

    def use(self, path: str, formats: Formats, sample: Sample, mark_if_unseen: str | None) -> None:
        """Choose the parsers. The sample is the head of the file, so that every partition chooses alike."""

        def cells(*columns: int) -> list[Cell]:
            return [Cell(line, row[index]) for line, row in sample.items() for index in columns]

        numeric = [index for index, field in self.fields.items() if field.kind in (int, float, Decimal)]
        try:
            formats = formats.seeing_numbers(cells(*numeric), mark_if_unseen)
            if numeric and formats.decimal is None and formats.usual_mark.sign:
                self.guesses["decimal"] = formats.usual_mark.sign
            for index, field in self.fields.items():
                own = formats.seeing_dates(cells(index)) if field.kind in (date, datetime) else formats
                self.guesses |= {f"date_format {index} {shown}": shown for shown in own.shown_dates}
                own = replace(own, has_thousandths=field.has_thousandths)
                self._parsers[index] = _Parser(field, own, self.has_nulls)
        except AmbiguousValue as conflict:
            raise InputError(f"{path}, {conflict}.") from None

    def items(self, columns: Sequence[Sequence[str]], faults: Faults) -> list[Any]:
        values = [self._values(index, columns[index], faults) for index in self._used]
        items = list(map(self._make, *values))
        return items if self._build is None else build_all(self._build, items, faults)

    def _values(self, index: int, texts: Sequence[str], faults: Faults) -> Sequence[Any]:
        if self._parsers:
            return self._parsers[index](texts, self._names[index], faults)
        return [None if text == NULL else text for text in texts] if self.has_nulls else texts


def build_all(build: Callable[[dict[str, Any]], Any], rows: list[Any], faults: Faults) -> list[Any]:
    """Replace each dict that is not at fault with the user's own type."""
    for index, values in enumerate(rows):
        if index not in faults:
            try:
                rows[index] = build(values)
            except Exception as error:
                faults[index] = as_fault(error)
    return rows


def as_fault(error: Exception, column: str | None = None) -> Exception:
    """Word an error. Only a ValueError is the record's fault; any other is a bug, and stops the step."""
    message = reason(error) if column is None else f"column {column!r}: {reason(error)}"
    if isinstance(error, ValueError):
        return AmbiguousValue(message) if isinstance(error, AmbiguousValue) else ValueError(message)
    fault = RuntimeError(message)
    fault.__cause__ = error
    return fault


class _Parser:
    """Converts one column: all at once if it is clean, else value by value."""

    def __init__(self, field: Field, formats: Formats, has_nulls: bool) -> None:
        self._field = field
        self._has_nulls = has_nulls
        self._one = parser(field.kind or str, formats)
        self._all = column_parser(field.kind or str, formats)

    def __call__(self, texts: Sequence[str], name: str, faults: Faults) -> Sequence[Any]:
        field = self._field
        # A plain str takes empty text as it is, and so does any str where NULL has a marker of its own.
        takes_empty = field.kind is str and (self._has_nulls or not (field.nullable or field.default))
        if self._has_nulls and not takes_empty:
            texts = ["" if text == NULL else text for text in texts]
        if field.kind is not None and not (self._has_nulls and NULL in texts):
            with suppress(Exception):  # The loop below finds the values at fault.
                if takes_empty or all(texts):
                    return self._convert(texts)
                take = iter(self._convert(list(filter(None, texts)))).__next__
                return [take() if text else field.empty() for text in texts]
        values: list[Any] = [None] * len(texts)
        for index, text in enumerate(texts):
            if index not in faults:
                try:
                    if text == NULL or not (takes_empty or (text if field.kind is str else text.strip())):
                        values[index] = field.empty()
                    else:
                        values[index] = field.convert(self._one(text)) if field.convert else self._one(text)
                except Exception as error:
                    faults[index] = as_fault(error, name)
        return values

    def _convert(self, texts: Sequence[str]) -> Sequence[Any]:
        values = self._all(texts)
        return list(map(self._field.convert, values)) if self._field.convert else values


@lru_cache(64)
def _dict_maker(keys: tuple[str, ...]) -> Callable[..., dict[str, Any]]:
    """A function from values to a dict, three times as fast as `dict(zip(...))`. No name is part of its source."""
    numbers = range(len(keys))
    source = f"lambda {', '.join(f'v{n}' for n in numbers)}: {{{', '.join(f'k{n}: v{n}' for n in numbers)}}}"
    maker: Callable[..., dict[str, Any]] = eval(source, {f"k{n}": keys[n] for n in numbers})
    return maker


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    return shown if len(names) <= 20 else f"{shown} and {len(names) - 20} more"
