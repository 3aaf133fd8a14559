"""Results that are read bit by bit, while their connection is needed for something else."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

_BATCH = 1000
_IN_MEMORY = 1 << 22


class Resumable:
    """A mixin for a driver's cursor.

    `set_aside` moves the unread rows to a temporary file, and fetching goes on there.
    """

    arraysize: int
    _rest: Iterator[Any] | None = None
    _is_closed = False

    def set_aside(self) -> None:
        if self._rest is None and not self._is_closed:
            file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
            weakref.finalize(self, file.close)
            batches = 0
            while rows := self.fetchmany(_BATCH):
                pickle.dump(rows, file)
                batches += 1
            self._rest = _rows_in(file, batches)

    def fetchone(self) -> Any:
        return super().fetchone() if self._rest is None else next(self._rest, None)  # type: ignore[misc]

    def fetchmany(self, size: int | None = None) -> Any:
        size = self.arraysize if size is None else size
        return super().fetchmany(size) if self._rest is None else list(islice(self._rest, size))  # type: ignore[misc]

    def fetchall(self) -> Any:
        return super().fetchall() if self._rest is None else list(self._rest)  # type: ignore[misc]

    def __next__(self) -> Any:
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def close(self) -> None:
        self._is_closed = True
        super().close()  # type: ignore[misc]


class OpenCursors:
    """The cursors of one connection that may have rows left."""

    def __init__(self) -> None:
        self._cursors: weakref.WeakSet[Resumable] = weakref.WeakSet()

    def __bool__(self) -> bool:
        return any(not cursor._is_closed for cursor in self._cursors)

    def add(self, cursor: Resumable) -> None:
        cursor._rest = None
        self._cursors.add(cursor)

    def set_aside(self) -> None:
        while self._cursors:
            self._cursors.pop().set_aside()


def _rows_in(file: IO[bytes], batches: int) -> Iterator[Any]:
    file.seek(0)
    for _ in range(batches):
        yield from pickle.load(file)
