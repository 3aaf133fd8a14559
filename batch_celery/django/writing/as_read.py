"""Remembers the values with which a step loaded each model instance, so that its changes can be found.

Django keeps no such record, and has no signal for loading or refreshing. So two methods of `Model` are wrapped while
a `QuerySetReader`, a `ModelWriter` or a `ForEach` is open. They record nothing for other threads.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple
from uuid import uuid4

from django.db.models import Model
from django.db.models.signals import post_save, pre_save

from batch_celery.django.orm.participant import has_joined
from batch_celery.django.orm.patches import Patches, connected, wrapped
from batch_celery.django.writing.stale_saves import StaleSaves, changed_number
from batch_celery.django.writing.values import comparable, row_of, same
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.orm.conflicts import Conflict
from batch_celery.runtime.orm.json_columns import mark_object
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
    """Records the instances that the running step loads. The reader and the writers of a claim share one."""

    def __init__(self, claim: ClaimedUnit) -> None:
        self.claim = claim
        self.stale_saves = StaleSaves()
        self.guards_saves = False
        """Only a reader or a writer does that, since it tells the tracker where a chunk ends."""
        self.keeps_values = False
        """Only a step that may change instances needs `AsRead`, which is slow to make for JSON."""
        self.check_filtered: Callable[[], None] | None = None
        """Is set by `watch_items`."""
        self.name = uuid4().hex
        self.chunk = 0
        self.copies: dict[tuple[object, object], list[Any]] | None = None
        """The instances of each row that were loaded in the open chunk."""

    def add_writer(self) -> None:
        self.keeps_values = True
        self.copies = {} if self.claim.checkpoint.item_by_item else None

    def end_chunk(self) -> None:
        if self.check_filtered is not None:
            self.check_filtered()
        self.chunk += 1
        self.stale_saves.end_chunk()
        if self.copies:
            self.copies.clear()

    def note_loaded(self, instance: Any) -> None:
        mark_object(instance)
        if self.guards_saves:
            self.stale_saves.note_loaded(instance)
        if not self.keeps_values:
            return
        values = vars(instance).copy()
        del values["_state"]
        if not IMMUTABLE.issuperset(map(type, values.values())):
            values = _present_values(instance, instance._meta.concrete_fields)
        instance._state.batch_as_read = AsRead(self.name, values)
        if self.copies is not None:
            self.copies.setdefault(row_of(instance), []).append(instance)

    def note_stored(self, instance: Any, names: Collection[str] | None, *, is_saved: bool) -> None:
        """These fields, or all, have just been saved or refreshed."""
        if self.guards_saves:
            self.stale_saves.note_stored(instance, names, is_saved=is_saved)
        if not self.keeps_values:
            return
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


@contextmanager
def tracked(claim: ClaimedUnit, *, guards_saves: bool = True) -> Iterator[Tracker]:
    # A step may call job.run, whose steps then run in the same thread.
    if (tracker := tracking.get()) is not None and tracker.claim is claim:
        tracker.guards_saves |= guards_saves
        yield tracker
        return
    token = tracking.set(tracker := Tracker(claim))
    tracker.guards_saves = guards_saves
    _patches.acquire()
    try:
        yield tracker
    finally:
        _patches.release()
        tracking.reset(token)


def as_read(instance: Any) -> AsRead | None:
    return getattr(instance._state, "batch_as_read", None)


def note_unknown(instance: Any) -> None:
    """Record an instance that the step did not load, so that a change to it is refused instead of lost."""
    if as_read(instance) is None and not instance._state.adding:
        instance._state.batch_as_read = AsRead("", _present_values(instance, instance._meta.concrete_fields))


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


def _check_save(instance: Any, update_fields: Collection[str] | None, using: str, **rest: object) -> None:
    tracker = tracking.get()
    if tracker is None or not tracker.guards_saves or instance._state.adding or not has_joined(using):
        return
    row, claim = f"{type(instance).__name__} {instance.pk}", tracker.claim
    # Once items are written one at a time, the chunk does what a plain loop would.
    if not claim.checkpoint.item_by_item and (name := tracker.stale_saves.stale_field(instance, update_fields)):
        raise Conflict(f"save() would undo a change to {name} of {row}, which was loaded twice", item_by_item=True)
    if claim.unit.is_partition and (name := changed_number(instance, update_fields, using)):
        raise Conflict(f"{name} of {row} has changed since it was loaded, and save() would undo that")


def _note_save(instance: Any, update_fields: Collection[str] | None, **rest: object) -> None:
    if (tracker := tracking.get()) is not None:
        tracker.note_stored(instance, update_fields, is_saved=True)


_patches = Patches(
    lambda: [
        wrapped(Model, "from_db", _noting_loads),
        wrapped(Model, "refresh_from_db", _noting_refreshes),
        connected(pre_save, _check_save),
        connected(post_save, _note_save),
    ]
)
