"""Turns the end of a job, and a missed deadline, into an errand that sends a signal."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from zoneinfo import ZoneInfo

from batch_celery import signals
from batch_celery.alerts import deadlines, dropping
from batch_celery.api.execution import Execution
from batch_celery.engine import errands, launching, subscriptions
from batch_celery.engine.errands import Errand
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.extensions import Extension
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.errors import NotFound
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import Outcome
from batch_celery.model.status import Status
from batch_celery.repository.columns import clock

log = logging.getLogger("batch_celery")

# The keys are stored, as the names of errands and the topics of subscriptions.
_SIGNALS = {
    "job_completed": signals.job_completed,
    "job_failed": signals.job_failed,
    "job_stopped": signals.job_stopped,
    deadlines.LATE: signals.job_late,
}
_ENDINGS = {Status.COMPLETED: "job_completed", Status.FAILED: "job_failed", Status.STOPPED: "job_stopped"}
_MOST_TRIES = 10
_KEPT_FOR = 86_400.0
"""If workers have run a job for this many seconds without a signal's receivers, those count as removed."""


class AlertExtension(Extension):
    """`execution` gives the handle for an execution's id."""

    def __init__(self, execution: Callable[[int], Execution]) -> None:
        self._execution = execution

    def launched(self, execution: LockedExecution) -> None:
        tx, job_name = execution.tx, execution.job_name
        # A job.run is no worker, and has registered nothing. Another process may still end its job.
        if execution.runner is not None and (heard := _heard_endings(job_name)):
            subscriptions.ensure(tx, job_name, heard)
        if execution.number == 1 and (seconds := execution.graph.get("deadline")):
            deadlines.watch(tx, job_name, execution.instance_id, clock(tx.connection) + timedelta(seconds=seconds))

    def ended(self, execution: LockedExecution, outcome: Outcome) -> None:
        topics = subscriptions.topics(execution)
        if deadlines.TOPIC in topics and outcome.status in (Status.COMPLETED, Status.ABANDONED):
            deadlines.close(execution.tx, execution.instance_id)
        name = _ENDINGS.get(outcome.status)
        if name is not None and (name in topics or _is_heard(name, execution.job_name)):
            errands.add(execution.tx, execution.job_name, name, subject=execution.id)

    def errands(self, job: JobDefinition) -> Mapping[str, Errand]:
        errand = Errand(self._send, follows_runs=True)
        return {name: errand for name in _SIGNALS if _is_heard(name, job.name)}

    def registered(self, tx: RepositoryTransaction, jobs: Mapping[str, JobDefinition], *, temporary: bool) -> None:
        for name in sorted(jobs):
            subscriptions.renew(tx, name, _heard_endings(name))

    def upkeep(self, tx: RepositoryTransaction, jobs: Mapping[str, JobDefinition]) -> None:
        self.registered(tx, jobs, temporary=False)
        subscriptions.expire(tx, jobs, list(_ENDINGS.values()), _KEPT_FOR)
        dropped = errands.remove_unclaimed(tx, jobs, list(_SIGNALS), _KEPT_FOR)
        reason = "no worker has had a receiver for a day"
        for each in dropped:
            dropping.record(tx, each.job_name, each.step_name, each.parent_id, reason)
        for (job_name, name), count in Counter((each.job_name, each.step_name) for each in dropped).items():
            log.warning("Dropped %s %s signals of job %r: %s.", count, name, job_name, reason)

    def purged(self, tx: RepositoryTransaction, instance_id: int) -> None:
        deadlines.purge(tx, instance_id)

    def purged_older(self, tx: RepositoryTransaction, age: float, job_name: str | None) -> None:
        deadlines.purge_unlaunched(tx, age, job_name)

    def _send(self, repository: Repository, unit: Unit) -> None:
        assert unit.parent_id is not None
        # Without a limit, a receiver that kills its process would have those before it called for ever.
        if unit.stalls > _MOST_TRIES:
            reason = f"it was cut off {unit.stalls} times. A receiver may end its process"
            repository.transact(partial(_give_up, unit, unit.parent_id, reason))
            log.error("%s was given up: %s.", unit, reason)
            return
        with suppress(NotFound):  # The execution has been purged.
            if (arguments := self._arguments(repository, unit, unit.parent_id)) is not None:
                _SIGNALS[unit.step_name].send(sender=unit.job_name, **arguments)

    def _arguments(self, repository: Repository, unit: Unit, subject: int) -> dict[str, object] | None:
        if unit.step_name != deadlines.LATE:
            return {"execution": self._execution(subject)}
        if (row := repository.transact(partial(deadlines.missed, deadline_id=subject))) is None:
            return None
        with repository.read() as connection:
            last = row.instance_id and launching.latest_execution(connection, row.instance_id)
        # In the schedule's zone, `due.date()` is the day that the run's parameters have.
        zone = ZoneInfo(row.timezone) if row.timezone else repository.settings.timezone
        return {
            "execution": self._execution(last.id) if last else None,
            "deadline": errands.data_of(unit)["deadline"].astimezone(zone),
            "due": row.due_at and row.due_at.astimezone(zone),
        }


def _give_up(unit: Unit, subject: int, reason: str, tx: RepositoryTransaction) -> None:
    dropping.record(tx, unit.job_name, unit.step_name, subject, reason)
    errands.finish(tx, unit)


def _is_heard(name: str, job_name: str) -> bool:
    """Whether this process has a receiver. This calls none."""
    signal = _SIGNALS[name]
    return bool(signal.receivers and signal.has_listeners(job_name))


def _heard_endings(job_name: str) -> list[str]:
    return [name for name in _ENDINGS.values() if _is_heard(name, job_name)]
