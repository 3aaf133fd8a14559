"""Bringing the stored schedules into line with a worker's code, while workers of several releases come and go.

A version that no worker has registered before replaces the stored one. A version that one has is older, and changes
nothing. Code that lacks a schedule may be older or newer, so it removes one only when no worker is left that has it.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice

from batch_celery.api.job import Job
from batch_celery.api.schedule import Schedule
from batch_celery.engine import errands, history
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.schedules import advancing, checking, lateness
from batch_celery.schedules.clock import Clock
from batch_celery.schedules.rules import Rules, position_after_change
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import Cursor, State

log = logging.getLogger("batch_celery")

MOST_SKIPPED = 10_000
"""How many of the times that are left out at once are stored as gaps."""


def register(tx: RepositoryTransaction, clock: Clock, jobs: Mapping[str, Job]) -> None:
    """A worker has started."""
    stored = {(cursor.job_name, cursor.name): cursor for cursor in cursors.find(tx.connection)}
    declared = {(job.name, name): schedule for job in jobs.values() for name, schedule in job.schedules.items()}
    for key in sorted(declared):
        adopt(tx, clock, declared[key], force=False)
    for key, cursor in stored.items():
        if key in declared or not cursor.is_live or cursor.job_name not in jobs:
            continue
        if cursor.rules.deadline is not None or checking.would_declare(cursor.rules.module):
            checking.later(tx, cursor)


def adopt(tx: RepositoryTransaction, clock: Clock, schedule: Schedule, *, force: bool) -> None:
    """Store a schedule unless its version is an older one. With `force`, store it even then."""
    rules, now = Rules.of(schedule), clock.now(tx.connection)
    cursor, version = (
        cursors.add(tx.connection, schedule.job.name, schedule.name, rules, now),
        rules.version(schedule.source),
    )
    is_new = version not in cursor.versions
    differs = not cursor.versions or cursor.rules != rules or not cursor.is_live
    if is_new or force:
        if differs:
            cursor = _change(tx, cursor, rules, now, schedule)
        cursor = cursors.update(tx.connection, cursor, rules=rules, versions=cursor.versions + [version] * is_new)
    elif differs:
        log.error(
            "%s was %s after this worker's version of it, %s, which stays out of use. If this is a rollback, run "
            "`celery -A APP batch schedules --sync %s` with this code.",
            *(cursor, "changed" if cursor.is_live else "removed", rules.timetable, cursor.job_name),
        )
        if not cursor.is_live or cursor.errand_name != rules.errand_name(schedule.name):
            checking.later(tx, cursor)
        return
    advancing.wake(tx, cursor)


def _change(tx: RepositoryTransaction, cursor: Cursor, rules: Rules, now: datetime, schedule: Schedule) -> Cursor:
    errands.remove(tx, cursor.job_name, cursor.errand_name, cursor.id)
    position, watched_until = cursor.position, cursor.watched_until
    # If each run needs the one before, a time without the schedule is an outage like any other.
    if not cursor.is_live and not (rules.computes_params and rules.after_previous == "completed"):
        _leave_gaps(tx, replace(cursor, rules=rules), now, schedule)
        position = watched_until = max(position, now)
    elif cursor.rules.timetable != rules.timetable:
        next_due = cursor.next_due or next(cursor.rules.timetable.after(position), None)
        position = position_after_change(rules.timetable, position, next_due, now)
        lateness.settle(tx, replace(cursor, position=now), now)  # None of the old times will be launched.
    if cursor.rules.deadline is None and rules.deadline is not None:
        watched_until = max(watched_until, now - timedelta(seconds=rules.deadline))
    if cursor.versions or rules.deadline is not None:
        # The workers that are up already may outlive this one, as when a canary is taken back.
        checking.later(tx, cursor)
    action = "change schedule" if cursor.versions else "add schedule"
    history.record(tx, action, cursor.job_name, detail=f"{cursor.name}: {rules.timetable}, {rules.timetable.zone}")
    values = {"position": position, "watched_until": watched_until, "next_due": None, "problem": None}
    state = cursor.state if cursor.is_live else State.ACTIVE
    return cursors.update(tx.connection, cursor, rules=rules, state=state, **values)


def _leave_gaps(tx: RepositoryTransaction, cursor: Cursor, now: datetime, schedule: Schedule) -> None:
    """A removed schedule is back. It may have been removed on purpose, so an operator decides on the times between."""
    # The user's `skip` must not run in a worker's main process, so it counts only if it is plain data.
    skip = schedule.skip if isinstance(schedule.skip, set | frozenset | list | tuple | dict) else ()
    timetable, most = cursor.rules.timetable, MOST_SKIPPED if cursor.rules.computes_params else 0
    if not (missed := list(islice(timetable.between(cursor.position, now, skip), most))):
        return
    runs.add_without_run(tx.connection, cursor, missed, runs.SKIPPED, "The schedule had been removed.")
    log.error(
        "%s is back, and has left out the times that were due while it was removed. To run them: "
        "celery -A APP batch backfill %s --name %s --from %s --to %s",
        *(cursor, cursor.job_name, cursor.name, timetable.local(missed[0]).isoformat()),
        timetable.local(missed[-1]).isoformat(),
    )
    if cursor.rules.deadline is not None:
        lateness.send(tx, cursor, missed[-1], None)
