"""The Celery tasks that run units."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING, Any

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from celery.worker.request import Request

from batch_celery.dispatch import internals, messages
from batch_celery.dispatch.casualties import Casualty
from batch_celery.dispatch.messages import Pointer
from batch_celery.errors import ConfigurationError, StepFailed
from batch_celery.model.results import STOPPED, Failure, Outcome, describe
from batch_celery.repository.claims import Owner
from batch_celery.repository.recovery import Whose
from batch_celery.runtime.host import Host
from batch_celery.runtime.runner import Report, run_unit

if TYPE_CHECKING:
    from batch_celery.dispatch.engine import Engine

log = logging.getLogger("batch_celery")


class UnitRequest(Request):  # type: ignore[misc]
    """In the main process: hears of tasks that could not store their own end."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.node = self.task.engine.node
        self.node_id = self.node.vitals.node_id
        if self.type == messages.SENT_TASK:
            self.node.taker.last_message = time.monotonic()

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.node_id = self.node.vitals.node_id
        super().on_accepted(pid, time_accepted)

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        error = internals.exception_of(exc_info)
        # Celery goes first, since it may turn out to announce a revocation.
        super().on_failure(exc_info, send_failed_event, return_ok)
        if isinstance(error, TimeLimitExceeded | SoftTimeLimitExceeded):
            self._out_of_time(self.time_limits[0] or self.task.time_limit or self.task.soft_time_limit)
        elif not isinstance(error, StepFailed):
            reason = f"its task on {self.hostname} ended with {describe(error).rstrip('.')}"
            self.node.report(Casualty(reason, Whose(self.node_id, self.id)))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._out_of_time(timeout)
        super().on_timeout(soft, timeout)

    def on_revoked(self) -> None:
        pointer = Pointer(*self.args)
        offer = (pointer.unit_id, pointer.attempt) if self.node.repository.is_known_as(pointer.repository_id) else None
        self.node.report(Casualty("its task was revoked", Whose(self.node_id, self.id, offer=offer), STOPPED))

    def _announce_revoked(self, *args: Any) -> None:
        self.on_revoked()
        super()._announce_revoked(*args)

    def _out_of_time(self, limit: float | None) -> None:
        reason = f"it ran past its time limit of {limit} s"
        message = f"The step was killed, because {reason}. Raise time_limit, or commit more often, then restart."
        outcome = Outcome.failed(Failure("TimeLimitExceeded", message))
        self.node.report(Casualty(reason, Whose(self.node_id, self.id), outcome))


class UnitTask(Task):  # type: ignore[misc]
    """Options are set here, whatever the app's defaults for its own tasks are."""

    engine: Engine
    Request = UnitRequest
    ignore_result = True
    store_errors_even_if_ignored = track_started = reject_on_worker_lost = retry_on_worker_lost = False
    acks_on_failure = acks_on_timeout = True
    rate_limit = 0


def run(task: UnitTask, repository_id: str, job_name: str, unit_id: int, attempt: int) -> dict[str, Any] | str:
    engine = task.engine
    repository, vitals = engine.repository, engine.pool_vitals()
    node_id, silence_limit = vitals.node_id, repository.settings.unreachable_after
    if reason := vitals.reason_to_leave(node_id, silence_limit):
        return f"left for another worker: {reason}"
    if repository_id != repository.id:
        raise ConfigurationError(
            f"A step of job {job_name!r} was sent from another repository than this worker's, {repository.main}. "
            "Give every process on this broker the same batch_database_url, or separate them by queue."
        )
    if job_name not in engine.jobs:
        log.warning("This worker does not have the job %r, so it leaves the step to one that does.", job_name)
        return f"left for another worker: this one does not have the job {job_name!r}"

    host = Host(
        repository,
        engine.jobs,
        Owner(node_id, str(task.request.hostname)[:200], task.request.id),
        reason_to_leave=lambda: vitals.reason_to_leave(node_id, silence_limit),
        is_shutdown=internals.is_shutdown,
        time_limit_errors=(SoftTimeLimitExceeded,),
        app_time_limits=(task.time_limit, task.soft_time_limit),
    )
    report = run_unit(host, unit_id, attempt)
    return "already claimed" if report is None else _result(report)


def _result(report: Report) -> dict[str, Any]:
    counts = {name: getattr(report.counts, name) for name in ("read", "written", "filtered", "skipped")}
    if report.outcome is None:
        return {"status": report.result, **counts}
    if (error := report.outcome.error) is not None:
        # The stored text, not the exception: it has no passwords, and always survives the trip to the main process.
        raise StepFailed(f"{error}\n\n{error.traceback or ''}".rstrip())
    return {"status": report.outcome.status.value, "exit_code": report.outcome.exit_code, **counts}
