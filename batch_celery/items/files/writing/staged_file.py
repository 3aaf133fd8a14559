"""An output file that survives crashes and takeovers, and gets its name only when it is complete.

Each owner of the step writes to a hidden *tail* file of its own. The next owner appends the committed part of that tail
to the *head* file. So each byte is copied once, however many takeovers there are.

A former owner that was frozen and wakes up can do no harm. Nobody reads what it adds to its tail. It can write only
committed bytes to the head, each at its final offset. It cannot publish, because the next owner has renamed the head
and removed the tail.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from batch_celery.errors import StepError
from batch_celery.model import fingerprints
from batch_celery.model.context import StepContext

_BLOCK = 1 << 20
_FIRST_OWNER = "first"


class StagedFile:
    _file: BinaryIO

    def __init__(self, path: Path, ctx: StepContext) -> None:
        self.path = path.absolute()
        if self.path.is_dir():
            raise StepError(f"Cannot write {self.path}: it is a folder. Give the path of a file.")
        self._ctx = ctx
        self.size = self.crc = 0
        self._head_size = self._head_crc = 0
        self._owner = _FIRST_OWNER
        self._published = False
        self._prefix = f".{path.name[:40]}.{digest(f'{ctx.step_key}/{path.name}')}"
        # This file lists every owner but the first. Finding them by listing a large folder would be slow.
        self._owners = self.path.with_name(f"{self._prefix}.owners")

    def open(self, checkpoint: Mapping[str, Any] | None) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if checkpoint is None and not self._owners.exists():
            with suppress(FileExistsError):
                self._file = self._tail(_FIRST_OWNER).open("xb")
        if not hasattr(self, "_file"):
            self._take_over(checkpoint or {"size": 0})
        _sync_folder(self.path.parent)

    def checkpoint(self) -> dict[str, object]:
        return {"size": self.size, "crc": self.crc, "owner": self._owner, "head": [self._head_size, self._head_crc]}

    def append(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc = zlib.crc32(data, self.crc)

    def rewind(self, size: int, crc: int) -> None:
        self._file.seek(size - self._head_size)
        self._file.truncate()
        self.size, self.crc = size, crc

    def flush(self) -> None:
        _sync(self._file)

    def committed(self) -> Iterator[bytes]:
        size = crc = 0
        for path, count in (self._head(self._owner), self._head_size), (self._tail(self._owner), self.size):
            with suppress(FileNotFoundError), path.open("rb") as file:
                for block in _blocks(file, count - size):
                    size, crc = size + len(block), zlib.crc32(block, crc)
                    yield block
        if (size, crc) != (self.size, self.crc):
            self._ctx.check_owner()
            raise self._damaged(self.size)

    def prepare(self, ending: Callable[[], Iterable[bytes]]) -> None:
        size, crc = self.size, self.crc
        for block in ending():
            size += self._file.write(block)
            # `publish` needs the checksum only if it copies the tail to a head.
            crc = zlib.crc32(block, crc) if self._head_size else crc
        self._whole = size, crc

    def fingerprint(self) -> str | None:
        return fingerprints.of_path(str(self.path))

    def publish(self) -> None:
        if self._published:
            return
        self.flush()
        self._ctx.check_owner()
        tail, (size, crc) = self._tail(self._owner), self._whole
        whole = self._head(self._owner) if self._head_size else tail
        try:
            if self._head_size:
                with whole.open("r+b") as head:
                    _copy(tail, head, self._head_size, size)
                    if not _holds(head, 0, 0, size, crc):
                        raise self._damaged(self.size)
            if whole.stat().st_size != size:
                raise StepError(f"{whole} was changed while it was being written. Restart the job.")
            whole.replace(self.path)
        except FileNotFoundError:
            self._ctx.check_owner()
            raise StepError(
                f"The unfinished output {whole} was removed. Check that no two writers share {self.path}."
            ) from None
        self._published = True
        _sync_folder(self.path.parent)
        if self._owner != _FIRST_OWNER:
            tail.unlink(missing_ok=True)
            self._ctx.check_owner()
            self._owners.unlink(missing_ok=True)

    def close(self) -> None:
        if hasattr(self, "_file"):
            with suppress(OSError):  # What was committed has been flushed. A full disk has been reported by `flush`.
                self._file.close()

    def _tail(self, owner: str) -> Path:
        return self.path.with_name(f"{self._prefix}.{owner}.part")

    def _head(self, owner: str) -> Path:
        return self.path.with_name(f"{self._prefix}.{owner}.head.part")

    def _take_over(self, checkpoint: Mapping[str, Any]) -> None:
        self._ctx.check_owner()
        earlier = self._register_owner()
        # The owner that made the last commit has already removed the files of earlier owners.
        if checkpoint.get("owner") in earlier:
            earlier = earlier[earlier.index(checkpoint["owner"]) :]
        elif "owner" in checkpoint:
            earlier.insert(0, checkpoint["owner"])
        # Checking again proves that no name in `earlier` belongs to a later owner.
        self._ctx.check_owner()
        obsolete = [*map(self._tail, earlier)]
        if checkpoint["size"]:
            # A former owner may be renaming the head to its own name right now. Trying the oldest name first finds the
            # head either way.
            for owner in earlier:
                with suppress(FileNotFoundError):
                    self._head(owner).replace(self._head(self._owner))
            obsolete += self._complete_head(checkpoint)
        self._file = self._tail(self._owner).open("xb")
        _sync_folder(self.path.parent)
        # An owner that takes over after this check will find our head, so the older files can be removed.
        self._ctx.check_owner()
        for path in obsolete:
            path.unlink(missing_ok=True)

    def _register_owner(self) -> list[str]:
        """Add a name of our own to the list of owners, and return the names before it."""
        self._owner = secrets.token_hex(8)
        with self._owners.open("ab") as file:
            # The line break comes first, in case a crash has cut the last name short.
            file.write(f"\n{self._owner}".encode())
            _sync(file)
        names = [_FIRST_OWNER, *re.findall(r"^[0-9a-f]{16}$", self._owners.read_text("latin-1"), re.MULTILINE)]
        return names[: names.index(self._owner)]

    def _complete_head(self, checkpoint: Mapping[str, Any]) -> list[Path]:
        """Make the head hold all that was committed, and return the files that this has made obsolete."""
        size, crc = checkpoint["size"], checkpoint["crc"]
        start, start_crc = checkpoint.get("head", (0, 0))
        tails = [self._tail(checkpoint["owner"])] if "owner" in checkpoint else self._tails_of_version_0_1_0()
        path = self._head(self._owner)
        path.touch()
        with path.open("r+b") as head:

            def is_complete() -> bool:
                return _holds(head, start, start_crc, size, crc)

            # Only the last owner's bytes are checked here. `publish` checks them all.
            if not (
                path.stat().st_size >= start
                and (is_complete() or any(_copy(tail, head, start, size) and is_complete() for tail in tails))
            ):
                self._copy_published(head, size, crc)
            _sync(head)
        self.size, self.crc = self._head_size, self._head_crc = size, crc
        return tails

    def _copy_published(self, head: BinaryIO, size: int, crc: int) -> None:
        """Restore the head from the published file. Its owner may have died before the step completed."""
        with suppress(FileNotFoundError), self.path.open("rb") as published:
            if _holds(published, 0, 0, size, crc) and _copy(self.path, head, 0, size) and _holds(head, 0, 0, size, crc):
                return
        self._ctx.check_owner()
        raise self._damaged(size)

    def _tails_of_version_0_1_0(self) -> list[Path]:
        """Version 0.1.0 kept the whole output in a file that was named after its owner's fence."""
        pattern = re.compile(re.escape(self._prefix) + r"\.\d+\.\d+\.part")
        return [self.path.with_name(name) for name in sorted(os.listdir(self.path.parent)) if pattern.fullmatch(name)]

    def _damaged(self, size: int) -> StepError:
        return StepError(
            f"The unfinished output for {self.path} is missing, shorter than the {size:,} bytes that were committed, "
            f"or changed. It is kept in the hidden files {self._prefix}.* in that folder, which every worker must "
            "share. Put it back and restart. Or launch a new instance, which repeats all of the work done so far."
        )


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def replace_text(path: Path, text: str) -> None:
    """Replace a small file, whole or not at all. Its writers must take turns."""
    draft = path.with_name(f"{path.name}.new")
    with draft.open("wb") as file:
        file.write(text.encode())
        _sync(file)
    draft.replace(path)
    _sync_folder(path.parent)


def _blocks(file: BinaryIO, count: int) -> Iterator[bytes]:
    while block := file.read(min(_BLOCK, count)):
        count -= len(block)
        yield block


def _copy(source: Path, head: BinaryIO, start: int, end: int) -> bool:
    """Write the beginning of `source` into the head, from `start` up to `end`. False if there is no such file."""
    with suppress(FileNotFoundError), source.open("rb") as file:
        head.seek(start)
        head.writelines(_blocks(file, end - start))
        _sync(head)
        return True
    return False


def _holds(file: BinaryIO, start: int, start_crc: int, end: int, end_crc: int) -> bool:
    """Whether the bytes from `start` up to `end` take the running checksum from one value to the other."""
    file.seek(start)
    crc = start_crc
    for block in _blocks(file, end - start):
        crc = zlib.crc32(block, crc)
    return (file.tell(), crc) == (end, end_crc)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
