"""Saves loaded objects without a flush, where a flush would do no more than update their columns.

The checks and the rows that result are those of the flush. What is spared is attaching each object to the session, and
the copy that undoing this takes. The objects are left alone until the whole write has succeeded.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, Protocol

import sqlalchemy as sa
from sqlalchemy.orm import InstanceState, Session
from sqlalchemy.orm.exc import StaleDataError

from batch_celery.model.item_protocols import is_ours
from batch_celery.runtime.orm.checks import lock_and_compare, stored_values
from batch_celery.runtime.orm.graph import State
from batch_celery.runtime.orm.history import (
    FROM_OTHER_DATABASE,
    changed_in_place,
    has_changes,
    is_detached,
    is_sql,
    note_as_read,
)
from batch_celery.runtime.orm.saving import flag_changes, maybe_altered, set_as_stored

_FLUSH_EVENTS = ("before_flush", "after_flush", "after_flush_postexec")
_ATTACH_EVENTS = ("before_attach", "after_attach", "detached_to_persistent", "persistent_to_detached")


class BulkUpdater(Protocol):
    """Updates many rows of one table faster than an UPDATE for each row does."""

    def statement(
        self, key: Mapping[sa.Column[Any], Sequence[object]], changed: Mapping[sa.Column[Any], Sequence[object]]
    ) -> tuple[sa.Update, Mapping[str, object]] | None:
        """A statement and its parameters for all the rows, which are given by column. None if its effect may differ."""


class PlainUpdates:
    """The changes of one write, all to objects of one class."""

    def __init__(self, mapper: Any, changes: dict[State, tuple[str, ...]], touched: list[State]) -> None:
        self.mapper = mapper
        self._changes = changes
        """The attributes to write, by object."""
        self._touched = touched
        """These objects, and those on which attributes were only set to the values that they had."""
        self._stored: list[tuple[State, dict[str, object]]] = []

    @classmethod
    def find(cls, session: Session, states: Sequence[State]) -> "PlainUpdates | None":
        """None if saving these objects takes a flush."""
        if session.identity_map or not session._is_clean() or _has_listeners(session):
            return None
        if not all(map(_is_loaded_here, states)):
            return None
        touched = [state for state in states if state.modified or has_changes(state)]
        if len(mappers := {state.mapper for state in touched}) != 1 or not _is_plain(mapper := mappers.pop()):
            return None
        if len({state.key[1] for state in touched}) < len(touched):  # A row was loaded twice.
            return None
        is_equal = {key: mapper.class_manager[key].impl.is_equal for key in _plain_attributes(mapper)}
        changes = {}
        for state in sorted(touched, key=mapper._persistent_sortkey_fn):
            fields, keys = state.dict, changed_in_place(state)
            for key, before in state.committed_state.items():
                if key not in is_equal or key not in fields or is_sql(value := fields[key]):
                    return None
                if is_equal[key](value, before) is not True:
                    keys.append(key)
            if keys:
                changes[state] = _in_order(*keys)
        are_plain = all(key in is_equal for keys in set(changes.values()) for key in keys)
        return cls(mapper, changes, touched) if are_plain else None

    def write(self, session: Session, roots: Iterable[State], bulk: BulkUpdater | None) -> None:
        """The rows of `roots` must still exist, even if they have no changes."""
        expected = dict.fromkeys(roots, ())
        lock_and_compare(session, expected | self._changes, expected)
        if bulk is None or not self._update_together(session.connection(), bulk):
            for keys, states in groupby(self._changes, self._changes.__getitem__):
                self._update_each(session.connection(), keys, list(states))
        generated = _generated_attributes(self.mapper)
        stale = {
            state: altered
            for state, keys in self._changes.items()
            if (altered := maybe_altered(state, keys) + generated)
        }
        self._stored = [
            (state, {key: row[key] for key in stale[state]}) for state, row in stored_values(session, stale) if row
        ]

    def mark_saved(self) -> None:
        for state in self._touched:
            if not state.modified:
                flag_changes(state)  # The reader's session must hear that one of its objects has changed.
            note_as_read(state)
        InstanceState._commit_all_states((state, state.dict) for state in self._touched)
        for state, row in self._stored:
            for key, value in row.items():
                set_as_stored(state, key, value)

    def _update_together(self, connection: sa.Connection, bulk: BulkUpdater) -> bool:
        """Returns False, having done nothing, unless `bulk` takes all the rows. For any other, the order may matter."""
        groups: dict[tuple[str, ...], list[State]] = defaultdict(list)
        for state, keys in self._changes.items():
            groups[keys].append(state)
        statements = []
        for keys, states in groups.items():
            key = {column: [each.key[1][n] for each in states] for n, column in enumerate(self.mapper.primary_key)}
            fields = [state.dict for state in states]
            changed = {self.mapper.columns[name]: [each[name] for each in fields] for name in keys}
            if (statement := bulk.statement(key, changed)) is None:
                return False
            statements.append((statement, len(states)))
        for statement, count in statements:
            self._check_count(connection.execute(*statement).rowcount, count)
        return True

    def _update_each(self, connection: sa.Connection, keys: Sequence[str], states: Sequence[State]) -> None:
        table, identity = self.mapper.persist_selectable, self.mapper.primary_key
        is_row = (column == sa.bindparam(column._label, type_=column.type) for column in identity)
        names = [self.mapper.columns[key].key for key in keys] + [column._label for column in identity]
        rows = [dict(zip(names, (*map(state.dict.get, keys), *state.key[1]), strict=True)) for state in states]
        matched = connection.execute(table.update().where(*is_row), rows).rowcount
        if connection.dialect.supports_sane_multi_rowcount or len(rows) == 1:
            self._check_count(matched, len(rows))

    def _check_count(self, matched: int, wanted: int) -> None:
        """The rows are locked, but a trigger or a policy may still have refused an update."""
        if matched != wanted:
            raise StaleDataError(
                f"UPDATE statement on table '{self.mapper.persist_selectable.description}' expected to update "
                f"{wanted} row(s); {matched} were matched."
            )


@lru_cache(256)
def _in_order(*keys: str) -> tuple[str, ...]:
    return tuple(sorted(set(keys)))


def _has_listeners(session: Session) -> bool:
    listeners = (each for name in (*_FLUSH_EVENTS, *_ATTACH_EVENTS) for each in getattr(session.dispatch, name))
    return not all(map(is_ours, listeners))


def _is_loaded_here(state: State) -> bool:
    """Whether it stands for a row of the step's database. An object that was given other parents may be an orphan."""
    own = state.__dict__
    return is_detached(state) and not (state._deleted or FROM_OTHER_DATABASE in own or own.get("parents"))


