"""A pipeline's step and its rounds: waiting, ending, and launching members.

The pipeline's lock is that of its latest execution. Members are roots of their own, so ending one never takes it.
"""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.engine import advance, launching
from batch_celery.engine.executions import LockedExecution, lock
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit, auxiliaries_of
from batch_celery.model.results import STOPPED, Outcome
from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.pipelines.plan import EVALUATION, STEP
from batch_celery.pipelines.store import member_rows, watching
from batch_celery.pipelines.store.tables import members
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, executions, instances, units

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


def absorb(tx: RepositoryTransaction, step: Unit, stages: Collection[str] = (watching.READ,)) -> None:
    """Delete queued rounds. Do it before reading the inbox, which then has the notice of each of them."""
    queued = (units.c.phase == Phase.READY, units.c.stage.in_(list(stages)), units.c.attempt == 0)
    query = sa.select(units.c.id, units.c.phase, units.c.stage).where(auxiliaries_of(step))
    found = [row.id for row in tx.connection.execute(query) if row.phase == Phase.READY and row.stage in stages]
    for unit_id in found:
        tx.connection.execute(units.delete().where(units.c.id == unit_id, *queued))


def end(execution: LockedExecution, step: Unit, outcome: Outcome) -> None:
    tx, status = execution.tx, outcome.status
    advance.end_unit(tx, step, replace(outcome, exit_code=status.value), job_exit_code=outcome.exit_code)
    if status is Status.COMPLETED:
        member_rows.release(tx.connection, execution.instance_id)


def give_up(execution: LockedExecution, step: Unit) -> None:
    """End a pipeline that was cancelled as a whole. No restart could make anything of it."""
    connection = execution.tx.connection
    end(execution, step, STOPPED)
    execution.update(status=Status.ABANDONED.value)
    member_rows.release(connection, execution.instance_id)


def stop_if_idle(execution: LockedExecution) -> None:
    """End a stopping pipeline that has no job running, without a worker. Otherwise a round will, after the last job."""
    tx = execution.tx
    at = watching.anchor(tx.connection, execution.instance_id)
    if at and at.step.phase == Phase.WAITING and not member_rows.running_jobs(tx.connection, execution.instance_id):
        absorb(tx, at.step, (watching.READ, watching.VERIFY))
        end(execution, at.step, STOPPED)
        watching.wake(tx, execution.instance_id)


def outwait(repository: Repository, pipeline_id: int, names: Collection[str]) -> None:
    """Return once every transaction is over that may have looked for a pipeline's watches before they were committed.

    Those hold the lock of an instance or of an execution. Each is taken and dropped by itself, so this cannot deadlock.
    """
    if repository.main.is_sqlite:
        return
    undone, later = members.c.closed_at.is_(None), executions.alias()
    own = sa.select(members.c.instance_id).where(members.c.pipeline_id == pipeline_id, undone)
    sources = [executions.c.instance_id.in_(own)]
    if names:
        theirs = sa.select(members.c.pipeline_id).where(members.c.definition.in_(names), undone)
        # A running pipeline may be adding a member and closing it in one round.
        steps = sa.select(units.c.instance_id).where(units.c.phase.is_not(None), units.c.kind.in_([STEP, EVALUATION]))
        sources += [executions.c.job_name.in_(names), *(executions.c.instance_id.in_(each) for each in (theirs, steps))]
    latest = sa.select(executions.c.id, executions.c.instance_id, executions.c.status).where(
        executions.c.status.not_in(_CLOSED),
        executions.c.instance_id != pipeline_id,
        ~sa.exists().where(later.c.instance_id == executions.c.instance_id, later.c.number > executions.c.number),
    )
    with repository.read() as connection:
        for row in {row for source in sources for row in connection.execute(latest.where(source)).all()}:
            table, row_id = (executions, row.id) if row.status in RUNNING_STATUSES else (instances, row.instance_id)
            connection.execute(sa.select(table.c.id).where(table.c.id == row_id).with_for_update(key_share=True))
