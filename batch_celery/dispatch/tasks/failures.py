"""How a task tells Celery what became of its unit.

In the pool, a failed step's task raises the step's own exception, for `task_failure` and error trackers. The main
process gets `StepFailed` instead. So it unpickles nothing of the user's, and knows that the failure has been stored.
"""

import logging
from typing import Any

from celery.exceptions import TaskPredicate

from batch_celery.dispatch.internals import celery_base_task
from batch_celery.dispatch.internals.celery_task import TraceResult
from batch_celery.engine.units import CLOSE
from batch_celery.errors import StepFailed
from batch_celery.model.results import Failure
from batch_celery.model.shown_errors import clear_own_frames, hide_passwords
from batch_celery.model.text import redact
from batch_celery.runtime.report import Report

_STORED = "_batch_stored_failure"
"""An attribute of an exception whose failure has been stored. It holds the `Failure`."""


class StoredFailure(StepFailed):
    """Its arguments are the type and the message of a `Failure`. Events show it as that exception."""

    def __repr__(self) -> str:
        return f"{self.args[0]}({self.args[1]!r})"


def result_of(report: Report) -> dict[str, Any]:
    counts = {name: getattr(report.counts, name) for name in ("read", "written", "filtered", "skipped")}
    if report.outcome is None:
        return {"status": report.result, **counts}
    return {"status": report.outcome.status.value, "exit_code": report.outcome.exit_code, **counts}


def error_of(report: Report) -> Exception | None:
    """What the task raises, if anything."""
    if report.outcome is None or (failure := report.outcome.error) is None:
        return None
    error = report.error
    if error is None and report.unit.stage == CLOSE:
        return None  # A partition, an inner step or a child job failed, and its own task has said so.
    # Celery would act on Retry, Ignore, Reject or SystemExit, and would not report a failure.
    if not isinstance(error, Exception) or isinstance(error, TaskPredicate):
        cause, error = error, StepFailed(str(failure))
        error.__cause__ = cause
    clear_own_frames(error)
    vars(error)[_STORED] = failure
    return error


def for_main_process(traced: TraceResult) -> TraceResult:
    if (failure := _stored(celery_base_task.error_of(traced))) is None:
        return traced
    return celery_base_task.with_error(traced, StoredFailure(failure.type, failure.message), failure.traceback or "")


def _stored(error: BaseException | None) -> Failure | None:
    failure: Failure | None = getattr(error, "__dict__", {}).get(_STORED)
    return failure


def _hide_passwords_of_steps(record: logging.LogRecord) -> bool:
    if record.exc_info and _stored(record.exc_info[1]) is not None:
        hide_passwords(record)
        if record.exc_text:
            record.exc_info = None  # Some formatters would ignore the text, and format the exception again.
        if isinstance(record.args, dict) and "traceback" in record.args:
            record.args["traceback"] = redact(record.args["traceback"])
    return True


logging.getLogger(celery_base_task.TRACE_LOGGER).addFilter(_hide_passwords_of_steps)
