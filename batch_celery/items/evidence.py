"""Infers a file's decimal mark or date format from its first rows. One odd cell is never enough to decide."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from batch_celery.items.numbers import AmbiguousValue


class Cell(NamedTuple):
    line: int
    text: str


class Inference(NamedTuple):
    choice: str | None = None
    """The option value that some cells require, if any do."""
    is_clear: bool = False
    example: str = ""
    """The first such cell and its line, for error messages."""


def infer_option(cells: Iterable[Cell], readings: Callable[[str], Mapping[str, object]], option: str) -> Inference:
    """Find the value of `option` that the cells show. `readings` gives a text's meaning under each value that fits."""
    examples: dict[str, list[Cell]] = {}
    undecided = set()
    for cell in cells:
        meanings = readings(cell.text)
        if len(meanings) == 1:
            examples.setdefault(next(iter(meanings)), []).append(cell)
        elif len(set(meanings.values())) > 1:
            undecided.add(cell.line)
    if not examples:
        return Inference()
    (choice, found), *others = examples.items()
    line, text = found[0]
    for other, (against, *_) in others:
        raise AmbiguousValue(
            f"line {against.line}: {against.text.strip()!r} needs {option}={other!r}, but {text.strip()!r} on line "
            f"{line} needs {option}={choice!r}. Set the one that is right, and mend the values that do not fit it"
        )
    # The more rows are ambiguous, the more evidence is needed, so that a few typos cannot decide them.
    rows = len({cell.line for cell in found})
    is_clear = rows >= 8 or (rows >= 2 and rows * 3 >= len(undecided))
    return Inference(choice, is_clear, f"{text.strip()!r} on line {line}")


def nearly_all(count: int, total: int) -> bool:
    """Whether `count` rows are the rule among `total`, and any others are exceptions."""
    return count == total > 0 or (count >= 2 and total - count <= max(1, total // 10))
