"""An output behind a URL that survives crashes and takeovers, and gets its name only when it is complete.

Each commit uploads a segment. At the end they are joined into a draft, which the server then moves to the real name.
A former owner that wakes up cannot publish, because the next owner has removed its draft.
"""

from __future__ import annotations

import hashlib
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from batch_celery.errors import InputError, StepError
from batch_celery.items.files.storage.remote import RemoteFile
from batch_celery.items.files.storage.stores import Store
from batch_celery.items.files.writing.places import Ending, Staged
from batch_celery.items.files.writing.segments import BLOCK, Point, Segments
from batch_celery.items.files.writing.staged_file import digest
from batch_celery.model.context import StepContext
from batch_celery.model.urls import Url

_DRAFT = "draft."
_UPLOAD_PART = 1 << 24
"""S3 takes 10,000 parts of at least 5 MB. This size grows where that would not be enough."""


class StagedObject(Staged):
    def __init__(self, store: Store, url: Url, ctx: StepContext, *, is_part: bool) -> None:
        """A part is never joined. Its URL is that of the folder with its segments."""
        self._store, self._url, self._ctx = store, url, ctx
        folder, _, name = url.path.rpartition("/")
        hidden = url._replace(path=f"{folder}/.{name[:40]}.{digest(f'{ctx.step_key}/{name}')}.part")
        self._folder, self._is_part = url if is_part else hidden, is_part
        self._segments = Segments(store, self._folder)
        self._draft = self._folder / f"{_DRAFT}{secrets.token_hex(8)}"
        self.size = self.crc = 0
        self._flushed, self._buffer = Point(0, 0), bytearray()
        self._digest, self._is_published = "", False

    def open(self, checkpoint: Mapping[str, Any] | None) -> None:
        if not self._is_part and self._store.kind_of(self._url) == "directory":
            raise StepError(f"Cannot write {self._url}: it is a folder. Give the URL of a file.")
        self._store.make_folder(self._folder)
        drafts = [name for name in self._store.sizes(self._folder) if name.startswith(_DRAFT)]
        self._ctx.check_owner()  # So none of them is a later owner's.
        for name in drafts:
            self._store.remove(self._folder / name)
        if checkpoint and checkpoint["size"]:
            self.size, self.crc = self._flushed = Point(checkpoint["size"], checkpoint["crc"])
            if self._segments.chain(*self._flushed) is None and not self._copy_published():
                raise self._damaged()

    def checkpoint(self) -> dict[str, object]:
        return {"size": self.size, "crc": self.crc}

    def append(self, data: bytes) -> None:
        self._buffer += data
        self.size += len(data)
        self.crc = zlib.crc32(data, self.crc)

    def rewind(self, size: int, crc: int) -> None:
        self._flushed = min(self._flushed, Point(size, crc))
        del self._buffer[size - self._flushed.size :]
        self.size, self.crc = size, crc

    def flush(self) -> None:
        if self._buffer:
            self._ctx.check_owner()  # A former owner would leave litter in a folder that has been cleared.
            with self._store.expecting(self._folder):
                self._segments.add(self._flushed, Point(self.size, self.crc), bytes(self._buffer))
            self._flushed, self._buffer = Point(self.size, self.crc), bytearray()

    def prepare(self, ending: Ending) -> None:
        def upload(system: Any, path: str) -> str:
            hasher = hashlib.sha1(usedforsecurity=False)
            with system.open(path, "wb", block_size=max(_UPLOAD_PART, self.size // 9000)) as draft:
                for block in chain(self.committed(), ending()):
                    hasher.update(block)
                    draft.write(block)
            return hasher.hexdigest()[:24]

        self.flush()
        if not self._is_part:
            try:
                self._digest = self._store.call(self._draft, upload)
                self._ctx.check_owner()
            except BaseException as error:
                with suppress(StepError):
                    self._store.remove(self._draft)
                if isinstance(error, FileNotFoundError):
                    self._ctx.check_owner()
                    with self._store.expecting(self._folder):
                        raise
                raise

    def publish(self) -> None:
        if self._is_part or self._is_published:
            return
        self._ctx.check_owner()
        try:
            self._store.call(self._draft, lambda system, path: system.mv(path, self._store.path_of(self._url)))
        except FileNotFoundError:
            self._ctx.check_owner()
            # The answer to an earlier try may have been lost.
            if not RemoteFile(self._url, self._store).holds([f"{self._digest}/"]):
                raise self._damaged() from None
        self._is_published = True
        self._ctx.check_owner()  # A later owner may be adding to the segments.
        self._store.remove_folder(self._folder)

    def fingerprint(self) -> str | None:
        stat = self._store.stat(self._url)
        return stat and f"{self._digest}/{stat.stamp}"

    def close(self) -> None:
        self._buffer = bytearray()

    def committed(self) -> Iterator[bytes]:
        size = crc = 0
        for block in self._segments.read(self._segments.chain(*self._flushed) or []):
            size, crc = size + len(block), zlib.crc32(block, crc)
            yield block
        if (size, crc) != self._flushed:
            raise self._damaged()

    def _copy_published(self) -> bool:
        """Restore the segments from the published file. Its owner may have died before the step completed."""
        point = Point(0, 0)
        with suppress(InputError), RemoteFile(self._url, self._store).open() as file:
            while block := file.read(min(BLOCK, self.size - point.size)):
                start, point = point, Point(point.size + len(block), zlib.crc32(block, point.crc))
                self._segments.add(start, point, block)
        return point == self._flushed

    def _damaged(self) -> StepError:
        self._ctx.check_owner()
        return StepError(
            f"The unfinished output in {self._folder}/ is missing, shorter than the {self.size:,} bytes that were "
            "committed, or changed. Put it back and restart. Or launch a new instance, which repeats all of the work "
            "done so far."
        )
