"""Late runs, for pages and metrics."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.alerts.tables import deadlines
from batch_celery.engine.repository import Repository
from batch_celery.repository.columns import now
from batch_celery.repository.schema import executions

_IS_LATE = sa.and_(deadlines.c.is_met == sa.false(), deadlines.c.deadline_at <= now())
_LATEST_EXECUTION = sa.select(sa.func.max(executions.c.id)).where(executions.c.instance_id == deadlines.c.instance_id)
_DEADLINES = sa.select(
    deadlines.c.job_name,
    _LATEST_EXECUTION.scalar_subquery(),
    deadlines.c.due_at,
    deadlines.c.deadline_at,
    deadlines.c.closed_at,
    _IS_LATE,
)


@dataclass(frozen=True)
class Deadline:
    job_name: str
    execution_id: int | None
    """The run's latest execution. None if a schedule has not launched it."""
    due: datetime | None
    at: datetime
    closed_at: datetime | None
    """When the run completed or was abandoned, or its schedule went on without it."""
    is_late: bool


class Lateness(NamedTuple):
    runs: int
    """All of a job's stored runs that have missed their deadline."""
    overdue_by: float
    """Of those that have neither completed nor been abandoned: how many seconds the oldest is past it, or 0."""


def late_runs(repository: Repository, job_name: str | None = None, limit: int = 50) -> list[Deadline]:
    """The latest deadlines that were missed, newest first."""
    query = _DEADLINES.where(_IS_LATE).order_by(deadlines.c.deadline_at.desc()).limit(limit)
    return _read(repository, query if job_name is None else query.where(deadlines.c.job_name == job_name))


def overdue(repository: Repository, limit: int) -> tuple[int, list[Deadline]]:
    """How many late runs have neither completed nor been abandoned, and the newest of them."""
    is_open = sa.and_(_IS_LATE, deadlines.c.closed_at.is_(None))
    with repository.read() as connection:
        count = connection.execute(sa.select(sa.func.count()).where(is_open)).scalar_one()
    return count, _read(repository, _DEADLINES.where(is_open).order_by(deadlines.c.deadline_at.desc()).limit(limit))


def is_stored(connection: sa.Connection, late: Deadline) -> bool:
    """Whether this due time, or its run, is stored as late."""
    instance = sa.select(executions.c.instance_id).where(executions.c.id == late.execution_id).scalar_subquery()
    same_time = sa.and_(deadlines.c.job_name == late.job_name, deadlines.c.due_at == late.due)
    same = same_time if late.execution_id is None else deadlines.c.instance_id == instance
    return connection.scalar(sa.select(deadlines.c.id).where(same, _IS_LATE).limit(1)) is not None


def of_instance(repository: Repository, instance_id: int) -> Deadline | None:
    return next(iter(_read(repository, _DEADLINES.where(deadlines.c.instance_id == instance_id))), None)


def by_job(repository: Repository) -> dict[str, Lateness]:
    oldest_open = sa.func.min(sa.case((deadlines.c.closed_at.is_(None), deadlines.c.deadline_at)))
    query = sa.select(deadlines.c.job_name, sa.func.count(), oldest_open, now()).where(_IS_LATE)
    with repository.read() as connection:
        rows = connection.execute(query.group_by(deadlines.c.job_name)).all()
    return {job: Lateness(count, (moment - (oldest or moment)).total_seconds()) for job, count, oldest, moment in rows}


def _read(repository: Repository, query: sa.Executable) -> list[Deadline]:
    with repository.read_execution() as connection:
        return [Deadline(*row) for row in connection.execute(query)]
