"""Converts the items that a writer is given to mappings from name to value."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel

from batch_celery.errors import StepError
from batch_celery.model.json_strings import mark_json_strings
from batch_celery.runtime.orm.json_columns import json_attributes

Record = Mapping[str, Any]

_BLOCK_ITEMS = 256  # This many items stay in the CPU's cache while each of their columns is taken.


@lru_cache(1024)
def normalized_name(name: str) -> str:
    """Normalise a name for matching: drop its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


@lru_cache(64)
def dict_maker(keys: tuple[str, ...]) -> Callable[[Sequence[Sequence[object]]], list[dict[str, object]]]:
    """A function from columns to dicts, three times as fast as `dict(zip(...))`. No key goes into the `eval`."""
    numbers = range(len(keys))
    pairs, values = ", ".join(f"k{n}: v{n}" for n in numbers), ", ".join(f"v{n}" for n in numbers)
    source = f"lambda columns: [{{{pairs}}} for [{values}] in zip(*columns)]"
    maker: Callable[..., list[dict[str, object]]] = eval(source, {f"k{n}": keys[n] for n in numbers})
    return maker


def is_batch(items: object) -> bool:
    """Recognise an Arrow batch or table without importing the optional package."""
    return hasattr(items, "to_pylist")


def as_rows(items: Any) -> Sequence[Any]:
    rows: Sequence[Any] = items.to_pylist() if is_batch(items) else items
    return rows


def as_mappings(items: Any, *, only_assigned: bool = False) -> Sequence[Record]:
    """With `only_assigned`, a new ORM object has no keys for the attributes that were never set."""
    rows = as_rows(items)
    kinds = set(map(type, rows))
    if kinds == {dict}:
        return rows
    views = {kind: _view(kind, only_assigned) for kind in kinds}
    return [views[type(row)](row) for row in rows]


def as_columns(items: Sequence[Any]) -> dict[str, list[Any]] | None:
    """The values by name, if the items are dicts with the same keys or objects of one dataclass. Otherwise None."""
    kinds = set(map(type, items))
    getters: dict[str, Callable[[Any], object]]
    if kinds == {dict} and len(set(map(len, items))) == 1:
        getters = {key: itemgetter(key) for key in items[0]}
    elif len(kinds) == 1 and isinstance(view := _view(kinds.pop(), False), _Attributes):
        getters = {name: attrgetter(name) for name in view.names}
    else:
        return None
    columns: dict[str, list[Any]] = {name: [] for name in getters}
    try:
        for start in range(0, len(items), _BLOCK_ITEMS):
            block = items[start : start + _BLOCK_ITEMS]
            for name, getter in getters.items():
                columns[name] += map(getter, block)
    except KeyError:  # The dicts have equally many keys, but not the same ones.
        return None
    return columns


@dataclasses.dataclass
class _Attributes:
    """The view of a dataclass."""

    names: list[str]

    def __call__(self, item: object) -> Record:
        return {name: getattr(item, name) for name in self.names}


@lru_cache(256)
def _view(kind: type, only_assigned: bool) -> Callable[[Any], Record]:
    as_json = json_attributes(kind)
    if issubclass(kind, Mapping):
        return dict
    if sa.inspect(kind, raiseerr=False) is not None:
        return lambda item: mark_json_strings(_orm_attributes(item, only_assigned), as_json)
    if fields := getattr(getattr(kind, "_meta", None), "concrete_fields", None):  # A Django model.
        return lambda item: mark_json_strings(
            {each.attname: getattr(item, each.attname) for each in fields if each.attname in vars(item)}, as_json
        )
    if hasattr(kind, "_asdict"):
        return lambda row: row._asdict()
    if dataclasses.is_dataclass(kind):
        return _Attributes([field.name for field in dataclasses.fields(kind)])
    if issubclass(kind, BaseModel):
        return lambda model: model.model_dump(by_alias=False)
    raise StepError(
        f"An item of type {kind.__name__} has no named values to write. Give the writer dicts, dataclasses, "
        "named tuples, pydantic models or ORM objects."
    )


def _orm_attributes(item: Any, only_assigned: bool) -> dict[str, Any]:
    """The columns of a mapped object. As in the ORM, what a new object leaves at None is left to the defaults."""
    state = sa.inspect(item)
    names = [each.key for each in state.mapper.column_attrs if isinstance(each.expression, sa.Column)]
    if state.has_identity:
        return {name: getattr(item, name) for name in names}
    defaulted = {name for name, column in state.mapper.columns.items() if name in names and _has_default(column)}
    if only_assigned:
        names = [name for name in names if name in state.dict]
    return {name: value for name in names if (value := state.dict.get(name)) is not None or name not in defaulted}


def _has_default(column: sa.Column[Any]) -> bool:
    return column.default is not None or column.server_default is not None
