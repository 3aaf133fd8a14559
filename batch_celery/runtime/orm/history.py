"""What a mapped object's columns held when they were read, and whether they have changed."""

import pickle
from collections.abc import Collection
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from sqlalchemy import ClauseElement

from batch_celery.runtime.orm.graph import State
from batch_celery.runtime.undo.snapshots import IMMUTABLE

UNKNOWN: Any = object()
FROM_READER = "batch_celery.from_reader"
"""Its value is the id of the reader's session."""
FROM_OTHER_DATABASE = "batch_celery.from_other_database"
_COPIES = "batch_celery.copies"
_NO_COPIES: dict[str, bytes] = {}


def copy_mutables(state: State, keys: Collection[str] | None = None) -> dict[str, bytes]:
    """Pickles of the column values that can change in place, such as JSON."""
    copies: dict[str, bytes] = {}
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
    copies = copy_mutables(state, keys)
    if keys is not None and (before := _copies(state)):
        copies = {key: each for key, each in before.items() if key not in keys} | copies
    # The dict is replaced and never changed, so a `Memento` need not copy it, and objects can share an empty one.
    state.__dict__[_COPIES] = copies or _NO_COPIES


def is_from_reader(state: State) -> bool:
    return FROM_READER in state.__dict__


def is_with_reader(state: State) -> bool:
    """Whether no other session has taken it since the reader loaded it. This is far quicker than `state.detached`."""
    return bool(state.__dict__.get(FROM_READER, UNKNOWN) == state.session_id)


def is_detached(state: State) -> bool:
    return is_with_reader(state) or bool(state.detached)


def note_if_new(state: State) -> None:
    if _COPIES not in state.__dict__:
        note_as_read(state, state.dict.keys() - state.committed_state.keys())


def differs(value: object, pickled: bytes) -> bool:
    return pickle.dumps(value) != pickled and not same(value, pickle.loads(pickled))


def changed_in_place(state: State) -> list[str]:
    """The columns that have changed without the ORM's noticing."""
    if not (copies := state.__dict__.get(_COPIES)):
        return []
    # After `order.log += [entry]`, the ORM compares the changed list with itself.
    fields = state.dict
    return [
        key for key in copies if key in fields and not was_replaced(state, key) and differs(fields[key], copies[key])
    ]


def was_replaced(state: State, key: str) -> bool:
    """Whether an attribute was set to another value than the one in the ORM's history."""
    if key not in state.committed_state:
        return False
    value = state.dict.get(key)
    return is_sql(value) or not same(value, state.committed_state[key])


def has_changes(state: State) -> bool:
    return bool(state.committed_state or changed_in_place(state))


def has_sql(state: State) -> bool:
    """Whether an attribute was set to a SQL expression."""
    fields = state.dict
    for key in state.committed_state:  # noqa: SIM110
        if type(value := fields.get(key)) not in IMMUTABLE and is_sql(value):
            return True
    return False


def as_read(state: State, key: str) -> Any:
    """An attribute's value when it was read or last saved, or `UNKNOWN`."""
    if (pickled := state.__dict__.get(_COPIES, _NO_COPIES).get(key)) and key not in state.expired_attributes:
        return pickle.loads(pickled)
    changed = state.committed_state
    value = changed[key] if key in changed else state.dict.get(key, UNKNOWN)
    return UNKNOWN if type(value) not in IMMUTABLE and type(value).__name__ == "LoaderCallableStatus" else value


def is_sql(value: object) -> bool:
    return type(value) not in IMMUTABLE and (hasattr(value, "__clause_element__") or isinstance(value, ClauseElement))


def same(one: object, other: object) -> bool:
    if one is other or type(one) in (str, int, date) or (type(one) is Decimal and one.is_finite()):
        return one is other or (one == other) is True
    # Comparing pickles works for NaN, for arrays, and for classes without __eq__.
    return (exact(one) == exact(other)) is True or (
        type(one) is type(other) and not isinstance(one, datetime) and pickle.dumps(one) == pickle.dumps(other)
    )


def exact(value: object) -> object:
    """Convert a time to UTC. Within one zone, Python finds the two passes of autumn's repeated hour equal."""
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo is not None else value


def _copies(state: State) -> dict[str, bytes]:
    copies: dict[str, bytes] = state.__dict__.get(_COPIES, _NO_COPIES)
    return copies
