"""Recovering the units of this worker's own tasks, when they end without having stored an outcome."""

import logging
from dataclasses import dataclass
from functools import partial

from batch_celery.cluster.liveness import is_dead
from batch_celery.db.faults import Busy
from batch_celery.engine import recovery
from batch_celery.engine.repository import Repository
from batch_celery.errors import RepositoryUnavailable
from batch_celery.model.results import Outcome

log = logging.getLogger("batch_celery")


@dataclass(frozen=True)
class LostTask:
    reason: str
    which: recovery.OwnerFilter
    outcome: Outcome | None = None
    """How the unit ends. None if it was lost, and may be taken over."""


class LostTasks:
    """Reports come from the event loop, which must not wait for SQL. They are kept until the database has them."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._queue: list[LostTask] = []
        self._suspects: dict[str, set[int]] = {}

    def report(self, lost_task: LostTask) -> None:
        if lost_task not in self._queue:
            self._queue.append(lost_task)

    def watch(self, source: str, node_id: str, pids: set[int]) -> None:
        """Notice dead pool processes without Celery, which takes seconds, and never does while its broker is down."""
        dead = {pid for pid in pids if is_dead(pid)}
        # Only the second time: a process that Celery has just killed on purpose is about to be reported.
        for pid in dead & self._suspects.get(source, set()):
            self.report(LostTask(f"its process, {pid}, died", recovery.OwnerFilter(node_id, pid=pid)))
        self._suspects[source] = dead

    def settle(self) -> None:
        """In order, so that a termination or a time limit is not taken for the death that follows it."""
        trouble = None
        put_off: set[str] = set()
        for lost_task in self._queue.copy():
            settle = partial(recovery.settle, which=lost_task.which, reason=lost_task.reason, outcome=lost_task.outcome)
            try:
                settled = self.repository.transact(partial(settle, spare=put_off), wait=False)
            except Exception as error:
                if isinstance(error, RepositoryUnavailable) and not isinstance(error, Busy):
                    raise
                put_off.update(filter(None, [lost_task.which.task_id]))
                trouble = error  # It may never go away, so the units of other jobs do not wait for it.
                continue
            for unit in settled:
                log.warning("%s was cut off: %s.", unit, lost_task.reason)
            self._queue.remove(lost_task)
        if trouble is not None:
            raise trouble
