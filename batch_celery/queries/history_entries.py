"""The history, as users and operators read it."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from batch_celery.engine.repository import Repository
from batch_celery.repository.schema import history


@dataclass(frozen=True)
class HistoryEntry:
    """One thing that somebody did to a run, or to a job as a whole."""

    at: datetime
    action: str
    """launch, restart, stop or abandon, or the name of another command, such as rerun."""
    by: str
    reason: str | None
    detail: str | None
    """What the action was applied to, such as a pipeline's member."""
    job_name: str
    execution_id: int | None


_ENTRIES = sa.select(
    *(history.c[name] for name in ("created_at", "action", "actor", "reason", "detail", "job_name", "execution_id"))
)


def of_instance(repository: Repository, instance_id: int, execution_id: int) -> list[HistoryEntry]:
    query = _ENTRIES.where(history.c.instance_id == instance_id).order_by(history.c.created_at, history.c.id)
    with repository.read_execution(execution_id) as connection:
        return [HistoryEntry(*row) for row in connection.execute(query)]


def latest(connection: sa.Connection, job_name: str, action: str, detail: str) -> HistoryEntry | None:
    same = (history.c.job_name == job_name, history.c.action == action, history.c.detail == detail)
    row = connection.execute(_ENTRIES.where(*same).order_by(history.c.id.desc()).limit(1)).first()
    return None if row is None else HistoryEntry(*row)


def of_job(repository: Repository, job_name: str, limit: int, *, without_runs: bool = False) -> list[HistoryEntry]:
    """The latest entries, oldest first. `without_runs` leaves those about the job as a whole, such as a pause."""
    query = _ENTRIES.where(history.c.job_name == job_name).order_by(history.c.id.desc()).limit(limit)
    query = query.where(history.c.instance_id.is_(None)) if without_runs else query
    with repository.read_execution() as connection:
        return sorted((HistoryEntry(*row) for row in reversed(connection.execute(query).all())), key=lambda e: e.at)
