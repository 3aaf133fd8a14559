"""Finds input files, and reads each as UTF-8 bytes, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import fnmatch
import glob
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, Protocol, Self, TypeAlias, TypeVar, cast

from batch_celery.errors import InputError
from batch_celery.items.files.file_kinds import SIGNATURE_SIZE, check_is_text
from batch_celery.model import fingerprints
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, resolve
from batch_celery.runtime import missing_outputs

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A file, a pattern with `*` or `?`, or a list of those."""

HEAD_SIZE = 1 << 18
_TAIL_SIZE = 1 << 12

# No real text holds a lone surrogate, so it marks the place of bytes that do not decode.
_MARK = "\udcff"
codecs.register_error("batch_celery.mark", lambda error: (_MARK, cast(UnicodeDecodeError, error).end))


class _InFile(Protocol):
    def _replace(self, *, path: str) -> Self: ...


_SpanT = TypeVar("_SpanT", bound=_InFile)


def is_pattern(path: str) -> bool:
    return ("*" in path or "?" in path) and not os.path.exists(path)


def find_files(given: Late[Paths], ctx: StepContext) -> list[str]:
    """Absolute paths, each once: a list keeps its order, and a pattern's matches are sorted."""
    found: list[str] = []
    for path in _as_list(given, ctx):
        if is_pattern(path):
            missing_outputs.check_pattern(partial(_would_match, path))
        matches = _matches(path) if is_pattern(path) else [path]
        if not matches:
            raise InputError(
                f"No file matches {os.path.abspath(path)}. Check the pattern, and that workers can see it."
            )
        found += map(os.path.abspath, matches)
    if not found:
        raise InputError("The list of input files is empty. Give at least one.")
    return list(dict.fromkeys(found))


def _matches(pattern: str) -> list[str]:
    """The files that a pattern names. Brackets in it are plain text."""
    # A launch makes a relative pattern absolute, and escapes the folder with `glob.escape`. So try the pattern with no
    # escapes first, and then with those.
    for escaped_signs in ("", "[", "[*?"):
        parts = re.split(rf"(\[[{re.escape(escaped_signs)}]\])", pattern) if escaped_signs else [pattern]
        escaped = "".join(part if index % 2 else part.replace("[", "[[]") for index, part in enumerate(parts))
        if files := sorted(filter(os.path.isfile, glob.glob(escaped, recursive=True))):
            break
    return files


def _would_match(pattern: str, path: str) -> bool:
    pattern = os.path.abspath(pattern)
    if "**" not in pattern and pattern.count(os.sep) != path.count(os.sep):
        return False
    pattern = pattern.replace(f"**{os.sep}", "*")
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, pattern.replace("[", "[[]"))


def own_files(given: Late[Paths], ctx: StepContext) -> list[str]:
    """Like `find_files`, but without the files that belong to other partitions."""
    among, own = ctx.partition.get("own_file", (None, None))
    return [own] if among and among == paths_digest(given, ctx) else find_files(given, ctx)


def follow_path(spans: list[_SpanT], given: Late[Paths], ctx: StepContext) -> list[_SpanT]:
    """Use the current path for a single file, which a restart may have changed. The fingerprint is checked later."""
    path: Any = resolve(given, ctx)
    return [spans[0]._replace(path=os.path.abspath(path))] if len(spans) == 1 and _is_one_file(path) else spans


