"""`ctx.session` as a participant in the step's transaction."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from batch_celery.runtime.orm.loaded import LoadedObjects
from batch_celery.runtime.transaction.participant import Participant
from batch_celery.runtime.transaction.step_transaction import StepTransaction

if TYPE_CHECKING:
    from batch_celery.runtime.orm.session import StepSession


class SessionParticipant(Participant):
    """Makes the session on first use. The session's own transaction is a savepoint, so committing it is a flush."""

    def __init__(self, transaction: StepTransaction) -> None:
        self._transaction = transaction
        self._session: StepSession | None = None
        self.objects = LoadedObjects(transaction)
        self.added_with_changes = 0
        """How many objects with unsaved changes were added to the session from outside. `undo` wipes those changes."""

    @property
    def session(self) -> "StepSession":
        connection = self._transaction.connection
        if self._session is None:
            from batch_celery.runtime.orm.session import StepSession

            mode = "create_savepoint" if self._transaction.transactional else "rollback_only"
            self._session = StepSession(connection, self.objects, join_transaction_mode=mode, expire_on_commit=False)
            sa.event.listen(self._session, "after_transaction_create", self._note_work)
            sa.event.listen(self._session, "detached_to_persistent", self._note_added, raw=True)
        return self._session

    @property
    def is_used(self) -> bool:
        return self._session is not None

    def flush(self) -> None:
        if self._session is not None and self._session.in_transaction():
            self._session.commit()

    def undo(self) -> None:
        if self._session is not None:
            self._session.rollback()

    def savepoint(self) -> Callable[[], None]:
        return self._expire_all

    def after_commit(self) -> None:
        self._expire_all()

    def after_rollback(self) -> None:
        self._expire_all()

    def before_disconnect(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.discard()

    def _expire_all(self) -> None:
        if self._session is not None:
            self._session.expire_all()

    def _note_work(self, *event: object) -> None:
        # Adding or changing an object sends no SQL yet. User code may also have kept the session from an earlier call.
        self._transaction.scopes.touch()

    def _note_added(self, session: object, state: Any) -> None:
        self.added_with_changes += state.modified
