"""Tells whether a page that is fetched again still has its items in their places."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import accumulate
from pathlib import PurePath
from uuid import UUID

from batch_celery.model.caching import cached_property
from batch_celery.runtime.chunk.identity import digest, own_id

_ID = ["id"]
_LIKE_AN_ID = re.compile(r"(^|[._])(?i:id|uuid|guid|pk|key|sku|number|ref|reference)$|[a-z](Id|ID)$")
_SCALARS = (str, bytes, int, float, Decimal, date, time, UUID, PurePath, Enum, type(None))
_DEPTH = 3
_MODULUS = 1 << 64


class PageIdentity:
    """Identifies each item of a page by the fields that tell the items apart. The step may change any other field."""

    def __init__(self, page: Sequence[object], fields: list[str] | None = None) -> None:
        """Call it before a processor can change the items. `fields` are those that an earlier fetch chose."""
        ids = [None if (found := own_id(item)) is None else str(found) for item in page]
        if fields == _ID or (fields is None and None not in ids and len(set(ids)) == len(ids)):
            self.fields, self._names = _ID, [[each] for each in ids]
        else:
            rows = [_flatten(item, "", _DEPTH) for item in page]
            self.fields = _identifying_fields(rows) if fields is None else fields
            self._names = [[row.get(field) for field in self.fields] for row in rows]

    def of(self, start: int, stop: int) -> str:
        """A digest of these items, whatever their order."""
        return f"{(self._sums[stop] - self._sums[start]) % _MODULUS:x}"

    def names(self) -> list[str]:
        """A short digest of each item."""
        return [each[:5].hex() for each in self._hashes]

    @cached_property
    def _hashes(self) -> list[bytes]:
        return [hashlib.sha256(ascii(name).encode()).digest()[:8] for name in self._names]

    @cached_property
    def _sums(self) -> list[int]:
        return list(accumulate(map(int.from_bytes, self._hashes), initial=0))


def _flatten(value: object, path: str, depth: int) -> dict[str, str]:
    if isinstance(value, _SCALARS):
        return {path: str(value)}
    if isinstance(value, Mapping):
        parts: Iterable[tuple[object, object]] = value.items()
    elif isinstance(value, Sequence):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        parts = [(name, getattr(value, name, None)) for name in names if not name.startswith(("__", "_sa_"))]
    if not (depth and parts):
        return {path: digest(value)}
    return {key: text for name, part in parts for key, text in _flatten(part, f"{path}.{name}", depth - 1).items()}


def _identifying_fields(rows: list[dict[str, str]]) -> list[str]:
    """One field that differs in every row, or else a few that tell most rows apart. Ids and early fields go first."""
    fields = sorted(dict.fromkeys(field for row in rows for field in row), key=lambda f: not _LIKE_AN_ID.search(f))

    def distinct(chosen: list[str]) -> int:
        return len({tuple(map(row.get, chosen)) for row in rows})

    ids = [field for field in fields if _LIKE_AN_ID.search(field)]
    chosen: list[str] = []
    for candidates in (ids, fields):
        if unique := next(([field] for field in candidates if distinct([field]) == len(rows)), None):
            return unique
        for field in candidates:
            chosen += [field] if distinct([*chosen, field]) > distinct(chosen) else []
            if distinct(chosen) == len(rows):
                return chosen
    return chosen or fields[:1]
