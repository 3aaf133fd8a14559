"""Finds the changes to loaded objects that their rows lack. `UnsavedRule` says when those fail the step."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from batch_celery.runtime.orm.graph import State
from batch_celery.runtime.orm.history import FROM_OTHER_DATABASE, as_read, changed_in_place, has_changes, is_sql, same
from batch_celery.runtime.transaction.step_transaction import StepTransaction


class Unsaved:
    """Compares with the rows, since user code may have stored the values with SQL of its own."""

    def __init__(self, transaction: StepTransaction) -> None:
        self._transaction = transaction
        self._is_here: dict[sa.Table, bool] = {}

    def find(self, changes: Iterable[tuple[State, str]], *, in_full: bool = True) -> str | None:
        """The name of one of these changed attributes that is not saved. Without `in_full`, any new value will do."""
        from sqlalchemy.orm import Session

        from batch_celery.runtime.orm.checks import stored_values

        changed: dict[State, list[str]] = {}
        for state, key in changes:
            if self._may_be_saved(state):
                changed.setdefault(state, []).append(key)
        if not changed:
            return None
        self._transaction.scopes.flush()
        wanted = {state: {each for key in keys for each in _columns(state, key)} for state, keys in changed.items()}
        with Session(self._transaction.connection, join_transaction_mode="rollback_only") as session:
            rows = list(stored_values(session, wanted))
        for state, row in rows:
            for key in sorted(changed[state]) if row is not None else ():
                if _lacks(row, state, key, in_full=in_full):
                    return f"{state.class_.__name__}.{key}"
        return None

    def _may_be_saved(self, state: State) -> bool:
        """An object from another database can only be copied."""
        if state.key is None or state.was_deleted or FROM_OTHER_DATABASE in state.__dict__:
            return False
        for table in state.mapper.tables:
            if table not in self._is_here:
                self._is_here[table] = sa.inspect(self._transaction.connection).has_table(table.name, table.schema)
        return all(self._is_here[table] for table in state.mapper.tables)


def row_changes(state: State) -> list[str]:
    """The changed attributes that the object's own row holds: its columns, and its links to parents."""
    if not has_changes(state):
        return []
    return [key for key in {*state.committed_state, *changed_in_place(state)} if _columns(state, key)]


def _columns(state: State, key: str) -> list[str]:
    mapper = state.mapper
    if key in mapper.column_attrs:
        return [key]
    if (relationship := mapper.relationships.get(key)) is None or relationship.direction.name != "MANYTOONE":
        return []
    return [mapper.get_property_by_column(column).key for _, column in relationship.synchronize_pairs]


def _lacks(row: Any, state: State, key: str, *, in_full: bool) -> bool:
    if key in state.mapper.column_attrs:
        read, value = as_read(state, key), state.dict.get(key)
        is_changed = is_sql(value) or not same(value, read)
        return is_changed and (_is_lost(read, value, row[key]) if in_full else same(row[key], read))
    is_as_read = all(same(row[each], as_read(state, each)) for each in _columns(state, key))
    return is_as_read and bool(state.attrs[key].history.has_changes())


def _is_lost(read: Any, value: Any, stored: Any) -> bool:
    """Whether the row lacks the new `value`.

    A number must match to the stored precision, since differing from `read` may be someone else's doing. Any other
    value may be stored in another form, so it counts as lost only if the row still holds what was read.
    """
    if type(value) in (int, Decimal) and type(stored) in (int, Decimal) and Decimal(stored).is_finite():
        last_place = Decimal(1).scaleb(int(Decimal(stored).as_tuple().exponent))
        return bool(Decimal(value).is_finite() and abs(stored - value) >= last_place)
    return same(stored, read)
