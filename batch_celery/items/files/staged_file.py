"""An output file that survives crashes and takeovers, and gets its name only when it is whole."""

from __future__ import annotations

import hashlib
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from batch_celery.errors import StepError

if TYPE_CHECKING:
    from batch_celery.runtime.context import StepContext

_BLOCK = 1 << 20


class StagedFile:
    """Each owner writes a hidden file of its own, which begins as a copy of what the last one committed.

    So a frozen owner that wakes up writes into a file that nobody reads, and finds nothing to publish.
    `size` and `crc` are the checkpoint.
    """

    def __init__(self, path: Path, ctx: StepContext) -> None:
        self.path = path.absolute()
        if self.path.is_dir():
            raise StepError(f"Cannot write {self.path}: it is a folder. Give the path of a file.")
        self._ctx = ctx
        self.size = self.crc = 0
        self._published = False
        self.path.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{path.name[:40]}.{digest(f'{ctx.step_key}/{path.name}')}"
        pattern = re.compile(re.escape(prefix) + r"\.(\d+)\.(\d+)\.part")
        found = (pattern.fullmatch(name) for name in os.listdir(self.path.parent))
        ranks = sorted((int(match[1]), int(match[2])) for match in found if match and int(match[1]) <= ctx.fence)
        ranks.append((ctx.fence, ranks[-1][1] + 1 if ranks else 0))
        *self._earlier, self._own = (self.path.with_name(f"{prefix}.{fence}.{n}.part") for fence, n in ranks)
        self._file = self._own.open("xb")

    def resume(self, size: int, crc: int) -> None:
        # The final name comes last: an owner may have published it and died before its step completed.
        if size and not any(self._copy(source, size, crc) for source in (*self._earlier, self.path)):
            self._own.unlink(missing_ok=True)
            self._ctx.check_owner()
            raise StepError(
                f"The unfinished output for {self.path} is missing, shorter than the {size:,} bytes that were "
                "committed, or changed. It is kept in a hidden .part file in that folder, which every worker must "
                "share. Put it back, or abandon this execution and launch a new one."
            )
        self.flush()
        _sync_folder(self.path.parent)
        # A successor that starts after this check sees our file, so the older ones can go.
        self._ctx.check_owner()
        for earlier in self._earlier:
            earlier.unlink(missing_ok=True)

    def append(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc = zlib.crc32(data, self.crc)

    def rewind(self, size: int, crc: int) -> None:
        self._file.seek(size)
        self._file.truncate()
        self.size, self.crc = size, crc

    def flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self) -> None:
        if self._published:
            return
        self.flush()
        self._ctx.check_owner()
        try:
            if self._own.stat().st_size != self.size:
                raise StepError(f"{self._own} was changed while it was being written. Launch the job anew.")
            self._own.replace(self.path)
        except FileNotFoundError:
            self._ctx.check_owner()
            raise StepError(
                f"The unfinished output {self._own} was removed. Check that no two writers share {self.path}."
            ) from None
        self._published = True
        _sync_folder(self.path.parent)

    def close(self) -> None:
        with suppress(OSError):  # What was committed has been flushed. A full disk has been reported by `flush`.
            self._file.close()

    def _copy(self, source: Path, size: int, crc: int) -> bool:
        self.rewind(0, 0)
        with suppress(FileNotFoundError), source.open("rb") as file:
            while block := file.read(min(_BLOCK, size - self.size)):
                self.append(block)
        return (self.size, self.crc) == (size, crc)


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
