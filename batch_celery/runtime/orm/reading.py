"""Loads pages of detached objects. A row that is loaded twice gives the same object."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.orm.session import _sessions

from batch_celery.model.raising import contextmanager
from batch_celery.runtime.orm.history import FROM_OTHER_DATABASE, FROM_READER, note_as_read
from batch_celery.runtime.orm.json_columns import mark_object


class ReadingSession(Session):
    """Keeps its identity map between pages, but its objects count as detached except while it loads.

    SQLAlchemy takes an object for detached if its session is not in the registry. Detaching and attaching each one
    instead would take quadratic time.
    """

    def __init__(self, *, is_other_database: bool = False) -> None:
        super().__init__(autoflush=False, expire_on_commit=False, join_transaction_mode="rollback_only")
        del _sessions[self.hash_key]
        self.is_other_database = is_other_database

    @contextmanager
    def on(self, connection: sa.Connection) -> Iterator[None]:
        self.bind, _sessions[self.hash_key] = connection, self
        try:
            yield
        finally:
            del _sessions[self.hash_key]
            # Unlike commit() and rollback(), this leaves the objects and their changes alone.
            if (transaction := self.get_transaction()) is not None:
                transaction.close()

    def was_changed(self) -> bool:
        """Whether an object has been changed since it was loaded, or has gone to another session."""
        identities = self.identity_map
        return identities.check_modified() or any(each.session_id != self.hash_key for each in identities.all_states())


@sa.event.listens_for(ReadingSession, "loaded_as_persistent", raw=True)
def _note_loaded(session: ReadingSession, state: Any) -> None:
    if session.is_other_database:
        state.__dict__[FROM_OTHER_DATABASE] = True
    state.__dict__[FROM_READER] = session.hash_key
    mark_object(state.obj())
    note_as_read(state)
