"""The repository as `ctx` reads it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import sqlalchemy as sa

from batch_celery.db.step_connections import library_sql, shared_connection
from batch_celery.engine.repository import Repository
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.transaction.step_transaction import StepTransaction


class StepReads(Repository):
    """Reads on the step's own connection if it can, so that a running step needs only one. Never write through it."""

    def __init__(self, repository: Repository, transaction: Callable[[], StepTransaction]) -> None:
        vars(self).update(vars(repository))
        self._transaction = transaction

    def read(self) -> AbstractContextManager[sa.Connection]:
        transaction = self._transaction()
        return _borrowed(transaction) if transaction.can_lend(self.main) else super().read()

    def connect_live(self) -> AbstractContextManager[sa.Connection]:
        return self.read() if self.live is self.main else super().connect_live()


@contextmanager
def _borrowed(transaction: StepTransaction) -> Iterator[sa.Connection]:
    with (
        shared_connection(transaction.database, transaction.live(), transaction.step) as connection,
        library_sql(connection),
    ):
        yield connection
