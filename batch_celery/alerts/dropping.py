"""A signal that is never delivered leaves an entry in the history of its run."""

import sqlalchemy as sa

from batch_celery.alerts import deadlines
from batch_celery.engine import history, launching
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.repository.schema import executions

ACTION = "drop signal"


def record(tx: RepositoryTransaction, job_name: str, signal: str, subject: int, reason: str) -> None:
    """`subject` is that of the signal's errand. Nothing is recorded for a run that was purged, or was not late."""
    if signal == deadlines.LATE:
        if (row := deadlines.missed(tx, subject)) is None:
            return
        last = row.instance_id and launching.latest_execution(tx.connection, row.instance_id)
        run = (row.instance_id, last.id) if last else None
        detail = signal if run or not row.due_at else f"{signal} for {row.due_at.isoformat()}"
    elif instance_id := tx.connection.scalar(sa.select(executions.c.instance_id).filter_by(id=subject)):
        run, detail = (instance_id, subject), signal
    else:
        return
    with history.acting("a worker", reason):
        history.record(tx, ACTION, job_name, run, detail)
