"""What a mapped object held when it was read, and ways to put it back."""

import pickle
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ClauseElement

from batch_celery.runtime.objects.graph import State

UNKNOWN: Any = object()
_AS_READ = "batch_celery.as_read"
_CONTAINERS = (dict, list, set)


def note_containers(state: State, keys: Iterable[str] | None = None) -> None:
    """Keep a copy of JSON values and arrays as they are read. The ORM's history misses a change in place."""
    fields, columns = state.dict, state.mapper.column_attrs
    for key in fields if keys is None else keys:
        if isinstance(value := fields.get(key), _CONTAINERS) and key in columns:
            note_value(state, key, value)
        elif keys is not None and key in _copies(state):
            vars(state)[_AS_READ] = {name: each for name, each in _copies(state).items() if name != key}


def note_value(state: State, key: str, value: Any) -> None:
    # A new dict each time, so that a `Memento` need not copy it.
    vars(state)[_AS_READ] = {**_copies(state), key: pickle.dumps(value)}


def has_copy(state: State, key: str) -> bool:
    return key in _copies(state)


def note_if_new(state: State) -> None:
    if _AS_READ not in vars(state):
        vars(state)[_AS_READ] = {}
        note_containers(state, [key for key in state.dict if key not in state.committed_state])


def changed_in_place(state: State) -> list[str]:
    """The containers that have changed without the ORM's noticing."""
    loaded = (key for key in _copies(state) if key in state.dict and key not in state.committed_state)
    return [key for key in loaded if not same(state.dict[key], as_read(state, key))]


def has_changes(state: State) -> bool:
    return bool(state.committed_state or changed_in_place(state))


def as_read(state: State, key: str) -> Any:
    """A column's value when it was read or last saved, or `UNKNOWN`."""
    if key in _copies(state) and key not in state.expired_attributes:
        return pickle.loads(_copies(state)[key])
    value = state.committed_state.get(key, state.dict.get(key, UNKNOWN))
    return UNKNOWN if _is_marker(value) else value


def is_sql(value: Any) -> bool:
    return isinstance(value, ClauseElement) or hasattr(value, "__clause_element__")


def same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    # Pickles tell for NaN, for arrays, and for classes without __eq__.
    return (exact(one) == exact(other)) is True or (
        type(one) is type(other) and not isinstance(one, datetime) and pickle.dumps(one) == pickle.dumps(other)
    )


def exact(value: Any) -> Any:
    """A time in UTC. Within one zone, Python takes the two passes of autumn's repeated hour for equal."""
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo is not None else value


def revert(state: State) -> None:
    """Drop the unsaved changes of an object that is in no session."""
    fields = state.dict
    for key in (*state.committed_state, *changed_in_place(state)):
        if (before := as_read(state, key)) is UNKNOWN:
            fields.pop(key, None)
            state.expired_attributes.add(key)
        elif hasattr(fields.get(key), "_sa_adapter"):
            _refill_collection(fields[key], _members(before))
        elif isinstance(fields.get(key), _CONTAINERS) and isinstance(before, _CONTAINERS):
            _refill(fields[key], before)
        elif not hasattr(before, "added_items"):  # That is a write-only collection's history.
            fields[key] = before
    vars(state).pop("parents", None)
    state._commit_all(fields)


class Memento:
    """An object's attributes, history and identity at one moment."""

    __slots__ = ("committed", "contents", "expired", "fields", "instance", "members", "own", "state")

    def __init__(self, state: State, *, contents: bool = False) -> None:
        """With `contents`, it also covers changes to the object's collections and JSON values."""
        self.state, self.instance, self.fields = state, state.obj(), state.dict.copy()
        self.committed, self.expired = state.committed_state.copy(), state.expired_attributes.copy()
        self.own = vars(state).copy()
        for name in ("parents", "callables"):
            if name in self.own:
                self.own[name] = self.own[name].copy()
        if queued := self.own.get("_pending_mutations"):
            self.own["_pending_mutations"] = {key: _copy_queue(each) for key, each in queued.items()}
        self.members: dict[str, Any] = {}
        self.contents: dict[str, bytes] = {}
        for key, value in self.fields.items() if contents else ():
            if isinstance(value, _CONTAINERS):
                if hasattr(value, "_sa_adapter"):
                    self.members[key] = (dict if isinstance(value, dict) else list)(value)
                elif key in state.mapper.column_attrs:
                    self.contents[key] = pickle.dumps(value)

    def changed_column(self) -> str | None:
        for key in self.state.mapper.column_attrs.keys():  # noqa: SIM118
            before = pickle.loads(self.contents[key]) if key in self.contents else self.fields.get(key, UNKNOWN)
            is_loaded_since = before is UNKNOWN and key not in self.state.committed_state
            if not is_loaded_since and not same(self.state.dict.get(key, UNKNOWN), before):
                return str(key)
        return None

    def restore_links(self) -> None:
        """Set the relationships back through the ORM, so that backrefs follow."""
        state, fields = self.state, self.state.dict
        for key in [key for key in state.committed_state if key in state.mapper.relationships]:
            adapter = getattr(fields.get(key), "_sa_adapter", None)
            if adapter is not None:
                before, now = (
                    {id(each): each for each in side} for side in (_members(self.members.get(key, ())), adapter)
                )
                for added in now.keys() - before.keys():
                    adapter.remove_with_event(now[added])
                for removed in before.keys() - now.keys():
                    adapter.append_with_event(before[removed])
            elif not state.mapper.relationships[key].uselist and fields.get(key) is not self.fields.get(key):
                setattr(self.instance, key, self.fields.get(key))

    def restore(self) -> None:
        state = self.state
        _refill(state.dict, self.fields)
        _refill(vars(state), self.own)
        state.committed_state, state.expired_attributes = self.committed.copy(), self.expired.copy()
        for key in state.manager._collection_impl_keys.intersection(self.fields):
            # Expiring a collection, or assigning another in its place, has cut it off from its object.
            if getattr(adapter := getattr(self.fields[key], "_sa_adapter", False), "invalidated", adapter is None):
                from sqlalchemy.orm.collections import CollectionAdapter

                CollectionAdapter(state.manager[key].impl, state, self.fields[key])
        for key, members in self.members.items():
            _refill(self.fields[key], members)
        for key, pickled in self.contents.items():
            _refill(self.fields[key], pickle.loads(pickled))


def _copies(state: State) -> dict[str, bytes]:
    copies: dict[str, bytes] = vars(state).get(_AS_READ, {})
    return copies


def _copy_queue(queued: Any) -> Any:
    copy = type(queued)()
    copy.added_items, copy.deleted_items = queued.added_items.copy(), queued.deleted_items.copy()
    return copy


def _is_marker(value: Any) -> bool:
    return type(value).__name__ == "LoaderCallableStatus"


def _members(collection: Any) -> list[Any]:
    return list(collection.values() if isinstance(collection, dict) else collection)


def _refill(container: Any, values: Any) -> None:
    # The built-in methods, since those of a tracked container would record a change.
    kind: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    kind.clear(container)
    (kind.extend if kind is list else kind.update)(container, values)


def _refill_collection(collection: Any, members: list[Any]) -> None:
    _refill(collection, ())
    collection._sa_adapter.append_multiple_without_event(members)
