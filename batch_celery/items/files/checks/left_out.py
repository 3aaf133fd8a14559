"""Checks that the options leave out no record, as they would in a file that lacks its usual footer or title."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice, pairwise

from batch_celery.errors import InputError
from batch_celery.items.files.checks.totals import DATE, ROW_COUNT, SAMPLE_ROWS, CandidateRow, ColumnSums, rows_between
from batch_celery.items.files.end_mark import read_end_mark
from batch_celery.items.files.layouts import Block, Layout, TableLayout

_END = re.compile(r"\W*(?:end\W*$|eof\b|end of \w|trailer\b)", re.IGNORECASE)
_HEADER_CODE = re.compile(r"H|HDR?")
_TRAILER_CODE = re.compile(r"T|TRL?|TLR|FTR|Z+|9+")


def is_end_mark(record: Block) -> bool:
    """Whether it is the last line of exported skips, which is left out whatever the reader's `footer` is."""
    return read_end_mark(record.data.decode()) is not None


def check_footer(path: str, layout: Layout, last: Sequence[Block], footer: int) -> None:
    """Fail if the last `footer` of these records, which end the file, include one that is like those above."""
    if not isinstance(layout, TableLayout):
        return
    end = last[-footer].offset
    ending = [[cell.strip() for cell in cells] for record in last for cells in layout.rows(record.data)]
    sample = [*islice(rows_between(layout, layout.start, last[0].offset), SAMPLE_ROWS), *ending[:-footer]]
    for record, cells in zip(last[-footer:], ending[-footer:], strict=True):
        row = CandidateRow(cells, sample)
        if not (
            _looks_different(cells, row, sample)
            or _adds_up(row, sample, ColumnSums(rows_between(layout, layout.start, end), row))
        ):
            raise InputError(
                f"{path} ends with a record, which footer={footer} would leave out: line {record.line}, "
                f"{layout.as_shown(record.data).strip()[:60]!r}. Check that the file is complete. If it only lacks "
                "its footer, add a line 'End' for each missing row, so that all files end alike, or read it without "
                "footer. If that line is the footer, set drop_records=True."
            )


def check_header(path: str, layout: Layout) -> None:
    """Fail if the line that the options call the header has a value wherever the records have one."""
    if not isinstance(layout, TableLayout) or not layout.header:
        return
    sample = list(islice(rows_between(layout, layout.start, None), SAMPLE_ROWS))
    for found in layout.rows(layout.header.encode())[-1:] if sample else ():
        row = CandidateRow(cells := [cell.strip() for cell in found], sample)
        dates = {index for index, cell in enumerate(cells) if DATE.fullmatch(cell)}
        has_values = (row.numeric or row.dated) and row.amounts.keys() == row.numeric and dates >= row.dated
        has_code = _has_own_code(cells, sample) or _HEADER_CODE.fullmatch(cells[0])
        is_like = has_values and len(cells) == row.width and not (row.has_gaps or has_code)
        if is_like and (row.dated or not _could_be_column_names([values[0] for values in row.amounts.values()])):
            raise InputError(
                f"{path}, line {layout.line - 1}: this is a record, which would be left out as the header. Make the "
                "files begin alike, or correct header_line or header_lines. If it is the header, set drop_records=True."
            )


def _looks_different(cells: list[str], row: CandidateRow, sample: list[list[str]]) -> bool:
    if _END.match(" ".join(cells)) or _END.match("".join(cells)) or ROW_COUNT.fullmatch(cells[0]):
        return True
    if not sample:
        return row.is_note or row.is_set_apart or not all(cells) or _has_only_zeros(row)
    # A record that was cut off still begins like one.
    if row.is_short and not row.has_label and (0 in row.numeric & row.amounts.keys() or row.has_date):
        return False
    has_code = _has_own_code(cells, sample) and (row.has_gaps or bool(_TRAILER_CODE.fullmatch(cells[0])))
    has_stray_date = any(DATE.fullmatch(cells[index]) for index in row.numeric if index < len(cells))
    return row.is_note or row.is_set_apart or has_code or has_stray_date


def _adds_up(row: CandidateRow, sample: list[list[str]], above: ColumnSums) -> bool:
    """Whether the row holds a sum or the number of the rows above it."""
    if row.evidence_of_totals(above):
        return True
    for index, values in row.amounts.items():
        for mark, value in enumerate(values):
            total = above.sums[index, mark]
            # Ignore the sum 3: in rows that are numbered 1, 2, 3, the third is the sum of the first two.
            if total.terms > 1 and total.total not in (0, 3) and total.equals(value):
                return True
        # A row count may include the header and its own row. In a column of numbers it could also be the next id, so it
        # counts only if it is out of place.
        is_out_of_place = index not in row.numeric or row.is_short or (index > 0 and row.has_gaps)
        is_count = bool(sample) and 0 <= values[0] - above.count <= 2
        if is_count and (is_out_of_place or (index > 0 and _has_own_code([row.text], sample))):
            return True
    return False


def _has_only_zeros(row: CandidateRow) -> bool:
    return bool(row.amounts) and not any(values[0] for values in row.amounts.values())


def _has_own_code(cells: list[str], sample: list[list[str]]) -> bool:
    """Whether all records begin with one code for their type, and this row with another."""
    codes = {each[0] for each in sample}
    return len(sample) > 1 and len(codes) == 1 and cells[0] not in codes


def _could_be_column_names(figures: list[Decimal]) -> bool:
    """Whether these numbers could be column names: years, or consecutive numbers such as those of weeks."""
    are_years = all(1900 <= each <= 2100 and each == int(each) for each in figures)
    return are_years or (len(figures) > 2 and all(two - one == 1 for one, two in pairwise(figures)))
