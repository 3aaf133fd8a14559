"""Notices changes to detached objects without visiting each of them."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from batch_celery.runtime.orm.graph import State
from batch_celery.runtime.orm.history import is_detached


def call_noting_changes(function: Callable[[Any], Any], item: object, member: State) -> tuple[Any, set[State]]:
    """Call the function. Returns its result, and the objects of `member`'s session that it newly changed."""
    if (identities := member._instance_dict()) is None:
        return function(item), set()
    before, identities._modified = identities._modified, set()
    try:
        return function(item), identities._modified
    finally:
        before.update(identities._modified)
        identities._modified = before


class Earlier:
    """Notices changes to the objects of earlier chunks, without keeping them alive.

    It stands in for the identity map, to which SQLAlchemy reports an object's first change.
    """

    def __init__(self) -> None:
        self._modified: set[State] = set()

    def add(self, states: Iterable[State]) -> None:
        reference = weakref.ref(self)
        for state in states:
            if not state.modified and is_detached(state):
                state._instance_dict = reference

    @property
    def has_changed(self) -> bool:
        return bool(self._modified)

    def take_changed(self) -> set[State]:
        changed, self._modified = self._modified, set()
        return changed

    def _fast_discard(self, state: State) -> None:
        """Called when an object is garbage collected."""
