"""Detects a totals row. Loading it as data would count amounts twice.

The main test is whether the row holds the sums of the rows above. Other signs, such as a label, lower how unlikely a
chance match must be.
"""

from __future__ import annotations

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice

from batch_celery.errors import InputError
from batch_celery.items.files.checks.sums import Sum, amount
from batch_celery.items.files.layouts import Block, Layout, TableLayout, read_blocks
from batch_celery.items.files.text_files import HEAD_SIZE

MOST_ROWS = 5
"""How far from the end to look, past notes such as the date of the export."""

_WORDS = (
    r"(?:\b(?:(?:sub)?total(?:s|e|es|i|t)?|tota(?:al|ux)|sum(?:me|ma)?|som(?:me|a)|suma|(?:gesamt|zwischen|end)summe"
    r"|(?:ins)?gesamt|razem|celkem|yhteensä|toplam|összesen|итого|всего)\b|合计|合計|总计|総計|總計|합계)"
)
_MENTION = re.compile(_WORDS, re.IGNORECASE)
LABEL = re.compile(rf"{_WORDS}(?:\W*$|\s*:| (?:for|of|général|general)\b)", re.IGNORECASE)
_COUNT_LABEL = re.compile(
    r"\W*(?:trailer|(?:(?:number|no\.?) of )?(?:record|row|line)s?(?:[ _]?count)?|count)\W*", re.I
)
ROW_COUNT = re.compile(r"\(\d+ rows?(?: affected)?\)|\d+ rows? (?:selected\.?|in set\b.*)")
DATE = re.compile(r"\d+[-/.:]\w+[-/.:]\d+.*|\d\d? \w{3,9} \d{4}|\w{3,9} \d\d?, \d{4}|\d{4}-\d\d")
SAMPLE_ROWS = 200
CONVINCING_ODDS = 20


def check_for_totals(path: str, layout: Layout, last: Sequence[Block]) -> None:
    """Fail if the file's `last` records end with a totals row, or with one and notes below it."""
    if not isinstance(layout, TableLayout) or not last:
        return
    ending = [[cell.strip() for cell in cells] for record in last for cells in layout.rows(record.data)]
    head = list(islice(rows_between(layout, layout.start, last[0].offset), SAMPLE_ROWS))
    # Database clients end their output with a line such as "(3 rows)". With several columns, that line is already a bad
    # record. With one, it must be caught here.
    if all(len(cells) == 1 for cells in head + ending):
        counts = [bool(ROW_COUNT.fullmatch(cells[0])) for cells in head + ending]
        if counts[-1] and not any(counts[:-1]):
            raise InputError(
                f"{path}, line {last[-1].line}: the row {ending[-1][0]!r} looks like a count of the rows. If every "
                "file that the step reads ends so, set footer=1 to leave it out. Set footer=0 to read it as data."
            )
    suspects = []
    for index in reversed(range(len(last))):
        row = CandidateRow(ending[index], head + ending[:index])
        # Adding up a large file is slow, so do it only if the row looks unusual.
        if row.amounts and (row.is_set_apart or row.is_outsized or last[index].offset < HEAD_SIZE):
            suspects.append((index, row))
        if not row.is_note:
            break
    for index, row in reversed(suspects):
        above = ColumnSums(rows_between(layout, layout.start, last[index].offset), row)
        if sign := row.evidence_of_totals(above):
            footer = len(last) - index
            what = f"the row {row.text[:40]!r}" if row.text else "the row has only numbers, and"
            subtotals = " Rows further up look like subtotals, which footer does not cover." * above.has_subtotals
            raise InputError(
                f"{path}, line {last[index].line}: {what} {sign}, like a totals row. If every file that the step "
                f"reads ends so, set footer={footer} to leave it out. Set footer=0 to read it as data.{subtotals}"
            )


def rows_between(layout: TableLayout, start: int, end: int | None) -> Iterator[list[str]]:
    for block in read_blocks(layout.file, layout, start, layout.line, end=end, size=1 << 15, limit=sys.maxsize):
        for cells in layout.rows(block.data):
            yield [cell.strip() for cell in cells]


class ColumnSums:
    """The sums of the rows above a possible totals row, by column and decimal mark."""

    def __init__(self, rows: Iterator[list[str]], suspect: CandidateRow) -> None:
        self.count = 0
        self.has_gaps = False
        """Whether some value could not be added."""
        self.has_subtotals = False
        self.sums: dict[tuple[int, int], Sum] = defaultdict(Sum)
        self.details: dict[tuple[int, int], Decimal] = defaultdict(Decimal)
        """The same without the rows that are labelled as totals."""
        self.last_group: dict[tuple[int, int], Decimal] = defaultdict(Decimal)
        columns = suspect.numeric if suspect.is_short else suspect.numeric & suspect.amounts.keys()
        for cells in rows:
            self.count += 1
            if len(cells) != suspect.width:
                self.has_gaps = True
                continue
            is_subtotal = suspect.has_label and any(map(LABEL.search, cells))
            if is_subtotal:
                self.has_subtotals = True
                self.last_group.clear()
            for column in columns:
                values = amount(cells[column])
                self.has_gaps |= bool(cells[column]) and values is None
                for mark, value in enumerate(values or ()):
                    self.sums[column, mark].add(value)
                    if not is_subtotal:
                        self.details[column, mark] += value
                        self.last_group[column, mark] += value

    def add_up_to(self, key: tuple[int, int], value: Decimal) -> bool:
        parts = (self.details[key], self.last_group[key]) if self.has_subtotals and value else ()
        return self.sums[key].equals(value) or value in parts


