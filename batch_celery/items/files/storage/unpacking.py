"""Reads what a compressed file or a zip holds, up to a limit."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, cast

from batch_celery.errors import InputError
from batch_celery.items.files.file_kinds import workbook_kind
from batch_celery.items.files.storage.base import OpenFile
from batch_celery.model.raising import contextmanager

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_ALWAYS_ALLOWED = 256 << 20
_MOST_GROWTH = 200
"""Real data seldom packs to less than a fiftieth. Repeated bytes pack to a thousandth or less."""

_EXTENSIONS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zip": "zip"}
SIGNATURES = {"gzip": b"\x1f\x8b", "bzip2": b"BZh", "xz": b"\xfd7zXZ\x00", "zip": b"PK"}
_CERTAIN = {"gzip": rb"\x1f\x8b\x08", "bzip2": rb"BZh[1-9]1AY&SY", "xz": rb"\xfd7zXZ\x00", "zip": rb"PK\x03\x04"}
_OPENERS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\.[^/.]|Thumbs\.db$|desktop\.ini$)", re.IGNORECASE)
"""What file managers add to a zip."""


def compression_of(file: OpenFile) -> str | None:
    if file.file.member is not None:
        return "zip"
    if not file.file.has_extension:
        start = file.read_at(0, 10)
        return next((kind for kind, signature in _CERTAIN.items() if re.match(signature, start)), None)
    return next((kind for extension, kind in _EXTENSIONS.items() if file.name.lower().endswith(extension)), None)


def unpacked(file: OpenFile) -> IO[bytes]:
    """The content from its first byte. Closing it leaves `file` open."""
    file.seek(0)
    file.read_ahead_to(None)
    return io.BufferedReader(_Unpacked(file, compression_of(file)), 1 << 16)


def content_digest(file: OpenFile) -> str:
    """The same for the same content, however it is packed. Packing adds a name and a time, so those bytes differ."""
    if compression := compression_of(file):
        with suppress(InputError):  # Its reader will say what is wrong, or has a higher limit.
            if compression != "zip" or file.file.member is not None:
                return _digest(unpacked(file))
            check_unpacked_size(file, sum((sizes := members(file)).values()))
            digests = []
            for name in sizes:
                with file.file.with_member(name).open() as member:
                    digests.append(_digest(unpacked(member)))
            return digests[0] if len(digests) == 1 else _digest(io.BytesIO(repr(sorted(digests)).encode()))
    digest = file.fingerprint().partition("/")[0]
    return digest if file.file.member is None else _digest(io.BytesIO(repr([digest, file.file.member]).encode()))


def check_unpacked_size(file: OpenFile, size: int) -> None:
    limit = file.file.max_unpacked_size or max(_ALWAYS_ALLOWED, _MOST_GROWTH * file.size)
    if size > limit:
        raise InputError(
            f"{file.name} unpacks to more than the limit of {limit:,} bytes, from {file.size:,}. If you trust the "
            "file, raise max_unpacked_size."
        )


def members(file: OpenFile) -> dict[str, int]:
    """The unpacked size of each file in a zip, by its name. Folders and clutter are left out."""
    with _translating_errors(file, "zip"), zipfile.ZipFile(file) as archive:
        return {name: entry.file_size for name, entry in _entries(archive)}


class _Unpacked(io.RawIOBase):
    def __init__(self, file: OpenFile, compression: str | None) -> None:
        self._file, self._compression, self._count = file, compression, 0
        with _translating_errors(file, compression):
            if compression is None:
                self._stream = cast(IO[bytes], file)
            elif not file.size:
                raise EOFError("it is empty")
            else:
                self._stream = _open_member(file) if compression == "zip" else _OPENERS[compression](file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        view = memoryview(buffer)
        with _translating_errors(self._file, self._compression):
            data = self._stream.read(len(view))
        self._count += len(data)
        if self._compression:
            check_unpacked_size(self._file, self._count)
        view[: len(data)] = data
        return len(data)


def _digest(content: IO[bytes]) -> str:
    """As in a fingerprint."""
    hasher = hashlib.sha1(usedforsecurity=False)
    while block := content.read(1 << 20):
        hasher.update(block)
    return hasher.hexdigest()[:24]


def _entries(archive: zipfile.ZipFile) -> list[tuple[str, zipfile.ZipInfo]]:
    # Some Windows programs write backslashes.
    named = ((entry.filename.replace("\\", "/").removeprefix("./"), entry) for entry in archive.infolist())
    return [(name, entry) for name, entry in named if not name.endswith("/") and not _CLUTTER.search(name)]


def _open_member(file: OpenFile) -> IO[bytes]:
    archive, wanted = zipfile.ZipFile(file), file.file.member
    if wanted is None and (workbook := workbook_kind(archive.namelist())):
        raise InputError(f"{file.name} is {workbook}, not text. Read an xlsx file with ExcelReader, or save it as CSV.")
    entries = _entries(archive)
    listed = ", ".join(repr(name) for name, _ in entries[:10]) + (" and more" if len(entries) > 10 else "")
    found = [entry for name, entry in entries if wanted in (None, name)]
    if not found:
        raise InputError(f"{file.name} does not exist or is empty: the zip holds {listed or 'no file'}.")
    if len(found) > 1:
        raise InputError(
            f"{file.name} holds {len(found)} files: {listed}. Send one file a zip. Or put the file's name or a pattern "
            f"after the zip's path, as in {file.name.rpartition('/')[2]}/*.csv."
            if wanted is None
            else f"{file.name} is in the zip {len(found)} times. Pack it again."
        )
    if found[0].flag_bits & 1:
        raise InputError(f"{file.name} is encrypted. Unpack it with its password, or ask for a zip without one.")
    # zipfile would unpack the other methods that it knows without a bound on memory.
    if found[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        method = zipfile.compressor_names.get(found[0].compress_type, "an unknown method")  # type: ignore[attr-defined]
        raise InputError(f"{file.name} is packed with {method}. Unpack it, or pack it again with deflate.")
    check_unpacked_size(file, found[0].file_size)
    return archive.open(found[0])


@contextmanager
def _translating_errors(file: OpenFile, compression: str | None) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        NotImplementedError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        raise InputError(f"{file.name} is not a whole {compression} file ({error}). Fetch it again.") from error
