"""The main process's side of a continuation."""

import weakref
from dataclasses import astuple
from typing import Any

from batch_celery.dispatch import messages
from batch_celery.dispatch.continuation.current_tasks import CurrentTasks
from batch_celery.dispatch.continuation.options import HEADER, MAX_SECONDS, MAX_SECONDS_IN_WINDOW, Options
from batch_celery.dispatch.internals import celery_worker
from batch_celery.dispatch.worker.lost_tasks import LostTask
from batch_celery.dispatch.worker.request import UnitRequest
from batch_celery.engine.recovery import OwnerFilter

# The pool times all tasks of a continuation from the start of the first. So a later task loses up to MAX_SECONDS of
# the app's time limit, and that must be no more than 1% of it.
_SHORTEST_TIME_LIMIT = 100 * MAX_SECONDS


class ContinuingRequest(UnitRequest):
    """Decides whether its task may continue, and then stands for whichever task the pool process is running."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._entry: int | None = None
        current_tasks: CurrentTasks | None = self.task.current_tasks
        if current_tasks is not None and self._may_continue():
            self._allow_continuation(current_tasks)

    def refresh(self) -> None:
        if self._entry is None:
            return
        progress = self._current_tasks.read(self._entry)
        if "task" in progress and progress["task"][0] != self.id:
            self.rename(*progress["task"])
        if "unconfirmed_task_id" in progress:
            self._entry = None
            owner = OwnerFilter(self.node_id, progress["unconfirmed_task_id"])
            self.node.report(LostTask("the answer to its claim was lost", owner))

    def _may_continue(self) -> bool:
        # The pool counts a whole continuation as one task, so a process would run more tasks than the user allows.
        if celery_worker.limits_tasks_per_child(self.node.worker):
            return False
        # A step's own time limit must not apply to the steps after it.
        if any(self.time_limits):
            return False
        return not any(limit and limit < _SHORTEST_TIME_LIMIT for limit in self.enforced_limits)

    def _allow_continuation(self, current_tasks: CurrentTasks) -> None:
        claim_filter = self.node.claim_filter()
        if (entry := current_tasks.allocate()) is not None:
            self._current_tasks, self._entry = current_tasks, entry
            weakref.finalize(self, current_tasks.release, entry)
            seconds = MAX_SECONDS_IN_WINDOW if self.type == messages.BROKER_TASK else MAX_SECONDS
            self.set_header(HEADER, tuple(Options(entry, astuple(claim_filter), self.sends_task_events(), seconds)))
