"""Bringing the stored schedules into line with a worker's code, while workers of several releases come and go.

A version that no worker has registered before replaces the stored one. A version that one has is older, and changes
nothing. Code that lacks a schedule may be older or newer, so it removes one only when no worker is left that has it.
"""

import logging
import sys
from collections.abc import Mapping
from datetime import datetime, timedelta
from importlib.util import find_spec
from itertools import islice

from batch_celery.api.job import Job
from batch_celery.api.schedule import Schedule
from batch_celery.cluster import nodes
from batch_celery.engine import errands, history
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import ERRAND, Unit
from batch_celery.model.nodes import Node
from batch_celery.model.step_keys import step_key
from batch_celery.schedules import advancing, lateness
from batch_celery.schedules.clock import Clock
from batch_celery.schedules.rules import Rules, position_after_change
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import Cursor, State

log = logging.getLogger("batch_celery")

CHECK = "check schedule"
"""The errand that looks after a schedule while workers are up whose code is at odds with it."""
MOST_SKIPPED = 10_000
"""How many of the times that are left out at once are stored as gaps."""


def register(tx: RepositoryTransaction, clock: Clock, jobs: Mapping[str, Job]) -> None:
    """A worker has started."""
    stored = {(cursor.job_name, cursor.name): cursor for cursor in cursors.find(tx.connection)}
    declared = {(job.name, name): schedule for job in jobs.values() for name, schedule in job.schedules.items()}
    for key in sorted(declared):
        adopt(tx, clock, declared[key], force=False)
    for key, cursor in stored.items():
        if key not in declared and cursor.is_live and cursor.job_name in jobs and _would_declare(cursor.rules.module):
            _check_later(tx, cursor, clock.now(tx.connection), lacks=True)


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
            _check_later(tx, cursor, now, lacks=False)
        return
    advancing.wake(tx, cursor)


def _change(tx: RepositoryTransaction, cursor: Cursor, rules: Rules, now: datetime, schedule: Schedule) -> Cursor:
    errands.remove(tx, cursor.job_name, cursor.errand_name, cursor.id)
    position, watched_until = cursor.position, cursor.watched_until
    if not cursor.is_live:
        cursor = cursors.update(tx.connection, cursor, state=State.ACTIVE)
        # The user's `skip` must not run in a worker's main process, so it counts only if it is plain data.
        skip = schedule.skip if isinstance(schedule.skip, set | frozenset | list | tuple | dict) else ()
        if rules.computes_params:
            missed = islice(rules.timetable.between(position, now, skip), MOST_SKIPPED)
            runs.add_without_run(tx.connection, cursor, missed, runs.SKIPPED, "The schedule had been removed.")
        position = watched_until = max(position, now)
    elif cursor.rules.timetable != rules.timetable:
        next_due = cursor.next_due or next(cursor.rules.timetable.after(position), None)
        position = position_after_change(rules.timetable, position, next_due, now)
    if cursor.rules.deadline is None and rules.deadline is not None:
        watched_until = max(watched_until, now - timedelta(seconds=rules.deadline))
    action = "change schedule" if cursor.versions else "add schedule"
    history.record(tx, action, cursor.job_name, detail=f"{cursor.name}: {rules.timetable}, {rules.timetable.zone}")
    values = {"position": position, "watched_until": watched_until, "next_due": None, "problem": None}
    return cursors.update(tx.connection, cursor, rules=rules, **values)


def remove(tx: RepositoryTransaction, cursor: Cursor) -> None:
    errands.remove(tx, cursor.job_name, cursor.errand_name, cursor.id)
    cursors.update(tx.connection, cursor, state=State.REMOVED, next_due=None, problem=None)
    history.record(tx, "remove schedule", cursor.job_name, detail=cursor.name)


def can_launch(node: Node, cursor: Cursor) -> bool:
    return _takes(node, cursor.job_name, cursor.errand_name)


def _takes(node: Node, job_name: str, errand_name: str) -> bool:
    return step_key(errand_name, ERRAND, None) in node.steps.get(job_name, ())


def check(repository: Repository, clock: Clock, unit: Unit) -> None:
    """Remove a schedule that two checks in a row found on no worker, or report that it is late.

    It takes two checks, so that restarting the only worker that has the schedule removes nothing.
    """
    data, workers = errands.data_of(unit), nodes.survey(repository)

    def work(tx: RepositoryTransaction) -> None:
        cursor, now = cursors.get(tx.connection, unit.parent_id or 0, lock=True), clock.now(tx.connection)
        errands.finish(tx, unit)
        if cursor is None or (data["errand"], data["live"]) != (cursor.errand_name, cursor.is_live):
            return
        able = [can_launch(node, cursor) for node in workers if _takes(node, cursor.job_name, CHECK)]
        # The workers that are at odds with what is stored: they lack a schedule in use, or have a removed one.
        at_odds = [each != cursor.is_live for each in able]
        if not any(at_odds):
            return
        if all(at_odds) and data["lacks"] and data["was_alone"]:
            log.warning("%s is removed, since no worker has it any more.", cursor)
            with history.acting("schedule", "no worker has it any more"):
                remove(tx, cursor)
            return
        if all(at_odds) and not data["lacks"]:
            lateness.report_known(tx, cursor, now)
        _check_later(tx, cursor, now, lacks=data["lacks"], was_alone=all(at_odds))

    repository.transact(work)


def _check_later(
    tx: RepositoryTransaction, cursor: Cursor, now: datetime, *, lacks: bool, was_alone: bool = False
) -> None:
    """`lacks` says that a worker has no version of the schedule at all, and not just an older one."""
    data = {"errand": cursor.errand_name, "live": cursor.is_live, "lacks": lacks, "was_alone": was_alone}
    errands.remove(tx, cursor.job_name, CHECK, cursor.id)
    at = now + timedelta(seconds=tx.repository.settings.remove_after)
    errands.add(tx, cursor.job_name, CHECK, data, subject=cursor.id, at=at)


def _would_declare(module: str) -> bool:
    """Whether this process would have a schedule of that module, if its code still had one.

    A worker that merely does not import the module knows nothing about it. Nothing is imported to find that out.
    """
    if module in sys.modules:
        return True
    while (parent := module.rpartition(".")[0]) and parent not in sys.modules:
        module = parent
    try:
        return find_spec(module) is None
    except ModuleNotFoundError:  # Its package has become a plain module.
        return True
