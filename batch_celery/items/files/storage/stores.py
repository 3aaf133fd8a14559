"""Calls to an fsspec file system: always fresh, tried again after a hiccup, and with errors that show no secret."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import unquote

from batch_celery.errors import BatchError, StepError, StorageUnavailable
from batch_celery.items.files.storage.base import FileStat
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import causes
from batch_celery.model.text import redact
from batch_celery.model.urls import Url

T = TypeVar("T")

PAUSES = (0.2, 1.0, 3.0)
"""The seconds before each new try of a call."""
BUCKET_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
"""With these, the worker's settings say which server is asked. With the others, the URL does."""
_VERSION_KEYS = ("ETag", "etag", "generation")
_TIME_KEYS = ("LastModified", "last_modified", "Last-Modified", "mtime", "modify", "updated", "created")
# These take a local path, another URL or a program as their own location, which no check of ours would see.
_WRAPPERS = frozenset(
    "asynclocal async_wrapper asyncwrapper blockcache cached dask data dir dvc file filecache generic git jlab jupyter "  # noqa: SIM905
    "libarchive local reference simplecache tar zip".split()
)


class Store:
    """The file system behind a URL. It holds no connection, so it is safe across a fork.

    fsspec keeps its instances and its event loop for each process.
    """

    def __init__(self, url: Url, options: Mapping[str, object] | None) -> None:
        if url.protocol in _WRAPPERS or "::" in re.sub(r"^\[.*?]", "", url.host) + url.protocol + url.path:
            raise StepError(
                f"{url} is a chained or special URL, which is not supported. Give a plain path or URL. For a file in "
                "a zip, write it as in orders.zip/orders.csv."
            )
        self.url, self._options = url, dict(options or {})
        self.identity = hashlib.sha256(repr(self._options).encode()).hexdigest()
        """Tells apart equal URLs on different servers."""
        try:
            import fsspec

            self._kind = fsspec.get_filesystem_class(url.protocol)
            if url.protocol in ("sftp", "ssh"):
                from batch_celery.items.files.storage.sftp import CheckedSftp

                self._kind = CheckedSftp
        except ImportError as error:
            raise StepError(
                f"{url} needs a package that is not installed ({error}). Install batch-celery[s3] for s3://, "
                "[sftp] for sftp://, or else [fsspec] and the package for the protocol."
            ) from None
        except ValueError:
            raise StepError(f"fsspec knows no protocol {url.protocol!r}, as in {url}. Check the URL.") from None

    def call(self, url: Url, action: Callable[[Any, str], T]) -> T:
        """Call `action(file_system, path)`, which must be safe to repeat. A missing file raises FileNotFoundError."""
        for pause in (*PAUSES, None):
            try:
                system = self._connect()
                system.invalidate_cache()  # A listing that was kept would hide a change.
                return action(system, self.path_of(url))
            except BatchError:
                raise
            except Exception as error:
                if type(error).__name__ == "SoftTimeLimitExceeded":  # Celery's, which this layer cannot import.
                    raise
                failure = self._explain(url, error)
            # Raised outside the handler, since the first error may quote the URL with its credentials.
            if pause is None or not isinstance(failure, StorageUnavailable):
                raise failure
            self._kind.clear_instance_cache()  # The instance may hold a dead connection.
            time.sleep(pause)
        raise AssertionError

    def path_of(self, url: Url) -> str:
        if url.is_http:
            return url.with_secrets
        # Given the real path, fsspec would cut it at a ? or a #.
        root: str = self._kind._strip_protocol(f"{url.root}/_")
        return root.removesuffix("/_") + url.path + url.query

    def info(self, url: Url) -> Mapping[str, Any] | None:
        """What fsspec knows of a file. None if it is missing, or is a folder."""
        with suppress(FileNotFoundError):
            info: Mapping[str, Any] = self.call(url, lambda system, path: system.info(path))
            return info if info["type"] == "file" else None
        return None

    def kind_of(self, url: Url) -> str | None:
        with suppress(FileNotFoundError):
            return str(self.call(url, lambda system, path: system.info(path))["type"])
        return None

    def missing_folder(self, folder: Url) -> Url | None:
        """In a bucket, a folder exists only while it has files, so just the bucket can be missing."""
        if folder.is_http or folder.protocol == "memory":
            return None
        folder = folder._replace(path="" if folder.protocol in BUCKET_PROTOCOLS else folder.path or "/")
        with suppress(StepError):  # The worker's rights may be for one prefix only.
            return None if self.kind_of(folder) else folder
        return None

    def stat(self, url: Url) -> FileStat | None:
        return None if (info := self.info(url)) is None else stat_of(info)

    def glob(self, pattern: Url) -> list[Url]:
        """The files that match, sorted. As on a disk, brackets are plain text and hidden files are left out."""

        def match(system: Any, path: str) -> list[Url]:
            fixed = path[: path.rfind("/", 0, min(at for sign in "*?" if (at := path.find(sign)) >= 0)) + 1]
            rest = path[len(fixed) :]
            found = system.glob(path.replace("[", "[[]"), detail=True)
            names = (name[len(fixed) :] for name, info in found.items() if info["type"] != "directory")
            shown = (name for name in names if "/." in f"/{rest}" or "/." not in f"/{name}")
            return [pattern._replace(path=pattern.path.removesuffix(rest) + name) for name in sorted(shown)]

        with suppress(FileNotFoundError):
            return self.call(pattern, match)
        return []

    def sizes(self, folder: Url) -> dict[str, int]:
        """The files in a folder, by name."""
        with suppress(FileNotFoundError):
            found = self.call(folder, lambda system, path: system.ls(path, detail=True))
            return {each["name"].rpartition("/")[2]: each["size"] for each in found if each["type"] == "file"}
        return {}

    def put(self, url: Url, data: bytes) -> None:
        self.call(url, lambda system, path: system.pipe_file(path, data))

    def make_folder(self, url: Url) -> None:
        # A bucket has no folders, and fsspec would create the bucket itself if its name were misspelt.
        if url.protocol not in BUCKET_PROTOCOLS:
            with self.expecting(url):
                self.call(url, lambda system, path: system.makedirs(path, exist_ok=True))

    def remove(self, url: Url) -> None:
        with suppress(FileNotFoundError):
            self.call(url, lambda system, path: system.rm_file(path))

    def remove_folder(self, url: Url) -> None:
        with suppress(FileNotFoundError):
            self.call(url, _remove_folder)

    def remove_if_empty(self, folder: Url) -> None:
        def remove(system: Any, path: str) -> None:
            with suppress(OSError):
                system.rmdir(path)

        if folder.protocol not in BUCKET_PROTOCOLS:
            self.call(folder, remove)

    @contextmanager
    def expecting(self, folder: Url) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            missing = self.missing_folder(folder) or folder
            raise StepError(
                f"Cannot write to {missing}: that bucket or folder does not exist. Check the URL."
            ) from None

    def _connect(self) -> Any:
        from_url = self._kind._get_kwargs_from_urls(self.url._replace(path="/").with_secrets)
        from_url |= {key: unquote(from_url[key]) for key in ("username", "password") if from_url.get(key)}
        try:
            return self._kind(**from_url | self._options)
        except FileNotFoundError as error:
            # Callers would take it for a file that is missing on the server.
            name = next((key for key, value in self._options.items() if str(error.filename) in str(value)), "file")
        raise StepError(
            f"The {name} in the storage_options of {self.url} is not on this worker. Mend that and restart."
        )

    def _explain(self, url: Url, error: Exception) -> Exception:
        # For HTTP, fsspec reports every failure as a missing file, with the real one as its cause.
        cause = error.__cause__ if url.is_http and error.__cause__ else error
        status = getattr(cause, "status", None)
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            return FileNotFoundError(str(url))
        reason = f"{type(cause).__name__}: {cause}"
        for secret in sorted({*url.secrets, *_texts(self._options)}, key=len, reverse=True):
            reason = reason.replace(secret, "***")
        reason = f"HTTP status {status}" if url.is_http and status else redact(reason).rstrip(": .")
        names = " ".join(type(link).__name__ for link in causes(cause))
        if status in (400, 401, 403) or any(word in names for word in ("Permission", "Credentials", "Authentication")):
            return StepError(f"Access to {url} was refused ({reason}). Check the credentials and restart.")
        if isinstance(cause, TypeError):
            return StepError(f"The storage_options do not fit {url} ({reason}). Mend them and restart.")
        return StorageUnavailable(
            f"The storage of {url} cannot be reached, or fails ({reason}). Restart once it works."
        )


