"""Parses CSV field by field, for what Python's csv module gets wrong: escapes, NULL and misplaced quotes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from batch_celery.items.files.layouts import NULL
from batch_celery.items.values import AmbiguousValue

# As PostgreSQL and MySQL write them.
_CONTROLS = {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "Z": "\x1a"}
_LINE_END = re.compile(r"\r\n?|\n")


class Record(NamedTuple):
    cells: list[str]
    first: int
    """The index of its first line."""
    stop: int
    fault: ValueError | None = None


@dataclass(frozen=True)
class SyntaxOptions:
    delimiter: str
    quotechar: str
    skip_spaces: bool
    escapechar: str | None = None
    null: str | None = None
    trim: bool = False


class FieldParser:
    def __init__(self, options: SyntaxOptions) -> None:
        self._options = options
        delimiter, escape = re.escape(options.delimiter), re.escape(options.escapechar or "")
        quote = re.escape(options.quotechar)
        escaped = rf"{escape}(?:\r\n|.)?" if escape else "(?!)"
        quoted = f"{quote}((?:[^{quote}{escape}]++|{quote}{quote}|{escaped})*+){quote}?" if quote else "((?!))"
        bare = rf"((?:[^{delimiter}\r\n{escape}]++|{escaped})*+)"
        spaces = " *+" if options.skip_spaces else ""
        self._field = re.compile(rf"{spaces}(?:{quoted})?{bare}(?:({delimiter})|\r\n?|\n|\Z)", re.DOTALL)
        self._in_bare = re.compile(escaped, re.DOTALL)
        self._in_quotes = re.compile(f"{escaped}|{quote}{quote}", re.DOTALL)

    def records(self, text: str) -> Iterator[Record]:
        """The rows that are not blank."""
        null, escape, trim = self._options.null, self._options.escapechar, self._options.trim
        cells: list[str] = []
        start, first, is_filled = 0, 0, False
        stray, fault = "", None
        for match in self._field.finditer(text):
            quoted, cell, goes_on = match.groups()
            if quoted is None and (cell.strip(" ") if trim else cell) == null:
                cell, is_filled = NULL, is_filled or bool(null)
            else:
                if quoted is not None and cell.strip():
                    stray = stray or cell
                try:
                    if escape and escape in cell:
                        cell = self._in_bare.sub(self._unescape, cell)
                    if quoted:
                        cell = self._in_quotes.sub(self._unescape, quoted) + cell
                except ValueError as error:
                    cell, fault = match[0], fault or error
                is_filled = is_filled or bool(cell.strip())
            cells.append(cell)
            if not goes_on:
                lines = len(_LINE_END.findall(text, start, match.end())) + (not match[0].endswith(("\r", "\n")))
                if is_filled:
                    yield Record(cells, first, first + lines, self._stray(stray, lines) if stray else fault)
                cells, start, first, is_filled = [], match.end(), first + lines, False
                stray, fault = "", None

    def _unescape(self, match: re.Match[str]) -> str:
        escape, meant = match[0][0], match[0][1:]
        if escape == "\\" and meant in _CONTROLS:
            return _CONTROLS[meant]
        if meant and not meant.isalnum():
            return meant
        advice = f"If it stands for NULL, set null={match[0]!r}" if meant == "N" else f"Double the {escape}"
        raise ValueError(f"{match[0]} is not an escape sequence. {advice}")

    def _stray(self, text: str, lines: int) -> ValueError:
        problem = f"{text[:40]!r} follows a closing quote"
        advice = "Double each quote inside a quoted value. If all the file's quotes are plain text, set quotechar=''"
        if self._options.escapechar is None:
            advice += ", and if a backslash escapes them, set escapechar='\\\\'"
        if lines == 1:
            return ValueError(f"{problem}. {advice}")
        # A stray quote may have joined several rows into this record. Skipping it would skip them all, so stop.
        return AmbiguousValue(f"{problem}, so the {lines} lines from here may be separate rows. {advice}")


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
