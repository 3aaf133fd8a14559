"""What every kind of input file offers."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Self

from batch_celery.errors import InputError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class FileStat(NamedTuple):
    size: int
    stamp: str
    """Changes with every write. Empty if the server gives nothing that does."""
    modified: float | None
    """In seconds since the epoch, by the clock of the machine that holds the file."""


class InputFile:
    """A file that may or may not exist. For a member of a zip, all but the name is about the whole archive."""

    member: str | None = None
    max_unpacked_size: int | None = None
    has_extension = True
    """Whether the name says how the file is compressed."""
    if_missing = ""
    """The remedy for a missing file, where it is not a wrong path."""

    def __init__(self, name: str) -> None:
        self.name = name
        """For messages and checkpoints. It holds no credentials."""

    def stat(self) -> FileStat | None:
        """As it is now. None if it is missing, or is no regular file."""
        raise NotImplementedError

    def open(self) -> OpenFile:
        raise NotImplementedError

    def exists(self) -> bool:
        return self.stat() is not None

    def size(self) -> int:
        """0 if it is missing."""
        return stat.size if (stat := self.stat()) else 0

    def fingerprint(self) -> str | None:
        """See `model.fingerprints`. None if it cannot be read."""
        try:
            with self.open() as file:
                return file.fingerprint()
        except InputError:
            return None

    def holds(self, fingerprints: Iterable[str]) -> bool:
        """Whether it matches each of these. False if it cannot be read."""
        try:
            with self.open() as file:
                return all(map(file.matches, fingerprints))
        except InputError:
            return False

    def changed_from(self, fingerprint: str) -> str | None:
        """The present fingerprint, if the file differs. None too if it is missing or cannot be read."""
        return None if not self.exists() or self.holds([fingerprint]) else self.fingerprint()

    def with_member(self, member: str) -> Self:
        file = copy.copy(self)
        file.name, file.member = f"{self.name}/{member}", member
        return file


class OpenFile(io.RawIOBase):
    """The bytes of a file as they are stored. A read is short only at the end."""

    size: int

    def __init__(self, file: InputFile) -> None:
        self.file, self.name = file, file.name
        self._position = 0

    def read_at(self, offset: int, size: int) -> bytes:
        raise NotImplementedError

    def fingerprint(self) -> str:
        raise NotImplementedError

    def matches(self, fingerprint: str) -> bool:
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Whether it has been written to since `begin_fingerprint`, or else since it was opened."""
        raise NotImplementedError

    def begin_fingerprint(self) -> None:
        """Say that the whole file is about to be read, so that `fingerprint` can share that pass."""

    def read_ahead_to(self, end: int | None) -> None:
        """Say where the next reads will stop."""

    def expect(self, fingerprint: str) -> None:
        """Fail unless the file has these bytes, now and at every later read."""
        if not self.matches(fingerprint):
            self.refuse_change()

    def refuse_change(self) -> NoReturn:
        raise InputError(
            f"{self.name} has changed since this job began to read it, so going on could lose or repeat rows. "
            "Restart the job once the file is written in full. It goes on only if the rows that it has "
            "committed are unchanged."
        )

    def read(self, size: int | None = -1, /) -> bytes:
        data = self.read_at(self._position, max(0, self.size - self._position) if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek to {position} in {self.name}.")  # zipfile counts on this kind of error.
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
