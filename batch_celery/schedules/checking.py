"""The errand that looks after a schedule while some workers' code is at odds with what is stored.

Any worker that has the job runs it. So deadlines are reported even if no worker can launch the schedule.
"""

import logging
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from importlib.util import find_spec

from batch_celery.api.job import Job
from batch_celery.api.schedule import Schedule
from batch_celery.cluster import nodes
from batch_celery.engine import errands, history
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import ERRAND, Unit
from batch_celery.model.nodes import Node
from batch_celery.model.step_keys import step_key
from batch_celery.repository import columns
from batch_celery.schedules import lateness
from batch_celery.schedules.clock import Clock
from batch_celery.schedules.store import cursors
from batch_celery.schedules.store.cursors import Cursor, State

log = logging.getLogger("batch_celery")

NAME = "check schedule"
_RECENT = timedelta(hours=1)


def later(tx: RepositoryTransaction, cursor: Cursor, *, was_missing: bool = False) -> None:
    errands.remove(tx, cursor.job_name, NAME, cursor.id)
    at = columns.clock(tx.connection) + timedelta(seconds=tx.repository.settings.remove_after)
    errands.add(tx, cursor.job_name, NAME, {"was_missing": was_missing}, subject=cursor.id, at=at)


def run(job: Job, clock: Clock, repository: Repository, unit: Unit) -> None:
    """Remove a schedule that is gone from the code, or report that it is late.

    A removal takes two checks, so that restarting the only worker that has the schedule removes nothing.
    """
    workers = [node for node in nodes.survey(repository) if _takes(node, job.name, NAME)]
    with repository.read() as connection:
        seen, now = cursors.get(connection, unit.parent_id or 0), clock.now(connection)
    if seen is None:
        return
    # Those at odds cannot launch a schedule that is in use, or still have one that was removed.
    at_odds = [can_launch(node, seen) != seen.is_live for node in workers]
    own = job.schedules.get(seen.name)
    is_missing = own is None and seen.is_live and would_declare(seen.rules.module)
    was_missing = bool(errands.data_of(unit)["was_missing"])
    late = _late_times(seen, own, now)

    def work(tx: RepositoryTransaction) -> None:
        cursor = cursors.get(tx.connection, seen.id, lock=True)
        errands.finish(tx, unit)
        if cursor != seen or (any(at_odds) and not all(at_odds)):
            later(tx, seen)
        elif not any(at_odds):
            lateness.settle(tx, seen, now)
        elif is_missing and was_missing:
            log.warning("%s is removed, since no worker has it any more.", seen)
            with history.acting("schedule", "no worker has it any more"):
                remove(tx, seen, now)
        else:
            if late is not None:
                lateness.report(tx, seen, now, late)
            elif seen.is_live and not is_missing:
                lateness.report_known(tx, seen, now)
            later(tx, seen, was_missing=is_missing or was_missing)

    repository.transact(work)


def _late_times(cursor: Cursor, own: Schedule | None, now: datetime) -> list[datetime] | None:
    """None if this worker does not know the schedule's holidays."""
    if own is None:
        return None
    if not cursor.is_live:
        # It may have been removed long ago. Only the deadlines that pass now, while the workers have it, are news.
        since = now - timedelta(seconds=cursor.rules.deadline or 0) - _RECENT
        cursor = replace(cursor, position=max(cursor.position, since))
    with suppress(Exception):
        return lateness.unlaunched(cursor, now, own.skip)
    return None


def remove(tx: RepositoryTransaction, cursor: Cursor, now: datetime) -> None:
    errands.remove(tx, cursor.job_name, cursor.errand_name, cursor.id)
    lateness.settle(tx, cursors.update(tx.connection, cursor, state=State.REMOVED, next_due=None, problem=None), now)
    history.record(tx, "remove schedule", cursor.job_name, detail=cursor.name)


def can_launch(node: Node, cursor: Cursor) -> bool:
    return _takes(node, cursor.job_name, cursor.errand_name)


def _takes(node: Node, job_name: str, errand_name: str) -> bool:
    return step_key(errand_name, ERRAND, None) in node.steps.get(job_name, ())


def would_declare(module: str) -> bool:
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
