"""What extensions want done when a job ends. It is stored, since the process that ends a job may lack its code.

`LockedExecution.has_subscriptions` comes with the execution's lock. So a job that has none pays no statement.
"""

from collections.abc import Collection

import sqlalchemy as sa

from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.repository.columns import now, upsert
from batch_celery.repository.schema import subscriptions

_TOPICS = sa.select(subscriptions.c.topic).where(subscriptions.c.job_name == sa.bindparam("job"))


def topics(execution: LockedExecution) -> set[str]:
    if not execution.has_subscriptions:
        return set()
    return set(execution.tx.connection.scalars(_TOPICS, {"job": execution.job_name}))


def ensure(tx: RepositoryTransaction, job_name: str, wanted: Collection[str]) -> None:
    """Add those that are missing. Reading first keeps the launches of one job from queueing for a row's lock."""
    renew(tx, job_name, set(wanted).difference(tx.connection.scalars(_TOPICS, {"job": job_name})))


def renew(tx: RepositoryTransaction, job_name: str, wanted: Collection[str]) -> None:
    for topic in sorted(wanted):
        renewed = {"renewed_at": now()}
        upsert(tx.connection, subscriptions, {"job_name": job_name, "topic": topic}, renewed, **renewed)


def expire(tx: RepositoryTransaction, job_names: Collection[str], among: Collection[str], age: float) -> None:
    """Delete the subscriptions of these jobs and topics that nobody has renewed for `age` seconds."""
    is_old = subscriptions.c.renewed_at < now(-age)
    old = sa.select(subscriptions.c.job_name, subscriptions.c.topic).where(is_old, subscriptions.c.topic.in_(among))
    for row in tx.connection.execute(old).all():
        if row.job_name in job_names:
            tx.connection.execute(subscriptions.delete().filter_by(**row._asdict()).where(is_old))
