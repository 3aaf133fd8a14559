"""The task that starts a continuation, and runs each of its units."""

from contextvars import ContextVar
from functools import partial
from typing import Any

from batch_celery.dispatch.continuation.current_tasks import CurrentTasks
from batch_celery.dispatch.continuation.loop import Continuation
from batch_celery.dispatch.continuation.options import HEADER, Options
from batch_celery.dispatch.continuation.request import ContinuingRequest
from batch_celery.dispatch.internals.celery_task import Tracer, TraceResult
from batch_celery.dispatch.messages import Pointer
from batch_celery.dispatch.tasks import UnitTask
from batch_celery.runtime.execute import Report, run_claimed

_current: ContextVar[Continuation | None] = ContextVar("batch_continuation", default=None)


class ContinuingTask(UnitTask):
    fixed = UnitTask.fixed | {"Request": ContinuingRequest}
    current_tasks: CurrentTasks | None = None
    """Set by the bootstep, unless continuation is turned off."""

    def around_trace(
        self, trace: Tracer, task_id: str, args: list[Any], kwargs: dict[str, Any], headers: dict[str, Any]
    ) -> TraceResult:
        """The loop is outside the tracer, so that each task has ended and sent its signals before the next starts."""
        trace = partial(super().around_trace, trace)
        if (options := headers.pop(HEADER, None)) is None:
            return trace(task_id, args, kwargs, headers)
        if self.current_tasks is None:  # No bootstep runs in a spawned process.
            self.current_tasks = CurrentTasks.of_parent()
        continuation = Continuation(self.dispatcher, self.current_tasks, Options(*options), headers["hostname"])
        token = _current.set(continuation)
        try:
            return continuation.run(trace, task_id, args, headers)
        finally:
            _current.reset(token)

    def execute(self, pointer: Pointer) -> Report | str:
        if (continuation := _current.get()) is None:
            return super().execute(pointer)
        worker = self.worker_context(continuation.claim_filter.node_id, reserver=continuation)
        if continuation.claimed is None:
            report = self.claim_and_run(worker, pointer)
        else:
            with self.sharing_heartbeat():
                report = run_claimed(worker, *continuation.claimed, self.under_base_task())
        if isinstance(report, Report):
            continuation.last_unit = report.unit
        return report
