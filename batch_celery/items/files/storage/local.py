"""Input files on a disk, and files that the user's code has opened."""

from __future__ import annotations

import glob
import io
import os
import re
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from batch_celery.errors import InputError
from batch_celery.items.files.storage.base import FileStat, InputFile, OpenFile
from batch_celery.model import fingerprints
from batch_celery.model.text import redact


class LocalFile(InputFile):
    def __init__(self, path: str) -> None:
        super().__init__(os.path.abspath(path))
        self._path = self.name

    def stat(self) -> FileStat | None:
        try:
            return _file_stat(os.stat(self._path))
        except (OSError, ValueError):
            return None

    def open(self) -> OpenFile:
        if not self.exists():
            is_there = os.path.exists(self._path)
            what = "is not a regular file, so it cannot be read twice" if is_there else "does not exist"
            remedy = self.if_missing or "Give the path of a file that every worker can see."
            raise InputError(f"{self.name} {what}. {remedy}")
        try:
            return OpenLocalFile(self, os.open(self._path, os.O_RDONLY))
        except OSError as error:
            raise _unreadable(self.name, error) from error


class GivenFile(InputFile):
    """An open file. Unless it is on a disk, it is copied to a temporary file that has no name."""

    has_extension = False

    def __init__(self, stream: Any) -> None:
        name = getattr(stream, "name", None)
        super().__init__(redact(name) if isinstance(name, str) and name else "the open file")
        inner = stream
        try:
            # Django's files and Python's temporary files are wrappers. A FieldFile opens at this point.
            while hasattr(inner, "file"):
                inner = inner.file
            if isinstance(inner, io.TextIOBase):
                raise InputError(f"{self.name} was opened as text. Open it with the mode 'rb'.")
            if getattr(inner, "closed", False):
                raise InputError(f"{self.name} is closed. Give a function of ctx that opens it at every call.")
            raw = getattr(inner, "raw", inner)
            if isinstance(raw, io.FileIO) and raw.readable() and _file_stat(os.fstat(raw.fileno())):
                inner.flush()
                self._fd = os.dup(raw.fileno())
            else:
                # The file at that path may hold other bytes, as with gzip.open, so a restart must not look there.
                self.name = self.name.lstrip("/")
                self._fd = temporary_copy(lambda target: _copy_all(inner, target))
        except (FileNotFoundError, PermissionError) as error:
            raise _unreadable(self.name, error) from error
        weakref.finalize(self, os.close, self._fd)

    def stat(self) -> FileStat | None:
        return _file_stat(os.fstat(self._fd))

    def open(self) -> OpenFile:
        return OpenLocalFile(self, os.dup(self._fd))


class OpenLocalFile(OpenFile):
    def __init__(self, file: InputFile, fd: int) -> None:
        """It takes over the descriptor."""
        super().__init__(file)
        self._fd, self.size = fd, os.fstat(fd).st_size
        self._first_stamp = self._stamp = fingerprints.stamp(fd)
        self._expected: str | None = None
        self._hashing: Future[str] | None = None

    def read_at(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._fd, size, offset)
            while 0 < len(data) < size and (more := os.pread(self._fd, size - len(data), offset + len(data))):
                data += more
            # Checked after the read, so that no byte of a changed file gets out.
            if self._expected is not None and (stamp := fingerprints.stamp(self._fd)) != self._stamp:
                self.expect(self._expected)
                self._stamp = stamp
        except OSError as error:
            raise _unreadable(self.name, error) from error
        return data

    def begin_fingerprint(self) -> None:
        if self._hashing:
            self._hashing.exception()
        self._first_stamp, pool = fingerprints.stamp(self._fd), ThreadPoolExecutor(1)
        self._hashing = pool.submit(fingerprints.fingerprint, self._fd)  # Hashing frees the GIL.
        pool.shutdown(wait=False)

    def fingerprint(self) -> str:
        try:
            return self._hashing.result() if self._hashing else fingerprints.fingerprint(self._fd)
        except OSError as error:
            raise _unreadable(self.name, error) from error

    def matches(self, fingerprint: str) -> bool:
        try:
            return fingerprints.matches(self._fd, fingerprint)
        except OSError as error:
            raise _unreadable(self.name, error) from error

    def has_changed(self) -> bool:
        return fingerprints.stamp(self._fd) != self._first_stamp

    def expect(self, fingerprint: str) -> None:
        self._expected = fingerprint
        super().expect(fingerprint)

    def close(self) -> None:
        if not self.closed:
            if self._hashing:
                self._hashing.exception()  # Waits, since the thread uses the descriptor.
            super().close()
            os.close(self._fd)


def temporary_copy(fill: Callable[[io.BufferedIOBase], object]) -> int:
    """The descriptor of a file with what `fill` writes. The file has no name, so a kill leaves nothing behind."""
    with tempfile.TemporaryFile() as target:
        fill(target)
        target.flush()
        return os.dup(target.fileno())


def matching_paths(pattern: str) -> list[str]:
    """The files that a pattern names. Brackets in it are plain text."""
    # A launch makes a relative pattern absolute, and escapes the folder with `glob.escape`. So try the pattern with no
    # escapes first, and then with those.
    for escaped_signs in ("", "[", "[*?"):
        parts = re.split(rf"(\[[{re.escape(escaped_signs)}]\])", pattern) if escaped_signs else [pattern]
        escaped = "".join(part if index % 2 else part.replace("[", "[[]") for index, part in enumerate(parts))
        if files := sorted(filter(os.path.isfile, glob.glob(escaped, recursive=True))):
            break
    return files


def can_list(folder: str) -> bool:
    """The name may have the escapes of a pattern, as in `matching_paths`."""
    return any(os.access(each, os.R_OK | os.X_OK) for each in (folder, *glob.glob(folder)))


def _copy_all(source: Any, target: io.BufferedIOBase) -> None:
    if getattr(source, "seekable", bool)():
        source.seek(0)
    shutil.copyfileobj(source, target, 1 << 20)


def _file_stat(status: os.stat_result) -> FileStat | None:
    is_regular = stat.S_ISREG(status.st_mode)
    return FileStat(status.st_size, fingerprints.stamp_of(status), status.st_mtime) if is_regular else None


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"{name} cannot be read: {error.strerror or error}. Mend that and restart.")
