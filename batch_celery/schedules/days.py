"""What became of a schedule on each day, for a grid."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import islice
from typing import NamedTuple

from batch_celery.api.timetable import DAY, INSTANT
from batch_celery.model.status import Status
from batch_celery.schedules.store import runs
from batch_celery.schedules.store.cursors import Cursor
from batch_celery.schedules.store.runs import DueRun

_MOST_IN_A_DAY = 1500
"""Due times without a run are counted up to here, which covers one a minute."""


class Day(NamedTuple):
    """How many of a day's due times stand in each way."""

    date: date
    completed: int
    running: int
    gaps: int
    overdue: int
    """They have come, and the schedule has yet to launch them."""
    coming: int
    unrecorded: int
    """They lie before the schedule began, were holidays, were made up by one run, or have been purged."""


def without_run(
    cursor: Cursor, day: date, reached: Iterable[DueRun], skip: Container[date], now: datetime
) -> Iterator[tuple[datetime, str]]:
    """A day's other due times, each with the field of `Day` that counts it."""
    timetable, known = cursor.rules.timetable, {run.due.timestamp() for run in reached}
    # The worker that stored `next_due` knows the holidays, which this process may not.
    pending = cursor.position + INSTANT if cursor.next_due is None else cursor.next_due
    dues = timetable.between(timetable.start_of(day) - INSTANT, timetable.start_of(day + DAY) - INSTANT, skip)
    for due in islice(dues, _MOST_IN_A_DAY):
        if due.timestamp() in known or (due > now and (due < pending or not cursor.is_live)):
            continue
        is_overdue = cursor.is_live and due >= pending
        yield timetable.local(due), "coming" if due > now else "overdue" if is_overdue else "unrecorded"


def summarise(
    cursor: Cursor, dates: Sequence[date], reached: Iterable[DueRun], skip: Container[date], now: datetime
) -> list[Day]:
    by_date = defaultdict(list)
    for run in reached:
        by_date[run.due.date()].append(run)
    days = []
    for day in dates:
        statuses = Counter(run.status for run in by_date[day])
        others = Counter(kind for _, kind in without_run(cursor, day, by_date[day], skip, now))
        with_run = statuses[Status.COMPLETED], statuses[runs.RUNNING], sum(statuses[each] for each in runs.GAPS)
        days.append(Day(day, *with_run, others["overdue"], others["coming"], others["unrecorded"]))
    return days
