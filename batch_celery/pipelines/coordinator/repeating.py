"""Goes on from a pipeline that has completed, so that some of its members can run again.

An instance completes at most once. So the pipeline goes on as a new instance, which starts with a copy of the members.
"""

import sqlalchemy as sa

from batch_celery.engine import advance, launching
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.launching import Launch
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model import codec
from batch_celery.model.params import CheckedParams
from batch_celery.model.results import STOPPED
from batch_celery.model.status import Status
from batch_celery.pipelines.store import execution_rows, locks, member_rows, step_units, watch_rows
from batch_celery.pipelines.store.execution_rows import ExecutionRow


def lock_last_repeat(tx: RepositoryTransaction, pipeline_id: int) -> tuple[LockedExecution, ExecutionRow]:
    """Lock a pipeline, or the instance that goes on from it. So a command that is given twice starts no second copy."""
    execution, last = locks.lock_latest(tx, pipeline_id)
    while last.status == Status.COMPLETED and (
        next_id := execution_rows.find_instance(tx.connection, last.job_name, _key_after(last.instance_id))
    ):
        execution, last = locks.lock_latest(tx, next_id)
    return execution, last


def next_repeat(connection: sa.Connection, job_name: str, pipeline_id: int) -> ExecutionRow | None:
    """The latest execution of the instance that goes on from a pipeline, if there is one."""
    next_id = execution_rows.find_instance(connection, job_name, _key_after(pipeline_id))
    return None if next_id is None else execution_rows.latest(connection, next_id)


def launch_copy(completed: LockedExecution, last: ExecutionRow) -> LockedExecution:
    tx, connection = completed.tx, completed.tx.connection
    identifying = execution_rows.instance(connection, last.instance_id).params
    request = Launch(
        last.job_name,
        completed.graph,
        CheckedParams(codec.loads(last.params), codec.loads(identifying)),
        key=_key_after(last.instance_id),
        params_checked=last.params_checked,
        runner=last.runner,
        keeps_graph=True,
    )
    execution, _ = locks.lock_latest(tx, execution_rows.instance_of(connection, launching.launch(tx, request))[0])
    for instance_id, name in member_rows.copy(connection, last.instance_id, execution.instance_id, execution.id):
        watch_rows.add(connection, execution.instance_id, instance_id, name)
    return execution


def leave_to_restart(execution: LockedExecution) -> None:
    """Stop the copy of a pipeline that ran under `run`. It must not be given to the workers unasked."""
    latest = step_units.latest(execution.tx.connection, execution.instance_id)
    assert latest is not None
    advance.end_unit(execution.tx, latest.step, STOPPED, began=False)


def _key_after(instance_id: int) -> str:
    return launching.derived_key(f"repeat of instance {instance_id}")
