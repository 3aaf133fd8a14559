"""Undoing a part of the step's transaction, for a skip or a retry."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from batch_celery.model.raising import contextmanager
from batch_celery.runtime.transaction.callbacks import Callbacks
from batch_celery.runtime.transaction.connection import StepConnection
from batch_celery.runtime.transaction.participant import Participant

_SCOPE_SAVEPOINT = "batch_scope"
_ITEM_SAVEPOINT = "batch_item"


class SavepointScopes:
    """A *savepoint scope* holds one call of user code that may be skipped or retried.

    Between `start` and `stop`, each `keep` or `undo` ends one scope and opens the next. A scope gets its savepoint
    only when it first runs SQL, so a processor that runs none costs no statement.
    """

    def __init__(
        self,
        connection: StepConnection,
        participants: Sequence[Participant],
        callbacks: Callbacks,
        roll_back_all: Callable[[], None],
    ) -> None:
        self._callbacks = callbacks
        self._callbacks_before = 0
        """How many callbacks there were when the scope opened."""
        self._connection, self._participants, self._roll_back_all = connection, participants, roll_back_all
        self.is_touched = False
        """Something has happened that `keep` or `undo` must deal with. Until then, `keep` may be left out."""
        self._is_always_touched = False
        self._is_on = False
        self._has_savepoint = False
        self._began_transaction = False
        """The transaction began in this scope, so rolling all of it back undoes just this scope."""
        self._restores: dict[object, Callable[[], None]] = {}

    def start(self) -> None:
        self.flush()
        self._is_on, self._callbacks_before = True, len(self._callbacks)

    @property
    def is_on(self) -> bool:
        return self._is_on

    def stop(self) -> None:
        self._is_on = False

    def flush(self) -> None:
        for participant in self._participants:
            participant.flush()

    def touch(self, *, always: bool = False) -> None:
        """Note that a participant has work to flush.

        This counts while scopes are off too. Each item's work is then still flushed by itself, so that a later item's
        `ctx.session.rollback()` cannot drop it. Pass `always` if later work would go unnoticed.
        """
        self.is_touched = True
        self._is_always_touched |= always

    def protect(self, key: object, snapshot: Callable[[], Callable[[], None]]) -> None:
        if self._is_on and key not in self._restores:
            self._restores[key] = snapshot()
            self.is_touched = True

    def before_sql(self) -> None:
        """Begin the transaction and set the scope's savepoint, unless that has been done."""
        connection = self._connection
        connection.check()
        if not connection.has_begun:
            connection.begin()
            self._began_transaction = self._is_on
            self.is_touched |= self._is_on
        if self._is_on and not self._has_savepoint:  # noqa: SIM102
            if not self._began_transaction or connection.database.dialect.reuses_rolled_back_ids:
                connection.execute(f"SAVEPOINT {_SCOPE_SAVEPOINT}")
                self.is_touched = self._has_savepoint = True

    def keep(self) -> None:
        self.flush()
        if self._has_savepoint:
            self._connection.execute(f"RELEASE SAVEPOINT {_SCOPE_SAVEPOINT}")
        self.reset()

    def undo(self) -> None:
        self._connection.check()
        for restore in self._restores.values():
            restore()
        # An ORM's new objects keep their ids through a rollback. If the transaction ended here, SQLite could give the
        # same ids to another writer.
        must_stay_open = self._has_savepoint and any(each.is_used for each in self._participants)
        self._callbacks.undo(self._callbacks_before)
        if self._began_transaction and not must_stay_open:
            with self._callbacks.kept():
                self._roll_back_all()
        else:
            self._roll_back_to_savepoint()
        self.reset()

    def reset(self) -> None:
        """Forget the scope that has ended."""
        self.is_touched, self._has_savepoint, self._began_transaction = self._is_always_touched, False, False
        self._restores.clear()
        self._callbacks_before = len(self._callbacks)

    @contextmanager
    def around_item(self) -> Iterator[Callable[[], None]]:
        """One savepoint around all the scopes of an item. Gives a function that rolls back to it."""
        self.flush()
        self._connection.get()
        self.before_sql()
        self._connection.execute(f"SAVEPOINT {_ITEM_SAVEPOINT}")
        callbacks = [participant.savepoint() for participant in self._participants]
        callbacks.append(partial(self._callbacks.undo, len(self._callbacks)))

        def undo_item() -> None:
            self._connection.execute(f"ROLLBACK TO SAVEPOINT {_ITEM_SAVEPOINT}")
            for callback in callbacks:
                callback()

        yield undo_item
        self.flush()
        self._connection.execute(f"RELEASE SAVEPOINT {_ITEM_SAVEPOINT}")

    def _roll_back_to_savepoint(self) -> None:
        try:
            for participant in self._participants:
                participant.undo()
            if self._has_savepoint:
                self._connection.execute(f"ROLLBACK TO SAVEPOINT {_SCOPE_SAVEPOINT}")
                self._connection.execute(f"RELEASE SAVEPOINT {_SCOPE_SAVEPOINT}")
        except SQLAlchemyError:
            # After a deadlock, MySQL has rolled back the whole transaction, and the savepoint with it.
            self._connection.is_broken = True
            raise
