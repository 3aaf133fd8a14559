"""Notices a totals row, which read as data would double every sum."""

import re
from collections.abc import Sequence

from batch_celery.errors import InputError
from batch_celery.items.files.layouts import Block, Layout

MOST_ROWS = 5
"""How far from the end to look, past notes such as the date of the export."""

_LABEL = re.compile(
    r"((grand|sub)[ -]?)?totals?\b.*|(sum|summe|gesamt(summe)?|totale|totaal|合计|合計) ?:?", re.IGNORECASE
)
_AMOUNT = re.compile(r"\D{0,4}\d[\d.,'\s]*\W{0,2}")


def check_for_totals(path: str, layout: Layout, last: Sequence[Block]) -> None:
    """Fail if the file's `last` records end with a totals row, or with one and notes below it."""
    for footer, record in enumerate(reversed(last), 1):
        cells = [cell.strip() for cell in layout.cells(record.data)]
        if not any(cells):
            return
        if _LABEL.fullmatch(label := layout.label(record.data)):
            sign = f"starts with {label[:40]!r}"
        elif _is_bare_sum(cells, layout.sample):
            sign = "has only numbers, and nothing where the other rows begin"
        elif cells[0] and not any(cells[1:]) and any(len(row) > 1 for row in layout.sample):
            continue
        else:
            return
        raise InputError(
            f"{path}, line {record.line}: the row {sign}, like a totals row. "
            f"Set footer={footer} to leave it out, or footer=0 to read it as data."
        )


def _is_bare_sum(cells: list[str], sample: Sequence[Sequence[str]]) -> bool:
    others = [row for row in sample if [cell.strip() for cell in row] != cells]
    always_filled = (index for index, column in enumerate(zip(*others, strict=True)) if all(map(str.strip, column)))
    first = next(always_filled, len(cells))
    return len(others) > 1 and cells[first : first + 1] == [""] and all(map(_AMOUNT.fullmatch, filter(None, cells)))
