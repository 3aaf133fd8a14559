"""Writes mapped objects through the step's session."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.exc import StaleDataError

from batch_celery.errors import StepError
from batch_celery.model.items import Writer

if TYPE_CHECKING:
    from batch_celery.runtime.context import StepContext

_KEYS_PER_QUERY = 500


class OrmWriter(Writer[Any]):
    """Inserts new ORM objects and saves the changes made to loaded ones, with the ORM's cascades and events.

    With `merge`, a new object whose primary key is there already updates that row.
    """

    sql_only = True

    def __init__(self, *, merge: bool = False) -> None:
        self.merge = merge

    def upsert_keys(self, ctx: StepContext) -> list[tuple[str, ...]]:
        return [()] if self.merge else []

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        self._ctx = ctx

    def write(self, items: Sequence[Any]) -> None:
        session = self._ctx.session
        states = list(map(_state, items))
        loaded = _load(session, [state for state in states if state.detached])
        for item, state in zip(items, states, strict=True):
            if state.detached:
                _apply_changes(session, state, loaded)
            elif self.merge:
                session.merge(item)
            else:
                session.add(item)
        session.flush()


def _state(item: Any) -> InstanceState[Any]:
    state = sa.inspect(item, raiseerr=False)
    if not isinstance(state, InstanceState):
        raise StepError(f"OrmWriter takes mapped objects, not a {type(item).__name__}. TableWriter takes plain rows.")
    return state


def _load(session: Session, states: list[InstanceState[Any]]) -> dict[Any, Any]:
    """Fetch the rows many at a time. The session forgets them unless they are held."""
    loaded = {}
    for mapper in {state.mapper for state in states}:
        keys = [state.identity for state in states if state.mapper is mapper]
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            wanted = sa.tuple_(*mapper.primary_key).in_(keys[start : start + _KEYS_PER_QUERY])
            for row in session.scalars(sa.select(mapper).where(wanted)).unique():
                loaded[sa.inspect(row).key] = row
    return loaded


def _apply_changes(session: Session, state: InstanceState[Any], loaded: dict[Any, Any]) -> None:
    """Save through a copy: a rollback wipes the changes of an object in the session, and a retry would lose them."""
    if state.key not in loaded:
        raise StaleDataError(f"{state.class_.__name__} {state.identity} was deleted after it was read.")
    with session.no_autoflush:
        merged = session.merge(state.obj())
    # What the job did not change may have been changed by others since it was read.
    untouched = [each.key for each in state.mapper.column_attrs if each.key in state.unmodified]
    if stale := [name for name in untouched if sa.inspect(merged).attrs[name].history.has_changes()]:
        session.expire(merged, stale)
