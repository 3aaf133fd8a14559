"""Input files behind an fsspec URL. They are read in ranges, and each range is checked to be of the same version."""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import time
import weakref
from typing import Any

from batch_celery.errors import InputError
from batch_celery.items.files.storage.base import FileStat, InputFile, OpenFile
from batch_celery.items.files.storage.local import OpenLocalFile, temporary_copy
from batch_celery.items.files.storage.stores import Store, has_version, stat_of
from batch_celery.model import fingerprints
from batch_celery.model.urls import Url

_FIRST_FETCH = 1 << 18
_LARGEST_FETCH = 1 << 23
_CLOCK_TICK = 1.1
"""SFTP, FTP and HTTP give times in whole seconds."""


class RemoteFile(InputFile):
    def __init__(self, url: Url, store: Store, name: str | None = None) -> None:
        super().__init__(name or str(url))
        self.url, self.store = url, store
        self._copy: int | None = None

    def stat(self) -> FileStat | None:
        return self.store.stat(self.url)

    def open(self) -> OpenFile:
        if self._copy is None:
            if (info := self.store.info(self.url)) is None:
                raise self.missing()
            stat = stat_of(info)
            age = time.time() - (stat.modified or 0)
            if not has_version(info) and (stat.modified or 0.5) % 1 == 0 and abs(age) < _CLOCK_TICK:
                time.sleep(_CLOCK_TICK - age)  # Until then, another write could leave the stamp as it is.
            try:
                if stat.stamp and info["size"] is not None and (not self.url.is_http or self._has_ranges(stat.size)):
                    return _OpenRemoteFile(self, stat)
                self._copy = temporary_copy(self._download)
            except FileNotFoundError:
                raise self.missing() from None
            weakref.finalize(self, os.close, self._copy)
        return OpenLocalFile(self, os.dup(self._copy))

    def missing(self) -> InputError:
        return InputError(f"{self.name} does not exist. {self.if_missing or 'Check the URL.'}")

    def _has_ranges(self, size: int) -> bool:
        def probe(system: Any, path: str) -> bool:
            with system.open(path, "rb", cache_type="none", size=size) as file:
                try:
                    file.seek(1)
                    return len(file.read(1)) == 1
                except ValueError:
                    return False

        return size > _FIRST_FETCH and self.store.call(self.url, probe)

    def _download(self, target: io.BufferedIOBase) -> None:
        """One request gives one version, even where nothing else tells the versions apart."""

        def download(system: Any, path: str) -> None:
            target.seek(0)
            target.truncate()
            with system.open(path, "rb", block_size=0) as source:
                shutil.copyfileobj(source, target, 1 << 20)

        self.store.call(self.url, download)


class _OpenRemoteFile(OpenFile):
    def __init__(self, file: RemoteFile, stat: FileStat) -> None:
        super().__init__(file)
        self._remote, self.size, self._stamp = file, stat.size, stat.stamp
        self._head = b""
        """The first bytes, which readers come back to."""
        self._start, self._data, self._ahead, self._end = 0, b"", _FIRST_FETCH, stat.size
        self._hasher, self._hashed = hashlib.sha1(usedforsecurity=False), 0
        self._key = f"{file.store.identity} {file.url} {stat.stamp}"

    def read_at(self, offset: int, size: int) -> bytes:
        parts, end = [], min(offset + size, self.size)
        while offset < end:
            if offset < len(self._head):
                part = self._head[offset:end]
            else:
                if not self._start <= offset < self._start + len(self._data):
                    self._fill(offset, end)
                part = self._data[offset - self._start : end - self._start]
            parts.append(part)
            offset += len(part)
        return b"".join(parts)

    def read_ahead_to(self, end: int | None) -> None:
        self._end = self.size if end is None else min(end, self.size)

    def fingerprint(self) -> str:
        if (digest := fingerprints.known(self._key)) is None:
            self.read_ahead_to(None)
            while self._hashed < self.size:
                self._fill(self._hashed, min(self._hashed + _LARGEST_FETCH, self.size))
            digest = fingerprints.remember(self._key, self._hasher.hexdigest())
        return f"{digest}/{self._stamp}"

    def matches(self, fingerprint: str) -> bool:
        digest, _, stamp = fingerprint.partition("/")
        return stamp == self._stamp or self.fingerprint().startswith(digest)

    def has_changed(self) -> bool:
        return False  # Every fetch has checked that.

    def _fill(self, start: int, needed: int) -> None:
        """Fetch from `start`. While the reads follow one another, each fetch is larger than the last."""
        goes_on = bool(self._data) and start == self._start + len(self._data)
        self._ahead = min(4 * self._ahead, _LARGEST_FETCH) if goes_on else _FIRST_FETCH
        if start < _FIRST_FETCH and not self._head:
            start, needed = 0, max(needed, min(_FIRST_FETCH, self.size))
        self._data = b""
        self._start, self._data = start, self._fetch(start, max(needed, min(start + self._ahead, self._end)))
        if start == 0:
            self._head = self._data[:_FIRST_FETCH]
        if start <= self._hashed < start + len(self._data):
            self._hasher.update(memoryview(self._data)[self._hashed - start :])
            self._hashed = start + len(self._data)

    def _fetch(self, start: int, end: int) -> bytes:
        def fetch(system: Any, path: str) -> bytes | None:
            try:
                data: bytes = system.cat_file(path, start=start, end=end)
            except Exception:
                if stat_of(system.info(path)).stamp == self._stamp:
                    raise
                return None  # The range may lie past the end of the new version.
            # Checked after the read, so that no byte of a changed file gets out.
            system.invalidate_cache()
            if stat_of(system.info(path)).stamp != self._stamp:
                return None
            if len(data) != end - start:
                raise ConnectionError(f"it gave {len(data):,} bytes for a range of {end - start:,}")
            return data

        try:
            data = self._remote.store.call(self._remote.url, fetch)
        except FileNotFoundError:
            raise self._remote.missing() from None
        return self.refuse_change() if data is None else data
