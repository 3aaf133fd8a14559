"""A pipeline's step and its rounds: waiting, ending, and launching members.

The pipeline's lock is that of its latest execution. Members are roots of their own, so ending one never takes it.
"""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.engine import advance, launching, queueing
from batch_celery.engine.executions import LockedExecution, lock
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit, partitions_of
from batch_celery.model.interpreter import JOB
from batch_celery.model.results import STOPPED, Outcome
from batch_celery.model.settings import DATABASE
from batch_celery.model.status import RUNNING, Status
from batch_celery.pipelines.store import member_rows, watching
from batch_celery.repository.columns import now
from batch_celery.repository.schema import READY, WAITING, attempts, executions, instances, units
from batch_celery.repository.schema import members as member_table

_CLOSED = (Status.COMPLETED.value, Status.ABANDONED.value)


def clock(connection: sa.Connection) -> datetime:
    return connection.execute(sa.select(now())).scalar_one()


def lock_latest(tx: RepositoryTransaction, pipeline_id: int) -> tuple[LockedExecution, sa.Row[Any]]:
    """Lock a pipeline from outside. The instance's lock keeps a restart out."""
    tx.connection.execute(sa.select(instances.c.id).where(instances.c.id == pipeline_id).with_for_update())
    last = launching.latest_execution(tx.connection, pipeline_id)
    assert last is not None
    execution = lock(tx, last.id, last.root_id)
    return execution, tx.connection.execute(sa.select(executions).filter_by(id=last.id)).one()


def instance(connection: sa.Connection, instance_id: int) -> sa.Row[Any]:
    return connection.execute(sa.select(instances).filter_by(id=instance_id)).one()


def find_instance(connection: sa.Connection, job_name: str, key: str) -> int | None:
    found = connection.scalar(sa.select(instances.c.id).filter_by(job_name=job_name, params_key=key))
    return None if found is None else int(found)


def find_execution(connection: sa.Connection, execution_id: int) -> sa.Row[Any] | None:
    return connection.execute(sa.select(executions).filter_by(id=execution_id)).first()


def instance_of(connection: sa.Connection, execution_id: int) -> tuple[int, int]:
    """The instance of an execution, and the execution's number in it."""
    row = connection.execute(sa.select(executions.c.instance_id, executions.c.number).filter_by(id=execution_id)).one()
    return row.instance_id, row.number


def park(tx: RepositoryTransaction, step: Unit) -> Unit:
    """Give up the worker. The first round that fails or is stopped ends the step too."""
    queueing.update_fenced(tx, step, phase=WAITING)
    return replace(step, phase=WAITING)


def pass_on(node_id: str, tx: RepositoryTransaction, unit: Unit) -> None:
    """Place a pipeline's step or round on another node."""
    queueing.update_fenced(tx, unit, phase=READY, handler=DATABASE, node_id=node_id)
    tx.wakes_nodes = True


def retire(tx: RepositoryTransaction, round_: Unit) -> None:
    """Delete a round behind its fence. It has no history worth keeping."""
    if tx.connection.execute(units.delete().where(queueing.UNCHANGED), queueing.fence(round_)).rowcount != 1:
        raise queueing.superseded(round_)
    if round_.attempt > 1:
        tx.connection.execute(attempts.delete().where(attempts.c.unit_id == round_.id))


def absorb(tx: RepositoryTransaction, step: Unit, stages: Collection[str] = (watching.READ,)) -> None:
    """Delete queued rounds. Do it before reading the inbox, which then has the notice of each of them."""
    queued = (units.c.phase == READY, units.c.stage.in_(list(stages)), units.c.attempt == 0)
    query = sa.select(units.c.id, units.c.phase, units.c.stage).where(partitions_of(step.instance_id, step.id))
    found = [row.id for row in tx.connection.execute(query) if row.phase == READY and row.stage in stages]
    for unit_id in found:
        tx.connection.execute(units.delete().where(units.c.id == unit_id, *queued))


def end(execution: LockedExecution, step: Unit, outcome: Outcome) -> None:
    tx, status = execution.tx, outcome.status
    # A job takes its exit code from its flow's endings, and not from its last step.
    execution.position["endings"][JOB][status] = outcome.exit_code
    execution.update(position=execution.position)
    advance.end_unit(tx, step, replace(outcome, exit_code=status.value))
    if status is Status.COMPLETED:
        member_rows.release(tx.connection, execution.instance_id)


def give_up(execution: LockedExecution, step: Unit) -> None:
    """End a pipeline that was cancelled as a whole. No restart could make anything of it."""
    connection = execution.tx.connection
    end(execution, step, STOPPED)
    connection.execute(executions.update().filter_by(id=execution.id).values(status=Status.ABANDONED.value))
    member_rows.release(connection, execution.instance_id)


def stop_if_idle(execution: LockedExecution) -> None:
    """End a stopping pipeline that has no job running, without a worker. Otherwise a round will, after the last job."""
    tx = execution.tx
    at = watching.anchor(tx.connection, execution.instance_id)
    if at and at.step.phase == WAITING and not member_rows.running_jobs(tx.connection, execution.instance_id):
        absorb(tx, at.step, (watching.READ, watching.VERIFY))
        end(execution, at.step, STOPPED)
        watching.wake(tx, execution.instance_id)


def outwait(repository: Repository, pipeline_id: int, names: Collection[str]) -> None:
    """Return once every transaction is over that may have looked for a pipeline's watches before they were committed.

    Those hold the lock of an instance or of an execution. Each is taken and dropped by itself, so this cannot deadlock.
    """
    if repository.main.is_sqlite:
        return
    undone, later = member_table.c.closed_at.is_(None), executions.alias()
    own = sa.select(member_table.c.instance_id).where(member_table.c.pipeline_id == pipeline_id, undone)
    sources = [executions.c.instance_id.in_(own)]
    if names:
        theirs = sa.select(member_table.c.pipeline_id).where(member_table.c.definition.in_(names), undone)
        # A running pipeline may be adding a member and closing it in one round.
        steps = sa.select(units.c.instance_id).where(units.c.phase.is_not(None), units.c.step_name == watching.STEP)
        sources += [executions.c.job_name.in_(names), *(executions.c.instance_id.in_(each) for each in (theirs, steps))]
    latest = sa.select(executions.c.id, executions.c.instance_id, executions.c.status).where(
        executions.c.status.not_in(_CLOSED),
        executions.c.instance_id != pipeline_id,
        ~sa.exists().where(later.c.instance_id == executions.c.instance_id, later.c.number > executions.c.number),
    )
    with repository.read() as connection:
        for row in {row for source in sources for row in connection.execute(latest.where(source)).all()}:
            table, row_id = (executions, row.id) if row.status in RUNNING else (instances, row.instance_id)
            connection.execute(sa.select(table.c.id).where(table.c.id == row_id).with_for_update(key_share=True))
