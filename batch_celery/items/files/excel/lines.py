"""How a row of a sheet is spelt in its rendering: as a JSON array without the brackets, on the line of its number.

Checkpoints hold offsets and digests of this text, so the same row must always be spelt the same way.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

HIDDEN = b" "
"""Begins the line of a hidden row, while no option says what to do with it."""

Flaw: TypeAlias = Literal["error", "long", "date", "formula", "merged"]


class Number(str):
    """The digits of a number cell, with a decimal point whatever the file's text cells use."""

    __slots__ = ()


class Formatted(NamedTuple):
    """A cell that reads one way as text and another way as a value, such as 15% and 0.15."""

    text: str
    value: str


class Flawed(NamedTuple):
    """A cell that has no value to be trusted. `text` stands for it in a skipped record."""

    text: str
    flaw: Flaw


Cell: TypeAlias = str | Formatted | Flawed

_quote = json.JSONEncoder(ensure_ascii=False).encode
_decode = json.JSONDecoder(parse_int=Number, parse_float=Number, object_hook=lambda keys: _cell(**keys)).decode


def spell(cells: Sequence[Cell]) -> bytes:
    """The line of a row, without its end. Empty cells on the right are left off, so a blank row is an empty line."""
    width = len(cells)
    while width and not text_of(cells[width - 1]).strip() and not isinstance(cells[width - 1], Flawed):
        width -= 1
    return ",".join(map(_spell, cells[:width])).encode()


def cells_of(line: str) -> list[Cell]:
    cells: list[Cell] = _decode(f"[{line}]")
    return cells


def text_of(cell: Cell) -> str:
    return str(cell) if isinstance(cell, str) else cell.text


def may_be_flawed(data: bytes) -> bool:
    return b'"flaw":' in data


def _spell(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell if isinstance(cell, Number) else _quote(cell)
    if isinstance(cell, Formatted):
        return f'{{"text":{_quote(cell.text)},"value":{_spell(cell.value)}}}'
    return f'{{"text":{_quote(cell.text)},"flaw":"{cell.flaw}"}}'


def _cell(text: str, value: str = "", flaw: Flaw | None = None) -> Cell:
    return Formatted(text, value) if flaw is None else Flawed(text, flaw)
