"""What schedules do when a worker starts, and when the engine launches, ends or purges a job."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from batch_celery.api.job import Job
from batch_celery.api.schedule import Schedule
from batch_celery.engine import history
from batch_celery.engine.errands import Errand
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.extensions import Extension
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import Outcome
from batch_celery.model.status import Status
from batch_celery.repository.columns import clock
from batch_celery.schedules import advancing, checking, registering
from batch_celery.schedules.clock import Clock
from batch_celery.schedules.rules import Rules
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import State


class ScheduleExtension(Extension):
    def __init__(self) -> None:
        self.clock = Clock()

    def errands(self, job: JobDefinition) -> Mapping[str, Errand]:
        if not isinstance(job, Job):
            return {}
        schedules = job.schedules.values()
        own = {Rules.of(each).errand_name(each.name): Errand(partial(self._advance, each)) for each in schedules}
        return own | {checking.NAME: Errand(partial(checking.run, job, self.clock))}

    def _advance(self, schedule: Schedule, repository: Repository, unit: Unit) -> None:
        advancing.Advance(repository, self.clock, schedule, unit.parent_id or 0).run()

    def registered(self, tx: RepositoryTransaction, jobs: Mapping[str, JobDefinition], *, temporary: bool) -> None:
        if self.clock.runs_by_itself and not temporary:
            own = {name: job for name, job in jobs.items() if isinstance(job, Job)}
            with history.acting("schedule", "a worker has started with it"):
                registering.register(tx, self.clock, own)

    def upkeep(self, tx: RepositoryTransaction, jobs: Mapping[str, JobDefinition]) -> None:
        """Repeat the error about an older version, and replace an errand that has been deleted by hand."""
        for job in (job for _, job in sorted(jobs.items()) if isinstance(job, Job) and self.clock.runs_by_itself):
            for name in sorted(job.schedules):
                registering.adopt(tx, self.clock, job.schedules[name], force=False)

    def launched(self, execution: LockedExecution) -> None:
        if execution.number > 1:
            runs.restarted(execution)

    def ended(self, execution: LockedExecution, outcome: Outcome) -> None:
        # The mark spares every other job a statement.
        if execution.position.get("scheduled") or outcome.status is Status.ABANDONED:
            tx = execution.tx
            if runs.set_status(execution, outcome.status.value, self.clock.now(tx.connection)):
                for cursor in cursors.following(tx.connection, execution.instance_id):
                    if cursor.state is State.ACTIVE:
                        advancing.wake(tx, cursor)

    def needs(self, tx: RepositoryTransaction, instance_id: int) -> bool:
        """A backfill that goes on needs all of its runs. A schedule needs its latest, and those it has yet to judge."""
        for cursor in cursors.following(tx.connection, instance_id):
            if cursor.is_live:
                last = runs.last(tx.connection, cursor)
                own = runs.of_instance(tx.connection, cursor, instance_id)
                is_watched = cursor.rules.deadline and any(run.due > cursor.watched_until for run in own)
                if cursor.token or is_watched or (last is not None and last.instance_id == instance_id):
                    return True
        return False

    def purged(self, tx: RepositoryTransaction, instance_id: int) -> None:
        for cursor in cursors.following(tx.connection, instance_id):
            runs.purge(tx.connection, cursor, instance_id)

    def purged_older(self, tx: RepositoryTransaction, age: float, job_name: str | None) -> None:
        """Only backfills go. A removed schedule keeps its row, or an old worker would register it again."""
        before = clock(tx.connection) - timedelta(seconds=age)
        for cursor in cursors.find(tx.connection, job_name, backfills=True):
            if not cursor.is_live and cursor.created_at < before and not runs.has_run(tx.connection, cursor):
                cursors.delete(tx.connection, cursor)
