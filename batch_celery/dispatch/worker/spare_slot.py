"""Runs errands beside the pool while that is full. An alert about a hung step cannot wait for its slot.

If the pool forks, each errand gets a process of its own. In the main process, a connection that user code left open, or
a lock that it held, would pass to every pool process that is forked later. With any other pool a thread is enough.
"""

import os
import signal
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial

from batch_celery.db import forking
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
from batch_celery.errors import BatchError
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import describe
from batch_celery.repository.schema import units
from batch_celery.runtime.execute import Around, run_unit
from batch_celery.runtime.worker_context import WorkerContext

TIME_LIMIT = 60.0
"""A process is killed after this many seconds, so that one receiver cannot hold up every later alert."""
_WATCH_INTERVAL = 0.5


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
        self._last_tried: tuple[int, int] | None = None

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
        owner = Owner(node_id, self._worker.hostname, uuid.uuid4().hex)
        work = partial(self._run, found.id, found.attempt, owner)
        forks = celery_worker.has_pool_processes(self._worker) and not celery_worker.spawns(self._worker)
        try:
            self._in_process(work) if forks else work()
        except Exception as error:
            self._report(LostTask(describe(error).rstrip("."), OwnerFilter(owner.node_id, task_id=owner.task_id)))
            raise
        # One that could not be claimed is found again, and must not make this loop spin.
        before, self._last_tried = self._last_tried, (found.id, found.attempt)
        return self._patience if before == self._last_tried else 0.0

    def _run(self, unit_id: int, attempt: int, owner: Owner) -> None:
        try:
            run_unit(WorkerContext(self._repository, self._jobs, owner), unit_id, attempt, self._around)
        finally:
            self._repository.framework.close_connections()

    def _in_process(self, work: Callable[[], None]) -> None:
        process, end = celery_worker.fork_beside_pool(self._worker, work), time.monotonic() + TIME_LIMIT
        with forking.background_work.lifted():
            while process.is_alive() and time.monotonic() < end:
                process.join(_WATCH_INTERVAL)
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
                process.join()
                raise BatchError(f"An errand in the spare slot took over {TIME_LIMIT:g} s. It is left to the pool.")
        if process.exitcode:
            raise BatchError(f"The spare slot's process ended with code {process.exitcode}.")


def _wake(unit_id: int, tx: RepositoryTransaction) -> None:
    """The poller of a solo pool stands still while a task runs."""
    sleeping.wake_now(tx, units.c.id == unit_id)