def _remove_folder(system: Any, path: str) -> None:
    if hasattr(system, "abort_mpu"):
        # S3 keeps, and bills, the parts of an upload whose process was killed. No listing of files shows them.
        bucket, key, _ = system.split_path(path)
        with suppress(PermissionError):
            for upload in system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/").get("Uploads", ()):
                if upload["Key"].startswith(f"{key}/"):
                    system.abort_mpu(bucket, upload["Key"], upload["UploadId"])
    system.rm(path, recursive=True)


def stat_of(info: Mapping[str, Any]) -> FileStat:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    written = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    stamp = hashlib.sha256(f"{info['size']} {version or written}".encode()).hexdigest()[:24]
    return FileStat(info["size"] or 0, stamp if version or written else "", _seconds(written))


def has_version(info: Mapping[str, Any]) -> bool:
    """Whether the stamp tells apart two writes within one second."""
    return any(info.get(key) for key in _VERSION_KEYS)


def _seconds(when: object) -> float | None:
    if isinstance(when, str):
        text = when
        for parse in (parsedate_to_datetime, datetime.fromisoformat, _ftp_time):
            with suppress(ValueError):
                when = parse(text)
    if isinstance(when, datetime):
        return (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()
    return when if isinstance(when, int | float) else None


def _ftp_time(text: str) -> datetime:
    return datetime.strptime(text[:14], "%Y%m%d%H%M%S")


def _texts(options: object) -> Iterator[str]:
    """The values that an error must not quote. An endpoint is no secret, and helps to find the fault."""
    if isinstance(options, Mapping):
        for key, value in options.items():
            if key != "endpoint_url":
                yield from _texts(value)
    elif isinstance(options, str) and len(options) > 3:
        yield options
