"""Detects subtotal rows between the records. Loading them as data would count amounts twice."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice

from batch_celery.errors import InputError
from batch_celery.items.files.checks.sums import Sum, amount
from batch_celery.items.files.checks.totals import CONVINCING_ODDS, LABEL, SAMPLE_ROWS
from batch_celery.items.files.layouts import Block, Layout, TableLayout, read_blocks

_Rows = Iterator[tuple[int, list[str]]]
_Values = dict[tuple[int, int], Decimal]
"""The numbers of a row, by column and decimal mark."""


def check_for_subtotals(path: str, layout: Layout, end: int, last: Sequence[Block], *, has_footer: bool) -> None:
    """Fail if a row before the offset `end` holds the sums of a group of rows. The `last` records end there."""
    if not isinstance(layout, TableLayout):
        return
    # Adding up a whole file is slow. Do it only if the first row or the last rows look like subtotals. Otherwise check
    # just the first rows.
    head = list(islice(_rows(layout, end), SAMPLE_ROWS))
    ending = [[cell.strip() for cell in cells] for record in last for cells in layout.rows(record.data)]
    if any(map(_is_labelled, [*ending, *(cells for _, cells in head[:1])])) or any(map(_is_bare, ending[-1:])):
        rows = _rows(layout, end)
    elif any(_is_labelled(cells) or _is_bare(cells) for _, cells in head):
        rows = iter(head)
    else:
        return
    if line := _first_subtotal(rows, has_footer):
        raise InputError(
            f"{path}, line {line}: the row holds the sums of other rows, like a subtotal. Loading it would "
            "count them twice. Delete every such row. If the step filters them out, or they are data, set "
            "allow_subtotals=True."
        )


def _first_subtotal(rows: _Rows, has_footer: bool) -> int | None:
    """The line of the first subtotal. Without a footer, one that ends the file is left to `check_for_totals`."""
    group: dict[tuple[int, int], Sum] = defaultdict(Sum)
    found, has_names = None, True
    heading: tuple[int, _Values] = (0, {})  # The labelled row above the group. Some reports put the sums there.
    for line, cells in rows:
        values = {(column, mark): each for column, cell in enumerate(cells) for mark, each in _amounts(cell)}
        is_labelled = _is_labelled(cells)
        if is_labelled and _holds_sums(heading[1], group, is_labelled=True):
            return found or heading[0]
        if is_labelled or (has_names and _is_bare(cells)):
            if _holds_sums(values, group, is_labelled=is_labelled):
                found = found or line
            if is_labelled or found:
                group.clear()
                has_names, heading = True, (line, values)
                continue
        if found and values:
            return found
        has_names &= bool(cells[0])
        for key, value in values.items():
            group[key].add(value)
    if _holds_sums(heading[1], group, is_labelled=True):
        return heading[0]
    return found if has_footer else None


def _holds_sums(values: _Values, group: dict[tuple[int, int], Sum], *, is_labelled: bool) -> bool:
    sums = [group[key] for key, value in values.items() if group[key].terms > 1 and group[key].equals(value)]
    # A label is strong evidence. With one, only the sum 3 counts as chance, since rows are often numbered 1, 2, 3.
    return any(each.total != 3 if is_labelled else each.odds() >= CONVINCING_ODDS for each in sums)


def _amounts(cell: str) -> Iterator[tuple[int, Decimal]]:
    return enumerate(amount(cell) or ())


def _is_labelled(cells: list[str]) -> bool:
    return any(map(LABEL.search, cells))


def _is_bare(cells: list[str]) -> bool:
    """Whether the row has only numbers, and its first cell is empty."""
    return not cells[0] and all(amount(cell) for cell in cells if cell)


def _rows(layout: TableLayout, end: int) -> _Rows:
    blocks = read_blocks(layout.file, layout, layout.start, layout.line, end=end, size=1 << 14, limit=sys.maxsize)
    for block in blocks:
        for (first, _), cells in zip(layout.extents(block.data), layout.rows(block.data), strict=True):
            yield block.line + first, [cell.strip() for cell in cells]
