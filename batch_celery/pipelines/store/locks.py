"""A pipeline's lock, which is the lock of its latest execution.

Each member's job is a root execution of its own, so ending that job never takes the pipeline's lock.
"""

from collections.abc import Collection

import sqlalchemy as sa

from batch_celery.engine.executions import LockedExecution, lock
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.pipelines.definition.plan import EVALUATION, STEP
from batch_celery.pipelines.store import execution_rows
from batch_celery.pipelines.store.execution_rows import ExecutionRow
from batch_celery.pipelines.store.tables import members
from batch_celery.repository.schema import executions, instances, units

_CLOSED = (Status.COMPLETED.value, Status.ABANDONED.value)


def lock_latest(tx: RepositoryTransaction, pipeline_id: int) -> tuple[LockedExecution, ExecutionRow]:
    """Lock a pipeline's latest execution. The instance is locked first, so that no restart can add a later one."""
    tx.connection.execute(sa.select(instances.c.id).where(instances.c.id == pipeline_id).with_for_update())
    last = execution_rows.latest(tx.connection, pipeline_id)
    assert last is not None
    execution = lock(tx, last.id, last.root_id)
    # It may have changed while we waited for its lock.
    return execution, execution_rows.get(tx.connection, last.id)


def wait_for_open_transactions(repository: Repository, pipeline_id: int, names: Collection[str]) -> None:
    """Wait for the transactions that may have missed a pipeline's new watches.

    A transaction that ends a job leaves no notice if it looked for watches before they were committed. Once it is over,
    a VERIFY evaluation can see its result. Such a transaction holds the lock of an instance or an execution, so this
    takes each of those locks in turn. It holds one at a time, and so cannot deadlock.
    """
    if repository.main.dialect.has_one_writer:
        return
    is_open, later = members.c.closed_at.is_(None), executions.alias()
    own = sa.select(members.c.instance_id).where(members.c.pipeline_id == pipeline_id, is_open)
    sources = [executions.c.instance_id.in_(own)]
    if names:
        theirs = sa.select(members.c.pipeline_id).where(members.c.definition.in_(names), is_open)
        # Any running pipeline may be adding such a member and closing it in one evaluation, which shows in no row yet.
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
