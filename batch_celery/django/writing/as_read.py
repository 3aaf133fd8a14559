"""Remembers the values with which a step loaded each model instance, so that its changes can be found.

Django keeps no such record, and has no signal for loading or refreshing. So two methods of `Model` are wrapped while
a `ModelWriter` is open. They record nothing for other threads.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import wraps
from typing import Any, NamedTuple
from uuid import uuid4

from django.db.models import Model
from django.db.models.signals import post_save

from batch_celery.django.orm.patches import Patches, connected, wrapped
from batch_celery.runtime.undo.snapshots import IMMUTABLE

_UNKNOWN = object()


class AsRead(NamedTuple):
    """Is kept in the instance's `_state`. It is replaced and never changed, because copies of the instance share it."""

    tracker: str
    values: Mapping[str, object]
    """The `comparable` value of each loaded field, by its attname."""
    saved: frozenset[str] = frozenset()
    """The fields that were saved in the chunk `saved_in`. The database may have rounded them."""
    saved_in: int = 0


class Tracker:
    """Records the instances that the running step loads. All the writers of a claim share one."""

    def __init__(self, claim: object, *, keeps_copies: bool) -> None:
        self.claim = claim
        self.name = uuid4().hex
        self.chunk = 0
        self.copies: dict[tuple[object, object], list[Any]] | None = {} if keeps_copies else None
        """The instances of each row that were loaded in the open chunk."""

    def end_chunk(self) -> None:
        self.chunk += 1
        if self.copies:
            self.copies.clear()

    def note_loaded(self, instance: Any) -> None:
        values = vars(instance).copy()
        del values["_state"]
        if not IMMUTABLE.issuperset(map(type, values.values())):
            values = _present_values(instance, instance._meta.concrete_fields)
        instance._state.batch_as_read = AsRead(self.name, values)
        if self.copies is not None:
            self.copies.setdefault(row_of(instance), []).append(instance)

    def note_stored(self, instance: Any, names: Iterable[str] | None, *, is_saved: bool) -> None:
        """These fields, or all, have just been saved or refreshed."""
        fields = instance._meta.concrete_fields
        if names is not None:
            wanted = set(names)
            fields = [each for each in fields if each.attname in wanted or each.name in wanted or each.primary_key]
        before, values = as_read(instance) or AsRead(self.name, {}), _present_values(instance, fields)
        if names is not None and not before.values:
            return  # Its other fields may have changed already.
        saved = self.held(before).union(values) if is_saved else self.held(before).difference(values)
        name = self.name if names is None else before.tracker
        instance._state.batch_as_read = AsRead(name, {**before.values, **values}, saved, self.chunk)

    def held(self, record: AsRead) -> frozenset[str]:
        """The fields that the open chunk has saved, and so has locked."""
        return record.saved if record.saved_in == self.chunk else frozenset()


tracking: ContextVar[Tracker | None] = ContextVar("batch_django_tracker", default=None)


def as_read(instance: Any) -> AsRead | None:
    return getattr(instance._state, "batch_as_read", None)


def note_unknown(instance: Any) -> None:
    """Record an instance that the step did not load, so that a change to it is refused instead of lost."""
    if as_read(instance) is None and not instance._state.adding:
        instance._state.batch_as_read = AsRead("", _present_values(instance, instance._meta.concrete_fields))


def row_of(instance: Any) -> tuple[object, object]:
    return instance._meta.concrete_model, instance.pk


def changed_fields(instance: Any) -> list[Any]:
    """A deferred field that was set counts as changed. An instance that was not recorded has no known changes."""
    if (record := as_read(instance)) is None:
        return []
    before, now = record.values, vars(instance)
    return [
        field
        for field in instance._meta.concrete_fields
        if (value := now.get(field.attname, _UNKNOWN)) is not (old := before.get(field.attname, _UNKNOWN))
        and value is not _UNKNOWN
        and not field.generated
        and not same(old, comparable(field, value))
    ]


def comparable(field: Any, value: Any) -> object:
    """A stand-in for the value that does not change when the value is changed in place."""
    if type(value) in IMMUTABLE or is_expression(value):
        return value
    if not getattr(value, "_committed", True):  # A new file, which may have the name of the old one.
        return object()
    value = field.get_prep_value(value.value if isinstance(value, Enum) else value)
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, memoryview | bytearray):
        return bytes(value)
    try:
        return (json.dumps(value, sort_keys=True, default=str),)
    except TypeError:  # Keys that cannot be sorted, or that JSON does not have.
        return (str(value),)


def same(one: object, other: object) -> bool:
    if is_expression(one) or is_expression(other):
        return one is other  # An equal expression that was set anew is to be applied again.
    return (one == other and isinstance(one, bool) == isinstance(other, bool)) or (one != one and other != other)


def is_expression(value: object) -> bool:
    return type(value) not in IMMUTABLE and hasattr(value, "resolve_expression")


def _present_values(instance: Any, fields: Iterable[Any]) -> dict[str, object]:
    now = vars(instance)
    return {each.attname: comparable(each, now[each.attname]) for each in fields if each.attname in now}


def _noting_loads(method: Any) -> object:
    from_db = method.__func__

    @wraps(from_db)
    def load(*arguments: Any, **options: Any) -> Any:
        instance = from_db(*arguments, **options)
        if (tracker := tracking.get()) is not None:
            tracker.note_loaded(instance)
        return instance

    return classmethod(load)


def _noting_refreshes(refresh_from_db: Callable[..., None]) -> object:
    @wraps(refresh_from_db)
    def refresh(self: Any, using: str | None = None, fields: Any = None, *arguments: Any, **options: Any) -> None:
        fields = None if fields is None else list(fields)
        refresh_from_db(self, using, fields, *arguments, **options)
        if (tracker := tracking.get()) is not None:
            tracker.note_stored(self, fields, is_saved=False)

    return refresh


def _note_save(instance: Any, update_fields: Iterable[str] | None, **rest: object) -> None:
    if (tracker := tracking.get()) is not None:
        tracker.note_stored(instance, update_fields, is_saved=True)


model_patches = Patches(
    lambda: [
        wrapped(Model, "from_db", _noting_loads),
        wrapped(Model, "refresh_from_db", _noting_refreshes),
        connected(post_save, _note_save),
    ]
)
