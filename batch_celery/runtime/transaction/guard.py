"""Fails a step whose code ends the transaction, which would separate its writes from its checkpoint."""

from collections.abc import Callable, Iterator

import sqlalchemy as sa

from batch_celery.db.connections import in_transaction
from batch_celery.db.dialects import Dialect
from batch_celery.errors import StepError, TransactionEnded
from batch_celery.model.raising import contextmanager


class Guard:
    def __init__(self, dialect: Dialect, step: str) -> None:
        self._dialect, self._step = dialect, step
        self._watched: sa.Connection | None = None
        self.is_paused = False
        """The library is using the connection, and it may end the transaction."""
        self.violation: StepError | None = None
        """Kept until the rollback, so that the step fails even if user code catches the error."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def watch(self, connection: sa.Connection, on_statement: Callable[[str], None]) -> None:
        """Refuse user code's commits and rollbacks, and report each of its statements before it is sent."""
        if connection is self._watched:
            return

        def before_statement(_: object, cursor: object, statement: str, *rest: object) -> None:
            if not self.is_paused:
                on_statement(statement)

        def before_commit(_: object) -> None:
            if not self.is_paused:
                raise self.record("called commit() on ctx.connection")

        def before_rollback(_: object) -> None:
            if not self.is_paused:
                self.record("called rollback() on ctx.connection")

        sa.event.listen(connection, "before_cursor_execute", before_statement)
        sa.event.listen(connection, "commit", before_commit)
        sa.event.listen(connection, "rollback", before_rollback)
        self._dialect.guard_writes(connection)
        self._watched = connection

    def check_statement(self, statement: str) -> None:
        if self._dialect.ends_transaction(statement):
            raise self.record(f"ran {' '.join(statement.split()[:2])}, which ends the transaction")

    def check(self, begun_on: sa.Connection | None) -> None:
        """Raise if user code has ended a transaction. `begun_on` is the connection on which one should be open."""
        if self.violation is not None:
            raise self.violation
        if begun_on is not None:
            self.check_not_closed(begun_on)
            if not begun_on.invalidated and not in_transaction(begun_on):
                raise self.record("ended the transaction through the driver, or ran a statement that does so")

    def check_not_closed(self, connection: sa.Connection) -> None:
        if connection.closed:
            raise self.record("closed ctx.connection")

    def record(self, action: str) -> StepError:
        self.violation = TransactionEnded(
            f"Step {self._step!r} {action}. The step commits its own writes, together with its checkpoint. Use "
            "ctx.connection.begin_nested() for a part that may fail, and a tasklet with transactional=False for "
            "statements that commit by themselves."
        )
        return self.violation
