"""Reporting the due times that have missed their deadline."""

from collections.abc import Container, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import islice

import sqlalchemy as sa

from batch_celery.alerts import deadlines
from batch_celery.alerts.lateness import Deadline
from batch_celery.api.timetable import INSTANT
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.model.status import Status
from batch_celery.repository.columns import clock
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import Cursor
from batch_celery.schedules.store.runs import DueRun

_AT_ONCE = 100
_GIVEN_UP = (Status.ABANDONED, runs.SKIPPED)


def unlaunched(cursor: Cursor, now: datetime, skip: Container[date]) -> list[datetime]:
    """The next few due times that are past their deadline and have no run yet. `skip` is user code."""
    if cursor.rules.deadline is None:
        return []
    until = now - timedelta(seconds=cursor.rules.deadline)
    if cursor.rules.computes_params:
        after = max(cursor.position, cursor.watched_until)
        return list(islice(cursor.rules.timetable.between(after, until, skip), _AT_ONCE))
    # One run will make up for all of them, so only the first is late.
    first = islice(cursor.rules.timetable.between(cursor.position, until, skip), 1)
    return [due for due in first if due > cursor.watched_until]


def report(tx: RepositoryTransaction, cursor: Cursor, now: datetime, without_run: Sequence[datetime]) -> Cursor:
    """Report each late run, and the times in `without_run`, which come from `unlaunched`."""
    if cursor.rules.deadline is None:
        return cursor
    allowed = timedelta(seconds=cursor.rules.deadline)
    until = without_run[-1] if len(without_run) == _AT_ONCE else now - allowed
    if until <= cursor.watched_until:
        return cursor
    _report(tx, cursor, until, allowed, without_run)
    return cursors.update(tx.connection, cursor, watched_until=until)


def report_known(tx: RepositoryTransaction, cursor: Cursor, now: datetime) -> None:
    """Report what can be known without the schedule's code: its runs, and the next due time."""
    if cursor.rules.deadline is None:
        return
    allowed = timedelta(seconds=cursor.rules.deadline)
    next_due = cursor.next_due or next(cursor.rules.timetable.after(cursor.position), now)
    until = min(now - allowed, next_due)
    if until > cursor.watched_until:
        _report(tx, cursor, until, allowed, [until] if until == next_due else [])
        cursors.update(tx.connection, cursor, watched_until=until)


def launched(tx: RepositoryTransaction, cursor: Cursor, due: datetime) -> None:
    """A time that was reported before it had a run stays late until that run has ended."""
    if cursor.rules.deadline is not None and due <= cursor.watched_until:
        for run in runs.between(tx.connection, cursor, due - INSTANT, due):
            send(tx, cursor, due, run)


def settle(tx: RepositoryTransaction, cursor: Cursor, now: datetime) -> None:
    """Late times that the cursor has passed without a run, as by `--skip-missed`, are not overdue any more."""
    if cursor.rules.range is None:
        deadlines.close_unlaunched(tx, cursor.job_name, cursor.name, cursor.position if cursor.is_live else now)


def overdue(repository: Repository) -> dict[str, float]:
    """By job: how many seconds its oldest unfinished due time is past its deadline."""
    found: dict[str, float] = {}
    with repository.read() as connection:
        now = clock(connection)
        for each in unfinished(connection, now):
            found[each.job_name] = max(found.get(each.job_name, 0), (now - each.at).total_seconds())
    return found


def unfinished(connection: sa.Connection, now: datetime) -> Iterator[Deadline]:
    """The late runs that have not been reported yet, and each schedule's next due time, whether late or not.

    It takes a worker to store that a due time is late. This needs none, so it also shows when all of them are down.
    """
    for cursor in cursors.find(connection):
        if not cursor.is_live or cursor.rules.deadline is None:
            continue
        allowed = timedelta(seconds=cursor.rules.deadline)
        unjudged = runs.between(connection, cursor, cursor.watched_until, now - allowed)
        dues = [(run.execution_id, run.due) for run in unjudged if run.status in (runs.RUNNING, *runs.UNFINISHED)]
        dues.append((None, cursor.next_due or next(cursor.rules.timetable.after(cursor.position), now)))
        for execution_id, due in dues:
            at = due.astimezone(UTC) + allowed
            yield Deadline(cursor.job_name, execution_id, due, at, None, at <= now)


def next_check(cursor: Cursor) -> datetime | None:
    if cursor.rules.deadline is None or (due := next(cursor.rules.timetable.after(cursor.watched_until), None)) is None:
        return None
    return due + timedelta(seconds=cursor.rules.deadline)


def _report(
    tx: RepositoryTransaction, cursor: Cursor, until: datetime, allowed: timedelta, without_run: Sequence[datetime]
) -> None:
    for run in runs.between(tx.connection, cursor, cursor.watched_until, until):
        # The deadline is in real time, also across a clock change.
        due = run.due.astimezone(UTC)
        in_time = run.status == Status.COMPLETED and (run.ended_at is None or run.ended_at <= due + allowed)
        if not in_time and run.status not in _GIVEN_UP:
            send(tx, cursor, due, run)
    for due in without_run:
        send(tx, cursor, due, None)


def send(tx: RepositoryTransaction, cursor: Cursor, due: datetime, run: DueRun | None) -> None:
    """Have `job_late` sent for a due time, unless it has been."""
    instance_id = None if run is None else run.instance_id
    # Under its lock the run cannot end between the two calls, which would leave it late for ever.
    status = runs.lock_latest(tx, instance_id).status if instance_id else None
    deadline = due + timedelta(seconds=cursor.rules.deadline or 0)
    which = deadlines.Due(cursor.name, due, cursor.rules.timetable.zone)
    deadlines.watch(tx, cursor.job_name, instance_id, deadline, which)
    if instance_id and status in (Status.COMPLETED, Status.ABANDONED):
        deadlines.close(tx, instance_id)
