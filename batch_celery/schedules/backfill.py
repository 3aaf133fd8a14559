"""`Backfill`: a cursor over a range of a schedule's past due times."""

from __future__ import annotations

import time
import uuid
from collections import Counter
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from itertools import islice
from typing import NamedTuple, Self

from batch_celery.api.batch import BaseBatch
from batch_celery.api.schedule import Bound, Schedule, span, title
from batch_celery.api.timetable import INSTANT
from batch_celery.cluster import nodes
from batch_celery.engine import errands, history
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import InvalidAction, InvalidParameters, NotFound, RepositoryUnavailable, WaitTimeout
from batch_celery.model.settings import Duration, seconds
from batch_celery.model.status import Status
from batch_celery.schedules import advancing, reports
from batch_celery.schedules.rules import Range, Rules
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import Cursor, State
from batch_celery.schedules.store.runs import DueRun

MAX_RUNS = 400
"""The size above which a backfill must be confirmed. A year of nights is below it."""
_LARGEST = 100_000


@dataclass(frozen=True)
class BackfillProgress:
    id: int
    job_name: str
    schedule: str
    since: datetime
    until: datetime
    parallel: int
    again: bool
    status: Status
    """STARTED or STOPPING while it goes on. COMPLETED only if each of its due times has completed."""
    total: int
    completed: int
    passed_over: int
    """Those of the completed that it did not have to launch."""
    running: int
    failed: int
    """Those that failed, were stopped or abandoned, or could not be launched."""


class Source(NamedTuple):
    """The schedule of a backfill. The stored rules will do, since the workers compute the parameters."""

    job_name: str
    name: str
    rules: Rules
    skip: Container[date]
    """It only makes the total right from the start. The workers apply their own."""

    @classmethod
    def of(cls, schedule: Schedule) -> Source:
        return cls(schedule.job.name, schedule.name, Rules.of(schedule), schedule.skip)


def plan(
    source: Source, since: Bound, until: Bound, now: datetime, *, parallel: int, again: bool
) -> tuple[Rules, list[datetime]]:
    """The rules of a backfill, and its due times. It ends now at the latest, since later times are the schedule's."""
    what, timetable = title(source.job_name, source.name), source.rules.timetable
    if not source.rules.computes_params:
        raise InvalidAction(
            f"{what} gives every run the same parameters, so a backfill would repeat one run. "
            "Give it a function, as in params=lambda due: {'day': due.date()}."
        )
    if type(parallel) is not int or not 1 <= parallel <= _LARGEST:
        raise InvalidParameters(f"parallel must be a whole number from 1 to {_LARGEST:,}, but is {parallel!r:.80}.")
    after, last = span(timetable, since, until)
    dues = list(islice(timetable.between(after, min(last, now), source.skip), _LARGEST + 1))
    if not dues:
        raise InvalidParameters(f"{what}, {timetable}, has not been due from {since} to {until}. Check the range.")
    if len(dues) > _LARGEST:
        raise InvalidParameters(f"{what} was due over {_LARGEST:,} times from {since} to {until}. Split the range.")
    covered = Range(dues[0] - INSTANT, dues[-1], parallel, again, len(dues))
    return replace(source.rules, deadline=None, range=covered), dues


def begin(tx: RepositoryTransaction, source: Source, rules: Rules) -> int:
    """Store a backfill. If the same one is under way, as when a command is repeated, return that one's id."""
    assert rules.range is not None
    for cursor in cursors.find(tx.connection, source.job_name, backfills=True):
        if cursor.is_live and (cursor.name, cursor.rules) == (source.name, rules):
            return cursor.id
    cursor = cursors.add(tx.connection, source.job_name, source.name, rules, rules.range.after, uuid.uuid4().hex)
    first, last = (
        rules.timetable.local(end).isoformat(" ") for end in (rules.range.after + INSTANT, rules.range.until)
    )
    detail = f"{cursor.id}: {first} to {last}{', again' * rules.range.again}"
    history.record(tx, "backfill", cursor.job_name, detail=detail)
    advancing.wake(tx, cursor)
    return cursor.id


