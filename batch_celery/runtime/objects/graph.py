"""Finding the mapped objects that an item holds or leads to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

State: TypeAlias = Any
"""SQLAlchemy's `InstanceState` of a mapped object."""


def state_of(value: Any) -> State | None:
    return getattr(value, "__dict__", {}).get("_sa_instance_state")


def states_in(item: Any) -> list[State]:
    """The item itself if it is mapped, or else those of its fields that are."""
    if (state := state_of(item)) is not None:
        return [state]
    if isinstance(item, Mapping):
        fields: Iterable[Any] = item.values()
    elif isinstance(item, Sequence):
        fields = () if isinstance(item, str | bytes | bytearray) else item
    else:
        fields = getattr(item, "__dict__", {}).values()
    return [state for state in map(state_of, fields) if state is not None]


def related(state: State, relationship: Any) -> Iterator[State]:
    """What a relationship holds now or held when it was read. Nothing is loaded."""
    key, fields = relationship.key, state.dict
    if key in fields or key in state.committed_state:
        for other, _ in state.manager[key].impl.get_all_pending(state, fields):
            if other is not None:
                yield other
    # A backref queues its changes to a collection that is not loaded.
    if queued := vars(state).get("_pending_mutations", {}).get(key):
        yield from map(state_of, (*queued.added_items, *queued.deleted_items))


def reachable(roots: Iterable[State], beyond: Any = ()) -> list[State]:
    """The roots and all that they lead to, in the order found. Objects that are in `beyond` end the search."""
    found = [state for state in dict.fromkeys(roots) if state not in beyond]
    seen = set(found)
    for state in found:
        for relationship in state.mapper.relationships:
            for other in related(state, relationship):
                is_saved = other.key is not None or relationship.cascade.save_update
                if is_saved and other not in seen and other not in beyond:
                    seen.add(other)
                    found.append(other)
    return found


def shared(groups: Iterable[Sequence[State]]) -> list[State]:
    """The objects that more than one of the groups leads to."""
    seen: set[State] = set()
    met: list[State] = []
    for roots in groups:
        own = reachable(roots, seen)
        links = (other for state in own for each in state.mapper.relationships for other in related(state, each))
        met += (state for state in (*roots, *links) if state in seen)
        seen.update(own)
    return reachable(met)


def family(roots: Sequence[State]) -> tuple[list[State], list[State]]:
    """An item's own objects, which are the roots and their children, and the parents of those.

    The other children of a parent are left out. Visiting them for every item would take quadratic time.
    """
    own, parents, seen = list(roots), [], set(roots)
    for sources, found, downwards in ((own, own, True), (own, parents, False), (parents, parents, False)):
        for state in sources:
            for relationship in state.mapper.relationships:
                direction = relationship.direction.name
                if (direction == "ONETOMANY") == downwards and (sources is own or direction == "MANYTOONE"):
                    others = [other for other in dict.fromkeys(related(state, relationship)) if other not in seen]
                    seen.update(others)
                    found += others
    return own, parents
