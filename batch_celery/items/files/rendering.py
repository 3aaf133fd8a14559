"""Reads a file that has no lines, such as a workbook, through a *rendering*: text with one record a line.

Offsets, digests and partitions refer to that text. So such a file resumes and can be mended as a text file can.
"""

from __future__ import annotations

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import IO, TYPE_CHECKING, Generic, NamedTuple, TypeVar, cast

from batch_celery.errors import StepError
from batch_celery.items.files.storage.base import InputFile, OpenFile
from batch_celery.items.files.storage.unpacking import check_unpacked_size
from batch_celery.items.files.text_files import HEAD_SIZE, TextFile
from batch_celery.model.caching import cached_property

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")

_MOST_KEPT = 2
_kept: dict[Hashable, _Rendering] = {}
"""The latest renderings. A step opens its file many times, and a process may run several of its partitions."""
_lock = threading.Lock()


class Spool:
    """A temporary file that several threads may read. It has no name, so a kill leaves nothing behind."""

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._fd = os.dup(file.fileno())
        self.size = os.fstat(self._fd).st_size
        weakref.finalize(self, os.close, self._fd)

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset)


class _Rendering(NamedTuple):
    text: Spool
    details: object


class RenderedFile(TextFile, Generic[T]):
    """`render` writes the text of a file, and returns details about it. `options` are all that it depends on."""

    def __init__(self, file: InputFile, render: Callable[[OpenFile, IO[bytes]], T], options: Hashable) -> None:
        super().__init__(file, "utf-8")
        self.is_plain = False  # Each process renders the whole file, so more partitions would only repeat that work.
        self._render, self._options, self._position = render, options, 0

    @property
    def details(self) -> T:
        return cast(T, self._rendering.details)

    def seek(self, offset: int, end: int | None = None) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        data = self._rendering.text.read_at(self._position, size)
        self.source.read_at(0, 0)  # Raises if the file has changed.
        self._position += len(data)
        return data

    def head(self) -> tuple[int, list[str], bool]:
        data = self._rendering.text.read_at(0, HEAD_SIZE)
        lines, is_all = data.splitlines(keepends=True), len(data) < HEAD_SIZE
        return 0, [line.decode() for line in (lines if is_all else lines[:-1])], is_all

    @cached_property
    def _rendering(self) -> _Rendering:
        source = self.source
        source.expect(fingerprint := source.fingerprint())
        key = (fingerprint.partition("/")[0], source.file.member, source.file.max_unpacked_size, self._options)
        if (rendering := _kept.get(key)) is None:
            rendering = self._make()
            with _lock:
                _kept[key] = rendering
                while len(_kept) > _MOST_KEPT:
                    del _kept[next(iter(_kept))]
        return rendering

    def _make(self) -> _Rendering:
        try:
            with (
                tempfile.TemporaryFile(buffering=0) as file,
                io.BufferedRandom(_Bounded(file.fileno(), self.source), 1 << 16) as out,
            ):
                details = self._render(self.source, out)
                return _Rendering(Spool(out), details)
        except OSError as error:
            raise StepError(
                f"{self.path} is read through a temporary file in {tempfile.gettempdir()}, which cannot be written: "
                f"{error.strerror or error}. Make room there or set TMPDIR, and restart."
            ) from error


class _Bounded(io.FileIO):
    """A few bytes of a workbook can stand for gigabytes of text, so the limit on unpacking holds here too."""

    def __init__(self, fd: int, source: OpenFile) -> None:
        super().__init__(fd, "r+", closefd=False)
        self._source = source

    def write(self, data: ReadableBuffer, /) -> int:
        check_unpacked_size(self._source, self.tell() + memoryview(data).nbytes)
        return super().write(data)
