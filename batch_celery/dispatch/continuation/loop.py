"""The pool process's side of a continuation: claim the next unit, and run it as a new task."""

import logging
import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

from batch_celery.dispatch import messages
from batch_celery.dispatch.continuation.current_tasks import CurrentTasks, Progress
from batch_celery.dispatch.continuation.options import Options
from batch_celery.dispatch.internals import celery_task, kombu_connection
from batch_celery.dispatch.internals.celery_task import Tracer, TraceResult
from batch_celery.dispatch.tasks import TaskDispatcher
from batch_celery.engine import claims, recovery, stopping
from batch_celery.engine.claims import Claimed, Owner
from batch_celery.engine.offers import ClaimFilter
from batch_celery.engine.units import Offer, Unit
from batch_celery.model.results import describe
from batch_celery.model.settings import DATABASE
from batch_celery.runtime import execute

log = logging.getLogger("batch_celery")

STALE_AFTER = 0.1
"""If the last task's hooks and signals take longer than this, we check again whether the next unit may start here."""
_SHARE_OF_TIME_LIMIT = 0.05
"""The pool times all tasks from the start of the first. None starts once this share of the app's limit is used up."""


class Continuation:
    """The tasks that a pool process runs for one request. The engine knows it as a `Reserver`."""

    def __init__(
        self, dispatcher: TaskDispatcher, current_tasks: CurrentTasks, options: Options, hostname: str
    ) -> None:
        self.dispatcher, self.current_tasks, self.options, self.hostname = dispatcher, current_tasks, options, hostname
        self.shared_state = dispatcher.pool_shared_state()
        # The node may have joined under a new id while the task was waiting.
        self.claim_filter = replace(ClaimFilter(*options.claim_filter), node_id=self.shared_state.node_id)
        self.claimed: Claimed | None = None
        """The unit for the next task, and whether it has been asked to stop. The first task claims its own unit."""
        self.last_unit: Unit | None = None
        """The unit that the latest task ran, if it ran one."""
        self._next_owner: Owner | None = None
        """Set while a unit is claimed, or may have been, for a task that has not started."""
        self._reserved: Claimed | None = None
        self._reserved_at = 0.0
        self._progress: Progress = {}
        self._started_at = time.monotonic()

    def may_go_on(self) -> bool:
        return self._may_work_within(self.options.seconds)

    def wants(self, offer: Offer) -> bool:
        # The pool enforces a step's time limit only on a task that the pool started.
        has_time_limit = offer.time_limit or offer.soft_time_limit
        return self.may_go_on() and not has_time_limit and self.claim_filter.covers(offer)

    def next_owner(self) -> Owner:
        if self._next_owner is None:
            self._next_owner = Owner(self.claim_filter.node_id, self.hostname, messages.new_task_id())
        self._reserved_at = time.monotonic()
        return self._next_owner

    def reserve(self, claimed: Claimed | None) -> None:
        self._reserved = claimed
        if claimed is None:
            self._next_owner = None

    def run(self, trace: Tracer, task_id: str, args: list[Any], headers: dict[str, Any]) -> TraceResult:
        """Run the first task and those that follow. The main process reports the end of the last one."""
        time_limit = min(filter(None, headers[messages.LIMITS_HEADER]), default=math.inf)
        try:
            result = trace(task_id, args, {}, headers)
            while (success := celery_task.success_of(result)) and (next_headers := self._take_next(time_limit)):
                if self.options.sends_events:
                    self._send_events(task_id, success, next_headers)
                task_id = next_headers["id"]
                result = trace(task_id, next_headers["args"], {}, headers | next_headers | {"task": headers["task"]})
        finally:
            self._hand_back()
        return result

    def _may_work_within(self, seconds: float) -> bool:
        """Whether the continuation is younger than that, and its worker has no reason to leave work to others."""
        silence_limit = self.dispatcher.repository.settings.unreachable_after
        return (
            time.monotonic() - self._started_at < seconds
            and self.shared_state.reason_to_leave(self.claim_filter.node_id, silence_limit) is None
        )

    def _take_next(self, time_limit: float) -> dict[str, Any] | None:
        """Get a claimed unit, and return the headers of the task that is to run it. None ends the continuation."""
        try:
            if (claimed := self._claim_next(time_limit)) is None:
                return None
            # This stays inside the try. Until it is recorded, the main process would blame an error on the last task.
            unit = claimed[0]
            assert unit.task_id is not None
            offer = unit.offer
            headers = messages.polled_headers(offer, unit.task_id)
            args = messages.pointer(self.dispatcher.repository.id, offer._replace(attempt=unit.attempt - 1))
            self._record({"task": (unit.task_id, headers["shadow"], headers["argsrepr"], args)})
        except Exception as error:
            log.warning("Could not take the next unit: %s", describe(error))  # The last task has still succeeded.
            return None
        self.claimed, self._next_owner, self._reserved, self.last_unit = claimed, None, None, None
        return headers | {"args": args}

    def _claim_next(self, time_limit: float) -> Claimed | None:
        repository = self.dispatcher.repository
        if self._reserved is None:
            last = self.last_unit
            if self._next_owner is None and last is not None and last.handler == DATABASE and self.may_go_on():
                with execute.working_for(repository, owner := self.next_owner()):
                    self.reserve(claims.claim_after(repository, self.claim_filter, last, owner))
        elif time.monotonic() - self._reserved_at > STALE_AFTER:
            if not self._may_work_within(_SHARE_OF_TIME_LIMIT * time_limit):
                return None
            unit = self._reserved[0]
            with execute.working_for(repository, self.next_owner()), repository.read() as connection:
                self._reserved = unit, stopping.stop_asked(repository, connection, unit.execution_id)
        return self._reserved

    def _hand_back(self) -> None:
        """Nothing of a unit that was claimed in vain has run, so any worker may take it."""
        if (owner := self._next_owner) is None:
            return
        assert owner.task_id is not None
        repository = self.dispatcher.repository
        try:
            with execute.working_for(repository, owner):
                repository.transact(partial(recovery.hand_back, node_id=owner.node_id, task_id=owner.task_id))
        except Exception as error:
            log.warning("Could not give the next unit back: %s", describe(error))
            self._record({"unconfirmed_task_id": owner.task_id})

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
