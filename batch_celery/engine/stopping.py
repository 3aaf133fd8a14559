"""Stopping and abandoning executions."""

from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from batch_celery.db.database import SelfDeadlock
from batch_celery.db.faults import Busy
from batch_celery.engine import advance, history, sleeping
from batch_celery.engine.executions import LockedExecution, lock, no_such_execution
from batch_celery.engine.extensions import awaited_executions
from batch_celery.engine.launching import latest_execution
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import IS_AUXILIARY, STOPPABLE, find_units, steps_of
from batch_celery.errors import InvalidAction, Superseded
from batch_celery.model.graph import AFTER_JOB
from batch_celery.model.results import STOPPED, Outcome
from batch_celery.model.status import Status
from batch_celery.repository.columns import now, upsert
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import Phase, executions, instances, stop_requests, units

_REQUESTS = sa.select(stop_requests.c.execution_id)
_STATUS = sa.select(executions.c.status).where(executions.c.id == sa.bindparam("execution"))
_IS_ASKED_OF_ONE = sa.select(
    _STATUS.where(executions.c.status == Status.STOPPING.value).exists()
    | _REQUESTS.where(stop_requests.c.execution_id == sa.bindparam("execution")).exists()
)


def is_asked(table: str) -> sa.ColumnElement[bool]:
    """In a statement on a table of units: `stop_asked` of the unit's execution."""
    # This is written as text, because SQLAlchemy drops the tables' names from a subquery in RETURNING.
    return sa.literal_column(
        f"(EXISTS (SELECT 1 FROM {executions.name} e WHERE e.id = {table}.execution_id AND e.status = 'STOPPING')"
        f" OR EXISTS (SELECT 1 FROM {stop_requests.name} r WHERE r.execution_id = {table}.execution_id))",
        sa.Boolean,
    )


IS_ASKED = is_asked(units.name)


def stop(repository: Repository, execution_id: int) -> None:
    """Ask an execution and its children to stop. This never waits for a running step, even a frozen one."""
    with repository.read() as connection:
        status = connection.scalar(sa.select(executions.c.status).where(executions.c.id == execution_id))
        if status is None:
            raise no_such_execution(execution_id)
        if not load_status(status).is_running:
            raise InvalidAction(f"Execution {execution_id} has already ended as {status}, so there is nothing to stop.")
        family = _family(repository, connection, execution_id)
    by, reason = history.who()
    request = {"actor": by, "reason": reason, "created_at": now()}
    with repository.connect_live() as connection:
        for relative in family:
            upsert(connection, stop_requests, {"execution_id": relative}, request)
    apply_requests(repository, [execution_id])


def requests(repository: Repository, main: sa.Connection) -> list[int]:
    """The executions that were asked to stop while their rows were locked."""
    with repository.live_beside(main) as connection:
        return list(connection.scalars(_REQUESTS))


def stop_asked(repository: Repository, connection: sa.Connection, execution_id: int) -> bool:
    """Whether an execution is stopping, or has been asked to."""
    if repository.live is repository.main:
        return bool(connection.scalar(_IS_ASKED_OF_ONE, {"execution": execution_id}))
    # Read the request first. It is deleted only after the status has changed, so one of the two reads sees the stop.
    if execution_id in requests(repository, connection):
        return True
    return bool(connection.scalar(_STATUS, {"execution": execution_id}) == Status.STOPPING)


def apply_requests(repository: Repository, execution_ids: list[int]) -> None:
    """Apply stop requests to their executions.

    A request that meets a lock stays, for the next sweep or unit to apply.
    """
    for execution_id in execution_ids:
        with suppress(Busy, SelfDeadlock):
            family = repository.transact(partial(_apply, execution_id), wait=False)
            with repository.connect_live() as connection:
                connection.execute(stop_requests.delete().where(stop_requests.c.execution_id.in_(family)))


