"""Deleting old history, in small transactions."""

from functools import partial

import sqlalchemy as sa

from batch_celery.engine import calls, definitions, last_runs, receipts, run_overlap
from batch_celery.engine.launching import NEW_PREFIX, latest_execution
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.model.status import Status
from batch_celery.repository.columns import now
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import attempts, executions, history, instances, skips, units

_BATCH = 500
_CLOSED = (Status.COMPLETED, Status.ABANDONED)


def purge(repository: Repository, age: float, job_name: str | None, *, dry_run: bool) -> int:
    """Delete the executions of instances that can never run again, and ended more than `age` seconds ago."""
    old = sa.select(executions.c.instance_id).where(executions.c.ended_at < now(-age)).distinct()
    old = old if job_name is None else old.where(executions.c.job_name == job_name)
    deleted = after = 0
    while True:
        page = old.where(executions.c.instance_id > after).order_by(executions.c.instance_id).limit(_BATCH)
        with repository.read() as connection:
            candidates = list(connection.scalars(page))
        if not candidates:
            if not dry_run:
                repository.transact_for_caller(partial(_delete_loose_rows, age, job_name))
                receipts.delete_old(repository)
            return deleted
        for instance_id in candidates:
            count = repository.transact_for_caller(partial(_close_instance, instance_id, age, dry_run))
            while count and not dry_run and repository.transact_for_caller(partial(_delete_some, instance_id)):
                pass
            deleted += count
        after = candidates[-1]


def _delete_loose_rows(age: float, job_name: str | None, tx: RepositoryTransaction) -> None:
    """Delete the old rows that belong to no instance."""
    old = sa.select(history.c.id).where(history.c.instance_id.is_(None), history.c.created_at < now(-age))
    for entry_id in tx.connection.scalars(old if job_name is None else old.filter_by(job_name=job_name)).all():
        tx.connection.execute(history.delete().filter_by(id=entry_id))
    for extension in tx.repository.extensions:
        extension.purged_older(tx, age, job_name)


def _close_instance(instance_id: int, age: float, dry_run: bool, tx: RepositoryTransaction) -> int:
    """Mark an instance as purged if it may be, and return the number of its executions, or else 0.

    This comes before any deletion, so that a purge which is cut short leaves nothing that could be restarted.
    """
    connection = tx.connection
    connection.execute(sa.select(instances.c.id).where(instances.c.id == instance_id).with_for_update())
    rows = connection.execute(
        sa.select(executions.c.parent_unit_id, executions.c.ended_at < now(-age)).filter_by(instance_id=instance_id)
    ).all()
    status = _final_status(tx, instance_id)
    if status is None or not all(old for _, old in rows) or any(_is_needed(tx, parent) for parent, _ in rows):
        return 0
    with tx.repository.live_beside(connection) as live:
        if status not in _CLOSED and run_overlap.has_read(live, instance_id):
            return 0  # Until it is abandoned, it keeps later runs from writing its rows again.
    if any(extension.needs(tx, instance_id) for extension in tx.repository.extensions):
        return 0
    if not dry_run:
        connection.execute(instances.update().where(instances.c.id == instance_id).values(purged_as=status))
    return len(rows)


def _final_status(tx: RepositoryTransaction, instance_id: int) -> str | None:
    last = latest_execution(tx.connection, instance_id)
    if last is None or load_status(last.status).is_running:
        return None
    closed = sa.select(instances.c.purged_as).where(instances.c.id == instance_id)
    if last.status in _CLOSED or tx.connection.scalar(closed) is not None:
        return str(last.status)
    restartable = definitions.load(tx.repository, tx.connection, last.definition_id)["restartable"]
    return None if restartable else str(last.status)


def _is_needed(tx: RepositoryTransaction, parent_unit_id: int | None) -> bool:
    """Whether a parent job that can still run may look at this child again."""
    parent = tx.connection.scalar(sa.select(units.c.instance_id).where(units.c.id == parent_unit_id))
    return parent is not None and _final_status(tx, parent) is None


def _delete_some(instance_id: int, tx: RepositoryTransaction) -> bool:
    """Delete one batch of rows, and say whether there may be more.

    The executions go last. If this purge is cut short, the next one finds the instance through them.
    """
    connection = tx.connection

    def some(table: sa.Table) -> list[int]:
        return list(connection.scalars(sa.select(table.c.id).where(table.c.instance_id == instance_id).limit(_BATCH)))

    for table in (skips, units):
        if ids := some(table):
            connection.execute(table.delete().where(table.c.id.in_(ids)))
            if table is units:
                connection.execute(attempts.delete().where(attempts.c.unit_id.in_(ids)))
            if len(ids) == _BATCH:
                return True
    for extension in tx.repository.extensions:
        extension.purged(tx, instance_id)
    last_runs.purging(tx, instance_id)
    connection.execute(history.delete().where(history.c.instance_id == instance_id))
    calls.purge(connection, instance_id)
    connection.execute(executions.delete().where(executions.c.instance_id == instance_id))
    # The instance's row stays, so that launching it again is still refused. One that was forced to be new can go.
    connection.execute(
        instances.delete().filter_by(id=instance_id).where(instances.c.params_key.startswith(NEW_PREFIX))
    )
    return False
