"""Recovering the units of this worker's own tasks, when they end without having stored an outcome."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa

from batch_celery.cluster.liveness import is_dead
from batch_celery.db.faults import Busy
from batch_celery.engine import history, recovery, stopping
from batch_celery.engine.repository import Repository
from batch_celery.errors import InvalidAction, NotFound, RepositoryUnavailable
from batch_celery.model.results import Outcome
from batch_celery.repository.schema import units

log = logging.getLogger("batch_celery")


@dataclass(frozen=True)
class LostTask:
    reason: str
    which: recovery.OwnerFilter
    outcome: Outcome | None = None
    """How the unit ends. None if it was lost, and may be taken over."""


class LostTasks:
    """Queues reports until the sweep's thread stores them. They come from the event loop, which must not run SQL."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._queue: list[LostTask] = []
        self._to_stop: list[int] = []
        self._seen_dead: dict[str, set[int]] = {}

    def report(self, lost_task: LostTask) -> None:
        if lost_task not in self._queue:
            self._queue.append(lost_task)

    def stop_instead(self, unit_id: int) -> None:
        """Stop the execution of a unit that cannot be killed. Ending only its row would let a restart run beside it."""
        self._to_stop.append(unit_id)

    def watch(self, source: str, node_id: str, pids: set[int]) -> None:
        """Report those of `pids` that have died. `source` names the list, so that each is compared with its last one.

        Celery takes seconds to notice a dead pool process, and does not notice at all while its broker is down.
        """
        dead = {pid for pid in pids if is_dead(pid)}
        # Wait until a process is seen dead twice. If Celery killed it on purpose, its request reports the reason first.
        for pid in dead & self._seen_dead.get(source, set()):
            self.report(LostTask(f"its process, {pid}, died", recovery.OwnerFilter(node_id, pid=pid)))
        self._seen_dead[source] = dead

    def settle(self) -> None:
        """Store the reports in order, so that a terminate or a time limit counts, and not the death that follows it."""
        last_error = None
        postponed: set[str] = set()
        for lost_task in self._queue.copy():
            settle = partial(
                recovery.recover_owned, which=lost_task.which, reason=lost_task.reason, outcome=lost_task.outcome
            )
            try:
                settled = self.repository.transact(partial(settle, spare=postponed), wait=False)
            except Exception as error:
                if isinstance(error, RepositoryUnavailable) and not isinstance(error, Busy):
                    raise
                postponed.update(filter(None, [lost_task.which.task_id]))
                last_error = error  # This error may be permanent, so go on with the other reports.
                continue
            for unit in settled:
                log.warning("%s was cut off: %s.", unit, lost_task.reason)
            self._queue.remove(lost_task)
        while self._to_stop:
            self._stop(self._to_stop[0])
            del self._to_stop[0]
        if last_error is not None:
            raise last_error

    def _stop(self, unit_id: int) -> None:
        with self.repository.read() as connection:
            execution_id = connection.scalar(sa.select(units.c.execution_id).filter_by(id=unit_id))
        reason = "The worker's pool cannot kill a task, so the execution was stopped instead."
        with suppress(InvalidAction, NotFound), history.acting("Celery's terminate", reason):  # It may have ended.
            stopping.stop(self.repository, execution_id or 0)
