"""A unit's task as the worker's main process sees it."""

import time
import weakref
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from celery.worker.request import Request

from batch_celery.dispatch import internals, messages
from batch_celery.dispatch.continuation import streak
from batch_celery.dispatch.messages import Pointer
from batch_celery.dispatch.worker.lost_tasks import LostTask
from batch_celery.engine.recovery import OwnerFilter
from batch_celery.errors import StepFailed
from batch_celery.model.results import STOPPED, Failure, Outcome, describe

# The tasks of a streak share the timer of its first one, so they lose up to a slice of the app's limit.
_LEAST_LIMIT_FOR_STREAK = 100 * streak.SLICE


class UnitRequest(Request):  # type: ignore[misc]
    """Hears of tasks that could not store their own end."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.node = self.task.dispatcher.node
        self.node_id = self.node.shared_state.node_id
        self.received_at = time.monotonic()
        self._baton: int | None = None
        worker, (hard, soft) = self.node.worker, self.time_limits
        usual = (self.task.time_limit or worker.time_limit, self.task.soft_time_limit or worker.soft_time_limit)
        self._limits = self.request_dict[messages.LIMITS_HEADER] = (hard or usual[0], soft or usual[1])
        self.request_dict[messages.CHUNK_LIMIT_HEADER] = min(filter(None, usual), default=None)
        if self.type == messages.SENT_TASK:
            self.node.poller.last_message = time.monotonic()
        elif self._may_streak():
            self._permit_streak()

    def follow(self) -> None:
        """Become the task that the streak has got to."""
        news = {} if self._baton is None else self.node.shared_state.batons.read(self._baton) or {}
        if "task" in news and news["task"][0] != self.id:
            internals.rename_request(self, *news["task"])
        if "doubtful" in news:
            self._baton = None
            self.node.report(LostTask("the answer to its claim was lost", OwnerFilter(self.node_id, news["doubtful"])))

    def acknowledge(self) -> None:
        self.follow()
        super().acknowledge()

    def cancel(self, *args: Any, **options: Any) -> None:
        """Celery also cancels on losing the broker, for fear of a second delivery. A claim makes that harmless."""
        if self.node.shared_state.draining:
            # The threads and solo pools cannot kill, and in the latter that error would be raised inside the step.
            with suppress(NotImplementedError):
                super().cancel(*args, **options)

    def send_event(self, type: str, **fields: Any) -> None:
        # A streak may be ahead of the news that its first task has started.
        if type != "task-started":
            self.follow()
        super().send_event(type, **fields)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.node_id = self.node.shared_state.node_id
        super().on_accepted(pid, time_accepted)

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        self.follow()
        error = internals.exception_of(exc_info)
        # Celery goes first, since it may turn out to announce a revocation.
        super().on_failure(exc_info, send_failed_event, return_ok)
        if isinstance(error, TimeLimitExceeded | SoftTimeLimitExceeded):
            self._out_of_time(self._limits[0] or self._limits[1])
        elif not isinstance(error, StepFailed):
            reason = f"its task on {self.hostname} ended with {describe(error).rstrip('.')}"
            self.node.report(LostTask(reason, OwnerFilter(self.node_id, self.id)))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        self.follow()
        if not soft:
            self._out_of_time(timeout)
        super().on_timeout(soft, timeout)

    def _announce_revoked(self, *args: Any) -> None:
        self.follow()
        pointer = Pointer(*self.args)
        offer = (pointer.unit_id, pointer.attempt) if self.node.repository.is_known_as(pointer.repository_id) else None
        self.node.report(LostTask("its task was revoked", OwnerFilter(self.node_id, self.id, offer=offer), STOPPED))
        super()._announce_revoked(*args)

    def _may_streak(self) -> bool:
        # Whoever limits the tasks of a process wants a fresh one, not a busy one.
        fresh = self.node.worker.max_tasks_per_child
        return not (
            fresh or any(self.time_limits) or any(limit and limit < _LEAST_LIMIT_FOR_STREAK for limit in self._limits)
        )

    def _permit_streak(self) -> None:
        batons, claim_filter = self.node.shared_state.batons, self.node.claim_filter()
        if (baton := batons.lend()) is not None:
            self._baton = baton
            weakref.finalize(self, batons.give_back, baton)
            permit = streak.Permit(baton, astuple(claim_filter), internals.sends_task_events(self))
            self.request_dict[streak.HEADER] = tuple(permit)

    def _out_of_time(self, limit: float | None) -> None:
        reason = f"it ran past its time limit of {limit} s"
        message = f"The step was killed, because {reason}. Raise time_limit, or commit more often, then restart."
        outcome = Outcome.failed(Failure("TimeLimitExceeded", message))
        self.node.report(LostTask(reason, OwnerFilter(self.node_id, self.id), outcome))
