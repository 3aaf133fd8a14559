"""Where the columns of a fixed-width record stand, and how kinds of record are told apart."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from batch_celery.errors import DefinitionError
from batch_celery.items.files.rows import RowSpec, RowType

Places: TypeAlias = Mapping[str, int | tuple[int, int]]
"""Each column's width, or its first and last position, counting from 1."""
Unit: TypeAlias = Literal["characters", "bytes"] | None
ValueFormat: TypeAlias = str | Callable[[Any], str]

TYPE_FIELD = "record_type"
"""The field that holds a record's code, where its layout has no column for it."""


class RecordLayout:
    """One kind of record. Readers and writers can share it.

    `row` is its row type. `implied_decimals` gives the decimal places of each number that has no decimal mark in the
    file. `formats` is for writing: a format specification, such as "%Y%m%d" or ">12.2f", or a function.
    """

    def __init__(
        self,
        columns: Places,
        row: RowType | None = None,
        *,
        implied_decimals: Mapping[str, int] | None = None,
        formats: Mapping[str, ValueFormat] | None = None,
    ) -> None:
        if not isinstance(columns, Mapping) or not columns:
            raise DefinitionError(
                f"A fixed-width record needs at least one column, as in {{'id': 8, 'name': (9, 20)}}, not {columns!r}."
            )
        self.slices: dict[str, slice] = {}
        last = 0
        for name, place in columns.items():
            first, last = (last + 1, last + place) if isinstance(place, int) else place
            if not name or not 1 <= first <= last:
                raise DefinitionError(f"Column {name!r} needs a name, and a width or positions from 1, not {place!r}.")
            self.slices[name] = slice(first - 1, last)
        self.length: int = max(place.stop for place in self.slices.values())
        self.columns, self.row = columns, row
        self.row_spec = None if row is None else RowSpec(row)
        self.implied_decimals = dict(implied_decimals or {})
        self.formats = dict(formats or {})
        for option, names in (("implied_decimals", self.implied_decimals), ("formats", self.formats)):
            if unknown := [name for name in names if name not in columns]:
                raise DefinitionError(f"{option} names {unknown[0]!r}, but the columns are {', '.join(columns)}.")
        for name, count in self.implied_decimals.items():
            if type(count) is not int or count < 0:
                raise DefinitionError(f"The implied_decimals of {name!r} must be a number from 0 up, not {count!r}.")
        if self.row_spec is not None:
            found = self.row_spec.match(list(columns)).values()
            if missing := [field.name for field in self.row_spec.fields if field not in found and field.required]:
                raise DefinitionError(f"columns gives no place for {', '.join(map(repr, missing))}, which row needs.")

    def with_row(self, row: RowType, code: str) -> RecordLayout:
        try:
            record = RecordLayout(self.columns, row, implied_decimals=self.implied_decimals, formats=self.formats)
        except DefinitionError as error:
            if not code:
                raise
            raise DefinitionError(
                f"Layout {code!r}: {error} Is it a header or a trailer? Name it in control=Control(header=, trailer=). "
                "Otherwise give it a row of its own with RecordLayout, or None to leave its records out."
            ) from None
        record.length = self.length
        return record

    def giving_dicts(self) -> RecordLayout:
        record = copy.copy(self)
        record.row_spec = self.row_spec and self.row_spec.giving_dicts()
        return record


Layouts: TypeAlias = Mapping[str, RecordLayout | Places | None]


class RecordTypes:
    """The layouts of a file by their codes, which start at position `code_at`. A plain file has only the code ""."""

    def __init__(
        self, owner: str, columns: Places | RecordLayout | None, layouts: Layouts | None, code_at: int
    ) -> None:
        if (columns is None) == (layouts is None):
            raise DefinitionError(f"{owner} needs either columns=, or layouts= for several kinds of record.")
        if layouts is not None and not (layouts and all(isinstance(code, str) and code.strip() for code in layouts)):
            raise DefinitionError(f"The keys of layouts must be record codes such as 'H', not {list(layouts)}.")
        if type(code_at) is not int or code_at < 1:
            raise DefinitionError(f"code_at is a position, counting from 1, so it cannot be {code_at!r}.")
        given = {"": columns} if layouts is None else layouts
        self.start = code_at - 1
        self.codes = list(given)
        self.layouts = {
            code: each if isinstance(each, RecordLayout) else RecordLayout(each)
            for code, each in given.items()
            if each is not None
        }
        """Without the codes that were given None, whose records are left out."""
        if not self.layouts:
            raise DefinitionError(f"{owner}'s layouts are all None. Give the columns of at least one.")
        for code in self.codes:
            if longer := [other for other in self.codes if other != code and other.startswith(code)]:
                raise DefinitionError(f"A record {longer[0]!r} also starts like {code!r}. Give the codes one length.")
        for code, record in self.layouts.items():
            self.layouts[code] = record = copy.copy(record)
            record.length = max(record.length, self.start + len(code))
        self.code_columns = {code: self._code_column(code) for code in self.layouts if code}
        """The column that holds each layout's code, if it has one."""

    def place_of(self, code: str) -> slice:
        return slice(self.start, self.start + len(code))

    def _code_column(self, code: str) -> str | None:
        own, found = self.place_of(code), None
        for name, place in self.layouts[code].slices.items():
            if place == own:
                found = name
            elif place.start < own.stop and own.start < place.stop:
                raise DefinitionError(
                    f"Column {name!r} of layout {code!r} takes positions {place.start + 1} to {place.stop}, and the "
                    f"code stands at {own.start + 1}. Positions count from the start of the record, so give the code "
                    f"a column of its own: {{{TYPE_FIELD!r}: {len(code)}, ...}}."
                )
        return found


def check_unit(unit: Unit, encoding: str) -> None:
    if unit not in (None, "characters", "bytes"):
        raise DefinitionError(f"unit must be 'characters' or 'bytes', not {unit!r}.")
    if unit == "bytes" and not has_narrow_spaces(encoding):
        raise DefinitionError(f"unit='bytes' does not work with {encoding}. Give the widths in characters.")


def has_narrow_spaces(encoding: str) -> bool:
    """Whether a space is one byte, as it is not in UTF-16."""
    return len("  ".encode(encoding)) - len(" ".encode(encoding)) == 1
