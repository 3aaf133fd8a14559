"""Deadlines. A run has one row, and is late if its deadline has passed and was not met.

So lateness shows even while no worker is running. An errand sleeps until the deadline, to send `job_late`.
"""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.alerts.tables import deadlines
from batch_celery.engine import errands, subscriptions
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.repository.columns import AnyRow, clock, new_id, now

TOPIC = "deadline"
"""The subscription that says that a job's runs may have a deadline to close."""
LATE = "job_late"


class Due(NamedTuple):
    """A due time of one of a job's schedules. The fields are named after their columns."""

    schedule: str
    due_at: datetime
    timezone: str


def watch(
    tx: RepositoryTransaction, job_name: str, instance_id: int | None, at: datetime, due: Due | None = None
) -> None:
    """Have `job_late` sent at `at`, unless the instance is closed by then. A due time may have no instance yet.

    An instance, and a due time, has one deadline however often this is called. The earlier one counts.
    """
    subscriptions.ensure(tx, job_name, [TOPIC])
    told = {"deadline": at}
    if due:
        # A schedule has found it late already, by a clock that a test may have set ahead of the database's.
        at = min(at, clock(tx.connection))
    own = None if instance_id is None else _find(tx, instance_id=instance_id)
    if due and (scheduled := _find(tx, job_name=job_name, schedule=due.schedule, due_at=due.due_at)) is not None:
        if scheduled.instance_id is None and instance_id is not None:
            if own is not None:
                _drop(tx, own)
            _update(tx, scheduled, instance_id=instance_id)
        return
    about = due._asdict() if due else {}
    if own is not None:
        if not own.is_met and own.deadline_at <= max(at, clock(tx.connection)):
            if about and own.due_at is None:
                _update(tx, own, **about)
            return
        _drop(tx, own)
    row = {"job_name": job_name, "instance_id": instance_id, "deadline_at": at, "is_met": False, **about}
    errands.add(tx, job_name, LATE, told, subject=new_id(tx.connection.execute(deadlines.insert(), row)), at=at)


def close(tx: RepositoryTransaction, instance_id: int) -> None:
    """An instance has completed, or an operator has abandoned it. Either way nobody waits for it any more."""
    row = _find(tx, instance_id=instance_id)
    if row is None or row.closed_at is not None:
        return
    # The clock is read under the row's lock. So an errand that has found the run late is never contradicted.
    moment = clock(tx.connection)
    is_met = moment < row.deadline_at
    _update(tx, row, closed_at=moment, is_met=is_met)
    if is_met:
        errands.remove(tx, row.job_name, LATE, row.id)


def close_unlaunched(tx: RepositoryTransaction, job_name: str, schedule: str, until: datetime) -> None:
    """A schedule will launch none of its times up to `until` any more, so those that have no run are not overdue."""
    left = sa.select(deadlines.c.id).filter_by(job_name=job_name, schedule=schedule, instance_id=None, closed_at=None)
    for row in tx.connection.execute(left.where(deadlines.c.due_at <= until)).all():
        _update(tx, row, closed_at=now())


def missed(tx: RepositoryTransaction, deadline_id: int) -> AnyRow | None:
    """A deadline whose time has come, unless it was met. This waits for a completion that is about to commit."""
    row = _find(tx, id=deadline_id)
    return None if row is None or row.is_met else row


def purge(tx: RepositoryTransaction, instance_id: int) -> None:
    if (row := _find(tx, instance_id=instance_id)) is not None:
        _drop(tx, row)


def purge_unlaunched(tx: RepositoryTransaction, age: float, job_name: str | None) -> None:
    old = sa.select(deadlines).where(deadlines.c.instance_id.is_(None), deadlines.c.deadline_at < now(-age))
    for row in tx.connection.execute(old if job_name is None else old.filter_by(job_name=job_name)).all():
        _drop(tx, row)


def _find(tx: RepositoryTransaction, **key: object) -> AnyRow | None:
    return tx.connection.execute(sa.select(deadlines).filter_by(**key).with_for_update()).first()


def _update(tx: RepositoryTransaction, row: AnyRow, **values: object) -> None:
    tx.connection.execute(deadlines.update().filter_by(id=row.id).values(values))


def _drop(tx: RepositoryTransaction, row: AnyRow) -> None:
    tx.connection.execute(deadlines.delete().filter_by(id=row.id))
    errands.remove(tx, row.job_name, LATE, row.id)
