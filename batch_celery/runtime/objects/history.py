"""What a mapped object's columns held when they were read, and whether they have changed."""

import pickle
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum
from typing import Any

from sqlalchemy import ClauseElement

from batch_celery.runtime.objects.graph import State
from batch_celery.runtime.snapshots import IMMUTABLE

UNKNOWN: Any = object()
_COPIES = "batch_celery.copies"


def copy_mutables(state: State, keys: Collection[str] | None = None) -> dict[str, bytes]:
    """Pickles of the column values that can change in place, such as JSON."""
    copies = {}
    for key, value in state.dict.items():
        if type(value) in IMMUTABLE or value is state or isinstance(value, Enum):
            continue
        if (keys is None or key in keys) and key in state.mapper.column_attrs and not is_sql(value):
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                copies[key] = pickle.dumps(value)
    return copies


def note_as_read(state: State, keys: Collection[str] | None = None) -> None:
    """The row holds these values now. They are copied, because the ORM's history misses a change in place."""
    kept = {} if keys is None else {key: each for key, each in _copies(state).items() if key not in keys}
    # A new dict each time, so that a `Memento` need not copy it.
    state.__dict__[_COPIES] = kept | copy_mutables(state, keys)


def note_if_new(state: State) -> None:
    if _COPIES not in state.__dict__:
        note_as_read(state, state.dict.keys() - state.committed_state.keys())


def differs(value: Any, pickled: bytes) -> bool:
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


def as_read(state: State, key: str) -> Any:
    """An attribute's value when it was read or last saved, or `UNKNOWN`."""
    if (pickled := _copies(state).get(key)) and key not in state.expired_attributes:
        return pickle.loads(pickled)
    value = state.committed_state.get(key, state.dict.get(key, UNKNOWN))
    return UNKNOWN if type(value).__name__ == "LoaderCallableStatus" else value


def is_sql(value: Any) -> bool:
    return hasattr(value, "__clause_element__") or isinstance(value, ClauseElement)


def same(one: Any, other: Any) -> bool:
    if one is other or type(one) in (str, int):
        return one is other or (one == other) is True
    # Pickles tell for NaN, for arrays, and for classes without __eq__.
    return (exact(one) == exact(other)) is True or (
        type(one) is type(other) and not isinstance(one, datetime) and pickle.dumps(one) == pickle.dumps(other)
    )


def exact(value: Any) -> Any:
    """A time in UTC. Within one zone, Python takes the two passes of autumn's repeated hour for equal."""
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo is not None else value


def _copies(state: State) -> dict[str, bytes]:
    copies: dict[str, bytes] = state.__dict__.get(_COPIES, {})
    return copies
