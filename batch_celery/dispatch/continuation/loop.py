"""The pool process's side of a continuation: claim the next unit, and run it as a new task."""

import logging
import time
from typing import Any

from batch_celery.dispatch import messages
from batch_celery.dispatch.continuation.current_tasks import CurrentTasks, Progress
from batch_celery.dispatch.continuation.options import MAX_SECONDS, Options
from batch_celery.dispatch.internals import celery_task, kombu_connection
from batch_celery.dispatch.internals.celery_task import Tracer, TraceResult
from batch_celery.dispatch.tasks import TaskDispatcher
from batch_celery.engine import claims
from batch_celery.engine.claims import Owner
from batch_celery.engine.offers import ClaimFilter
from batch_celery.engine.units import Offer, Unit
from batch_celery.model.results import describe
from batch_celery.runtime import execute

log = logging.getLogger("batch_celery")


class Continuation:
    """The tasks that a pool process runs for one request. The engine knows it as a `Reserver`."""

    def __init__(
        self, dispatcher: TaskDispatcher, current_tasks: CurrentTasks, options: Options, hostname: str
    ) -> None:
        self.dispatcher, self.current_tasks, self.options, self.hostname = dispatcher, current_tasks, options, hostname
        self.shared_state = dispatcher.pool_shared_state()
        self.claim_filter = ClaimFilter(*options.claim_filter)
        self.claimed: tuple[Unit, bool] | None = None
        """The unit for the next task, and whether it has been asked to stop. The first task claims its own unit."""
        self.last_unit: Unit | None = None
        """The unit that the latest task ran, if it ran one."""
        self._reserved: Offer | None = None
        self._progress: Progress = {}
        self._deadline = time.monotonic() + MAX_SECONDS

    def wants(self, offer: Offer) -> bool:
        """Whether this process will run a step that it is about to queue."""
        # The pool enforces a step's time limit only on a task that the pool started.
        has_time_limit = offer.time_limit or offer.soft_time_limit
        return self._may_go_on() and not has_time_limit and self.claim_filter.covers(offer)

    def reserve(self, offer: Offer) -> None:
        self._reserved = offer

    def run(self, trace: Tracer, task_id: str, args: list[Any], headers: dict[str, Any]) -> TraceResult:
        """Run the first task and those that follow. The main process reports the end of the last one."""
        result = trace(task_id, args, {}, headers)
        while (success := celery_task.success_of(result)) and (next_headers := self._claim_next()):
            if self.options.sends_events:
                self._send_events(task_id, success, next_headers)
            task_id = next_headers["id"]
            result = trace(task_id, next_headers["args"], {}, headers | next_headers)
        return result

    def _may_go_on(self) -> bool:
        limit = self.dispatcher.repository.settings.unreachable_after
        return (
            time.monotonic() < self._deadline
            and self.shared_state.reason_to_leave(self.claim_filter.node_id, limit) is None
        )

    def _claim_next(self) -> dict[str, Any] | None:
        """Claim a unit, and return the headers of the task that is to run it. None ends the continuation."""
        reserved, last_unit = self._reserved, self.last_unit
        self._reserved = self.last_unit = None
        # A reserved step is claimed even after the deadline, since no other process was told of it.
        if reserved is None and (last_unit is None or not self._may_go_on()):
            return None
        task_id = messages.new_task_id()
        owner = Owner(self.claim_filter.node_id, self.hostname, task_id)
        try:
            repository = self.dispatcher.repository
            with execute.working_for(repository, owner):
                if reserved is not None:
                    self.claimed = claims.claim(repository, reserved.id, reserved.attempt, owner)
                elif last_unit is not None:
                    self.claimed = claims.claim_after(repository, self.claim_filter, last_unit, owner)
            if self.claimed is None:
                return None
            # This stays inside the try. Until it is recorded, the main process would blame an error on the last task.
            unit = self.claimed[0]
            headers = messages.polled_headers(unit.offer, task_id)
            args = messages.pointer(repository.id, unit.offer._replace(attempt=unit.attempt - 1))
            self._record({"task": (task_id, headers["shadow"], headers["argsrepr"], args)})
        except Exception as error:
            # The last task has still succeeded. The claim may have been committed, so the main process must check.
            log.warning("Could not take the next unit: %s", describe(error))
            self._record({"unconfirmed_task_id": task_id})
            return None
        return headers | {"args": args}

    def _record(self, change: Progress) -> None:
        self._progress |= change
        self.current_tasks.write(self.options.entry, self._progress)

    def _send_events(self, ended_id: str, success: dict[str, Any], headers: dict[str, Any]) -> None:
        """Tell monitors that one task has succeeded and that the next has started. The main process sees neither."""
        shown = {"name": headers["shadow"], "args": headers["argsrepr"], "kwargs": headers["kwargsrepr"]}
        events = [
            ("task-succeeded", {"uuid": ended_id, **success}),
            ("task-received", {"uuid": headers["id"], "root_id": headers["root_id"], "retries": 0, **shown}),
            ("task-started", {"uuid": headers["id"]}),
        ]
        publisher = self.dispatcher.publisher
        publisher.send(
            lambda producer: kombu_connection.send_task_events(publisher.app, producer, self.hostname, events)
        )
