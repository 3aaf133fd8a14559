"""Reads a file that has no lines, such as a workbook, through a *rendering*: text with one record a line.

Offsets, digests and partitions refer to that text. So such a file resumes and can be mended as a text file can.
"""

from __future__ import annotations

import hashlib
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
from batch_celery.items.files.text_files import HEAD_SIZE, TAIL_SIZE, TextFile
from batch_celery.model.caching import cached_property

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")

_MOST_KEPT, _MOST_KEPT_BYTES = 16, 1 << 28
_KEPT_FOR = 300.0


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
    digest: str


class _Recent:
    """The latest renderings. A step opens its files many times, and a process may run several of its partitions.

    They take disk space and hold users' data, so a process that has stopped using them drops them.
    """

    def __init__(self) -> None:
        self.renderings: dict[Hashable, _Rendering] = {}
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def keep(self, key: Hashable, rendering: _Rendering) -> None:
        with self._lock:
            kept = self.renderings
            kept.pop(key, None)
            kept[key] = rendering
            while len(kept) > _MOST_KEPT or (
                len(kept) > 1 and sum(each.text.size for each in kept.values()) > _MOST_KEPT_BYTES
            ):
                del kept[next(iter(kept))]
            if self._timer is not None:
                self._timer.cancel()
            self._timer = threading.Timer(_KEPT_FOR, self._forget)
            self._timer.daemon = True
            self._timer.start()

    def _forget(self) -> None:
        with self._lock:
            self.renderings.clear()


_recent = _Recent()


class RenderedFile(TextFile, Generic[T]):
    """`render` writes the text of a file, and returns details about it. `options` are all that it depends on."""

    def __init__(self, file: InputFile, render: Callable[[OpenFile, IO[bytes]], T], options: Hashable) -> None:
        super().__init__(file, "utf-8")
        self.is_plain = False  # Each process renders the whole file, so more partitions would only repeat that work.
        self._render, self._options, self._position = render, options, 0
        self._key: Hashable = None

    @property
    def details(self) -> T:
        return cast(T, self._rendering.details)

    def rendering_digest(self) -> str:
        return self._rendering.digest

    def close(self) -> None:
        # A reader may outlive its step, and must not hold the temporary file.
        if (rendering := vars(self).pop("_rendering", None)) is not None:
            _recent.keep(self._key, rendering)
        super().close()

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

    def tail(self) -> bytes:
        text = self._rendering.text
        return text.read_at(max(0, text.size - TAIL_SIZE), TAIL_SIZE)

    @cached_property
    def _rendering(self) -> _Rendering:
        source = self.source
        source.expect(fingerprint := source.fingerprint())
        self._key = (fingerprint.partition("/")[0], source.file.member, source.file.max_unpacked_size, self._options)
        if (rendering := _recent.renderings.get(self._key)) is None:
            _recent.keep(self._key, rendering := self._make())
        return rendering

    def _make(self) -> _Rendering:
        try:
            with (
                tempfile.TemporaryFile(buffering=0) as file,
                io.BufferedRandom(_Bounded(file.fileno(), self.source), 1 << 16) as out,
            ):
                details = self._render(self.source, out)
                out.seek(0)
                return _Rendering(Spool(out), details, hashlib.file_digest(out, "sha256").hexdigest()[:16])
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
