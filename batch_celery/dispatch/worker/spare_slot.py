"""Runs errands in the main process while the pool is full. An alert about a hung step cannot wait for its slot."""

import uuid
from collections.abc import Callable, Mapping
from functools import partial

from batch_celery.db.faults import Busy
from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.dispatch.internals import celery_worker
from batch_celery.dispatch.internals.celery_worker import Worker
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.worker.lost_tasks import LostTask
from batch_celery.engine import errands, sleeping
from batch_celery.engine.claims import Owner
from batch_celery.engine.extensions import errands_of
from batch_celery.engine.recovery import OwnerFilter
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import describe
from batch_celery.repository.schema import units
from batch_celery.runtime.execute import Around, run_unit
from batch_celery.runtime.worker_context import WorkerContext


class SpareSlot:
    def __init__(
        self,
        worker: Worker,
        repository: Repository,
        jobs: Mapping[str, JobDefinition],
        shared_state: SharedState,
        around: Around,
        report: Callable[[LostTask], None],
    ) -> None:
        self._worker, self._repository, self._jobs, self._shared_state = worker, repository, jobs, shared_state
        self._around, self._report, self._patience = around, report, repository.settings.rescue_after
        self.loop = BackgroundLoop("spare slot", self._work, wait_after_error=self._patience)

    def start(self) -> None:
        """A worker without a receiver has nobody to alert, and gets no thread."""
        if errands_of(self._repository.extensions, self._jobs, every=False):
            self.loop.start(self._patience)

    def _work(self) -> float:
        repository, node_id = self._repository, self._shared_state.node_id
        is_full = celery_worker.reserved_count() >= celery_worker.slots(self._worker)
        if not is_full or self._shared_state.reason_to_leave(node_id, repository.settings.unreachable_after):
            return self._patience
        with repository.read() as connection:
            wanted = errands_of(repository.extensions, self._jobs, every=True)
            found = errands.first_overdue(connection, wanted, self._patience)
        if found is None:
            return self._patience
        try:
            repository.transact(partial(_wake, found.id), wait=False)
        except Busy:
            return self._patience
        self._run(found.id, found.attempt, Owner(node_id, self._worker.hostname, uuid.uuid4().hex))
        return 0.0

    def _run(self, unit_id: int, attempt: int, owner: Owner) -> None:
        try:
            run_unit(WorkerContext(self._repository, self._jobs, owner), unit_id, attempt, self._around)
        except Exception as error:
            self._report(LostTask(describe(error), OwnerFilter(owner.node_id, task_id=owner.task_id)))
            raise
        finally:
            self._repository.framework.close_connections()


def _wake(unit_id: int, tx: RepositoryTransaction) -> None:
    """The poller of a solo pool stands still while a task runs."""
    sleeping.wake_now(tx, units.c.id == unit_id)
