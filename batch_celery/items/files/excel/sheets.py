"""Which sheet of a workbook is read, and how."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from batch_celery.errors import DefinitionError, InputError

HiddenRows: TypeAlias = Literal["read", "skip"]
MergedCells: TypeAlias = Literal["repeat", "first"]

SKIPPED_SHEET = "Skipped records"
REASONS_SHEET = "Why they were skipped"
"""The sheets of exported skips. The first stands for the sheet that they came from, whatever its name was."""


@dataclass(frozen=True)
class SheetOptions:
    sheet: str | None
    hidden_rows: HiddenRows | None
    merged_cells: MergedCells | None

    def __post_init__(self) -> None:
        if self.sheet is not None and not isinstance(self.sheet, str):
            raise DefinitionError(f"sheet must be the name on the sheet's tab, such as 'Sheet1', not {self.sheet!r}.")
        for option, kind in (("hidden_rows", HiddenRows), ("merged_cells", MergedCells)):
            if (value := getattr(self, option)) not in (None, *get_args(kind)):
                raise DefinitionError(f"{option} must be {' or '.join(map(repr, get_args(kind)))}, not {value!r}.")


def choose_sheet(path: str, wanted: str | None, is_visible: Mapping[str, bool], has_rows: Callable[[str], bool]) -> str:
    """The sheet that is named, or else the only one that is visible and has rows."""
    if is_visible.keys() - {REASONS_SHEET} == {SKIPPED_SHEET}:
        return SKIPPED_SHEET
    everything = ", ".join(f"{name!r}{'' if visible else ' (hidden)'}" for name, visible in is_visible.items())
    if wanted is not None:
        if wanted in is_visible:
            return wanted
        if len(same := [name for name in is_visible if name.strip().casefold() == wanted.strip().casefold()]) == 1:
            return same[0]
        raise InputError(f"{path} has no sheet {wanted!r}. Set sheet to one of {everything}.")
    filled = [name for name, visible in is_visible.items() if visible and has_rows(name)]
    if len(filled) > 1:
        raise InputError(f"{path} has several sheets with rows: {', '.join(map(repr, filled))}. Set sheet to one.")
    if filled:
        return filled[0]
    if not is_visible or any(map(has_rows, is_visible)):
        raise InputError(f"{path} shows no sheet with rows. Set sheet to one of {everything or 'its worksheets'}.")
    return next(iter(is_visible))
