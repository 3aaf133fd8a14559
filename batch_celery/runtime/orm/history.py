"""What a mapped object's columns held when they were read, and whether they have changed."""

import pickle
from collections.abc import Collection
from datetime import UTC, datetime
from enum import Enum
from functools import lru_cache
from typing import Any

from sqlalchemy import ClauseElement

from batch_celery.runtime.orm.graph import State
from batch_celery.runtime.undo.snapshots import IMMUTABLE

UNKNOWN: Any = object()
FROM_READER = "batch_celery.from_reader"
FROM_OTHER_DATABASE = "batch_celery.from_other_database"
_COPIES = "batch_celery.copies"


def copy_mutables(state: State, keys: Collection[str] | None = None) -> dict[str, bytes]:
    """Pickles of the column values that can change in place, such as JSON."""
    copies = {}
    fields = state.dict
    for key in _column_keys(state.mapper):
        if type(value := fields.get(key)) in IMMUTABLE or (keys is not None and key not in keys):
            continue
        if type(value) in (dict, list) or not (isinstance(value, Enum) or is_sql(value)):
            try:
                copies[key] = pickle.dumps(value)
            except (pickle.PicklingError, AttributeError, TypeError):
                continue
    return copies


@lru_cache(1024)
def _column_keys(mapper: Any) -> tuple[str, ...]:
    return tuple(mapper.column_attrs.keys())


def plain_columns(state: State) -> set[str]:
    """The columns that are no part of the primary key."""
    mapper = state.mapper
    return set(_column_keys(mapper)) - {mapper.get_property_by_column(each).key for each in mapper.primary_key}


def note_as_read(state: State, keys: Collection[str] | None = None) -> None:
    """The row holds these values now. They are copied, because the ORM's history misses a change in place."""
    kept = {} if keys is None else {key: each for key, each in _copies(state).items() if key not in keys}
    # A new dict each time, so that a `Memento` need not copy it.
    state.__dict__[_COPIES] = kept | copy_mutables(state, keys)


def is_from_reader(state: State) -> bool:
    return FROM_READER in state.__dict__


def note_if_new(state: State) -> None:
    if _COPIES not in state.__dict__:
        note_as_read(state, state.dict.keys() - state.committed_state.keys())


def differs(value: object, pickled: bytes) -> bool:
    return pickle.dumps(value) != pickled and not same(value, pickle.loads(pickled))


def changed_in_place(state: State) -> list[str]:
    """The columns that have changed without the ORM's noticing."""
    if not (copies := _copies(state)):
        return []
    fields = state.dict
    return [
        key
        for key in copies
        if key in fields and key not in state.committed_state and differs(fields[key], copies[key])
    ]


def has_changes(state: State) -> bool:
    return bool(state.committed_state or changed_in_place(state))


def changed_column(state: State) -> str | None:
    return next((key for key in _column_keys(state.mapper) if key in state.committed_state), None)


def as_read(state: State, key: str) -> Any:
    """An attribute's value when it was read or last saved, or `UNKNOWN`."""
    if (pickled := _copies(state).get(key)) and key not in state.expired_attributes:
        return pickle.loads(pickled)
    value = state.committed_state.get(key, state.dict.get(key, UNKNOWN))
    return UNKNOWN if type(value).__name__ == "LoaderCallableStatus" else value


def is_sql(value: object) -> bool:
    return hasattr(value, "__clause_element__") or isinstance(value, ClauseElement)


def same(one: object, other: object) -> bool:
    if one is other or type(one) in (str, int):
        return one is other or (one == other) is True
    # Comparing pickles works for NaN, for arrays, and for classes without __eq__.
    return (exact(one) == exact(other)) is True or (
        type(one) is type(other) and not isinstance(one, datetime) and pickle.dumps(one) == pickle.dumps(other)
    )


def exact(value: object) -> object:
    """Convert a time to UTC. Within one zone, Python finds the two passes of autumn's repeated hour equal."""
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo is not None else value


def _copies(state: State) -> dict[str, bytes]:
    copies: dict[str, bytes] = state.__dict__.get(_COPIES, {})
    return copies
