"""Makes sure that a flush overwrites no change that it has not seen."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import RelationshipDirection, Session
from sqlalchemy.orm.exc import StaleDataError

from batch_celery.db.faults import is_contention
from batch_celery.runtime.orm.conflicts import Conflict
from batch_celery.runtime.orm.graph import State, related
from batch_celery.runtime.orm.history import UNKNOWN, as_read, exact, is_sql, same, was_replaced

_ROWS_PER_QUERY = 500


class Checks:
    """Locks the rows that a session is about to change, and compares them with what was read."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.expected: dict[State, set[str]] = {}
        """Objects whose rows must still exist, with further columns to compare."""
        self.held: dict[State, set[str]] = {}
        """The columns that this transaction has written, and so has locked. They may have been rounded since."""
        self.inserted: set[State] = set()

    def states(self) -> list[State]:
        return [*self.held, *self.inserted]

    def forget(self, states: Iterable[State] | None = None) -> None:
        """The rows of these objects, or of all, may no longer be locked."""
        for state in self.states() if states is None else states:
            self.held.pop(state, None)
            self.expected.pop(state, None)
            self.inserted.discard(state)

    def run(self) -> dict[State, set[str]]:
        """Raise `Conflict` if a row differs. Returns the columns that the flush will set, by object."""
        session, expected, self.expected = self.session, self.expected, {}
        new = [sa.inspect(each) for each in session.new]
        changes = _changes([*map(sa.inspect, session.dirty), *new])
        wanted = {state: set(keys) for state, keys in expected.items() if state.key is not None}
        written: dict[tuple[Any, ...], State] = {}
        for state, keys in changes.items():
            if state.key is None or state in self.inserted:
                continue
            for key in keys:
                if not _may_depend_on_read(state, key):
                    continue
                if written.setdefault((state.key[:2], key), state) is not state:
                    raise Conflict(f"{_name(state)} was loaded twice, and its {key} was changed on both objects")
                if key not in self.held.get(state, ()):
                    wanted.setdefault(state, set()).add(key)
        lock_and_compare(session, {state: sorted(keys) for state, keys in wanted.items()}, expected)
        for state, keys in changes.items():
            self.held.setdefault(state, set()).update(keys)
        self.inserted.update(new)
        return changes


def lock_and_compare(session: Session, wanted: Mapping[State, Collection[str]], expected: Container[State]) -> None:
    """Raise `Conflict` if one of these attributes differs from its row. The rows of `expected` must exist."""
    for state, row in stored_values(session, wanted, lock=True):
        if row is None and state in expected:
            raise StaleDataError(
                f"{_name(state)} was deleted after it was read. If it comes from another database, call "
                "sqlalchemy.orm.make_transient() on it, and then merge it."
            )
        for key in wanted[state] if row else ():
            if (read := as_read(state, key)) is not UNKNOWN and not same(read, row[key]):
                raise Conflict(f"{_name(state)} was read with {key} = {read!r:.80}, but now has {row[key]!r:.80}")


def stored_values(
    session: Session, wanted: Mapping[State, Collection[str]], *, lock: bool = False
) -> Iterator[tuple[State, Any]]:
    """Each object with the values that its row has for these attributes, or with None if it has no row."""
    by_mapper: dict[Any, list[State]] = {}
    for state in wanted:
        by_mapper.setdefault(state.mapper, []).append(state)
    # Every process locks in the same order.
    for mapper in sorted(by_mapper, key=lambda each: each.class_.__qualname__):
        size, is_numbered = len(mapper.primary_key), _are_numbered(mapper, by_mapper[mapper])
        states = sorted(by_mapper[mapper], key=_number if is_numbered else _identity_as_text)
        keys = sorted(set().union(*map(wanted.__getitem__, states)))
        select = _select(mapper, tuple(keys), lock, is_numbered)
        for start in range(0, len(states), _ROWS_PER_QUERY):
            batch = states[start : start + _ROWS_PER_QUERY]
            identities = [state.key[1] if size > 1 else state.key[1][0] for state in batch]
            found = _rows(session, select, identities)
            if is_numbered:
                rows, places = {row[-1]: row for row in found}, identities
            else:
                rows = {tuple(map(exact, row[-size:])): row for row in found}
                places = [tuple(map(exact, state.key[1])) for state in batch]
            for state, row in zip(batch, map(rows.get, places), strict=True):
                yield state, None if row is None else dict(zip(keys, row, strict=False))


