"""A connection for one of the app's sessions. Its transaction is a savepoint in the step's."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import sqlalchemy as sa

from batch_celery.db.connections import driver_of
from batch_celery.db.database import as_statements
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.transaction import statements
from batch_celery.runtime.transaction.step_transaction import StepTransaction

_numbers = count(1)


class Views:
    """What the views of one transaction share. Their savepoints form one stack, though sessions end in any order."""

    def __init__(self, transaction: StepTransaction) -> None:
        self.transaction = transaction
        self.stack: list[tuple[str, View]] = []
        self.is_discarding = False
        self.has_lost_work = False
        """A session's rollback has also undone what others wrote."""

    def run(self, statement: str) -> None:
        self.transaction.connection.exec_driver_sql(statement)

    def release_finished(self) -> None:
        """Releasing a savepoint releases all later ones too, so only those on top can go."""
        while self.stack and self.stack[-1][0] != self.stack[-1][1].savepoint:
            self.run(f"RELEASE SAVEPOINT {self.stack.pop()[0]}")

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """A rollback is about to remove all of the savepoints. Meanwhile sessions can roll back without sending SQL."""
        for _, view in self.stack:
            view.savepoint = None
        self.stack, self.has_lost_work, self.is_discarding = [], False, True
        try:
            yield
        finally:
            self.is_discarding = False


class _NoCursor:
    description, rowcount = None, -1

    def execute(self, *arguments: object) -> None:
        pass

    close = execute


class View:
    """Stands in for a pooled connection. It sets its savepoint at its first write, so reading undoes nothing."""

    def __init__(self, views: Views, options: dict[str, Any]) -> None:
        self._views, self._transaction = views, views.transaction
        self.savepoint: str | None = None
        self._writes_before = self._expected_writes = 0
        """What `transaction.writes` would be if only this view had written since its savepoint."""
        self._prefix = f"sa{next(_numbers)}_savepoint_"
        self.connection = sa.Connection(self._transaction.database.engine, self)  # type: ignore[arg-type]
        self.connection.execution_options(**options)
        sa.event.listen(self.connection, "before_cursor_execute", self._before_statement, retval=True)
        sa.event.listen(self.connection, "set_connection_execution_options", self._refuse_isolation_level)

    @property
    def _owner(self) -> sa.Connection:
        return self._transaction.live()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner.connection, name)

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        return _NoCursor() if self._views.is_discarding else self._owner.connection.cursor(*arguments, **options)

    def commit(self) -> None:
        self.savepoint = None
        self._views.release_finished()

    def rollback(self) -> None:
        views, name, self.savepoint = self._views, self.savepoint, None
        if name is None:
            return
        views.has_lost_work |= self._transaction.writes != self._expected_writes
        while (top := views.stack.pop())[0] != name:
            top[1].savepoint = None
        # The outer views are not to take this one's undone writes for work that their own rollback would lose.
        for _, outer in views.stack:
            outer._expected_writes += self._transaction.writes - self._writes_before
        views.run(f"ROLLBACK TO SAVEPOINT {name}")
        views.run(f"RELEASE SAVEPOINT {name}")
        views.release_finished()

    def close(self, **_: Any) -> None:
        """The step closes its connection."""

    _close_special = close

    def invalidate(self, error: BaseException | None = None) -> None:
        self._owner.invalidate(error)

    def _before_statement(self, _: object, cursor: object, statement: str, parameters: Any, *rest: object) -> Any:
        if self._views.is_discarding:
            return statement, parameters
        transaction, owner = self._transaction, self._owner
        with as_statements(owner):
            only_reads = statements.only_reads(statement, driver_of(owner))
        if not only_reads and self.savepoint is None:
            name = f"batch_session_{next(_numbers)}"
            self._views.run(f"SAVEPOINT {name}")
            self._views.stack.append((name, self))
            self.savepoint = name
            self._expected_writes = self._writes_before = transaction.writes
        if statements.is_about_savepoint(statement):  # Every connection numbers its savepoints from 1.
            statement = statement.replace("sa_savepoint_", self._prefix)
        before = transaction.writes
        transaction.announce(statement, parameters, only_reads=only_reads)
        self._expected_writes += transaction.writes - before
        return statement, parameters

    def _refuse_isolation_level(self, _: object, options: dict[str, Any]) -> None:
        if "isolation_level" in options:
            raise self._transaction.refuse(
                "set an isolation_level on a session, but a step's transaction is READ COMMITTED. Lock rows with "
                "with_for_update(), or use a tasklet with transactional=False."
            )
