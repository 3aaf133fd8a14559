"""Streams the two parts of a workbook that grow with its rows: a sheet, and the table of shared strings."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser

from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHEET_MAIN_NS

MAIN = f"{{{SHEET_MAIN_NS}}}"
_READ_SIZE = 1 << 16
_LONGEST_ELEMENT = 1 << 24


class _NoDoctype(TreeBuilder):
    def doctype(self, *declaration: object) -> NoReturn:
        raise ValueError("it has a DOCTYPE, which no spreadsheet writes")


def elements(stream: IO[bytes], depth: int) -> Iterator[Element]:
    """Each element `depth` levels below the root, once it is whole. None of them is kept.

    openpyxl's own loop keeps something of every row, which adds up to hundreds of megabytes.
    """
    builder = _NoDoctype()
    top, parser, unfinished = builder.start("top", {}), XMLParser(target=builder), 0
    while data := stream.read(_READ_SIZE):
        parser.feed(data)
        unfinished += len(data)
        for element in _take(top, depth + 1, is_open=True):
            unfinished = 0
            yield element
        if unfinished > _LONGEST_ELEMENT:
            raise ValueError(f"one row or text takes more than {_LONGEST_ELEMENT:,} bytes")
    parser.close()
    yield from _take(top, depth + 1, is_open=False)


def _take(parent: Element, depth: int, *, is_open: bool) -> Iterator[Element]:
    """Remove what is whole. If the parser is still inside `parent`, its last child may not be."""
    children = list(parent)
    last = children.pop() if is_open and children else None
    del parent[: len(children)]
    if depth == 1:
        yield from children
        return
    for child in children:
        yield from _take(child, depth - 1, is_open=False)
    if last is not None:
        yield from _take(last, depth - 1, is_open=True)


def plain(text: str) -> str:
    """Undo the escapes, such as _x000D_, with which a workbook stores what XML cannot hold."""
    if "_x" not in text:
        return text
    return str(unescape(text)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class SharedStrings:
    """The texts that cells refer to by number. They are kept on disk, as there may be one for every cell."""

    def __init__(self, scratch: sqlite3.Connection, stream: IO[bytes] | None) -> None:
        self._scratch = scratch
        scratch.execute("CREATE TABLE strings (number INTEGER PRIMARY KEY, text TEXT)")
        if stream is not None:
            texts = (_text(each) for each in elements(stream, 1) if each.tag == f"{MAIN}si")
            scratch.executemany("INSERT INTO strings VALUES (?, ?)", enumerate(texts))
        self._find = lru_cache(1024)(self._select)

    def __getitem__(self, number: int) -> str:
        return self._find(number)

    def _select(self, number: int) -> str:
        for (text,) in self._scratch.execute("SELECT text FROM strings WHERE number = ?", (number,)):
            return str(text)
        raise ValueError(f"a cell refers to text {number}, which is missing")


def _text(string: Element) -> str:
    """Join the runs of a formatted text. Its phonetic guide is not shown in the cell, and is left out."""
    runs = [string, *string.findall(f"{MAIN}r")]
    return "".join([run.findtext(f"{MAIN}t", "") for run in runs])
