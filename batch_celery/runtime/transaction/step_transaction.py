"""The step's transaction, as user code and the committers use it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from batch_celery.db.database import Database
from batch_celery.db.sql_text import starting_with
from batch_celery.db.step_connections import library_sql, shared_connection
from batch_celery.errors import StepError
from batch_celery.model.graph import AFTER_JOB, BEFORE_JOB
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.transaction.callbacks import Callbacks
from batch_celery.runtime.transaction.connection import StepConnection
from batch_celery.runtime.transaction.guard import Guard
from batch_celery.runtime.transaction.participant import Participant
from batch_celery.runtime.transaction.savepoints import SavepointScopes
from batch_celery.runtime.transaction.statements import writes

_READS = starting_with(r"\(*(?:SELECT|SAVEPOINT|RELEASE|ROLLBACK)")


class StepTransaction:
    """One transaction after another, on one connection. Each begins on first use, and only the library ends it."""

    def __init__(self, database: Database, step: str, *, transactional: bool = True) -> None:
        self.database, self.step, self.transactional = database, step, transactional
        self.writes = 0
        """How many statements of user code may have changed something, and how many commit callbacks it has added."""
        self.sql_writes = 0
        """How many statements of user code have written, as far as their text shows."""
        self._participants: list[Participant] = []
        self._guard = Guard(database.dialect, step)
        self._connection = StepConnection(database, self._guard)
        self._callbacks = Callbacks(step)
        self.scopes = SavepointScopes(self._connection, self._participants, self._callbacks, self.rollback)
        self._own_settings = ExitStack()
        self._thread = threading.get_ident()

    # For user code and participants.

    def join(self, participant: Participant) -> None:
        self._participants.append(participant)

    @property
    def connection(self) -> sa.Connection:
        """The connection for user code. In a transactional step, asking for it begins the transaction."""
        self._callbacks.check_not_running()
        connection = self._connection.get()
        if self.transactional:
            self._guard.watch(connection, self.before_statement)
            self.scopes.before_sql()
        return connection

    def before_statement(self, statement: str) -> None:
        """User code is about to run this statement on `connection`. Raises if it would end the transaction."""
        if self.transactional:
            self._guard.check_statement(statement)
            self.scopes.before_sql()
            if not _READS.match(statement):
                self.writes += 1
                self.sql_writes += writes(statement)
            self._callbacks.note(statement)

    def announce(self, statement: str, parameters: object, *, only_reads: bool = False) -> sa.Connection:
        """Get ready for a statement that is sent on the driver connection, and show it to all who watch statements.

        One that `only_reads` begins no transaction.
        """
        stays_outside = only_reads and not self._connection.has_begun
        connection = self.live() if stays_outside else self.connection
        with self._guard.paused() if stays_outside else nullcontext():
            connection.dispatch.before_cursor_execute(connection, None, statement, parameters, None, False)
        return connection

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call it after the next commit, unless the work that is being done now is undone."""
        self._callbacks.add(on_commit=callback)
        self.writes += 1
        self.scopes.touch()

    def on_undo(self, callback: Callable[[], object]) -> None:
        """Call it if the work that is being done now is undone."""
        self._callbacks.add(on_undo=callback)
        self.scopes.touch()

    def refuse(self, problem: str) -> StepError:
        """An error for user code that has broken a rule. The step fails with it even if that code catches it."""
        self._guard.violation = StepError(f"Step {self.step!r} {problem}")
        self.scopes.touch()
        return self._guard.violation

    def protect(self, key: object, snapshot: Callable[[], Callable[[], None]]) -> None:
        """Have something in memory put back if the open savepoint scope is undone.

        `snapshot` is called once for each scope and key. It returns the function that puts the thing back.
        """
        self.scopes.protect(key, snapshot)

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A connection for user code that begins no transaction. In the step's thread it shares the step's session."""
        if self._connection.has_begun:
            yield self.connection
        elif threading.get_ident() != self._thread:
            with self.database.connect(lent=True) as connection:
                yield connection
        else:
            with shared_connection(self.database, self.live(), self.step) as connection:
                yield connection

    # For the runtime.

    @property
    def is_used(self) -> bool:
        """Whether user code may have left something to commit, or has done something that must fail the step."""
        if self._connection.has_begun or self._guard.violation is not None or self._callbacks:
            return True
        return any(participant.is_used for participant in self._participants)

    @property
    def is_untouched(self) -> bool:
        """It is not used, and has no session either, which could hold a lock or a setting of the step's."""
        return self._connection.current is None and not self.is_used

    @property
    def may_write_elsewhere(self) -> bool:
        """Whether an ORM may write outside this transaction. A job's own listeners have no database= to set."""
        return self.step in (BEFORE_JOB, AFTER_JOB)

    @property
    def commit_callbacks(self) -> list[Callable[[], object]]:
        return self._callbacks.waiting_for_commit()

    @property
    def has_begun(self) -> bool:
        return self._connection.has_begun

    @property
    def is_broken(self) -> bool:
        """Whether the connection or a transaction was lost, through no fault of the step."""
        return self._connection.is_broken

    def live(self) -> sa.Connection:
        """The connection, replaced if it has died while it was idle. This begins no transaction."""
        return self._connection.live()

    def can_lend(self, database: Database) -> bool:
        return self._connection.can_lend(database)

    def owns(self, connection: sa.Connection) -> bool:
        """Whether it is the step's connection, or one from `reading` that shares its session."""
        own = self._connection.current
        if own is None or connection is own:
            return connection is own
        return getattr(vars(connection).get("_dbapi_connection"), "_owner", None) is own

    def repeat_settings(self, statements: list[list[Any]]) -> None:
        """Run the statements with which an earlier owner changed the settings of its database session."""
        self._connection.repeat_settings(statements)

    def prepare_commit(self) -> sa.Connection:
        """Flush, and give the connection for the library's own statements. `commit` or `rollback` must follow.

        The session's settings are the library's until `restore_step_settings`.
        """
        self.scopes.stop()
        self.scopes.flush()
        self._connection.check()
        self._guard.is_paused = True
        connection = self._connection.begin_writable()
        self._own_settings.enter_context(library_sql(connection))
        return connection

    def restore_step_settings(self) -> None:
        """Put the step's own session settings in force again, for its code or its deferred triggers."""
        self._own_settings.close()

    def commit(self) -> None:
        """`after_commit` must follow, once the checkpoint has committed too."""
        connection = self._connection.current
        assert connection is not None
        self.restore_step_settings()
        self.database.commit(connection)
        self._callbacks.note_commit()
        self._note_ended()
        self._prepare_next(connection)
        self.suspend_participants()

    def suspend_participants(self) -> None:
        """Until `after_commit` or `rollback`, an ORM works as it does outside a step."""
        for participant in self._participants:
            participant.suspend()

    def after_commit(self) -> None:
        for participant in self._participants:
            participant.after_commit()
        self._callbacks.run_due()
        for participant in self._participants:
            participant.resume()

    def rollback(self) -> None:
        self._callbacks.undo()
        for participant in self._participants:
            participant.resume()
        if (connection := self._connection.current) is None:
            self._guard.violation = None
            for participant in self._participants:
                participant.undo()
                participant.after_rollback()
            return
        self._guard.is_paused = True
        with suppress(SQLAlchemyError):
            self.restore_step_settings()
        self._connection.is_broken |= connection.invalidated
        for participant in self._participants:
            with suppress(SQLAlchemyError):
                participant.undo()
        self.database.rollback(connection)
        self._guard.violation = None
        self._note_ended()
        for participant in self._participants:
            participant.after_rollback()
        self._prepare_next(connection)

    def disconnect(self) -> None:
        """End the step's work without a commit. A log handler that uses an ORM must not begin another transaction."""
        try:
            self._disconnect()
        finally:
            self.suspend_participants()

    def _disconnect(self) -> None:
        """Give the connection back to the pool, and drop what has not committed. A later use connects again."""
        self._guard.is_paused = True
        self._callbacks.undo()
        try:
            with suppress(SQLAlchemyError):
                self.restore_step_settings()
            for participant in self._participants:
                with suppress(SQLAlchemyError):
                    participant.before_disconnect()
        finally:
            self._connection.close()
        self._guard.is_paused = False

    def close(self) -> None:
        try:
            self.disconnect()
            # The step's database may have committed, although the repository then failed to.
            self._callbacks.run_due()
        finally:
            while self._participants:
                self._participants.pop().close()

    def _note_ended(self) -> None:
        self._guard.is_paused = False
        self._connection.note_transaction_ended()
        self.scopes.reset()

    def _prepare_next(self, connection: sa.Connection) -> None:
        if connection.closed or connection.invalidated:
            self._disconnect()
        else:
            # This sends nothing. Without it, an ORM session that user code has kept would begin the next transaction
            # itself, and would then commit it too.
            connection.begin()


ParticipantFactory = Callable[[StepTransaction], Participant | None]
"""Called for each new transaction of a claim. It gives None if it has nothing to do with that transaction."""
