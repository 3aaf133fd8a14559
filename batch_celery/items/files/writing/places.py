"""Where a writer's files go: to a disk, or to the storage behind a URL. Both name a file by an absolute `Path`."""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from batch_celery.errors import StepError
from batch_celery.items.files.storage.base import InputFile
from batch_celery.items.files.storage.local import LocalFile
from batch_celery.items.files.writing.staged_file import StagedFile, replace_text
from batch_celery.model.context import StepContext
from batch_celery.model.raising import contextmanager

LOCK_SECONDS = 30

Ending: TypeAlias = Callable[[], Iterable[bytes]]
"""Gives the bytes that follow the committed ones. It may be called again, if an upload breaks off."""


class Staged(Protocol):
    """An unfinished output. `size` and `crc` cover what has been appended."""

    size: int
    crc: int

    def open(self, checkpoint: Mapping[str, Any] | None) -> None: ...
    def checkpoint(self) -> dict[str, object]: ...
    def append(self, data: bytes) -> None: ...
    def rewind(self, size: int, crc: int) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...

    def committed(self) -> Iterator[bytes]:
        """Read back what has been flushed. If it is damaged, this raises at its end."""

    def prepare(self, ending: Ending) -> None:
        """Do the slow part of publishing. No checkpoint includes the ending, so each owner adds it anew."""

    def publish(self) -> None: ...

    def fingerprint(self) -> str | None:
        """That of the published file."""


class Place(Protocol):
    def file(self, path: Path) -> InputFile:
        """It also gives the name for messages."""

    def exists(self, path: Path) -> bool: ...
    def read_text(self, path: Path) -> str: ...
    def replace_text(self, path: Path, text: str) -> None: ...
    def remove(self, path: Path) -> None: ...
    def remove_folder(self, path: Path) -> None: ...
    def locked(self, path: Path) -> AbstractContextManager[None]: ...

    def stage(self, path: Path, ctx: StepContext, *, is_part: bool) -> Staged:
        """A part is not for users. It is only read back by `read_part`."""

    def read_part(self, path: Path, size: int, crc: int) -> Iterator[bytes]:
        """What is left of a part. The caller checks it."""


class Disk(Place):
    def file(self, path: Path) -> InputFile:
        return LocalFile(str(path))

    def exists(self, path: Path) -> bool:
        return path.exists()

    def read_text(self, path: Path) -> str:
        return path.read_text()

    def replace_text(self, path: Path, text: str) -> None:
        replace_text(path, text)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def remove_folder(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(path)

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        deadline = time.monotonic() + LOCK_SECONDS
        while time.monotonic() < deadline:
            with path.open("a") as file:
                if _try_lock(file.fileno(), path):
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return
            time.sleep(0.01)
        raise StepError(f"A process has held {path} for {LOCK_SECONDS} s. It may be frozen. End it, and restart.")

    def stage(self, path: Path, ctx: StepContext, *, is_part: bool) -> Staged:
        return StagedFile(path, ctx)

    def read_part(self, path: Path, size: int, crc: int) -> Iterator[bytes]:
        with suppress(FileNotFoundError), path.open("rb") as file:
            while block := file.read(1 << 20):
                yield block


def _try_lock(descriptor: int, path: Path) -> bool:
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file that we opened.
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
