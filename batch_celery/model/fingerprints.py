"""Tells whether a file still holds the bytes that it held when a job began."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterable

# Digests by stamp, so that a process reads a copied file once and not once for each partition.
_known: dict[str, str] = {}


def stamp(fd: int) -> str:
    """A cheap value that every write changes, as do a copy and a touch."""
    return stamp_of(os.fstat(fd))


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size:x}.{status.st_ino:x}.{status.st_mtime_ns:x}.{status.st_ctime_ns:x}"


def fingerprint(fd: int) -> str:
    """A digest of the bytes, a slash, and the file's stamp. While the stamp is the same, so is the digest."""
    before, settled = stamp(fd), _is_settled(fd)
    if (digest := _known.get(before)) is None:
        hasher, offset = hashlib.sha1(usedforsecurity=False), 0
        while data := os.pread(fd, 1 << 20, offset):
            hasher.update(data)
            offset += len(data)
        digest = hasher.hexdigest()[:24]
    if not settled or stamp(fd) != before:
        return f"{digest}/"
    return f"{remember(before, digest)}/{before}"


def known(stamp: str) -> str | None:
    return _known.get(stamp)


def remember(stamp: str, sha1: str) -> str:
    """Keep the digest of the file with this stamp, and return it as fingerprints have it."""
    if len(_known) >= 1000:
        _known.clear()
    _known[stamp] = digest = sha1[:24]
    return digest


def matches(fd: int, earlier: str) -> bool:
    digest, _, earlier_stamp = earlier.partition("/")
    return stamp(fd) == earlier_stamp or fingerprint(fd).startswith(digest)


def of_path(path: str) -> str | None:
    """The fingerprint of a file, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return fingerprint(file.fileno())
    except OSError:
        return None


def holds(path: str, earlier: Iterable[str]) -> bool:
    """Whether the file matches each of the `earlier` fingerprints. False if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return all(matches(file.fileno(), each) for each in earlier)
    except OSError:
        return False


def _is_settled(fd: int) -> bool:
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    changed = os.fstat(fd).st_ctime_ns
    tick = 0.05 if changed % 10**9 else 2
    return time.time() - changed / 1e9 > tick
