"""`batch.schedules`: looking at schedules, pausing and resuming them, and beginning backfills."""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from itertools import islice

from batch_celery.api.batch import BaseBatch
from batch_celery.api.job import Job
from batch_celery.api.schedule import Bound, Schedule
from batch_celery.cluster import nodes
from batch_celery.engine import definitions, history
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import InvalidAction, NotFound
from batch_celery.schedules import advancing, backfill, checking, registering, reports
from batch_celery.schedules.backfill import MAX_RUNS, Backfill
from batch_celery.schedules.extension import ScheduleExtension
from batch_celery.schedules.reports import ScheduleReport
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import Cursor, State
from batch_celery.schedules.store.runs import DueRun


class TooManyRuns(InvalidAction):
    def __init__(self, message: str, count: int) -> None:
        super().__init__(message)
        self.count = count


class Schedules:
    """`job` is a job or its name. Without a `name`, an action is for all of the job's schedules."""

    def __init__(self, batch: BaseBatch, extension: ScheduleExtension) -> None:
        self._batch, self.extension = batch, extension

    def report(self, job: Job | str | None = None) -> list[ScheduleReport]:
        """How each schedule stands: those that are stored, and those that only this process has."""
        job_name, repository = self._any(job), self._batch.repository
        own = {
            (each.name, name): schedule
            for each in self._batch.jobs.values()
            for name, schedule in each.schedules.items()
            if job_name in (None, each.name)
        }
        workers, found = nodes.current(repository), []
        with repository.read_execution() as connection:
            now = self.extension.clock.now(connection)
            for cursor in cursors.find(connection, job_name):
                schedule = own.pop((cursor.job_name, cursor.name), None)
                if cursor.is_live or schedule is not None or job_name is not None:
                    found.append(reports.report(connection, cursor, schedule, now, workers))
        found += [reports.unregistered(schedule, now) for schedule in own.values()]
        return sorted(found, key=lambda each: (each.job_name, each.name))

    def runs(
        self, job: Job | str | None = None, *, since: Bound | None = None, until: Bound | None = None
    ) -> list[DueRun]:
        """What became of each due time, in order. Of several runs for one time, it gives the newest."""
        return reports.due_runs(self._batch.repository, self._any(job), since, until)

    def pause(
        self, job: Job | str, *, name: str | None = None, by: str | None = None, reason: str | None = None
    ) -> None:
        """Launch nothing until `resume`. A run that has begun goes on, and deadlines still count."""

        def pause(tx: RepositoryTransaction, cursor: Cursor) -> None:
            if cursor.state is State.ACTIVE:
                cursors.update(tx.connection, cursor, state=State.PAUSED)
                history.record(tx, "pause schedule", cursor.job_name, detail=cursor.name)

        with history.acting(by, reason):
            self._change(job, name, pause)

    def resume(
        self,
        job: Job | str,
        *,
        name: str | None = None,
        skip_missed: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> None:
        """Go on, and make up the times that were missed. With `skip_missed` they become gaps, paused or not."""

        def resume(tx: RepositoryTransaction, cursor: Cursor) -> None:
            if cursor.state is State.ACTIVE and not skip_missed:
                return
            detail, position = cursor.name, cursor.position
            if skip_missed:
                position = max(position, self.extension.clock.now(tx.connection))
                detail += f": skipped {self._skip(tx, cursor, position):,} missed"
            values = {"state": State.ACTIVE, "position": position, "next_due": None, "problem": None}
            advancing.wake(tx, cursors.update(tx.connection, cursor, **values))
            history.record(tx, "resume schedule", cursor.job_name, detail=detail)

        with history.acting(by, reason):
            self._change(job, name, resume)

    def sync(self, job: Job | str, *, by: str | None = None, reason: str | None = None) -> None:
        """Make a job's stored schedules those of this process, even if they are older, and remove any others."""
        job_name = self._known(job)
        own = self._batch.jobs[job_name].schedules if job_name in self._batch.jobs else {}

        def work(tx: RepositoryTransaction) -> None:
            for cursor in cursors.find(tx.connection, job_name, lock=True):
                if cursor.is_live and cursor.name not in own:
                    checking.remove(tx, cursor, self.extension.clock.now(tx.connection))
            for name in sorted(own):
                registering.adopt(tx, self.extension.clock, own[name], force=True)

        with history.acting(by, reason):
            self._batch.repository.transact_for_caller(work)

    def backfill(
        self,
        job: Job | str,
        since: Bound,
        until: Bound,
        *,
        name: str | None = None,
        parallel: int = 1,
        again: bool = False,
        max_runs: int = MAX_RUNS,
        by: str | None = None,
        reason: str | None = None,
    ) -> Backfill:
        """Have the workers run the past due times of a range that includes both ends, and return at once.

        Failed runs are restarted. Completed ones are passed over, or with `again` run as new instances.
        """
        source, repository = backfill.Source.of(self._own(self._known(job), name)), self._batch.repository
        with repository.read() as connection:
            now = self.extension.clock.now(connection)
        rules, dues = backfill.plan(source, since, until, now, parallel=parallel, again=again)
        if (count := len(dues)) > max_runs:
            raise TooManyRuns(
                f"A backfill of job {source.job_name!r} from {since} to {until} has {count:,} runs. "
                f"If that is right, pass --yes (max_runs={count} in Python).",
                count,
            )
        with history.acting(by, reason):
            backfill_id = repository.transact_for_caller(partial(backfill.begin, source=source, rules=rules))
        return Backfill(self._batch, backfill_id)

    def backfills(self, job: Job | str | None = None) -> list[Backfill]:
        """The backfills, newest first."""
        job_name = self._any(job)
        with self._batch.repository.read_execution() as connection:
            ids = [cursor.id for cursor in cursors.find(connection, job_name, backfills=True)]
        return [Backfill(self._batch, each) for each in sorted(ids, reverse=True)]

    def _any(self, job: Job | str | None) -> str | None:
        return None if job is None else self._known(job)

    def _known(self, job: Job | str) -> str:
        name = job if isinstance(job, str) else job.name
        if name not in self._batch.jobs and definitions.registered(self._batch.repository, name) is None:
            with self._batch.repository.read() as connection:
                if not cursors.find(connection, name):
                    raise self._batch.no_such_job(name)
        return name

    def _own(self, job_name: str, name: str | None) -> Schedule:
        own = self._batch.jobs[job_name].schedules if job_name in self._batch.jobs else {}
        if name is None and len(own) == 1:
            return next(iter(own.values()))
        if name in own:
            return own[name]
        if own:
            raise NotFound(f"Job {job_name!r} has the schedules {sorted(own)}. Choose one with --name (name=).")
        raise NotFound(
            f"This process has no schedule of job {job_name!r}, and needs one for the times and their parameters. "
            "Declare it with job.schedule(), in a module of the app."
        )

    def _change(
        self, job: Job | str, name: str | None, change: Callable[[RepositoryTransaction, Cursor], None]
    ) -> None:
        job_name = self._known(job)

        def work(tx: RepositoryTransaction) -> None:
            live = [cursor for cursor in cursors.find(tx.connection, job_name, lock=True) if cursor.is_live]
            chosen = [cursor for cursor in live if name in (None, cursor.name)]
            if live and not chosen:
                raise NotFound(f"Job {job_name!r} has no schedule {name!r}. It has {[each.name for each in live]}.")
            if not chosen:
                raise NotFound(f"Job {job_name!r} has no schedule in use. One begins when a worker starts with it.")
            for cursor in chosen:
                change(tx, cursor)

        self._batch.repository.transact_for_caller(work)

    def _skip(self, tx: RepositoryTransaction, cursor: Cursor, until: datetime) -> int:
        job = self._batch.jobs.get(cursor.job_name)
        own = job.schedules.get(cursor.name) if job else None
        dues = cursor.rules.timetable.between(cursor.position, until, own.skip if own else ())
        missed = list(islice(dues, registering.MOST_SKIPPED if cursor.rules.computes_params else 1))
        if cursor.rules.computes_params:
            runs.add_without_run(tx.connection, cursor, missed, runs.SKIPPED, f"Skipped by {history.who().by}.")
        return len(missed)
