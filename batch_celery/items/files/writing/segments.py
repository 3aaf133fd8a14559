"""The unfinished output behind a URL: a folder with one object for each commit, since objects cannot grow.

A segment's name gives the size and the checksum of the output before and after it. So a checkpoint needs only the last
pair, from which the chain leads back to the first byte. What a former owner adds later is on no such chain.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from batch_celery.items.files.storage.stores import Store
from batch_celery.model.urls import Url

_NAME = re.compile(r"([0-9a-f]+)\.([0-9a-f]+)-([0-9a-f]+)\.([0-9a-f]+)\.[0-9a-f]+")
BLOCK = 1 << 23
_MOST_AT_ONCE = 32


class Point(NamedTuple):
    size: int
    crc: int


class Segment(NamedTuple):
    name: str
    size: int


class Segments:
    def __init__(self, store: Store, folder: Url) -> None:
        self._store, self.folder = store, folder

    def add(self, start: Point, end: Point, data: bytes) -> None:
        # The random end keeps two owners from writing one file, which over SFTP is not atomic.
        name = f"{start.size:012x}.{start.crc:x}-{end.size:x}.{end.crc:x}.{secrets.token_hex(4)}"
        self._store.put(self.folder / name, data)

    def chain(self, size: int, crc: int) -> list[Segment] | None:
        """The segments that make up the output of this size and checksum. None if one is missing."""
        before: dict[Point, tuple[Point, Segment]] = {}
        for name, length in self._store.sizes(self.folder).items():
            if match := _NAME.fullmatch(name):
                numbers = [int(number, 16) for number in match.groups()]
                start, end = Point(*numbers[:2]), Point(*numbers[2:])
                if 0 < length == end.size - start.size:
                    before[end] = start, Segment(name, length)
        point, chain = Point(size, crc), []
        while point.size:
            if point not in before:
                return None
            point, segment = before[point]
            chain.append(segment)
        return chain[::-1]

    def read(self, chain: Sequence[Segment]) -> Iterator[bytes]:
        """Small segments are fetched side by side."""
        batch: list[Segment] = []
        for index, segment in enumerate(chain, 1):
            batch.append(segment)
            if index == len(chain) or len(batch) == _MOST_AT_ONCE or sum(each.size for each in batch) >= BLOCK:
                yield from self._store.call(self.folder, partial(_fetch, batch))
                batch = []


def _fetch(batch: list[Segment], system: Any, folder: str) -> list[bytes]:
    paths = [f"{folder}/{each.name}" for each in batch]
    found: list[Any] = system.cat_ranges(paths, [0] * len(batch), [each.size for each in batch])
    for each in found:
        if isinstance(each, Exception):
            raise each
    return found
