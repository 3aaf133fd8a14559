"""Finding the mapped objects that an item holds or leads to."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

State: TypeAlias = Any
"""SQLAlchemy's `InstanceState` of a mapped object."""

_SCALARS = frozenset((str, int, float, bool, type(None)))
_PLAIN_CONTAINERS = (dict, list, tuple, set, frozenset)
_NO_FIELDS: Mapping[str, State] = {}


def state_of(value: object) -> State | None:
    return getattr(value, "__dict__", _NO_FIELDS).get("_sa_instance_state")


def states_in(item: Any) -> list[State]:
    """The item itself if it is mapped, or else the mapped objects in its fields and in their containers."""
    if (state := state_of(item)) is not None:
        return [state]
    found: list[State] = []
    pending, seen = [item if is_container(item) else getattr(item, "__dict__", {})], {id(item)}
    for container in pending:
        for value in container.values() if isinstance(container, Mapping) else container:
            if type(value) in _SCALARS:
                continue
            if (state := state_of(value)) is not None:
                found.append(state)
            elif isinstance(value, _PLAIN_CONTAINERS) and id(value) not in seen:
                seen.add(id(value))
                pending.append(value)
    return found


def states_in_all(items: Iterable[Any]) -> list[State]:
    return [state for item in items for state in states_in(item)]


def is_container(value: object) -> bool:
    return isinstance(value, Mapping | Sequence | set | frozenset) and not isinstance(value, str | bytes | bytearray)


def links(state: State) -> list[tuple[Any, State]]:
    """Each relationship with each object that it holds now or held when it was read. Nothing is loaded."""
    found: list[tuple[Any, State]] = []
    if not (relationships := state.mapper.relationships._data):
        return found
    fields, changed = state.dict, state.committed_state
    for key, relationship in relationships.items():
        if key in changed:
            found += [(relationship, other) for other in related(state, key)]
        elif (value := fields.get(key)) is not None:
            members = getattr(value, "_sa_adapter", ()) if relationship.uselist else (value,)
            found += [(relationship, each._sa_instance_state) for each in members]
    return found


def related(state: State, key: str) -> list[State]:
    """The objects that a changed relationship holds or held."""
    found = [other for other, _ in state.manager[key].impl.get_all_pending(state, state.dict) if other is not None]
    # A backref queues its changes to a collection that is not loaded.
    if queued := state.__dict__.get("_pending_mutations", {}).get(key):
        found += [each._sa_instance_state for each in (*queued.added_items, *queued.deleted_items)]
    return found


def reachable(roots: Iterable[State], beyond: Container[State] = ()) -> list[State]:
    """The roots and all that they lead to, in the order found. Objects that are in `beyond` end the search."""
    found = [state for state in dict.fromkeys(roots) if state not in beyond]
    seen = set(found)
    for state in found:
        for relationship, other in links(state):
            if (
                other not in seen
                and other not in beyond
                and (other.key is not None or relationship.cascade.save_update)
            ):
                seen.add(other)
                found.append(other)
    return found


def shared(groups: Iterable[Sequence[State]]) -> list[State]:
    """The objects that more than one of the groups leads to."""
    seen: set[State] = set()
    met: list[State] = []
    for roots in groups:
        own = reachable(roots, seen)
        met += seen.intersection([*roots, *(other for state in own for _, other in links(state))])
        seen.update(own)
    return reachable(met)


def family(roots: Sequence[State]) -> tuple[list[State], list[State]]:
    """An item's own objects, which are the roots and their children, and the parents of those.

    The other children of a parent are left out. Visiting them for every item would take quadratic time.
    """
    own, seen = list(roots), set(roots)
    parents: list[State] = []
    for state in own:
        for relationship, other in links(state):
            if other not in seen:
                seen.add(other)
                (own if relationship.direction.name == "ONETOMANY" else parents).append(other)
    for state in parents:
        for relationship in state.mapper.relationships:
            parent = None if relationship.uselist else state.dict.get(relationship.key)
            if parent is not None and parent._sa_instance_state not in seen:
                seen.add(parent._sa_instance_state)
                parents.append(parent._sa_instance_state)
    return own, parents
