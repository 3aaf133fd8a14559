"""Tells a title from records, so that no error suggests a `header_line` that would drop records."""

import re
from collections import Counter
from collections.abc import Sequence

from batch_celery.items.evidence import nearly_all
from batch_celery.items.files.csv.fields import Record
from batch_celery.items.files.layouts import NULL

# A number, an amount, a date or a code: digits, with at most a few other characters before them.
_VALUE = re.compile(r"\s*(\W{0,3}\d.*|[A-Za-z]{3,9}\.? \d\d?,? \d{4})", re.DOTALL)
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")
_NO_VALUE = re.compile(r"[-?.]+|#?n[/.]?a\.?|nan|null|none|nil|unknown|missing|pending|tb[acd]|\\N", re.IGNORECASE)
_UNIT = re.compile(r"\(.+\)|\[.+\]|[%$€£¥]|EUR|USD|GBP|CHF|JPY|kg")


def filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)


def is_below_title(records: Sequence[Record], index: int, *, has_names: bool = False) -> bool:
    """Whether the record at `index` could be the header, with only a title above it.

    `has_names` says that it is known to hold the names of the row type.
    """
    above, header, below = records[:index], records[index], records[index + 1 :]
    start, *others = header.cells
    if not has_names:
        if _VALUE.fullmatch(start) or any(_VALUE.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in others):
            return False
        if any(filled(record) >= filled(header) for record in above):
            return False
    # A header differs from the records by having words in columns where they have values.
    patterns = {values for record in below if (values := _values(record)) - _values(header)}
    for record in above:
        is_narrower = len(record.cells) < len(header.cells)
        if filled(record) * 2 < filled(header) + is_narrower:
            continue
        if not (patterns or (has_names and is_narrower)) or (not is_narrower and _values(record) in patterns):
            return False
    return True


def has_names_below(records: Sequence[Record]) -> bool:
    """Whether the second record has words in all the columns where the later ones have values, as a header does."""
    if len(records) < 3 or filled(records[0]) < filled(records[1]):
        return False
    first, second, *below = records
    found = Counter(index for record in below for index in _values(record))
    columns = [index for index, count in found.items() if index < len(second.cells) and nearly_all(count, len(below))]
    cells = [second.cells[index].strip() for index in columns]
    words = [cell for cell in cells if cell]
    if _values(second) or not words or any(_NO_VALUE.fullmatch(cell) or cell == NULL for cell in words):
        return False
    # A single word in a column of numbers is more often a bad value than a name, so it needs other evidence.
    is_title = any(not _YEAR.fullmatch(first.cells[index]) for index in _values(first)) or first.cells[0].endswith(":")
    return is_title or any(map(_UNIT.fullmatch, words)) or (len(words) > 1 and len(below) > 1)


def _values(record: Record) -> frozenset[int]:
    return frozenset(index for index, cell in enumerate(record.cells) if _VALUE.fullmatch(cell))
