"""Snapshots of SQLAlchemy's mapped objects, and the sessions that make them needless."""

import copy
from collections.abc import Callable
from typing import Any

RESTORES_OBJECTS = "batch_restores_objects"
"""The key in `Session.info` that says of one of the app's sessions what `RestoringSession` says of ours."""
_ORM_HISTORY = ("modified", "expired", "parents", "_pending_mutations")


class RestoringSession:
    """Marks an ORM session whose rollback puts its objects back. Snapshots leave those objects alone."""


def is_in_app_session(state: Any) -> bool:
    """Whether a mapped object is in one of the app's sessions that has joined the step."""
    return (session := state.session) is not None and RESTORES_OBJECTS in session.info


def is_in_step_session(state: Any) -> bool:
    session = state.session
    return session is not None and (isinstance(session, RestoringSession) or RESTORES_OBJECTS in session.info)


def note_mapped(state: Any, fields: dict[str, Any]) -> Callable[[], None]:
    """Snapshot a mapped object together with its history, from which the ORM decides what to save."""
    saved, committed, expired = fields.copy(), state.committed_state.copy(), state.expired_attributes.copy()
    own = vars(state)
    history = {name: copy.copy(own[name]) for name in _ORM_HISTORY if name in own}
    # Changes to a collection that is not loaded, as a backref makes them.
    queued = [
        (changes, name, getattr(changes, name).copy())
        for changes in history.get("_pending_mutations", {}).values()
        for name in ("added_items", "deleted_items")
    ]

    def restore() -> None:
        if not is_in_step_session(state):
            fields.clear()
            fields.update(saved)
            for name in _ORM_HISTORY:
                vars(state).pop(name, None)
            state.committed_state, state.expired_attributes = committed.copy(), expired.copy()
            vars(state).update({name: copy.copy(each) for name, each in history.items()})
            for changes, name, members in queued:
                setattr(changes, name, members)

    return restore
