"""Refuses a write that saves only a part of what was done to loaded objects.

Unsaved changes are fine if they only prepare an export or a copy. They count as lost in two cases:

- The write updates the items' own table.
- The writer made the changes itself, and saved other things through `ctx.session`.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from batch_celery.errors import StepError
from batch_celery.runtime.orm.graph import State, reachable, states_in
from batch_celery.runtime.orm.history import UNKNOWN, as_read, changed_in_place, is_sql, same

if TYPE_CHECKING:
    from batch_celery.runtime.orm.saving import SavingSession


class Unsaved:
    """Follows the items of one write."""

    def __init__(self, items: Sequence[object]) -> None:
        self._roots = [state for item in items for state in states_in(item)]
        self._before = self._changes()
        self._updated_on: sa.Connection | None = None
        self.has_saved = False
        """The writer has saved some object through the session."""

    def note_update(self, table: Any, connection: sa.Connection) -> None:
        """The writer updates rows of this table without the ORM's cascades."""
        own = {each.fullname for mapper in {state.mapper for state in self._roots} for each in mapper.tables}
        if table.fullname in own:
            self._updated_on = connection

    def check(self, session: "SavingSession | None") -> None:
        if not self._roots or not (self._updated_on or self.has_saved):
            return
        wanted: dict[State, set[str]] = {}
        for (state, key), value in self._changes().items():
            is_from_writer = self._before.get((state, key), UNKNOWN) is not value
            if (self._updated_on or is_from_writer) and not (session and state in session.attached):
                wanted.setdefault(state, set()).add(key)
        if wanted and (connection := self._updated_on or (session and session.connection())):
            _refuse_if_not_stored(connection, wanted)

    def _changes(self) -> dict[tuple[State, str], Any]:
        return {
            (state, key): state.dict.get(key)
            for state in reachable(self._roots)
            if state.key is not None and not state.was_deleted
            for key in (*state.committed_state, *changed_in_place(state))
            if key in state.mapper.column_attrs
        }


def _is_lost(read: Any, value: Any, stored: Any) -> bool:
    """Whether the row lacks the new `value`.

    A number must match to the stored precision, since differing from `read` may be someone else's doing. Any other
    value may be stored in another form, so it counts as lost only if the row still holds what was read.
    """
    if type(value) in (int, Decimal) and type(stored) in (int, Decimal) and Decimal(stored).is_finite():
        last_place = Decimal(1).scaleb(int(Decimal(stored).as_tuple().exponent))
        return bool(Decimal(value).is_finite() and abs(stored - value) >= last_place)
    return same(stored, read)


def _refuse_if_not_stored(connection: sa.Connection, wanted: dict[State, set[str]]) -> None:
    """Compare with the rows, since the writer may have stored the values with SQL of its own."""
    from sqlalchemy.orm import Session

    from batch_celery.runtime.orm.checks import stored_values

    # The objects may come from another database.
    tables = {table for state in wanted for table in state.mapper.tables}
    here = {table for table in tables if sa.inspect(connection).has_table(table.name, table.schema)}
    wanted = {state: keys for state, keys in wanted.items() if here.issuperset(state.mapper.tables)}
    with Session(connection, join_transaction_mode="rollback_only") as session:
        rows = list(stored_values(session, wanted))
    for state, row in rows:
        for key in sorted(wanted[state]) if row else ():
            read, value = as_read(state, key), state.dict.get(key)
            if (is_sql(value) or not same(value, read)) and _is_lost(read, value, row[key]):
                raise StepError(
                    f"{state.class_.__name__}.{key} was changed on a loaded object, but the writer saved only other "
                    "things. To save all of the changes, write with OrmWriter(), or call ctx.session.merge(item) "
                    "after making them. If the new value is only meant for a copy, do not set it on the loaded "
                    "object. Then restart."
                )
