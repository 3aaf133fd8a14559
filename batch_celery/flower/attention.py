"""Gathers what needs an operator, for the first screen."""

from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.alerts import lateness
from batch_celery.alerts.lateness import Deadline
from batch_celery.api.batch import BaseBatch
from batch_celery.engine.repository import Repository
from batch_celery.model.nodes import Node
from batch_celery.pipelines.rules.records import Activity
from batch_celery.pipelines.store import memberships
from batch_celery.queries import backlog, execution_records, execution_search
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.obstacles import Obstacles
from batch_celery.repository.columns import clock
from batch_celery.repository.schema import executions
from batch_celery.schedules import lateness as late_schedules
from batch_celery.schedules import reports
from batch_celery.schedules.store import cursors

_QUIET = timedelta(seconds=10)
_MOST_EXAMINED = 20
"""Asking why an execution is quiet takes several statements."""
_MEMBERS = {
    Activity.STUCK: "Members that need a rerun or a decision",
    Activity.SUSPENDED: "Suspended members",
    Activity.PENDING: "Members that wait for their state to be set",
}
_UNFINISHED = sa.and_(execution_search.IS_UNFINISHED, ~memberships.IS_SETTLED)


class Blocked(NamedTuple):
    record: ExecutionRecord
    reasons: list[str]


class HeldSchedule(NamedTuple):
    cursor: cursors.Cursor
    reasons: list[str]


def unfinished_by_job(repository: Repository) -> dict[str, int]:
    """How many runs have failed or were stopped, and have been neither restarted nor abandoned."""
    query = sa.select(executions.c.job_name, sa.func.count()).where(_UNFINISHED).group_by(executions.c.job_name)
    with repository.read() as connection:
        return dict(sorted((job, count) for job, count in connection.execute(query)))


def unfinished(repository: Repository, job_name: str | None, offset: int, limit: int) -> list[ExecutionRecord]:
    """A page of those, the latest to end first."""
    query = sa.select(executions.c.id).where(_UNFINISHED).order_by(executions.c.ended_at.desc(), executions.c.id.desc())
    query = query if job_name is None else query.where(executions.c.job_name == job_name)
    with repository.read() as connection:
        ids = connection.scalars(query.limit(limit).offset(offset)).all()
    records = execution_records.get_many(repository, ids)
    return [records[each] for each in ids if each in records]


def late(repository: Repository, limit: int) -> tuple[int, list[Deadline]]:
    """How many runs are late and unfinished, and the newest of them. No worker need have noticed them."""
    with repository.read() as connection:
        due = [each for each in late_schedules.unfinished(connection, clock(connection)) if each.is_late]
        unreported = [each for each in due if not lateness.is_stored(connection, each)]
    count, stored = lateness.overdue(repository, limit)
    return count + len(unreported), sorted(stored + unreported, key=lambda each: each.at, reverse=True)[:limit]


def blocked(batch: BaseBatch) -> list[Blocked]:
    """Running executions that wait for a lock, keep losing their owner, or have members that need an operator."""
    repository = batch.repository
    with repository.read() as connection:
        pipelines = memberships.needing_an_operator(connection)
    quiet = backlog.quiet_executions(repository, _QUIET, _MOST_EXAMINED)
    found = []
    for execution_id, record in sorted(execution_records.get_many(repository, {*pipelines, *quiet}).items()):
        reasons = [f"{_MEMBERS[why]}: {count:,}." for why, count in pipelines.get(execution_id, {}).items()]
        reasons += Obstacles(repository, record, batch.jobs).blockers() if execution_id in quiet else []
        if reasons:
            found.append(Blocked(record, reasons))
    return found


def held_schedules(repository: Repository, cluster: list[Node]) -> list[HeldSchedule]:
    """The schedules and backfills that launch nothing until something is done about them."""
    found = []
    with repository.read() as connection:
        now = clock(connection)
        for cursor in cursors.find(connection) + cursors.find(connection, backfills=True):
            # It is normal that a backfill waits for its own runs.
            is_due = not cursor.token and cursor.next_due is not None and cursor.next_due <= now
            reasons = reports.obstacles(connection, cursor, cluster, is_due=is_due)
            if cursor.state is cursors.State.PAUSED:
                reasons.insert(0, reports.who_paused(connection, cursor))
            if reasons:
                found.append(HeldSchedule(cursor, reasons))
    return found
