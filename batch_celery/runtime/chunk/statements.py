"""Watching the statements that a step sends."""

from collections.abc import Callable, Iterator

import sqlalchemy as sa

from batch_celery.model.raising import contextmanager
from batch_celery.runtime.transaction.step_transaction import StepTransaction


@contextmanager
def watching(transaction: StepTransaction, watcher: Callable[[sa.Connection, str], None]) -> Iterator[None]:
    """Call `watcher` before each statement on the step's connection. It may run queries of its own there."""
    connection = transaction.live()

    def before_statement(_: object, cursor: object, statement: str, *rest: object) -> None:
        watcher(connection, statement)

    sa.event.listen(connection, "before_cursor_execute", before_statement)
    try:
        yield
    finally:
        sa.event.remove(connection, "before_cursor_execute", before_statement)