def _apply(execution_id: int, tx: RepositoryTransaction) -> list[int]:
    """Mark an execution and its children as STOPPING, and end those of their units that have no owner."""
    connection = tx.connection
    root_id = connection.scalar(sa.select(executions.c.root_id).where(executions.c.id == execution_id))
    if root_id is None and connection.scalar(sa.select(executions.c.id).filter_by(id=execution_id)) is None:
        return [execution_id]
    lock(tx, execution_id, root_id)
    family = _family(tx.repository, connection, execution_id)
    marked = [lock(tx, relative, None) for relative in family]
    _record_requests(tx, {relative.id: relative for relative in marked})
    marked = [relative for relative in marked if relative.status in (Status.STARTING, Status.STARTED)]
    for relative in marked:
        relative.update(status=Status.STOPPING.value)
    for relative in marked:
        own = (steps_of(relative.instance_id), units.c.execution_id == relative.id)
        for step in find_units(connection, *own, units.c.kind == "partitioned", units.c.phase == Phase.WAITING):
            advance.stop_partitions(tx, step)
        for step in find_units(connection, *own, STOPPABLE, units.c.step_name != AFTER_JOB):
            with suppress(Superseded):  # It was claimed just now, and its owner will see the status.
                advance.end_unit(tx, step, STOPPED, began=step.attempt > 0)
        # Those that still sleep have listeners to call.
        sleeping.wake_now(tx, units.c.instance_id == relative.instance_id, ~IS_AUXILIARY)
    for relative in reversed(marked):
        # It is read again, since ending its queued steps or its children may have ended it.
        if (execution := lock(tx, relative.id, None)).stopping:
            for extension in tx.repository.extensions:
                extension.stopping(execution)
    return family


def _record_requests(tx: RepositoryTransaction, family: dict[int, LockedExecution]) -> None:
    """The process that applies a request need not be the one that made it, so the request says who did."""
    asked = sa.select(stop_requests).where(stop_requests.c.execution_id.in_(family), stop_requests.c.actor.is_not(None))
    with tx.repository.live_beside(tx.connection) as live:
        rows = live.execute(asked).all()
    for row in rows:
        execution, asker = family[row.execution_id], history.Actor(row.actor, row.reason)
        ids = (execution.instance_id, execution.id)
        history.record_request(tx, history.STOP, execution.job_name, ids, asker, row.created_at)


def abandon(tx: RepositoryTransaction, execution_id: int) -> None:
    """Give up a failed or stopped instance for good."""
    connection = tx.connection
    instance_id = connection.scalar(sa.select(executions.c.instance_id).where(executions.c.id == execution_id))
    # The instance's lock keeps a restart out.
    connection.execute(sa.select(instances.c.id).where(instances.c.id == instance_id).with_for_update())
    last = None if instance_id is None else latest_execution(connection, instance_id)
    if last is None:
        raise no_such_execution(execution_id)
    if last.id != execution_id:
        raise InvalidAction(f"Execution {execution_id} was restarted as execution {last.id}. Act on that one.")
    if load_status(last.status).is_running:
        raise InvalidAction(f"Execution {execution_id} is {last.status}. Stop it and let it end before abandoning it.")
    if last.status == Status.COMPLETED:
        raise InvalidAction(f"Execution {execution_id} has completed, so there is nothing to abandon.")
    if last.status != Status.ABANDONED:
        mark_abandoned(lock(tx, execution_id, None), last.exit_code)


def mark_abandoned(execution: LockedExecution, exit_code: str) -> None:
    """Make an execution that has ended the last of its instance."""
    execution.update(status=Status.ABANDONED.value)
    history.record(execution.tx, history.ABANDON, execution.job_name, (execution.instance_id, execution.id))
    for extension in execution.tx.repository.extensions:
        extension.ended(execution, Outcome(Status.ABANDONED, exit_code))


def _family(repository: Repository, connection: sa.Connection, execution_id: int) -> list[int]:
    """An execution and the running executions that it waits for, however deep. Parents come first."""
    family, awaited = [execution_id], awaited_executions(repository.extensions)
    for relative in family:
        instance_id = sa.select(executions.c.instance_id).where(executions.c.id == relative).scalar_subquery()
        waiting = (units.c.parent_id.is_(None), units.c.execution_id == relative, units.c.phase == Phase.WAITING)
        children = sa.select(units.c.child_id).where(
            units.c.instance_id == instance_id, *waiting, units.c.kind == "job"
        )
        family += connection.scalars(children)
        if awaited is not None:
            found = connection.scalars(sa.select(awaited.c.execution_id).where(awaited.c.instance_id == instance_id))
            family += sorted(set(found).difference(family))
    return family
