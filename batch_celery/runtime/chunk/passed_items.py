"""Tells whether a reader with resume="count" gives the same items as before, without storing them."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import islice
from os import PathLike, fspath
from pathlib import PurePath
from uuid import UUID
from zlib import crc32

from batch_celery.runtime.chunk.identity import own_id

_ID = "#id"
_SCALARS = (str, int, float, bytes, Decimal, date, time, UUID, PurePath)
_MOST_FIELDS = 32
_SAMPLE_ITEMS = 10_000
_DEPTH = 2


class FieldSums:
    """A checksum of each field over all items, whatever their order. An item with an id has just that field."""

    def __init__(self) -> None:
        self.sums: dict[str, int] = {}

    def add(self, items: Iterable[object]) -> None:
        for item in items:
            self._add(_fields(item, by_id=True))

    def replay(self, items: Iterable[object], before: dict[str, int] | None) -> tuple[int, object, bool]:
        """Add the items. Returns their number, the last one, and whether they are those that gave the sums `before`.

        The step may have changed some fields, so it is enough that the unchanged ones tell the items apart.
        """
        count, item, sample = 0, None, []
        for count, item in enumerate(items, 1):
            # An item that is kept in memory may have got its id from the step.
            self._add(fields := _fields(item, by_id=before is None or _ID in before))
            if count <= _SAMPLE_ITEMS:
                sample.append(fields)
        if not before:
            return count, item, True
        same = [name for name in before if self.sums.get(name) == before[name]]
        return (
            count,
            item,
            len(same) == len(before)
            or (bool(same) and _count_distinct(sample, same) == _count_distinct(sample, before)),
        )

    def _add(self, fields: dict[str, int]) -> None:
        sums = self.sums
        for name, checksum in fields.items():
            if name in sums or len(sums) < _MOST_FIELDS:
                # Plain sums of the CRCs of similar texts are too often equal.
                sums[name] = (sums.get(name, 0) + checksum * checksum) % (1 << 53)


def _count_distinct(sample: list[dict[str, int]], names: Iterable[str]) -> int:
    return len({tuple(map(fields.get, names)) for fields in sample})


def _fields(item: object, *, by_id: bool) -> dict[str, int]:
    if isinstance(item, _SCALARS):
        return {"": _checksum(item)}
    if by_id and isinstance(found := own_id(item), (*_SCALARS, tuple)):
        return {_ID: _checksum(found)}
    fields: dict[str, int] = {}
    _collect(item, "", _DEPTH, fields)
    return fields


def _collect(value: object, path: str, depth: int, fields: dict[str, int]) -> None:
    if isinstance(value, Mapping):
        parts: Iterable[tuple[object, object]] = value.items()
    elif isinstance(value, Sequence):
        parts = enumerate(value)
    elif isinstance(value, PathLike):
        parts = [("path", fspath(value))]
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        parts = ((name, getattr(value, name, None)) for name in names if not name.startswith(("__", "_sa_")))
    for name, part in islice(parts, _MOST_FIELDS):
        if isinstance(part, _SCALARS):
            fields[f"{path}.{name!a}"] = _checksum(part)
        elif depth > 1 and part is not None:
            _collect(part, f"{path}.{name!a}", depth - 1, fields)


def _checksum(value: object) -> int:
    return crc32(value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace"))
