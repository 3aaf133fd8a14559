"""A step's connection, used for something other than the step's own transaction."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa

from batch_celery.db.connections import driver_of
from batch_celery.db.database import Database, as_statements
from batch_celery.db.drivers.base import Driver
from batch_celery.errors import StepError
from batch_celery.model.raising import contextmanager

_USUAL_OPTIONS: dict[str, Any] = {"schema_translate_map": None, "stream_results": False, "yield_per": None}


@contextmanager
def library_sql(connection: sa.Connection) -> Iterator[None]:
    """Run the library's statements on a step's connection, with the step's options and session settings suspended.

    A connection that the library did not make is left as it is.
    """
    driver = driver_of(connection)
    if not isinstance(driver, Driver):
        yield
        return
    options = connection.get_execution_options()
    changed = {name: options[name] for name in _USUAL_OPTIONS if options.get(name)}
    if changed:
        connection.execution_options(**{name: _USUAL_OPTIONS[name] for name in changed})
    try:
        with as_statements(connection), driver.own_statements():
            yield
    finally:
        if changed:
            connection.execution_options(**changed)


@contextmanager
def shared_connection(database: Database, connection: sa.Connection, step: str) -> Iterator[sa.Connection]:
    """Another `Connection` on the same session, which can neither begin nor end the step's transaction."""
    with ExitStack() as stack:
        shared: Any = _SharedConnection(database, connection, stack, step)
        view = sa.Connection(database.engine, shared)
        sa.event.listen(view, "set_connection_execution_options", shared.before_options)
        with database.managing(view):
            yield view


class _SharedConnection:
    """Wraps the step's pooled connection for `shared_connection`, and ignores commit, rollback and close.

    If the view asks for an isolation level, or for a stream that would block the step, it switches to a connection of
    its own.
    """

    def __init__(self, database: Database, owner: sa.Connection, stack: ExitStack, step: str) -> None:
        self._database, self._stack, self._step = database, stack, step
        self._owner, self._pooled = owner, owner.connection
        self._is_shared = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pooled, name)

    def before_options(self, _: sa.Connection, options: dict[str, Any]) -> None:
        if "isolation_level" in options and self._is_shared:
            if driver_of(self._owner).altered:
                raise StepError(
                    f"Step {self._step!r} has changed its session, and read_connection() with an isolation_level would "
                    "be a new session without those changes. Leave the level out, or read through ctx.connection."
                )
            self._use_own_connection()

    def cursor(self, *kind: Any, **options: Any) -> Any:
        # On the shared connection, the rest of a stream would have to be copied to a file as soon as the step writes.
        would_block = kind and self._database.dialect.streaming_blocks_connection
        if would_block and self._is_shared and not driver_of(self._owner).altered:
            self._use_own_connection()
        return self._pooled.cursor(*kind, **options)

    def commit(self) -> None:
        if not self._is_shared:
            self._pooled.commit()

    def rollback(self) -> None:
        if not self._is_shared:
            self._pooled.rollback()

    def close(self, **_: Any) -> None:
        """The connection is closed by whoever opened it."""

    _close_special = close

    def invalidate(self, error: BaseException | None = None) -> None:
        self._owner.invalidate(error)

    def _use_own_connection(self) -> None:
        self._owner = self._stack.enter_context(self._database.connect(lent=True))
        self._pooled, self._is_shared = self._owner.connection, False
