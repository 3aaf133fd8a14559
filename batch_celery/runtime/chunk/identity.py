"""Recognises an item when it is read again, by a later claim or a restart."""

import copy
import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any
from uuid import UUID


def own_id(item: object) -> object:
    """The primary key of a mapped object, or a field named `id`."""
    if (state := getattr(item, "_sa_instance_state", None)) is not None and state.identity:
        return state.identity[0] if len(state.identity) == 1 else state.identity
    if hasattr(item, "_state") and (key := getattr(item, "pk", None)) is not None:  # One of Django's instances.
        return key
    return item.get("id") if isinstance(item, Mapping) else getattr(item, "id", None)


def mark(item: object) -> str | None:
    """A digest of an item's id or first field, if that can identify it. The step may change the other fields."""
    if (found := own_id(item)) is not None:
        item = found
    if isinstance(item, Mapping):
        item = next(iter(item.values()), None)
    elif isinstance(item, Sequence) and not isinstance(item, str | bytes):
        item = next(iter(item), None)
    return hashlib.sha256(ascii(str(item)).encode()).hexdigest()[:16] if _can_identify(item) else None


def _can_identify(value: object) -> bool:
    return isinstance(value, str | bytes | int | date | UUID | PurePath) and not isinstance(value, bool | datetime)


class Names:
    """Stand-ins that name items as they were read, whatever user code does to them afterwards."""

    def __init__(self, *, by_all_fields: bool) -> None:
        self._stand_in = copy_of if by_all_fields else name_of
        self._ids: list[object] = []
        self._others: dict[int, object] = {}

    def add(self, items: list[Any]) -> None:
        # Most rows have an id. Keeping only the id saves making an object for each.
        ids = [item.get("id") for item in items if type(item) is dict] or _id_attributes(items)
        if len(ids) < len(items) or (not all(ids) and None in ids):  # `all` is the quicker test.
            ids = [None] * len(items)
            self._others.update(enumerate(map(self._stand_in, items), len(self._ids)))
        self._ids += ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> object:
        return self._others[index] if self._ids[index] is None else {"id": self._ids[index]}


def _id_attributes(items: list[Any]) -> list[object]:
    """`own_id` of each item, if they are of one class for which that is the attribute `id`. Otherwise no ids."""
    if len(set(map(type, items))) != 1 or isinstance(first := items[0], Mapping):
        return []
    if hasattr(first, "_sa_instance_state") or hasattr(first, "_state") or not hasattr(first, "id"):
        return []
    return [getattr(item, "id", None) for item in items]


def name_of(item: object) -> object:
    """A stand-in with the item's present `own_id` and `mark`, which is cheap enough to make for every item."""
    if type(item) is dict:
        if (found := item.get("id")) is not None:
            return {"id": found}
        return [next(iter(item.values()), None)]
    if hasattr(item, "_sa_instance_state") and item._sa_instance_state.identity:
        return item
    if (found := own_id(item)) is not None:
        return {"id": found}
    if isinstance(item, Mapping | list):
        return [next(iter(item.values() if isinstance(item, Mapping) else item), None)]
    return item if isinstance(item, Sequence) or _can_identify(item) else None


def copy_of(item: object) -> object:
    """A stand-in with the item's id or, if it has none, with all of its present fields."""
    if (found := own_id(item)) is not None:
        return {"id": found}
    if isinstance(item, Mapping):
        return dict(item)
    # A copy of an open file or the like would close it when it is collected.
    if not hasattr(item, "__del__"):
        with suppress(Exception):
            return copy.copy(item)
    return item


def digest(value: object) -> str:
    """A digest of all that a value holds, which is the same in every process."""
    return hashlib.sha256(json.dumps(_plain(value, 8)).encode()).hexdigest()[:24]


def _plain(value: object, depth: int) -> Any:
    if not depth:
        return None
    if isinstance(value, Mapping):
        return sorted(([str(key), _plain(each, depth - 1)] for key, each in value.items()), key=lambda pair: pair[0])
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(each, depth - 1) for each in value]
    if dataclasses.is_dataclass(value):
        return _plain({each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.repr}, depth)
    if isinstance(value, SimpleNamespace):
        return _plain(vars(value), depth)
    # The default text of an object is its address.
    if (text := str(value)) == object.__repr__(value):
        return _plain(object.__getstate__(value), depth - 1)
    return text
