"""Reads a file as UTF-8 bytes, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from batch_celery.errors import InputError
from batch_celery.items.files.file_kinds import SIGNATURE_SIZE, check_is_text
from batch_celery.items.files.storage.base import InputFile
from batch_celery.items.files.storage.settings import Paths as Paths
from batch_celery.items.files.storage.unpacking import SIGNATURES, compression_of, unpacked
from batch_celery.model.raising import contextmanager

HEAD_SIZE = 1 << 18
TAIL_SIZE = 1 << 12

# No real text holds a lone surrogate, so it marks the place of bytes that do not decode.
_MARK = "\udcff"
codecs.register_error("batch_celery.mark", lambda error: (_MARK, cast(UnicodeDecodeError, error).end))


class TextFile:
    """An open file. Offsets count the bytes of its text in UTF-8, which for most files are its own bytes."""

    def __init__(self, file: InputFile, encoding: str) -> None:
        self.path = file.name
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        self.source = file.open()
        self._compression = compression_of(self.source)
        self.is_plain = self.encoding == "utf-8" and self._compression is None
        self._text: io.TextIOWrapper | None = None
        self._ahead = b""

    def close(self) -> None:
        self.source.close()

    def expect(self, fingerprint: str) -> None:
        """Fail unless the file has these bytes, now and at every later read."""
        self.source.expect(fingerprint)

    def rendering_digest(self) -> str | None:
        """For a text that is made from the file, a digest of it. Other code may make another from the same bytes."""
        return None

    def seek(self, offset: int, end: int | None = None) -> None:
        """`end` is where the reads that follow will stop, if that is known."""
        if self.is_plain:
            self.source.seek(offset)
            self.source.read_ahead_to(end)
            return
        self._rewind("strict")
        while offset and (data := self.read(min(offset, 1 << 20))):
            offset -= len(data)

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end."""
        if self._text is None:
            return self.source.read(size)
        with self.translating_errors():
            data = self._ahead + self._text.read(max(0, size - len(self._ahead))).encode()
        data, self._ahead = data[:size], data[size:]
        return data

    def head(self) -> tuple[int, list[str], bool]:
        """The length of the byte order mark, the first whole lines, and whether they are all that there is."""
        signature = self.source.read_at(0, SIGNATURE_SIZE)
        if not (self._compression and signature.startswith(SIGNATURES[self._compression])):
            check_is_text(self.source, signature)
        if self._compression:
            signature = unpacked(self.source).read(SIGNATURE_SIZE)
            check_is_text(self.source, signature, is_unpacked=True)
        self.seek(0, HEAD_SIZE)
        data = self.read(HEAD_SIZE)
        if self.encoding != "utf-8" and signature.startswith(codecs.BOM_UTF8):
            raise InputError(
                f"{self.path}, line 1: the file is marked as UTF-8, not {self.encoding}. Leave encoding out."
            )
        start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        lines, is_all = data[start:].splitlines(keepends=True), len(data) < HEAD_SIZE
        # An export of zero rows is an empty file. One of only blank lines is probably broken.
        if is_all and data[start:].isspace():
            raise InputError(f"{self.path} is empty but for blank lines. Check the export that made it.")
        with self.translating_errors():
            return start, [line.decode() for line in (lines if is_all else lines[:-1])], is_all

    def tail(self) -> bytes:
        """The last bytes of the text, or none if they can only be reached by reading it all."""
        return self.source.read_at(max(0, self.source.size - TAIL_SIZE), TAIL_SIZE) if self.is_plain else b""

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn an error of decoding into one that says where, and what to do."""
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{self.path}, line {self._undecodable_line()}: the bytes are not {self.encoding} text. Set encoding "
                "to the one the file was saved in, such as encoding='cp1252' or encoding='utf-16'."
            ) from error

    def _rewind(self, errors: str) -> io.TextIOWrapper:
        self._text, self._ahead = io.TextIOWrapper(unpacked(self.source), self.encoding, errors, newline=""), b""
        return self._text

    def _undecodable_line(self) -> int:
        line, text = 1, self._rewind("batch_celery.mark")
        with suppress(UnicodeError, InputError):  # It may fail on this line in some other way too.
            while (part := text.readline(1 << 20)) and _MARK not in part:
                line += part.endswith(("\n", "\r"))
        return line