def _is_plain(mapper: Any) -> bool:
    """Whether a flush updates each of its objects with one statement, and does nothing else with them."""
    table, events = mapper.persist_selectable, mapper.class_manager.dispatch
    return (
        isinstance(table, sa.Table)
        and all(getattr(column, "table", None) is table for column in mapper.columns)
        and mapper.version_id_col is None
        and not (mapper.dispatch.before_update or mapper.dispatch.after_update)
        and not ((events.expire or events.refresh_flush) and _generated_attributes(mapper))
    )


def _plain_attributes(mapper: Any) -> list[str]:
    """The columns whose change a flush neither checks nor passes on to other objects."""
    incoming = (each.prop for base in mapper.iterate_to_root() for each in base._dependency_processors)
    relationships = [*mapper.relationships, *incoming]
    pairs = (pair for each in relationships for pair in (*each.synchronize_pairs, *each.secondary_synchronize_pairs))
    special = {*mapper.primary_key, mapper.polymorphic_on, *(source for source, _ in pairs)}
    return [key for key, column in mapper.columns.items() if not (column in special or column.primary_key)]


def _generated_attributes(mapper: Any) -> list[str]:
    """The columns that any update may change."""
    return [
        key for key, each in mapper.columns.items() if each.onupdate is not None or each.server_onupdate is not None
    ]