class CandidateRow:
    """A row that may be a total, a footer or a header, and how it differs from a sample of the records."""

    def __init__(self, cells: list[str], sample: list[list[str]]) -> None:
        widths = list(map(len, sample))
        self.width = max(set(widths), key=widths.count, default=len(cells))
        columns = list(zip(*(row for row in sample if len(row) == self.width), strict=True))
        present = [list(filter(None, column)) for column in columns]
        self.numeric = {index for index, texts in enumerate(present) if _most(list(map(amount, texts)))}
        self.dated = dated = {index for index, texts in enumerate(present) if _most(list(map(DATE.fullmatch, texts)))}
        filled = [index for index, column in enumerate(columns) if all(column)]
        self.amounts = {index: values for index, cell in enumerate(cells) if (values := amount(cell))}
        texts = {index: cell for index, cell in enumerate(cells) if cell and index not in self.amounts}
        gaps = [index for index in filled if not any(cells[index : index + 1])]

        self.text = next(iter(texts.values()), "")
        self.is_short = len(cells) < self.width
        # A label in a fixed-width file may run over several columns.
        self.has_label = any(map(LABEL.search, [*texts.values(), "".join(texts.values())]))
        self._has_count_label = any(map(_COUNT_LABEL.fullmatch, texts.values())) and not any(
            _COUNT_LABEL.fullmatch(cell) for row in sample for cell in row
        )
        self._has_mention = self.has_label or any(map(_MENTION.search, texts.values()))
        self.has_date = any(DATE.fullmatch(texts.get(index, "")) for index in dated)
        # Further to the right, text among numbers is more often a bad value than a label.
        first = next((index for index, cell in enumerate(cells) if cell), None)
        labels = [index for index, text in texts.items() if index == first or LABEL.search(text)]
        self._is_misplaced = any(index in self.numeric | dated for index in labels if not DATE.fullmatch(texts[index]))
        self._is_bare = not texts and bool(gaps) and gaps[0] == filled[0]
        self.has_gaps = bool(gaps)
        self.is_set_apart = any(
            [self.has_label, self._has_count_label, self._is_bare, self._is_misplaced, self.is_short]
        )
        is_lone = sum(map(bool, cells)) == 1 < self.width and bool(cells[0])
        is_unlike = self._is_misplaced or self.is_short or self.has_gaps
        self.is_note = is_lone or (self.has_label and not self.has_date) or (self._has_mention and is_unlike)
        self.is_outsized = not self.has_date and any(
            abs(values[0]) * 2 > 3 * max(abs(each[0]) for each in filter(None, map(amount, present[index])))
            for index, values in self.amounts.items()
            if index in self.numeric
        )

    def evidence_of_totals(self, above: ColumnSums) -> str | None:
        """What shows that this is a totals row, if it is one."""
        matched: dict[int, Sum] = {}
        missed: dict[int, list[tuple[Sum, Decimal]]] = defaultdict(list)
        for index, values in self.amounts.items():
            # The cells of a short row are not under their columns.
            for column in self.numeric if self.is_short else self.numeric & {index}:
                for mark, value in enumerate(values):
                    if above.add_up_to((column, mark), value):
                        matched.setdefault(index, above.sums[column, mark])
                    elif value or above.sums[column, mark].terms:
                        missed[index].append((above.sums[column, mark], value))
        misses = {index: pairs for index, pairs in missed.items() if index not in matched}
        if self._is_more_than_chance(matched, set(misses)):
            return "holds the sums of the rows above"
        if self.has_label and self._is_misplaced:
            return "has a label where the other rows have a value"
        counts = [index for index, values in self.amounts.items() if values[0] == above.count]
        if (self.has_label and set(counts) - self.numeric) or (self._has_count_label and counts and above.count > 1):
            return "holds the number of the rows above"
        # The sums may be a little off, because a row is bad or was deleted. It is still a totals row.
        if (self.has_label or self._is_bare or self._is_misplaced) and not self.has_date:
            times = 1 if self.has_label or above.has_gaps else 2
            if any(each.is_near(value, times) for pairs in misses.values() for each, value in pairs):
                return "holds about the sums of the rows above"
        return None

    def _is_more_than_chance(self, matched: dict[int, Sum], misses: set[int]) -> bool:
        # Ignore the sum 3: in rows that are numbered 1, 2, 3, the third is the sum of the first two.
        significant = [each for each in matched.values() if each.terms != 2 or each.total != 3]
        if self.is_set_apart and (self.has_label or not self.has_date):
            least = 1 if self.has_label else 2
            return any(each.terms >= least for each in (significant if misses else matched.values()))
        # A row with a date or an id of its own is a record, such as the payment that settles the charges above it.
        if self.has_date or 0 in misses or len(misses) > len(significant):
            return False
        odds = math.prod(each.odds() for each in significant)
        return odds * (10 if self.has_gaps or self._has_mention else 1) >= CONVINCING_ODDS


def _most(found: Sequence[object]) -> bool:
    return sum(map(bool, found)) * 2 > len(found)
