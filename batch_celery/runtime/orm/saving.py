"""Attaches objects of other sessions to the step's session for one write, and detaches them afterwards."""

from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, Protocol
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import flag_dirty, flag_modified

from batch_celery.errors import StepError
from batch_celery.runtime.orm.checks import stored_values
from batch_celery.runtime.orm.graph import State, reachable, state_of
from batch_celery.runtime.orm.history import FROM_OTHER_DATABASE, changed_in_place, note_as_read
from batch_celery.runtime.orm.mementos import Memento

_STORED_AS_GIVEN = frozenset((type(None), bool, int, date, UUID))
_STORED_KINDS: dict[type, type] = {
    **dict.fromkeys((sa.String, sa.Text, sa.VARCHAR, sa.TEXT), str),
    **dict.fromkeys((sa.Numeric, sa.NUMERIC, sa.DECIMAL), Decimal),
}
_EXACT_DIGITS = 15


class Attached:
    """The objects of one write. A rollback wipes an attached object's changes, so each has a memento."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.mementos: list[Memento] = []
        self._maybe_altered: dict[State, set[str]] = {}
        """The columns that the database may have stored in another form, such as rounded."""

    def __contains__(self, state: State) -> bool:
        return bool(state.session_id == self.session.hash_key)

    def outside(self, roots: Iterable[State]) -> list[State]:
        """What the roots lead to, and is not yet in the session."""
        return [state for state in reachable(roots, self) if not state.was_deleted]

    def attach(self, states: Sequence[State], merged: Sequence[State] | None = None) -> list[Memento]:
        """Where `merged` names the roots of a merge, a new object whose primary key exists updates that row."""
        _refuse_other_database(states)
        existing = {} if merged is None else self._existing(states)
        # Begun first, so that its rollback is known to cover these objects.
        self.session._autobegin_t()
        mementos = list(map(Memento, states))
        self.mementos += mementos
        for state, row in existing.items():
            _update_instead(state, row, existing, replace_collections=state in (merged or ()))
        session, identities = self.session, self.session.identity_map
        for state in states:
            flag_changes(state)
            # It is added as unchanged, so that `SessionParticipant` does not count it in `added_with_changes`.
            was_modified, state.modified, state.session_id = state.modified, False, None
            if state.key is not None and identities.get(state.key) is not None:
                # A session holds one object for a row, unless their tokens differ.
                state.identity_token = id(state)
                state.key = (*state.key[:2], state.identity_token)
            # Unlike add(), this does not cascade, which would visit shared objects again for every item.
            session._save_or_update_impl(state)
            if was_modified:
                flag_dirty(state.obj())
        return mementos

    def flag_changes(self) -> None:
        """Tell the ORM what the writer has changed in place since it attached the objects."""
        for memento in self.mementos:
            flag_changes(memento.state)

    def note_written(self, changes: dict[State, set[str]]) -> None:
        for state, keys in changes.items() if self.mementos else ():
            self._maybe_altered.setdefault(state, set()).update(maybe_altered(state, keys))

    def release(self) -> list[State]:
        """After the flush: bring the objects up to date, and detach them."""
        states = [memento.state for memento in self.mementos]
        stale = {}
        for memento in self.mementos:
            state = memento.state
            columns = state.mapper.column_attrs
            was_new = "key" not in memento.own
            lost = {key for key in state.expired_attributes if key in columns and (was_new or key in memento.fields)}
            if state.key is not None and (keys := lost | self._maybe_altered.get(state, set())):
                stale[state] = keys
        for state, row in stored_values(self.session, stale):
            for key in stale[state] if row else ():
                set_as_stored(state, key, row[key])
        self._expire_duplicates()
        self._detach(states)
        for memento in self.mementos:
            _return_to_own_session(memento)
        self._maybe_altered.clear()
        return states

    def undo(self, kept: int = 0) -> list[State]:
        """Detach all but the first `kept` objects, and give them their changes back."""
        undone, self.mementos[kept:] = self.mementos[kept:], []
        self._detach(states := [memento.state for memento in undone])
        for memento in reversed(undone):
            memento.restore()
            self._maybe_altered.pop(memento.state, None)
        return states

    def _existing(self, states: Sequence[State]) -> dict[State, Any]:
        new = [state for state in states if state.key is None]
        keys = {state: state.mapper.primary_key_from_instance(state.obj()) for state in new}
        rows = {state: self.session.get(state.class_, key) for state, key in keys.items() if None not in key}
        return {state: row for state, row in rows.items() if row is not None}

    def _expire_duplicates(self) -> None:
        """Expire the session's own object for each row that was written through an attached object."""
        for state in self._maybe_altered:
            if state.key is not None and state.identity_token == id(state):
                duplicate = self.session.identity_map.get((state.key[0], state.key[1], None))
                if duplicate is not None and not any(memento.instance is duplicate for memento in self.mementos):
                    self.session.expire(duplicate)

    def _detach(self, states: list[State]) -> None:
        # Unlike expunge(), this does not cascade to the session's own objects.
        self.session._expunge_states([state for state in states if state in self])


