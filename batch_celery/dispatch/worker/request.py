"""A unit's task as the worker's main process sees it."""

import time
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

from batch_celery.dispatch import messages
from batch_celery.dispatch.internals import celery_worker
from batch_celery.dispatch.internals.celery_request import HookedRequest
from batch_celery.dispatch.messages import Pointer
from batch_celery.dispatch.worker.lost_tasks import LostTask
from batch_celery.dispatch.worker.node import WorkerNode
from batch_celery.engine.recovery import OwnerFilter
from batch_celery.errors import StepFailed
from batch_celery.model.results import STOPPED, Failure, Outcome, describe


class UnitRequest(HookedRequest):
    """Tells the node when a task ends without having stored its unit's outcome."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.node: WorkerNode = self.task.dispatcher.node
        self.node_id = self.node.shared_state.node_id
        (step_hard, step_soft), (worker_hard, worker_soft) = (
            self.time_limits,
            celery_worker.time_limits(self.node.worker),
        )
        app_hard, app_soft = self.task.time_limit or worker_hard, self.task.soft_time_limit or worker_soft
        self.enforced_limits = (step_hard or app_hard, step_soft or app_soft)
        """The hard and the soft time limit that the pool applies to this task."""
        self.set_header(messages.LIMITS_HEADER, self.enforced_limits)
        self.set_header(messages.CHUNK_LIMIT_HEADER, min(filter(None, (app_hard, app_soft)), default=None))
        if self.type == messages.BROKER_TASK:
            self.node.poller.last_message_at = time.monotonic()

    def may_cancel(self) -> bool:
        # Celery cancels on losing the broker because the message may be delivered again. The claim makes that harmless.
        return self.node.shared_state.draining

    def when_started(self) -> None:
        # The node may have joined under a new id while the task was waiting.
        self.node_id = self.node.shared_state.node_id

    def when_failed(self, error: BaseException) -> None:
        if isinstance(error, TimeLimitExceeded | SoftTimeLimitExceeded):
            self.when_timed_out(self.enforced_limits[0] or self.enforced_limits[1])
        elif not isinstance(error, StepFailed):
            reason = f"its task on {self.hostname} ended with {describe(error).rstrip('.')}"
            self.node.report(LostTask(reason, OwnerFilter(self.node_id, self.id)))

    def when_timed_out(self, limit: float | None) -> None:
        reason = f"it ran past its time limit of {limit} s"
        message = f"The step was killed, because {reason}. Raise time_limit, or commit more often, then restart."
        outcome = Outcome.failed(Failure("TimeLimitExceeded", message))
        self.node.report(LostTask(reason, OwnerFilter(self.node_id, self.id), outcome))

    def when_unkillable(self) -> None:
        pointer = Pointer(*self.args)
        if self.node.repository.is_known_as(pointer.repository_id):
            self.node.lost_tasks.stop_instead(pointer.unit_id)
            self.node.sweeper.wake()

    def when_revoked(self) -> None:
        pointer = Pointer(*self.args)
        offer = (pointer.unit_id, pointer.attempt) if self.node.repository.is_known_as(pointer.repository_id) else None
        self.node.report(LostTask("its task was revoked", OwnerFilter(self.node_id, self.id, offer=offer), STOPPED))
