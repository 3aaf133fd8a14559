"""Putting a mapped object back as it was."""

import pickle
from collections.abc import Iterator
from typing import Any

from batch_celery.runtime.orm.graph import State
from batch_celery.runtime.orm.history import UNKNOWN, as_read, changed_in_place, copy_mutables, differs, same

_CONTAINERS = (dict, list, set)
_NOTHING: dict[str, Any] = {}


class Memento:
    """An object's attributes, history and identity at one moment."""

    __slots__ = ("committed", "contents", "expired", "fields", "instance", "members", "own", "state")

    def __init__(self, state: State, *, contents: bool = False) -> None:
        """With `contents`, it also covers changes to the object's collections and JSON values."""
        self.state, self.instance, self.fields = state, state.obj(), state.dict.copy()
        # A chunk keeps thousands of these. An empty container for each would keep the garbage collector busy.
        self.committed = state.committed_state.copy() if state.committed_state else _NOTHING
        self.expired = tuple(state.expired_attributes)
        self.own = own = state.__dict__.copy()
        for name in ("parents", "callables"):
            if name in own:
                own[name] = own[name].copy()
        if queued := own.get("_pending_mutations"):
            own["_pending_mutations"] = {key: _copy_queue(each) for key, each in queued.items()}
        self.contents = (contents and copy_mutables(state)) or _NOTHING
        self.members = _NOTHING
        for key in state.manager._collection_impl_keys if contents else ():
            if isinstance(value := self.fields.get(key), _CONTAINERS):
                self.members = self.members | {key: dict(value) if isinstance(value, dict) else list(value)}

    def changed_columns(self) -> Iterator[str]:
        for key in self.state.mapper.column_attrs.keys():  # noqa: SIM118
            before, now = self.fields.get(key, UNKNOWN), self.state.dict.get(key, UNKNOWN)
            if before is UNKNOWN and key not in self.state.committed_state:  # It has only been loaded since.
                continue
            if not same(now, before) or (key in self.contents and differs(now, self.contents[key])):
                yield key

    def changed_links(self) -> list[str]:
        """The relationships that hold other objects now."""
        state, changed = self.state, []
        for key in state.committed_state:
            if key in state.mapper.relationships:
                now = state.dict.get(key)
                if hasattr(now, "_sa_adapter"):
                    is_same = set(map(id, now._sa_adapter)) == set(map(id, _members(self.members.get(key, ()))))
                else:
                    is_same = now is self.fields.get(key)
                changed += [] if is_same else [key]
        return changed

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
        _refill(state.__dict__, self.own)
        state.committed_state, state.expired_attributes = self.committed.copy(), set(self.expired)
        for key in state.manager._collection_impl_keys.intersection(self.fields):
            # Expiring a collection, or assigning another in its place, has cut it off from its object.
            if getattr(adapter := getattr(self.fields[key], "_sa_adapter", False), "invalidated", adapter is None):
                from sqlalchemy.orm.collections import CollectionAdapter

                CollectionAdapter(state.manager[key].impl, state, self.fields[key])
        for key, members in self.members.items():
            _refill(self.fields[key], members)
        for key, pickled in self.contents.items():
            if differs(self.fields[key], pickled):
                _set_back(state.dict, key, pickle.loads(pickled))


def revert(state: State) -> None:
    """Drop the unsaved changes of an object that is in no session."""
    fields = state.dict
    for key in (*state.committed_state, *changed_in_place(state)):
        if (before := as_read(state, key)) is UNKNOWN:
            fields.pop(key, None)
            state.expired_attributes.add(key)
        elif hasattr(fields.get(key), "_sa_adapter"):
            _refill_collection(fields[key], _members(before))
        elif not hasattr(before, "added_items"):  # That is a write-only collection's history.
            _set_back(fields, key, before)
    state.__dict__.pop("parents", None)
    state._commit_all(fields)


def _set_back(fields: dict[str, Any], key: str, value: object) -> None:
    """A container keeps its identity, since the ORM may be tracking it."""
    if any(isinstance(fields.get(key), kind) and isinstance(value, kind) for kind in _CONTAINERS):
        _refill(fields[key], value)
    else:
        fields[key] = value


def _copy_queue(queued: Any) -> Any:
    copy = type(queued)()
    copy.added_items, copy.deleted_items = queued.added_items.copy(), queued.deleted_items.copy()
    return copy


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
