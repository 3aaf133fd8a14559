"""The two ways to commit a step's writes together with the repository's record of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import sqlalchemy as sa

from batch_celery.cluster import eviction
from batch_celery.db.database import Database, reconnect_timeout
from batch_celery.db.faults import NoConnection
from batch_celery.engine import shortcuts, step_database
from batch_celery.engine.repository import Repository, RepositoryTransaction, Reserver
from batch_celery.engine.units import Unit
from batch_celery.errors import StepError
from batch_celery.model.results import Outcome
from batch_celery.model.settings import LOCAL
from batch_celery.runtime import stored_commits
from batch_celery.runtime.stored_commits import StepCommit
from batch_celery.runtime.transaction.step_transaction import StepTransaction

T = TypeVar("T")


class Committer(ABC):
    in_doubt = False
    """The step's database may hold a commit that the repository lacks."""

    def __init__(self, repository: Repository, unit: Unit, transaction: StepTransaction) -> None:
        self._repository, self._unit, self._transaction = repository, unit, transaction

    def open(self) -> StepCommit | None:
        """Shut out the earlier owners. Returns their last commit, if the repository may lack it."""
        return None

    @abstractmethod
    def commit(self, store: Callable[[RepositoryTransaction], T], record: StepCommit | None) -> T:
        """Commit the step's transaction together with what `store` writes to the repository, and return its result.

        `store` must pass the unit's fence. `record` describes what it writes, or is None if it saves no checkpoint.
        """

    def commit_last(self, store: Callable[[RepositoryTransaction], T], record: StepCommit | None) -> T:
        """Like `commit`, for the claim's last one. `store` runs no user code, and may be called again."""
        return self.commit(store, record)

    def end_partition_at_once(self, outcome: Outcome, checkpoint: str, reserver: Reserver | None) -> bool:
        """Try to end a partition with a single statement and no transaction. False if `commit` must do it."""
        return False

    def work_finished(self) -> None:  # noqa: B027
        """The repository has recorded that the work is finished, so no later owner will go on with it."""

    def close(self) -> None:
        self._transaction.close()


class RepositoryCommitter(Committer):
    """For a step that works in the repository's database. One transaction holds both its writes and its checkpoint."""

    def commit(self, store: Callable[[RepositoryTransaction], T], record: StepCommit | None) -> T:
        tx = RepositoryTransaction(self._repository, self._transaction.prepare_commit(), queues=True)
        result = store(tx)
        tx.before_commit()
        self._transaction.commit()
        tx.after_commit()
        return result

    def commit_last(self, store: Callable[[RepositoryTransaction], T], record: StepCommit | None) -> T:
        if not self._transaction.is_untouched:
            return self.commit(store, record)
        self._transaction.suspend_participants()
        return self._repository.transact(store)

    def end_partition_at_once(self, outcome: Outcome, checkpoint: str, reserver: Reserver | None) -> bool:
        if self._transaction.is_used or not self._repository.main.dialect.can_select_and_update_at_once:
            return False
        self._transaction.disconnect()  # So that the statement can take the same connection from the pool.
        return shortcuts.end_partition(self._repository, self._unit, outcome, checkpoint, reserver)


class StepDatabaseCommitter(Committer):
    """For a step with a database of its own. That database commits first, and keeps a copy of the commit.

    If the process dies before the repository has committed too, the next owner gets the copy from `open`.
    """

    def __init__(
        self, repository: Repository, unit: Unit, transaction: StepTransaction, fence: step_database.Fence
    ) -> None:
        super().__init__(repository, unit, transaction)
        self._fence = fence
        self._eviction_watch = ExitStack()

    def open(self) -> StepCommit | None:
        repository, unit, database = self._repository, self._unit, self._transaction.database
        if database.dialect.has_server:
            self._eviction_watch.enter_context(eviction.evicting(repository, database, unit.id, unit.attempt))
            if unit.attempt > 1:
                # A frozen owner may still hold a lock on the fence's row.
                eviction.evict_lost_owners(repository, database)
                eviction.evict_earlier_claims(repository, database, unit.id)
        last = self._fence.take()
        return None if last is None else stored_commits.load(last)

    def commit(self, store: Callable[[RepositoryTransaction], T], record: StepCommit | None) -> T:
        copy = None if record is None else stored_commits.dump(record)
        self._fence.record(self._transaction.prepare_commit(), copy)
        # The step's database commits while the unit's row is locked, so no takeover can come in between.
        with self._repository.main.transaction() as connection:
            tx = RepositoryTransaction(self._repository, connection)
            result = store(tx)
            tx.before_commit()
            self.in_doubt = record is not None
            self._transaction.commit()
        self.in_doubt = False
        tx.after_commit()
        return result

    def work_finished(self) -> None:
        self._transaction.disconnect()
        self._fence.remove()

    def close(self) -> None:
        with self._eviction_watch:
            super().close()


def open_step_database(repository: Repository, unit: Unit, url: str | sa.URL) -> Database:
    """The database that a step's `database=` names. That may be the repository's."""
    # The URL may simply be wrong. Someone is waiting for a job.run, so it fails at once instead of reconnecting.
    token = reconnect_timeout.set(0.0 if unit.handler == LOCAL else reconnect_timeout.get())
    try:
        return repository.step_database(url, f"the database= of step {unit.step_name!r}", step_database.prepare)
    except NoConnection as error:
        # An earlier claim may have committed there, so on a later one this counts as a loss and not as a failure.
        if unit.attempt > 1:
            raise
        raise StepError(str(error)) from None
    finally:
        reconnect_timeout.reset(token)
