"""A task that claims one unit and runs it."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, ClassVar, Protocol

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from batch_celery.db.drivers.remote import sharing_heartbeat
from batch_celery.dispatch import chunk_limit, messages
from batch_celery.dispatch.internals import billiard_process
from batch_celery.dispatch.internals.celery_task import NEVER_REDELIVERED, FixedTask, TracedTask, Tracer, TraceResult
from batch_celery.dispatch.messages import Pointer
from batch_celery.dispatch.publisher import Publisher
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.tasks import base_task, failures
from batch_celery.dispatch.worker.bootstep import NodeDispatcher
from batch_celery.dispatch.worker.request import UnitRequest
from batch_celery.engine.claims import Owner
from batch_celery.engine.repository import Reserver
from batch_celery.errors import ConfigurationError
from batch_celery.model.jobs import JobDefinition
from batch_celery.runtime.execute import Around, Report, run_unit
from batch_celery.runtime.transaction.step_transaction import ParticipantFactory
from batch_celery.runtime.worker_context import WorkerContext

log = logging.getLogger("batch_celery")


class TaskDispatcher(NodeDispatcher, Protocol):
    """What a task needs of the app's Dispatcher."""

    publisher: Publisher
    participants: Sequence[ParticipantFactory]

    def pool_shared_state(self) -> SharedState: ...


class UnitTask(FixedTask, TracedTask):
    dispatcher: TaskDispatcher
    fixed: ClassVar[dict[str, Any]] = {
        **FixedTask.fixed,
        **NEVER_REDELIVERED,
        "Request": UnitRequest,
        "autoretry_for": (),
        "ignore_result": True,
        "store_errors_even_if_ignored": False,
        "track_started": False,
    }

    def around_trace(
        self, trace: Tracer, task_id: str, args: list[Any], kwargs: dict[str, Any], headers: dict[str, Any]
    ) -> TraceResult:
        return failures.for_main_process(trace(task_id, args, kwargs, headers))

    def under_base_task(self) -> Around:
        return partial(base_task.run_claim, self.app, self.dispatcher.repository.framework, self)

    def execute(self, pointer: Pointer) -> Report | str:
        """Run the unit, or return the reason why this task did not."""
        return self.claim_and_run(self.worker_context(self.dispatcher.pool_shared_state().node_id), pointer)

    def worker_context(self, node_id: str, reserver: Reserver | None = None) -> WorkerContext:
        repository, shared_state = self.dispatcher.repository, self.dispatcher.pool_shared_state()
        request = self.request
        return WorkerContext(
            repository,
            self.dispatcher.jobs,
            Owner(node_id, request.hostname, request.id),
            self.dispatcher.participants,
            reason_to_leave=partial(shared_state.reason_to_leave, node_id, repository.settings.unreachable_after),
            is_shutdown=billiard_process.is_shutdown,
            time_limit_errors=(SoftTimeLimitExceeded,),
            app_time_limits=request.get(messages.LIMITS_HEADER, (None, None)),
            chunk_limit=partial(chunk_limit.limited_to, request.get(messages.CHUNK_LIMIT_HEADER)),
            reserver=reserver,
        )

    def claim_and_run(self, worker: WorkerContext, pointer: Pointer) -> Report | str:
        if reason := self._reason_not_to_claim(worker, pointer):
            return f"left for another worker: {reason}"
        with self.sharing_heartbeat():
            return run_unit(worker, pointer.unit_id, pointer.attempt, self.under_base_task()) or "already claimed"

    def sharing_heartbeat(self) -> AbstractContextManager[None]:
        """Tell the step's connections when the node's heartbeat last reached the database, to judge a silence by."""
        return sharing_heartbeat(self.dispatcher.repository.main.server, self.dispatcher.pool_shared_state().beaten_at)

    def _reason_not_to_claim(self, worker: WorkerContext, pointer: Pointer) -> str | None:
        if reason := worker.reason_to_leave():
            return reason
        repository, job_name = worker.repository, pointer.job_name
        if pointer.repository_id != repository.id:
            raise ConfigurationError(
                f"A step of job {job_name!r} was sent from another repository than this worker's, {repository.main}. "
                "Give every process on this broker the same batch_database_url, or separate them by queue."
            )
        if job_name not in worker.jobs:
            log.warning("This worker does not have the job %r, so it leaves the step to one that does.", job_name)
            return f"this one does not have the job {job_name!r}"
        if (key := self.request.get(messages.STEP_HEADER)) and key not in _keys_of(worker.jobs[job_name]):
            return f"this one has a version of job {job_name!r} without that step"
        return None


def register(app: Celery, dispatcher: TaskDispatcher, base: type[UnitTask]) -> None:
    for name, acks_late in ((messages.BROKER_TASK, False), (messages.POLLED_TASK, True)):
        fixed = base.fixed | {"acks_late": acks_late}
        app.task(name=name, base=base, bind=True, shared=False, dispatcher=dispatcher, fixed=fixed)(run)


def run(task: UnitTask, repository_id: str, job_name: str, unit_id: int, attempt: int) -> dict[str, Any] | str:
    report = task.execute(Pointer(repository_id, job_name, unit_id, attempt))
    if isinstance(report, str):
        return report
    if report.result == "sleeping":
        task.dispatcher.pool_shared_state().note_sleeper()
    if (error := failures.error_of(report)) is not None:
        raise error
    return failures.result_of(report)


@lru_cache(maxsize=256)
def _keys_of(job: JobDefinition) -> frozenset[str]:
    return frozenset(job.unit_keys())
