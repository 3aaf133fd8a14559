"""Stores the records in a call's result as JSON, and makes them again for the writer.

A record is stored as its class's name and its fields. Stored text can name only a class that is loaded already and is
one of the kinds below, so it cannot run other code, as a pickle could.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel

from batch_celery.errors import NotStorable, StepError
from batch_celery.model.json_strings import JsonString

_TAG = "$record"

_packed_classes: dict[str, type] = {}
"""A class that is defined in a function cannot be found through its module."""


class _Kind(NamedTuple):
    fields_of: Callable[[Any], Mapping[str, object]]
    make: Callable[[Any, dict[str, Any]], object]


@dataclasses.dataclass(frozen=True)
class ChangedRow:
    """Stands for a loaded item that its call has returned. The writer loads the row again, and sets the values."""

    model: str
    key: list[object]
    values: dict[str, object]
    database: str | None = None
    """The alias that it was read from, in Django."""


def class_name(cls: type) -> str:
    _packed_classes[name := f"{cls.__module__}:{cls.__qualname__}"] = cls
    return name


def class_named(name: str) -> Any:
    cls = _packed_classes.get(name) or _loaded_class(name)
    if cls is None or _kind_of(cls) is None:
        raise StepError(
            f"A finished call has returned a {name}, but this process has no such class. Define it at the top level "
            "of that module, import the module where the job is defined, and restart. The call is not repeated."
        )
    return cls


def pack(value: object) -> object:
    """Replace each record by a dict. Values that are neither records nor containers are left for `codec`."""
    cls: type = type(value)
    if (kind := _kind_of(cls)) is not None:
        return {_TAG: class_name(cls), "fields": _each(pack, kind.fields_of(value))}
    if isinstance(value, Mapping):
        # A service's answer may have the tag as a key of its own.
        return {_TAG: None, "fields": _each(pack, value)} if _TAG in value else _each(pack, value)
    return list(map(pack, value)) if isinstance(value, list | tuple) else value


def unpack(value: object) -> object:
    if not isinstance(value, dict):
        return list(map(unpack, value)) if isinstance(value, list) else value
    if _TAG not in value:
        return _each(unpack, value)
    name, fields = value[_TAG], _each(unpack, value["fields"])
    if name is None:
        return fields
    kind = _kind_of(cls := class_named(name))
    assert kind is not None
    return kind.make(cls, fields)


def _each(change: Callable[[object], object], fields: Mapping[str, object]) -> dict[str, Any]:
    return {name: change(value) for name, value in fields.items()}


def _loaded_class(name: str) -> type | None:
    module, _, path = name.partition(":")
    parts = path.rpartition("<locals>.")[2].split(".")
    found: object = reduce(lambda outer, part: getattr(outer, part, None), parts, sys.modules.get(module))
    return found if isinstance(found, type) else None


@lru_cache(256)
def _kind_of(cls: type) -> _Kind | None:
    if cls is JsonString:
        return _Kind(lambda text: {"value": str(text)}, lambda cls, fields: cls(fields["value"]))
    if issubclass(cls, Enum):
        return _Kind(lambda member: {"value": member.value}, lambda cls, fields: cls(fields["value"]))
    if sa.inspect(cls, raiseerr=False) is not None:
        return _Kind(_mapped_fields, _make_mapped)
    if hasattr(getattr(cls, "_meta", None), "concrete_fields"):  # A Django model.
        return _Kind(_django_fields, lambda cls, fields: cls(**fields))
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _Kind(lambda row: row._asdict(), lambda cls, fields: cls._make(fields[name] for name in cls._fields))
    if dataclasses.is_dataclass(cls):
        return _Kind(_dataclass_fields, _make_dataclass)
    if issubclass(cls, BaseModel):
        return _Kind(lambda model: {"values": dict(model), "given": sorted(model.model_fields_set)}, _make_pydantic)
    return None


def _dataclass_fields(record: Any) -> dict[str, object]:
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _make_dataclass(cls: type, fields: dict[str, Any]) -> object:
    """Its `__post_init__` has run once, and must not change the values again. Nor must pydantic's validators."""
    record: object = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _make_pydantic(cls: type[BaseModel], fields: dict[str, Any]) -> object:
    return cls.model_construct(_fields_set=set(fields["given"]), **fields["values"])


def _mapped_fields(record: Any) -> dict[str, object]:
    state = sa.inspect(record)
    if not state.transient:
        raise _not_new(record)
    return {each.key: state.dict[each.key] for each in state.mapper.attrs if each.key in state.dict}


def _make_mapped(cls: type, fields: dict[str, Any]) -> object:
    mapper: Any = sa.inspect(cls)
    mapper.registry.configure()
    record = mapper.class_manager.new_instance()
    for name, value in fields.items():
        setattr(record, name, value)
    return record


def _django_fields(record: Any) -> dict[str, object]:
    if not record._state.adding:
        raise _not_new(record)
    fields = {}
    for field in record._meta.concrete_fields:
        parent = record._state.fields_cache.get(field.name)
        if parent is not None and parent._state.adding:
            fields[field.name] = parent
        elif field.attname in vars(record):
            fields[field.attname] = vars(record)[field.attname]
    return fields


def _not_new(record: object) -> NotStorable:
    return NotStorable(
        f"it holds a {type(record).__name__} that belongs to the database already. To refer to that row, use its id. "
        "Only the call's own item may be returned, alone or in a list, to a ModelWriter or an OrmWriter."
    )
