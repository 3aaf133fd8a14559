"""Reads a file that has no line ends as if each record were a line."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from batch_celery.errors import InputError
from batch_celery.items.files.fixed_width.records import Unit, has_narrow_spaces
from batch_celery.items.files.storage.base import InputFile
from batch_celery.items.files.storage.unpacking import unpacked
from batch_celery.items.files.text_files import TextFile

_BLOCK_SIZE = 1 << 16
_MAY_FOLLOW = " \r\n\x1a"
"""What editors and old systems put after the last record."""


class UnbrokenFile(TextFile):
    """Offsets count the text with its added line ends, and a line's number is that of its record."""

    def __init__(self, file: InputFile, encoding: str, length: int, unit: Unit) -> None:
        super().__init__(file, encoding)
        self.is_plain = False
        self._length, self._unit = length, unit
        self._blocks: Iterator[bytes] = iter(())

    def has_line_ends(self) -> bool:
        """Whether this file has them after all, as one of skipped records does."""
        text = unpacked(self.source).read(4 * self._length + 8).decode(self.encoding, "replace").lstrip("\ufeff")
        return not {"\n", "\r"}.isdisjoint(text[: self._length + 1])

    def seek(self, offset: int, end: int | None = None) -> None:
        self._blocks, self._ahead = self._read_blocks(), b""
        while offset and (data := self.read(min(offset, 1 << 20))):
            offset -= len(data)

    def read(self, size: int) -> bytes:
        parts, length = [self._ahead], len(self._ahead)
        while length < size and (block := next(self._blocks, b"")):
            parts.append(block)
            length += len(block)
        data = b"".join(parts)
        self._ahead = data[size:]
        return data[:size]

    def _read_blocks(self) -> Iterator[bytes]:
        stream: IO[Any] = unpacked(self.source)
        if self.encoding == "utf-8" and stream.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            stream = unpacked(self.source)
        if self._unit == "characters" or not has_narrow_spaces(self.encoding):
            stream = io.TextIOWrapper(stream, self.encoding, newline="")
        length, number = self._length, 1
        while True:
            try:
                data = stream.read(max(1, _BLOCK_SIZE // length) * length)
            except UnicodeError:
                self._fail(number, f"the bytes here or in a later record are not {self.encoding} text. Set encoding")
            if not data:
                return
            records = [data[start : start + length] for start in range(0, len(data), length)]
            yield "".join(self._line(record, n) for n, record in enumerate(records, number)).encode()
            number += len(records)

    def _line(self, record: str | bytes, number: int) -> str:
        try:
            text = record if isinstance(record, str) else record.decode(self.encoding)
        except UnicodeError:
            self._fail(number, f"the bytes are not {self.encoding} text. Check encoding, record_length and unit")
        if len(record) < self._length:
            if not text.strip(_MAY_FOLLOW):
                return ""
            self._fail(
                number,
                f"the file ends after {len(record)} of the record's {self._length} positions. Check that it is "
                "complete, and that record_length is right",
            )
        if "\n" in text or "\r" in text:
            self._fail(number, "it holds a line end. Check that the file is complete, and that record_length is right")
        if self._unit is None and len(text) != len(record):
            self._fail(number, "it has characters of several bytes. Set unit='bytes' or unit='characters'")
        return f"{text}\n"

    def _fail(self, number: int, problem: str) -> NoReturn:
        raise InputError(f"{self.path}, record {number}: {problem}.") from None
