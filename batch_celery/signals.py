"""Celery signals for the end of a job or pipeline, and for a missed deadline.

Receivers run on a worker, at least once. They get the job's name as `sender`, and `execution`.
"""

from typing import Any

from batch_celery.dispatch.internals.celery_signal import Signal
from batch_celery.model.jobs import JobDefinition

__all__ = ["job_completed", "job_failed", "job_late", "job_stopped"]


class JobSignal(Signal):  # type: ignore[misc]
    """Takes a job as `sender`, as well as its name. Celery would accept the job, and never call the receiver."""

    def connect(self, *args: object, **options: object) -> Any:
        return super().connect(*map(_name_of, args), **{key: _name_of(value) for key, value in options.items()})

    def disconnect(self, *args: object, **options: object) -> Any:
        return super().disconnect(*map(_name_of, args), **{key: _name_of(value) for key, value in options.items()})


def _name_of(argument: object) -> object:
    return argument.name if isinstance(argument, JobDefinition) else argument


job_completed = JobSignal(name="job_completed", providing_args={"execution"})
job_failed = JobSignal(name="job_failed", providing_args={"execution"})
job_stopped = JobSignal(name="job_stopped", providing_args={"execution"})
job_late = JobSignal(name="job_late", providing_args={"execution", "deadline", "due"})
"""`due` is the time of the schedule, if one asked for the run. `execution` is None if that run was never launched."""