def _are_numbered(mapper: Any, states: Iterable[State]) -> bool:
    """Whether the primary key is one whole number."""
    is_integer = len(mapper.primary_key) == 1 and isinstance(mapper.primary_key[0].type, sa.Integer)
    return is_integer and {type(state.key[1][0]) for state in states} == {int}


def _number(state: State) -> Any:
    return state.key[1][0]


def _identity_as_text(state: State) -> list[str]:
    return [f"{value!s:>20}" for value in state.key[1]]


@lru_cache(256)
def _select(mapper: Any, keys: tuple[str, ...], lock: bool, is_numbered: bool) -> Any:
    identity = mapper.primary_key
    columns = (*(mapper.column_attrs[key].columns[0] for key in keys), *identity)
    select = sa.select(*(column.label(None) for column in columns)).select_from(mapper.persist_selectable)
    # Numbers go into the statement's text, since a driver is slow to find hundreds of placeholders there.
    rows: Any = sa.bindparam("rows", expanding=True, literal_execute=is_numbered)
    among = (sa.tuple_(*identity) if len(identity) > 1 else identity[0]).in_(rows)
    return select.where(among).order_by(*identity).with_for_update(key_share=True) if lock else select.where(among)


def _rows(session: Session, select: Any, identities: list[Any]) -> Iterable[Any]:
    try:
        return session.connection().execute(select, {"rows": identities}).all()
    except sa.exc.DBAPIError as error:
        if is_contention(error):
            raise Conflict(f"the database refused to lock its rows ({str(error.orig).splitlines()[0]})") from error
        raise


def _changes(states: Iterable[State]) -> dict[State, set[str]]:
    """The columns that a flush sets, including the foreign keys that follow from changed relationships."""
    changes: dict[State, set[str]] = {}
    for state in states:
        mapper, keys = state.mapper, changes.setdefault(state, set())
        for key in state.committed_state:
            if key in mapper.column_attrs:
                if state.key is None or was_replaced(state, key):
                    keys.add(key)
            elif (relationship := mapper.relationships.get(key)) is not None:
                for holder in _relinked(state, relationship):
                    foreign_keys = (column for _, column in relationship.synchronize_pairs)
                    changes.setdefault(holder, set()).update(_attributes(holder.mapper, foreign_keys))
        if keys and mapper.version_id_col is not None:
            keys.update(_attributes(mapper, [mapper.version_id_col]))
    return changes


def _relinked(state: State, relationship: Any) -> Iterable[State]:
    """The objects whose foreign key a change of this relationship sets."""
    if relationship.direction is RelationshipDirection.MANYTOMANY:
        return []
    if relationship.key not in state.dict:
        return related(state, relationship.key) if relationship.uselist else [state]
    history = state.attrs[relationship.key].history
    if relationship.direction is RelationshipDirection.MANYTOONE:
        return [state] if history.has_changes() else []
    return [sa.inspect(each) for each in (*history.added, *history.deleted) if each is not None]


def _attributes(mapper: Any, columns: Iterable[Any]) -> list[str]:
    return [mapper.get_property_by_column(column).key for column in columns]


def _may_depend_on_read(state: State, key: str) -> bool:
    """Whether the new value may depend on the one that was read. A SQL expression uses the row's current value."""
    return not is_sql(state.dict.get(key)) and as_read(state, key) is not UNKNOWN


def _name(state: State) -> str:
    return f"{state.class_.__name__} {', '.join(map(str, state.key[1]))}"
