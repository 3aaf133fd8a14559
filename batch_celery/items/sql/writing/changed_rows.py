"""Carries the changes to a mapped item from the call of a `ForEach` to `OrmWriter`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from batch_celery.runtime.chunk.calls.records import ChangedRow, class_name, class_named
from batch_celery.runtime.orm.graph import state_of
from batch_celery.runtime.orm.history import FROM_OTHER_DATABASE, as_read, changed_in_place, plain_columns, same

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def as_changed_row(item: object) -> ChangedRow | None:
    state = state_of(item)
    if state is None or state.key is None or state.was_deleted or FROM_OTHER_DATABASE in state.__dict__:
        return None
    touched = plain_columns(state).intersection([*state.committed_state, *changed_in_place(state)])
    now = {key: state.dict.get(key) for key in sorted(touched)}
    values = {key: value for key, value in now.items() if not same(value, as_read(state, key))}
    return ChangedRow(class_name(state.class_), list(state.identity), values)


def with_objects(session: Session, item: Any) -> Any:
    """The item, with a changed object of the session in the place of each `ChangedRow`."""
    if type(item) is list and any(isinstance(part, ChangedRow) for part in item):
        return [with_objects(session, part) for part in item]
    if not isinstance(item, ChangedRow):
        return item
    from sqlalchemy.orm.attributes import flag_modified  # The ORM is slow to import.

    loaded = session.get_one(class_named(item.model), tuple(item.key))
    for key, value in item.values.items():
        vars(loaded)[key] = value  # Validators have run in the call, and must not change the value again.
        flag_modified(loaded, key)
    return loaded
