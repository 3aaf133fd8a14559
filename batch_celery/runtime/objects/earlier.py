"""Notices changes to the detached objects of earlier chunks, without keeping those objects alive."""

import weakref
from collections.abc import Iterable

from batch_celery.runtime.objects.graph import State


class Earlier:
    """Stands in for the identity map to which SQLAlchemy reports an object's first change."""

    def __init__(self) -> None:
        self._modified: set[State] = set()

    def add(self, states: Iterable[State]) -> None:
        reference = weakref.ref(self)
        for state in states:
            if state.detached and not state.modified:
                state._instance_dict = reference

    def take_changed(self) -> set[State]:
        changed, self._modified = self._modified, set()
        return changed

    def _fast_discard(self, state: State) -> None:
        """Called when an object is garbage collected."""