class Backfill:
    """A handle on a backfill. Workers carry it out, whatever becomes of the process that began it."""

    def __init__(self, batch: BaseBatch, backfill_id: int) -> None:
        self.batch, self.id = batch, backfill_id

    def __repr__(self) -> str:
        return f"<Backfill {self.id}>"

    @property
    def progress(self) -> BackfillProgress:
        with self.batch.repository.read_execution() as connection:
            # The cursor is read first. Once it has ended, no run is added.
            cursor = self._checked(cursors.get(connection, self.id))
            counts = Counter(runs.counts(connection, cursor))
        covered, local = cursor.rules.range, cursor.rules.timetable.local
        assert covered is not None
        passed_over = counts[Status.COMPLETED, False]
        completed = passed_over + counts[Status.COMPLETED, True]
        running = counts[runs.RUNNING, False] + counts[runs.RUNNING, True]
        failed = counts.total() - completed - running
        if cursor.state is State.STOPPED:
            status = Status.STOPPING if running else Status.STOPPED
        elif cursor.is_live or running:
            status = Status.STARTED
        else:
            status = Status.FAILED if failed or cursor.next_due is not None else Status.COMPLETED
        about = (self.id, cursor.job_name, cursor.name, local(covered.after + INSTANT), local(covered.until))
        figures = (covered.total, completed, passed_over, running, failed)
        return BackfillProgress(*about, covered.parallel, covered.again, status, *figures)

    @property
    def status(self) -> Status:
        return self.progress.status

    @property
    def runs(self) -> Sequence[DueRun]:
        """The due times that it has reached, in order."""
        with self.batch.repository.read_execution() as connection:
            return runs.between(connection, self._checked(cursors.get(connection, self.id)))

    @property
    def waiting_for(self) -> list[str]:
        """Why it is not moving, in sentences."""
        workers = nodes.current(self.batch.repository)
        with self.batch.repository.read_execution() as connection:
            cursor = self._checked(cursors.get(connection, self.id))
            sentences = reports.obstacles(connection, cursor, workers, is_due=True)
            running = runs.with_status(connection, cursor, [runs.RUNNING], 1)
        for run in running:
            sentences += self.batch.execution(run.execution_id or 0).waiting_for
        return sentences

    def wait(self, timeout: Duration | None = None) -> Self:
        """Wait until it has ended with any status, even through a database outage. Raises `WaitTimeout`."""
        if self.batch.repository.framework.uncommitted(self.batch.repository, None):
            raise InvalidAction(f"Workers see backfill {self.id} only after this transaction. Wait for it then.")
        limit = float("inf") if timeout is None else seconds(timeout, "timeout", InvalidAction, zero=True)
        deadline = time.monotonic() + limit
        while True:
            with suppress(RepositoryUnavailable):
                if not self.status.is_running:
                    return self
            if (left := deadline - time.monotonic()) <= 0:
                raise WaitTimeout(" ".join([f"Backfill {self.id} has not ended after {limit:g} s.", *self.waiting_for]))
            time.sleep(min(left, self.batch.settings.poll_interval))

    def stop(self, *, by: str | None = None, reason: str | None = None) -> Self:
        """Launch nothing more. The runs that have begun go on to their end."""

        def work(tx: RepositoryTransaction) -> None:
            cursor = self._checked(cursors.get(tx.connection, self.id, lock=True))
            if not cursor.is_live:
                raise InvalidAction(f"{cursor} launches nothing more, so there is nothing to stop.")
            errands.remove(tx, cursor.job_name, cursor.errand_name, cursor.id)
            cursors.update(tx.connection, cursor, state=State.STOPPED, problem=None)
            history.record(tx, "stop backfill", cursor.job_name, detail=str(cursor.id))

        with history.acting(by, reason):
            self.batch.repository.transact_for_caller(work)
        return self

    def _checked(self, cursor: Cursor | None) -> Cursor:
        if cursor is None or not cursor.token:
            raise NotFound(f"There is no backfill {self.id}. `celery -A APP batch backfill --list` shows them.")
        return cursor
