"""The repository as `ctx` reads it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import sqlalchemy as sa

from batch_celery.repository.store import Repository
from batch_celery.runtime.transaction import StepTransaction


class StepReads(Repository):
    """Reads on the connection that the step already has, so that a slot needs only one. Never write through it."""

    def __init__(self, repository: Repository, transaction: Callable[[], StepTransaction]) -> None:
        vars(self).update(vars(repository))
        self._transaction = transaction

    def read(self) -> AbstractContextManager[sa.Connection]:
        transaction = self._transaction()
        return transaction.borrowed() if transaction.can_lend(self.main) else super().read()

    def read_live(self) -> AbstractContextManager[sa.Connection]:
        return self.read() if self.live is self.main else super().read_live()
