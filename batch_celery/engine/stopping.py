"""Stopping and abandoning executions."""

from contextlib import suppress
from functools import partial

import sqlalchemy as sa

from batch_celery.db.database import SelfDeadlock
from batch_celery.db.faults import Busy
from batch_celery.engine import advance
from batch_celery.engine.executions import lock, no_such_execution
from batch_celery.engine.launching import latest_execution
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import STOPPABLE, find_units, steps_of
from batch_celery.errors import InvalidAction, Superseded
from batch_celery.model.graph import AFTER_JOB
from batch_celery.model.results import STOPPED, Outcome
from batch_celery.model.status import Status
from batch_celery.pipelines.store import evaluation_units, member_rows, watching
from batch_celery.repository.columns import upsert
from batch_celery.repository.schema import WAITING, executions, instances, stop_requests, units

_REQUESTS = sa.select(stop_requests.c.execution_id)


def stop(repository: Repository, execution_id: int) -> None:
    """Ask an execution and its children to stop. This never waits for a running step, even a frozen one."""
    with repository.read() as connection:
        status = connection.scalar(sa.select(executions.c.status).where(executions.c.id == execution_id))
        if status is None:
            raise no_such_execution(execution_id)
        if not Status(status).is_running:
            raise InvalidAction(f"Execution {execution_id} has already ended as {status}, so there is nothing to stop.")
        family = _family(connection, execution_id)
    with repository.read_live() as connection:
        for member in family:
            upsert(connection, stop_requests, {"execution_id": member}, {})
    apply_requests(repository, [execution_id])


def requests(repository: Repository, main: sa.Connection) -> list[int]:
    """The executions that were asked to stop while their rows were locked."""
    with repository.live_beside(main) as connection:
        return list(connection.scalars(_REQUESTS))


def apply_requests(repository: Repository, execution_ids: list[int]) -> None:
    """Move requests into the executions' rows. One that meets a lock stays, for the next sweep or unit to apply."""
    for execution_id in execution_ids:
        with suppress(Busy, SelfDeadlock):
            family = repository.transact(partial(_apply, execution_id), wait=False)
            with repository.read_live() as connection:
                connection.execute(stop_requests.delete().where(stop_requests.c.execution_id.in_(family)))


def _apply(execution_id: int, tx: RepositoryTransaction) -> list[int]:
    """Mark an execution and its children as STOPPING, and end those of their units that have no owner."""
    connection = tx.connection
    root_id = connection.scalar(sa.select(executions.c.root_id).where(executions.c.id == execution_id))
    if root_id is None and connection.scalar(sa.select(executions.c.id).filter_by(id=execution_id)) is None:
        return [execution_id]
    lock(tx, execution_id, root_id)
    family = _family(connection, execution_id)
    marked = [lock(tx, member, None) for member in family]
    marked = [member for member in marked if member.status in (Status.STARTING, Status.STARTED)]
    for member in marked:
        member.update(status=Status.STOPPING.value)
    for member in marked:
        own = (steps_of(member.instance_id), units.c.execution_id == member.id)
        for step in find_units(connection, *own, units.c.kind == "partitioned", units.c.phase == WAITING):
            advance.stop_partitions(tx, step)
        for step in find_units(connection, *own, STOPPABLE, units.c.step_name != AFTER_JOB):
            with suppress(Superseded):  # It was claimed just now, and its owner will see the status.
                advance.end_unit(tx, step, STOPPED, began=step.attempt > 0)
    for member in reversed(marked):
        if "pipeline" in member.graph:
            evaluation_units.stop_if_idle(member)
    return family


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
    if Status(last.status).is_running:
        raise InvalidAction(f"Execution {execution_id} is {last.status}. Stop it and let it end before abandoning it.")
    if last.status == Status.COMPLETED:
        raise InvalidAction(f"Execution {execution_id} has completed, so there is nothing to abandon.")
    connection.execute(executions.update().filter_by(id=execution_id).values(status=Status.ABANDONED.value))
    watching.tell_status(tx, last.job_name, last.instance_id, execution_id, Outcome(Status.ABANDONED, last.exit_code))
    member_rows.abandon(tx, last.instance_id)


def _family(connection: sa.Connection, execution_id: int) -> list[int]:
    """An execution and its running descendants and members, parents first."""
    family = [execution_id]
    for member in family:
        instance_id = sa.select(executions.c.instance_id).where(executions.c.id == member).scalar_subquery()
        waiting = (units.c.parent_id.is_(None), units.c.execution_id == member, units.c.phase == WAITING)
        children = sa.select(units.c.child_id).where(
            units.c.instance_id == instance_id, *waiting, units.c.kind == "job"
        )
        family += connection.scalars(children)
        family += [each for each in member_rows.running_jobs(connection, instance_id) if each not in family]
    return family