class SavingSession(Protocol):
    """What `loaded` needs of `StepSession`."""

    attached: Attached

    def release(self) -> None: ...
    def undo_attached(self) -> None: ...


def _refuse_other_database(states: Sequence[State]) -> None:
    for state in states:
        if state.key is not None and FROM_OTHER_DATABASE in state.__dict__:
            name = state.class_.__name__
            raise StepError(
                f"{name} {', '.join(map(str, state.identity))} was read from another database. The ORM would save "
                f"only what was changed on it, and so copy nothing. Copy such objects with TableWriter({name}, "
                "upsert=True), or have the processor make new ones."
            )


def flag_changes(state: State) -> None:
    for key in changed_in_place(state):
        flag_modified(state.obj(), key)


def _return_to_own_session(memento: Memento) -> None:
    """Give a saved object its place in the session that loaded it again."""
    state = memento.state
    for name in ("session_id", "identity_token", "_instance_dict"):
        state.__dict__.pop(name, None)
        if name in memento.own:
            state.__dict__[name] = memento.own[name]
    if state.key is not None:
        state.key = (*state.key[:2], state.identity_token)


def _update_instead(state: State, row: Any, existing: dict[State, Any], *, replace_collections: bool) -> None:
    """Make a new object stand for the row that has its primary key, with all that was set on it as changes."""
    mapper, stored = state.mapper, sa.inspect(row)
    state.key = stored.key
    for column in mapper.primary_key:
        state.committed_state.pop(mapper.get_property_by_column(column).key, None)
    state.expired_attributes.update(key for key in mapper.column_attrs.keys() if key not in state.dict)  # noqa: SIM118
    for relationship in mapper.relationships:
        if not relationship.uselist or (key := relationship.key) not in state.dict:
            continue
        if not replace_collections:
            if relationship._reverse_property:  # The other side saves the link, unless it has it already.
                state.committed_state.pop(key, None)
        else:
            standing_in = {id(existing[each]): each.obj() for each in existing}
            by_key = {state_of(each).key: each for each in state.dict[key]._sa_adapter}  # type: ignore[union-attr]
            state.committed_state[key] = [
                standing_in.get(id(each), by_key.get(sa.inspect(each).key, each))
                for each in getattr(row, key)._sa_adapter
            ]


def maybe_altered(state: State, keys: Iterable[str]) -> list[str]:
    """Those of the changed columns that the database may store in another form."""
    fields, kinds, altered = state.dict, _stored_kinds(state.mapper), []
    for key in keys:
        if (kind := type(value := fields.get(key))) in _STORED_AS_GIVEN:
            continue
        if kind is not kinds.get(key) or (
            kind is Decimal and not _has_places_of(value, state.committed_state.get(key))
        ):
            altered.append(key)
    return altered


@lru_cache(1024)
def _stored_kinds(mapper: Any) -> dict[str, type | None]:
    return {each.key: _STORED_KINDS.get(type(each.columns[0].type)) for each in mapper.column_attrs}


def _has_places_of(number: Any, read: object) -> bool:
    """A number is not rounded if it has the decimal places of one that the column gave. SQLite keeps 15 digits."""
    if type(read) is not Decimal or not number.same_quantum(read) or not number.is_finite():
        return False
    return len(text := str(number)) <= _EXACT_DIGITS and "." in text


def set_as_stored(state: State, key: str, value: object) -> None:
    own = state.dict.get(key)
    state.dict[key] = value
    state.expired_attributes.discard(key)
    note_as_read(state, [key])
    if hasattr(own, "_parents"):  # A Mutable, which reports its changes to this object.
        state.dict[key] = own
