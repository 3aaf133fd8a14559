"""The storage behind a writer's URL."""

from __future__ import annotations

import random
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from batch_celery.errors import StepError
from batch_celery.items.files.storage.base import InputFile
from batch_celery.items.files.storage.remote import RemoteFile
from batch_celery.items.files.storage.stores import Store
from batch_celery.items.files.writing.places import LOCK_SECONDS, Place, Staged
from batch_celery.items.files.writing.segments import Segments
from batch_celery.items.files.writing.staged_object import StagedObject
from batch_celery.model.context import StepContext
from batch_celery.model.raising import contextmanager
from batch_celery.model.urls import Url

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


class RemotePlace(Place):
    def __init__(self, url: Url, options: Mapping[str, object] | None) -> None:
        if url.is_http or url.query:
            raise StepError(f"Cannot write {url}: a web or signed URL has no room for unfinished output. Use s3://.")
        # fsspec takes those signs for a pattern when it moves or removes a file.
        if not url.path.strip("/") or url.path.endswith("/") or set(url.path) & set("*?[]"):
            raise StepError(f"Cannot write {url}. Give the URL of a file, without any of * ? [ ].")
        self._store = Store(url, options)

    def file(self, path: Path) -> InputFile:
        return RemoteFile(self._url(path), self._store)

    def exists(self, path: Path) -> bool:
        return self._store.kind_of(self._url(path)) is not None

    def read_text(self, path: Path) -> str:
        data: bytes = self._store.call(self._url(path), lambda system, at: system.cat_file(at))
        return data.decode()

    def replace_text(self, path: Path, text: str) -> None:
        def replace(system: Any, at: str) -> None:
            system.pipe_file(f"{at}.new", text.encode())
            system.mv(f"{at}.new", at)

        self._store.call(self._url(path), replace)

    def remove(self, path: Path) -> None:
        self._store.remove(self._url(path))

    def remove_folder(self, path: Path) -> None:
        self._store.remove_folder(self._url(path))

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Whoever finds only its own ticket in the folder holds the lock. A dead holder's ticket expires."""
        folder, pause = self._url(path), _FIRST_PAUSE
        first_seen: dict[str, float] = {}
        start = time.monotonic()
        # Tickets that meet all lose. So none is put while another is there, and the pauses grow.
        while (others := self._store.sizes(folder)) or not (ticket := self._try_lock(folder)):
            for other in others:
                if time.monotonic() - first_seen.setdefault(other, time.monotonic()) > LOCK_SECONDS:
                    self._store.remove(folder / other)
            if time.monotonic() > max(first_seen.values(), default=start) + 2 * LOCK_SECONDS:
                raise StepError(f"Cannot lock {folder}. Check that its bucket or folder exists, and restart.")
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
        try:
            yield
        finally:
            self._store.remove(folder / ticket)
            self._store.remove_if_empty(folder)

    def stage(self, path: Path, ctx: StepContext, *, is_part: bool) -> Staged:
        return StagedObject(self._store, self._url(path), ctx, is_part=is_part)

    def read_part(self, path: Path, size: int, crc: int) -> Iterator[bytes]:
        segments = Segments(self._store, self._url(path))
        return segments.read(segments.chain(size, crc) or [])

    def _try_lock(self, folder: Url) -> str | None:
        ticket = secrets.token_hex(8)
        self._store.make_folder(folder)
        with suppress(FileNotFoundError):  # The last holder may be removing the folder.
            self._store.put(folder / ticket, b"held")
            if self._store.sizes(folder).keys() == {ticket}:
                return ticket
            self._store.remove(folder / ticket)
        return None

    def _url(self, path: Path) -> Url:
        return self._store.url._replace(path=str(path))
