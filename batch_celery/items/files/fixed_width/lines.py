"""Parses the lines of one kind of fixed-width record."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from batch_celery.items.evidence import nearly_all
from batch_celery.items.files.end_mark import Spelling
from batch_celery.items.files.fixed_width.records import RecordLayout, Unit, has_narrow_spaces
from batch_celery.items.files.layouts import Faults, TableLayout
from batch_celery.items.files.text_columns import BadValue, Columns
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.values import AmbiguousValue, Formats

_SIGNED_DIGITS = re.compile(r"([-+]?) *([0-9]+)|([0-9]+)([-+])")


class LineOptions(NamedTuple):
    unit: Unit
    ragged: bool
    formats: Formats
    spelling: Spelling


class FixedLayout(TableLayout):
    """`sample` has the first lines of this kind, by their numbers. `bom` and `header` precede the file's records."""

    def __init__(
        self,
        record: RecordLayout,
        options: LineOptions,
        file: TextFile,
        bom: int,
        header: list[str],
        sample: dict[int, str],
    ) -> None:
        text = "".join(header)
        super().__init__(file, bom + len(text.encode()), len(header) + 1, text.rstrip("\r\n") or None)
        self._encoding, self._ragged = file.encoding, options.ragged
        self._in_bytes = options.unit == "bytes"
        self._unit_is_unknown = options.unit is None and has_narrow_spaces(file.encoding)
        self._slices, self._length = list(record.slices.values()), record.length
        self._columns = columns = Columns(names := list(record.slices), record.row_spec)
        self.spelling = columns.spelling = options.spelling
        columns.choose_parsers(file.path, options.formats, {n: self.split(line) for n, line in sample.items()}, ".")
        self.guesses = columns.guesses
        self._mark = options.formats.decimal or self.guesses.get("decimal", ".")
        self._implied = [(names.index(name), name, places) for name, places in record.implied_decimals.items()]
        # Typed columns must be complete, because a truncated number would still parse.
        typed = [index for index, field in columns.fields.items() if field.kind is not str] + [
            each[0] for each in self._implied
        ]
        self._whole = [(names[index], self._slices[index]) for index in typed]
        self._padded_to = self._find_padding(
            [line for line in sample.values() if line.isascii() or not self._unit_is_unknown]
        )

    def split(self, line: str) -> list[str]:
        return self._split_bytes(line, "replace") if self._in_bytes else [line[place] for place in self._slices]

    def rows(self, data: bytes) -> list[list[str]]:
        return list(map(self.split, _lines(data)))

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        lines = _lines(data)
        by_character = data.isascii() or not self._in_bytes
        is_even = set(map(len, lines)) == {self._length} and (data.isascii() or self._padded_to in (0, self._length))
        if not (by_character and is_even):
            for index, line in enumerate(lines):
                if fault := self._ambiguous_unit(line) or self._misfit(line):
                    faults[index] = fault
        if by_character or not lines:
            texts = [list(map(str.strip, map(itemgetter(place), lines))) for place in self._slices]
        else:
            texts = [list(map(str.strip, column)) for column in zip(*map(self.split, lines), strict=True)]
        for position, name, places in self._implied:
            texts[position] = self._with_marks(texts[position], name, places, faults)
        return self._columns.items(texts, faults)

    def _with_marks(self, texts: list[str], name: str, places: int, faults: Faults) -> list[str]:
        """Put the decimal mark into numbers that only imply it."""
        marked = [""] * len(texts)
        for index, text in enumerate(texts):
            if found := _SIGNED_DIGITS.fullmatch(text):
                whole, fraction = divmod(int(found[2] or found[3]), 10**places)
                sign = "-" if "-" in text else ""
                marked[index] = f"{sign}{whole}{self._mark}{fraction:0{places}}" if places else f"{sign}{whole}"
            elif text:
                problem = f"column {name!r}: {text!r} is not just digits and a sign, as implied_decimals requires"
                faults.setdefault(index, BadValue(problem, name))
        return marked

    def _find_padding(self, sample: list[str]) -> int:
        """The length to which the file pads its lines, or 0 if it does not seem to."""
        for length, count in Counter(sorted(map(self._size, sample), reverse=True)).most_common(1):
            has_spaces = any(line.endswith(" ") and self._size(line) == length for line in sample)
            if count * 2 >= len(sample) if has_spaces else length >= self._length and nearly_all(count, len(sample)):
                return length
        return 0

    def _size(self, line: str) -> int:
        return len(line.encode(self._encoding) if self._in_bytes else line)

    def _split_bytes(self, line: str, errors: str = "strict") -> list[str]:
        data = line.encode(self._encoding)
        return [data[place].decode(self._encoding, errors) for place in self._slices]

    def _ambiguous_unit(self, line: str) -> ValueError | None:
        """The error for a line whose values differ depending on whether the widths count bytes or characters."""
        full = self._padded_to or self._length
        if not self._unit_is_unknown or line.isascii() or len(line) == full:
            return None
        data = line.encode(self._encoding)
        if data[self._length :].strip():
            return None
        try:
            if list(map(str.strip, self._split_bytes(line))) == list(map(str.strip, self.split(line))):
                return None
        except UnicodeDecodeError:
            if len(data) != full:
                return None
        return AmbiguousValue(
            f"the line has {len(line)} characters in {len(data)} bytes, and its values depend on which the widths "
            "count. Set unit='bytes' or unit='characters'"
        )

    def _misfit(self, line: str) -> ValueError | None:
        units = line.encode(self._encoding) if self._in_bytes else line
        size = len(units)
        if units[self._length :].strip():
            return ValueError(
                f"the text goes on past position {self._length}, so its values may be shifted. "
                "If the file has more columns, add them to columns"
            )
        if self._in_bytes:
            try:
                self._split_bytes(line)
            except UnicodeDecodeError:
                return ValueError("a column ends inside a character, so the values may be shifted. Mend the line")
        # A line whose length in bytes is the padded length is complete. `_ambiguous_unit` has already checked that both
        # units give the same values.
        if self._ragged or (self._unit_is_unknown and len(line.encode(self._encoding)) == self._padded_to > size):
            return None
        # In a file with padded lines, a short line is damaged. Do not suggest `ragged`, which would hide that.
        advice = "Mend it" if self._padded_to else "If lines have only lost their trailing spaces, set ragged=True"
        for name, place in self._whole:
            if place.start < size < place.stop and units[place].strip():
                value = self.split(line)[self._slices.index(place)].strip()
                return ValueError(
                    f"column {name!r}: the line ends at position {size}, so {value!r} may be cut short. {advice}"
                )
        if size < min(self._padded_to, self._length):
            return ValueError(
                f"the line ends at position {size} and the others at {self._padded_to}, so its values may be shifted "
                "or cut short. Mend it or, if it has only lost its trailing spaces, set ragged=True"
            )
        return None


def _lines(data: bytes) -> list[str]:
    return list(map(bytes.decode, filter(bytes.strip, data.splitlines())))
