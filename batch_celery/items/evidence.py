"""Weighs what the first rows of a file show about its spelling, so that one odd cell never decides for the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from batch_celery.items.numbers import AmbiguousValue


class Cell(NamedTuple):
    line: int
    text: str


class Verdict(NamedTuple):
    choice: str | None = None
    """The value of the option that some cells need, if any do."""
    is_clear: bool = False
    witness: str = ""
    """The first such cell, in words for an error."""


def weigh(cells: Iterable[Cell], readings: Callable[[str], Mapping[str, object]], option: str) -> Verdict:
    """Find the value of `option` that the cells show. `readings` gives a text's meaning under each value that fits."""
    witnesses: dict[str, list[Cell]] = {}
    undecided = set()
    for cell in cells:
        meanings = readings(cell.text)
        if len(meanings) == 1:
            witnesses.setdefault(next(iter(meanings)), []).append(cell)
        elif len(set(meanings.values())) > 1:
            undecided.add(cell.line)
    if not witnesses:
        return Verdict()
    (choice, found), *others = witnesses.items()
    line, text = found[0]
    for other, (against, *_) in others:
        raise AmbiguousValue(
            f"line {against.line}: {against.text.strip()!r} needs {option}={other!r}, but {text.strip()!r} on line "
            f"{line} needs {option}={choice!r}. Set the one that is right, and mend the values that do not fit it"
        )
    # A few typos must not outvote the many values that they would decide.
    rows = len({cell.line for cell in found})
    is_clear = rows >= 8 or (rows >= 2 and rows * 3 >= len(undecided))
    return Verdict(choice, is_clear, f"{text.strip()!r} on line {line}")


def nearly_all(count: int, total: int) -> bool:
    """Whether `count` rows are the rule among `total`, and any others are exceptions."""
    return count == total > 0 or (count >= 2 and total - count <= max(1, total // 10))
