"""Read-only views of schedules. They need none of the app's code, and know more with it."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from batch_celery.api.schedule import Bound, Schedule, instant
from batch_celery.api.timetable import INSTANT
from batch_celery.engine.repository import Repository
from batch_celery.model import times
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.results import describe
from batch_celery.queries import history_entries
from batch_celery.schedules import checking, launching, order, registering
from batch_celery.schedules.rules import Rules
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import Cursor, State
from batch_celery.schedules.store.runs import DueRun

_SHOWN_GAPS = 10
_HORIZON = timedelta(days=30 * 366)
UNREGISTERED = "UNREGISTERED"


@dataclass(frozen=True)
class ScheduleReport:
    """How a schedule stands. Its times are in its own zone."""

    job_name: str
    name: str
    when: str
    timezone: str
    state: str
    """ACTIVE, PAUSED, REMOVED, or UNREGISTERED until a worker that has it starts."""
    next_due: datetime | None
    """The next time to be launched. It is in the past while there are times to make up."""
    missed: int = 0
    """How many runs are due and not yet launched, up to 10,000."""
    last: DueRun | None = None
    gap_count: int = 0
    """How many due times failed, were stopped, abandoned, skipped or refused, and have not completed since."""
    gaps: Sequence[DueRun] = ()
    """The latest ten of those."""
    waiting_for: Sequence[str] = ()


def report(
    connection: sa.Connection, cursor: Cursor, own: Schedule | None, now: datetime, workers: Sequence[Node]
) -> ScheduleReport:
    """`own` is this process's version of the schedule."""
    timetable = cursor.rules.timetable
    next_due, missed = _pending(cursor, own, now) if cursor.is_live else (None, 0)
    sentences = obstacles(connection, cursor, workers, is_due=missed > 0)
    if cursor.state is State.PAUSED:
        sentences.insert(0, f"{who_paused(connection, cursor)} When it is resumed, its missed times are made up.")
    if own is not None and (not cursor.is_live or Rules.of(own) != cursor.rules):
        is_older = Rules.of(own).version(own.source) in cursor.versions
        remedy = f"To go back to it: celery -A APP batch schedules --sync {cursor.job_name}"
        sentences.append(
            f"This code has an older version of it, {own.timetable}. {remedy}"
            if is_older
            else f"This code has a new version of it, {own.timetable}, which applies once a worker starts with it."
        )
    elif own is not None and next_due is not None and cursor.problem is None:
        sentences += _foreseen(own, next_due)
    return ScheduleReport(
        cursor.job_name,
        cursor.name,
        str(timetable),
        timetable.zone,
        cursor.state.value,
        next_due and timetable.local(next_due),
        missed,
        runs.last(connection, cursor),
        *runs.gaps(connection, cursor, _SHOWN_GAPS),
        waiting_for=sentences,
    )


def unregistered(own: Schedule, now: datetime) -> ScheduleReport:
    timetable, sentence = own.timetable, "It begins when a worker that has it starts."
    next_due = next(own.times(now, now + _HORIZON), None)
    about = (own.job.name, own.name, str(timetable), timetable.zone)
    return ScheduleReport(
        *about, UNREGISTERED, next_due, waiting_for=[sentence, *(_foreseen(own, next_due) if next_due else ())]
    )


def who_paused(connection: sa.Connection, cursor: Cursor) -> str:
    if (entry := history_entries.latest(connection, cursor.job_name, "pause schedule", cursor.name)) is None:
        return "It is paused."
    why = f": {entry.reason.rstrip('.')}" if entry.reason else ""
    return f"It was paused by {entry.by} at {_shown(cursor, entry.at)}{why}."


def _shown(cursor: Cursor, when: datetime) -> str:
    return times.show(when, ZoneInfo(cursor.rules.timetable.zone))


def _foreseen(own: Schedule, due: datetime) -> list[str]:
    """A mistake in `params` should show after the deploy, and not only in the night."""
    try:
        launching.request_for(own, due.astimezone(UTC))
    except Exception as error:
        return [f"As things stand, it could not launch {own.timetable.local(due).isoformat(' ')}. {describe(error)}"]
    return []


def obstacles(connection: sa.Connection, cursor: Cursor, workers: Sequence[Node], *, is_due: bool) -> list[str]:
    """Why a cursor launches nothing, in sentences."""
    if not cursor.is_live:
        return []
    sentences = [cursor.problem] if cursor.problem else []
    # It takes a live worker to remove a dead one. So the last to die stay listed, however long the outage is.
    if not any(checking.can_launch(node, cursor) for node in workers if node.status is not NodeStatus.UNREACHABLE):
        sentences.append(f"No running worker has the schedule {cursor.rules.timetable} of job {cursor.job_name!r}.")
    if (run := order.held_by(connection, cursor)) is not None and not cursor.token:
        which = f"execution {run.execution_id}, which was due at {_shown(cursor, run.due)}"
        if run.status != runs.RUNNING:
            sentences.append(f"It waits for {which} and is {run.status}. Restart or abandon that.")
        elif is_due:
            sentences.append(f"It waits for the end of {which}.")
    return sentences


def due_runs(
    repository: Repository, job_name: str | None = None, since: Bound | None = None, until: Bound | None = None
) -> list[DueRun]:
    """What became of each due time, by job, schedule and time. Of several runs for one time, it gives the newest."""
    newest: dict[tuple[str, str, float], DueRun] = {}
    with repository.read() as connection:
        for cursor in cursors.find(connection, job_name) + cursors.find(connection, job_name, backfills=True):
            timetable = cursor.rules.timetable
            after = None if since is None else instant(timetable, since) - INSTANT
            last = None if until is None else instant(timetable, until, end=True)
            for run in runs.between(connection, cursor, after, last):
                key = (run.job_name, run.schedule, run.due.timestamp())
                newest[key] = max(newest.get(key, run), run, key=_recency)
    return [newest[key] for key in sorted(newest)]


def _recency(run: DueRun) -> tuple[int, bool, bool]:
    return run.execution_id or 0, run.status not in runs.GAPS, run.launched


def _pending(cursor: Cursor, own: Schedule | None, now: datetime) -> tuple[datetime | None, int]:
    """The next due time, and how many runs are due."""

    def with_skip(after: datetime, skip: Container[date]) -> tuple[datetime | None, int]:
        timetable, most = cursor.rules.timetable, registering.MOST_SKIPPED if cursor.rules.computes_params else 1
        missed = sum(1 for _ in islice(timetable.between(after, now, skip), most))
        return next(timetable.between(after, now + _HORIZON, skip), None), missed

    if own is not None:
        with suppress(Exception):  # A worker stores what `skip` raises, as the cursor's problem.
            return with_skip(cursor.position, own.skip)
    return with_skip(cursor.position if cursor.next_due is None else cursor.next_due - INSTANT, ())
