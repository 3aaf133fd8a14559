"""Telling which item is which, from one attempt at a step to the next."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import PurePath
from typing import Any
from uuid import UUID


def own_id(item: Any) -> Any:
    """The primary key of a mapped object, or a field named `id`."""
    if (state := getattr(item, "_sa_instance_state", None)) is not None and state.identity:
        return state.identity[0] if len(state.identity) == 1 else state.identity
    return item.get("id") if isinstance(item, Mapping) else getattr(item, "id", None)


def mark(item: Any) -> str | None:
    """A digest of an item's id or first field, if that can name it. The rest of a row is the step's to change."""
    if (found := own_id(item)) is not None:
        item = found
    if isinstance(item, Mapping):
        item = next(iter(item.values()), None)
    elif isinstance(item, Sequence) and not isinstance(item, str | bytes):
        item = next(iter(item), None)
    if not isinstance(item, str | bytes | int | date | UUID | PurePath) or isinstance(item, bool | datetime):
        return None
    return hashlib.sha256(ascii(str(item)).encode()).hexdigest()[:16]


def digest(value: Any) -> str:
    """A digest of all that a value holds, which is the same in every process."""
    return hashlib.sha256(json.dumps(_plain(value, 8)).encode()).hexdigest()[:24]


def _plain(value: Any, depth: int) -> Any:
    if not depth:
        return None
    if isinstance(value, Mapping):
        return sorted(([str(key), _plain(each, depth - 1)] for key, each in value.items()), key=lambda pair: pair[0])
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(each, depth - 1) for each in value]
    # The default text of an object is its address.
    if (text := str(value)) == object.__repr__(value):
        return _plain(object.__getstate__(value), depth - 1)
    return text