def _as_list(given: Late[Paths], ctx: StepContext) -> list[str]:
    paths: Any = resolve(given, ctx)
    return [os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def paths_digest(given: Late[Paths], ctx: StepContext) -> str:
    """A short digest of the paths, by which a reader sees that its partitioner was given the same ones."""
    return hashlib.sha256(repr(_as_list(given, ctx)).encode()).hexdigest()[:16]


def _is_one_file(paths: object) -> bool:
    return isinstance(paths, str | os.PathLike) and os.path.isfile(paths)


class TextFile:
    """An open file. Offsets count the bytes of its text in UTF-8, which for most files are its own bytes."""

    def __init__(self, path: str, encoding: str) -> None:
        self.path = path
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        self.is_gzip = path.lower().endswith(".gz")
        self.is_plain = self.encoding == "utf-8" and not self.is_gzip
        if not os.path.isfile(path):
            what = "is not a regular file, so it cannot be read twice" if os.path.exists(path) else "does not exist"
            raise InputError(f"{path} {what}. Give the path of a file that every worker can see.")
        with self.translating_errors():
            self._raw = open(path, "rb")  # noqa: SIM115
        self.fd = self._raw.fileno()
        self._stamp = fingerprints.stamp(self.fd)
        self._fingerprint: str | None = None
        self._text: io.TextIOWrapper | None = None
        self._ahead = b""

    def close(self) -> None:
        self._raw.close()

    def expect(self, fingerprint: str) -> None:
        """Fail unless the file has these bytes, now and at every later read."""
        self._fingerprint = fingerprint
        with self.translating_errors():
            if not fingerprints.matches(self.fd, fingerprint):
                raise InputError(
                    f"{self.path} has changed since this job began to read it, so going on could lose or repeat rows. "
                    "Restart the job once the file is written in full. It goes on only if the rows that it has "
                    "committed are unchanged."
                )

    def seek(self, offset: int) -> None:
        if self.is_plain:
            self._raw.seek(offset)
            return
        self._rewind("strict")
        while offset and (data := self.read(min(offset, 1 << 20))):
            offset -= len(data)

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end."""
        with self.translating_errors():
            if self._text is None:
                data = self._raw.read(size)
            else:
                data = self._ahead + self._text.read(max(0, size - len(self._ahead))).encode()
                data, self._ahead = data[:size], data[size:]
            # Checked after the read, so that no byte of a changed file gets out.
            if self._fingerprint is not None and (stamp := fingerprints.stamp(self.fd)) != self._stamp:
                self.expect(self._fingerprint)
                self._stamp = stamp
        return data

    def head(self) -> tuple[int, list[str], bool]:
        """The length of the byte order mark, the first whole lines, and whether they are all that there is."""
        with self.translating_errors():
            signature = os.pread(self.fd, SIGNATURE_SIZE, 0)
            if self.is_gzip and not signature:
                raise EOFError("it is empty")
            if not (self.is_gzip and signature.startswith(b"\x1f\x8b")):
                check_is_text(self.path, signature)
        self.seek(0)
        data = self.read(HEAD_SIZE)
        if self.encoding != "utf-8" and signature.startswith(codecs.BOM_UTF8):
            raise InputError(
                f"{self.path}, line 1: the file is marked as UTF-8, not {self.encoding}. Leave encoding out."
            )
        start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        lines, is_all = data[start:].splitlines(keepends=True), len(data) < HEAD_SIZE
        # An export of zero rows is an empty file. One of only blank lines is probably broken.
        if is_all and data[start:].isspace():
            raise InputError(f"{self.path} is empty but for blank lines. Check the export that made it.")
        with self.translating_errors():
            return start, [line.decode() for line in (lines if is_all else lines[:-1])], is_all

    def tail(self) -> bytes:
        """The last bytes of the text, or none if they can only be reached by reading it all."""
        with self.translating_errors():
            start = max(0, os.fstat(self.fd).st_size - _TAIL_SIZE)
            return os.pread(self.fd, _TAIL_SIZE, start) if self.is_plain else b""

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn errors of reading and decoding into ones that say where, and what to do."""
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{self.path}, line {self._undecodable_line()}: the bytes are not {self.encoding} text. Set encoding "
                "to the one the file was saved in, such as encoding='cp1252' or encoding='utf-16'."
            ) from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} is not a whole gzip file ({error}). Fetch it again.") from error
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}. Mend that and restart.") from error

    def _rewind(self, errors: str) -> io.TextIOWrapper:
        if self._text is not None:
            self._text.detach()  # Otherwise garbage collection of the wrapper would close the file.
        self._raw.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=self._raw)) if self.is_gzip else self._raw
        self._text, self._ahead = io.TextIOWrapper(stream, self.encoding, errors, newline=""), b""
        return self._text

    def _undecodable_line(self) -> int:
        line, text = 1, self._rewind("batch_celery.mark")
        try:
            while (part := text.readline(1 << 20)) and _MARK not in part:
                line += part.endswith(("\n", "\r"))
        except (UnicodeError, OSError, EOFError, zlib.error):
            pass  # It fails on this line in some other way too.
        return line
