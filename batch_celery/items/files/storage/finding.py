"""Turns a reader's path into its files."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

from batch_celery.errors import InputError
from batch_celery.items.files.storage.awaited import AwaitedFiles
from batch_celery.items.files.storage.base import InputFile
from batch_celery.items.files.storage.local import GivenFile, LocalFile, can_list, matching_paths
from batch_celery.items.files.storage.remote import RemoteFile
from batch_celery.items.files.storage.settings import Paths, Storage
from batch_celery.items.files.storage.stores import Store
from batch_celery.items.files.storage.trust import check_path
from batch_celery.items.files.storage.unpacking import check_unpacked_size, members
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, resolve
from batch_celery.model.paths import absolute, is_url, would_match
from batch_celery.model.urls import Url
from batch_celery.runtime import missing_outputs

_ZIP = re.compile(r"\.zip(?=/.)", re.IGNORECASE)
_LOCK_FILE = re.compile(r"/~\$[^/]*\.xls[xmb]?$", re.IGNORECASE)


class _InFile(Protocol):
    def _replace(self, *, path: str) -> Self: ...


_SpanT = TypeVar("_SpanT", bound=_InFile)


class InputFiles:
    """The files of one reader in one running step."""

    def __init__(self, path: Late[Paths], storage: Storage, ctx: StepContext) -> None:
        self._storage, self.ctx = storage, ctx
        given: Any = resolve(path, ctx)
        self._is_list = not isinstance(given, str | os.PathLike) and not _is_open(given)
        self._entries: list[str] = []
        """The names and patterns that were given."""
        self._exact: dict[str, InputFile | Url] = {}
        """The entries whose name is not enough to open them."""
        self._remote: dict[str, RemoteFile] = {}
        for each in given if self._is_list else [given]:
            self._add(each, closes=callable(path))
        self._awaited = AwaitedFiles(ctx)
        if self._awaited.found:
            entries = [*map(absolute, self._entries)]
            self._awaited.check({*entries, *(each[: match.end()] for each in entries for match in _ZIP.finditer(each))})

    def find(self) -> list[InputFile]:
        """Each file once. A list keeps its order, and a pattern's matches are sorted. A file need not exist."""
        if not self._entries:
            raise InputError("The list of input files is empty. Give at least one.")
        found: list[InputFile] = []
        for entry in self._entries:
            shown = entry if is_url(entry) else os.path.abspath(entry)
            if self._is_pattern(entry):
                missing_outputs.check_pattern(shown, would_match, lambda name: self.named(name).exists())
            if not (matches := self._inputs(entry)):
                raise InputError(f"No file matches {shown}. Check the pattern, and that workers can see it.")
            found += matches
        return list({file.name: file for file in found}.values())

    def existing(self) -> list[InputFile]:
        """Like `find`, but only the files that are there now, which may be none."""
        found = {file.name: file for entry in self._entries for file in self._inputs(entry)}
        return [file for file in found.values() if file.exists()]

    def missing_folder(self) -> str | None:
        """A folder or a bucket that should hold files, but is not there."""
        for entry in self._entries:
            fixed = re.split(r"(?i)[*?]|\.zip/", entry)[0]
            if is_url(entry):
                url = self._url(entry)
                folder = url._replace(path=url.path[: max(0, len(fixed) - len(url.root))].rpartition("/")[0])
                if missing := self._store(url).missing_folder(folder):
                    return str(missing)
            elif not can_list(local := os.path.abspath(os.path.dirname(fixed))):
                return local
        return None

    def own(self) -> list[InputFile]:
        """Like `find`, but without the files that belong to other partitions."""
        among, own = self.ctx.partition.get("own_file", (None, None))
        return [self.named(own)] if among and among == self.digest() else self.find()

    def named(self, name: str) -> InputFile:
        """The file that had this name when it was found."""
        for match in _ZIP.finditer("" if isinstance(self._exact.get(name), InputFile) else name):
            if (archive := self._whole_file(name[: match.end()])).exists():
                return archive.with_member(name[match.end() + 1 :])
        file = self._whole_file(name)
        file.if_missing = self._awaited.if_missing(file.name)
        return file

    def follow(self, spans: list[_SpanT]) -> list[_SpanT]:
        """Use the current name of a single file, which a restart may have changed. The fingerprint is checked later."""
        if len(spans) > 1 or self._is_list or self._is_pattern(self._entries[0]):
            return spans
        file = self.named(self._entries[0])
        return [spans[0]._replace(path=file.name)] if file.exists() else spans

    def changed(self, name: str, fingerprint: str) -> str | None:
        """See `Reader.changed_file`."""
        return self.named(name).changed_from(fingerprint)

    def needs_more_than_names(self) -> bool:
        """Whether a file is open, or has credentials in its URL."""
        return any(isinstance(each, InputFile) or each.secrets for each in self._exact.values())

    def digest(self) -> str:
        """By this a reader sees that its partitioner was given the same paths."""
        return hashlib.sha256(repr(self._entries).encode()).hexdigest()[:16]

    def _add(self, given: Any, *, closes: bool) -> None:
        exact: InputFile | Url
        if _is_open(given):
            exact = GivenFile(given)
            if closes and hasattr(given, "close"):
                given.close()
        else:
            path = os.fspath(given)
            check_path(path, self._storage, self.ctx)
            if not is_url(path):
                self._entries.append(path)
                return
            exact = Url.parse(path)
        name = first = exact.name if isinstance(exact, InputFile) else str(exact)
        # Two files may differ only in what their names leave out.
        while self._exact.setdefault(name, exact) != exact:
            stem, extension = os.path.splitext(first)
            name = f"{stem} ({len(self._entries) + 1}){extension}" if name == first else f"{name}'"
        if isinstance(exact, InputFile):
            exact.name = name
        self._entries.append(name)

    def _whole_file(self, name: str) -> InputFile:
        file = self._exact.get(name)
        if not isinstance(file, InputFile):
            file = self._remote_file(file or self._url(name), name) if is_url(name) else LocalFile(name)
        file.max_unpacked_size = self._storage.max_unpacked_size
        return file

    def _url(self, name: str) -> Url:
        """A name, with the credentials of the entry that it was found by."""
        url = Url.parse(name, has_query=False)
        for given in self._exact.values():
            if not isinstance(given, Url) or given.root != url.root:
                continue
            if not url.is_http or f"{given.path}/".startswith(f"{url.path}/"):
                return given._replace(path=url.path)
        return url

    def _remote_file(self, url: Url, name: str) -> RemoteFile:
        if name not in self._remote:
            if len(self._remote) > 8:  # One may hold a temporary copy.
                self._remote.clear()
            self._remote[name] = RemoteFile(url, self._store(url), name)
        return self._remote[name]

    def _store(self, url: Url) -> Store:
        options: Mapping[str, object] | None = resolve(self._storage.storage_options, self.ctx)
        return Store(url, options)

    def _is_pattern(self, entry: str) -> bool:
        if ("*" not in entry and "?" not in entry) or isinstance(self._exact.get(entry), InputFile):
            return False
        return not (self._whole_file(entry).exists() if is_url(entry) else os.path.exists(entry))

    def _inputs(self, entry: str) -> list[InputFile]:
        """A pattern leaves out the lock file that Excel keeps beside an open workbook."""
        files = self._matches(entry)
        return [each for each in files if not _LOCK_FILE.search(each.name)] if self._is_pattern(entry) else files

    def _matches(self, entry: str) -> list[InputFile]:
        if not self._is_pattern(entry):
            return [self.named(entry)]
        if self._awaited.found and (names := self._awaited.found.get(absolute(entry))):
            return list(map(self.named, names))
        files = self._search(entry)
        self._awaited.refuse_others(entry, [file.name for file in files])
        return files

    def _search(self, entry: str) -> list[InputFile]:
        for match in _ZIP.finditer(entry):
            if archives := [file for file in self._matches(entry[: match.end()]) if file.exists()]:
                return [file for archive in archives for file in _members(archive, entry[match.end() + 1 :])]
        if not is_url(entry):
            return list(map(self._whole_file, matching_paths(entry)))
        url = self._url(entry)
        if url.is_http:
            raise InputError(f"{entry} is a pattern, but a web server cannot list its files. Give a list of URLs.")
        return [self._whole_file(str(each)) for each in self._store(url).glob(url)]


def _is_open(given: object) -> bool:
    # Asking the object itself would open a Django FieldFile.
    return hasattr(type(given), "read") or (not isinstance(given, os.PathLike) and hasattr(given, "read"))


def _members(archive: InputFile, pattern: str) -> Iterator[InputFile]:
    """People zip a folder as often as its files, so `*` also matches across folders."""
    pattern = pattern.replace("**/", "*").replace("[", "[[]")
    with archive.open() as file:
        sizes = {name: size for name, size in members(file).items() if fnmatch.fnmatchcase(name, pattern)}
        check_unpacked_size(file, sum(sizes.values()))
    return map(archive.with_member, sorted(sizes))
