"""The Celery tasks that run units."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded

from batch_celery.db.drivers.remote import beating_on
from batch_celery.dispatch import chunk_limit, internals, messages
from batch_celery.dispatch.continuation import streak
from batch_celery.dispatch.worker.request import UnitRequest
from batch_celery.engine.claims import Owner
from batch_celery.errors import ConfigurationError, StepFailed
from batch_celery.model.jobs import JobDefinition
from batch_celery.runtime.execute import Report, run_claimed, run_unit
from batch_celery.runtime.worker_context import WorkerContext

if TYPE_CHECKING:
    from batch_celery.dispatch.dispatcher import Dispatcher

log = logging.getLogger("batch_celery")


class FixedTask(Task):  # type: ignore[misc]
    """Has the options in `fixed`, whatever the app's defaults and annotations for its own tasks are."""

    fixed: ClassVar[dict[str, Any]] = {"rate_limit": 0}

    @classmethod
    def annotate(cls) -> None:
        super().annotate()
        for name, value in cls.fixed.items():
            setattr(cls, name, value)


class UnitTask(FixedTask):
    dispatcher: Dispatcher
    fixed: ClassVar[dict[str, Any]] = FixedTask.fixed | {
        "Request": UnitRequest,
        "autoretry_for": (),
        **dict.fromkeys(("ignore_result", "acks_on_failure", "acks_on_timeout"), True),
        **dict.fromkeys(("store_errors_even_if_ignored", "track_started"), False),
        **dict.fromkeys(("reject_on_worker_lost", "retry_on_worker_lost"), False),
    }


class SentTask(UnitTask):
    fixed = UnitTask.fixed | {"acks_late": False}


class TakenTask(UnitTask):
    fixed = UnitTask.fixed | {"acks_late": True}
    _tracer: Callable[..., Any] | None = None

    @property
    def __trace__(self) -> Callable[..., Any] | None:
        """What the pool calls to run the task. Wrapping it lets one task end, signals and all, before the next."""
        return self._tracer and partial(self._streak, self._tracer)

    @__trace__.setter
    def __trace__(self, tracer: Callable[..., Any] | None) -> None:
        self._tracer = tracer

    def _streak(self, trace: Callable[..., Any], task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        if (permit := request.pop(streak.HEADER, None)) is None:
            return trace(task_id, args, kwargs, request)
        return streak.Streak(self.dispatcher, streak.Permit(*permit), request["hostname"]).run(
            trace, task_id, args, request
        )


def run(task: UnitTask, repository_id: str, job_name: str, unit_id: int, attempt: int) -> dict[str, Any] | str:
    dispatcher, ongoing = task.dispatcher, streak.current.get()
    repository, shared_state = dispatcher.repository, dispatcher.pool_shared_state()
    node_id = shared_state.node_id if ongoing is None else ongoing.claim_filter.node_id
    worker = WorkerContext(
        repository,
        dispatcher.jobs,
        Owner(node_id, task.request.hostname, task.request.id),
        reason_to_leave=partial(shared_state.reason_to_leave, node_id, repository.settings.unreachable_after),
        is_shutdown=internals.is_shutdown,
        time_limit_errors=(SoftTimeLimitExceeded,),
        app_time_limits=task.request.get(messages.LIMITS_HEADER, (None, None)),
        chunk_limit=partial(chunk_limit.limited_to, task.request.get(messages.CHUNK_LIMIT_HEADER)),
        reserver=ongoing,
    )
    if ongoing is not None and ongoing.claimed is not None:
        with beating_on(repository.main.server, shared_state.beaten_at):
            report = run_claimed(worker, *ongoing.claimed)
    elif reason := worker.reason_to_leave():
        return f"left for another worker: {reason}"
    elif repository_id != repository.id:
        raise ConfigurationError(
            f"A step of job {job_name!r} was sent from another repository than this worker's, {repository.main}. "
            "Give every process on this broker the same batch_database_url, or separate them by queue."
        )
    elif job_name not in dispatcher.jobs:
        log.warning("This worker does not have the job %r, so it leaves the step to one that does.", job_name)
        return f"left for another worker: this one does not have the job {job_name!r}"
    elif (key := task.request.get(messages.STEP_HEADER)) and key not in _keys_of(dispatcher.jobs[job_name]):
        return f"left for another worker: this one has a version of job {job_name!r} without that step"
    else:
        with beating_on(repository.main.server, shared_state.beaten_at):
            attempted = run_unit(worker, unit_id, attempt)
        if attempted is None:
            return "already claimed"
        report = attempted
    if ongoing is not None:
        ongoing.last = report.unit
    return _result(report)


@lru_cache(maxsize=256)
def _keys_of(job: JobDefinition) -> frozenset[str]:
    return frozenset(job.unit_keys())


def _result(report: Report) -> dict[str, Any]:
    counts = {name: getattr(report.counts, name) for name in ("read", "written", "filtered", "skipped")}
    if report.outcome is None:
        return {"status": report.result, **counts}
    if (error := report.outcome.error) is not None:
        # The stored text, not the exception: it has no passwords, and always survives the trip to the main process.
        raise StepFailed(f"{error}\n\n{error.traceback or ''}".rstrip())
    return {"status": report.outcome.status.value, "exit_code": report.outcome.exit_code, **counts}
