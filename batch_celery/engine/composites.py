"""Opening the steps that wait for other work: partitioned steps, flow steps and job steps."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from batch_celery.engine import advance, launching, partitions, queueing
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.launching import NEW_PREFIX, Launch
from batch_celery.engine.units import Unit, lineage, partitions_of
from batch_celery.model.partitions import PlannedPartition
from batch_celery.model.results import STOPPED, Outcome
from batch_celery.model.status import Status
from batch_celery.repository.schema import executions, instances, units


def stored_partitions(connection: sa.Connection, step: Unit) -> list[tuple[PlannedPartition, bool]]:
    """The plan from earlier executions of the step: each partition as it was left, and whether it completed."""
    earlier = lineage(connection, step.instance_id, step.step_name, step.visit, step.id)
    columns = (units.c.partition_name, units.c.partition_values, units.c.transferable, units.c.checkpoint)
    query = sa.select(*columns, units.c.progress, units.c.status).where(partitions_of(step.instance_id, *earlier))
    rows = connection.execute(query.order_by(units.c.id))
    # A later execution of a partition replaces the earlier one, and keeps its place in the plan.
    return list({row[0]: (PlannedPartition(*row[:-1]), row.status == Status.COMPLETED) for row in rows}.values())


def open_partitions(
    execution: LockedExecution,
    step: Unit,
    kind: str,
    plan: Sequence[PlannedPartition],
    node_ids: Sequence[str],
    *,
    ordered: bool,
) -> None:
    tx = execution.tx
    step = queueing.make_wait(execution.tx, step)
    queueing.add_partitions(tx, execution, step, kind, plan, node_ids, ordered=ordered)
    if not plan:
        advance.close_step(tx, step, partitions.outcome(tx.connection, step))
    elif execution.stopping:
        advance.stop_partitions(tx, step)


def open_flow(execution: LockedExecution, step: Unit) -> None:
    queueing.make_wait(execution.tx, step)
    advance.begin_flow(execution, step)


def open_job(execution: LockedExecution, step: Unit, request: Launch) -> None:
    tx = execution.tx
    if execution.stopping:
        return advance.close_step(tx, queueing.make_wait(execution.tx, step), STOPPED)
    if step.child_id is not None:
        # Someone may have restarted the child by hand since this step last ended.
        instance_id = tx.connection.scalar(sa.select(executions.c.instance_id).filter_by(id=step.child_id))
        child = None if instance_id is None else launching.latest_execution(tx.connection, instance_id)
        if child is not None and child.status == Status.COMPLETED:
            adopted = queueing.make_wait(execution.tx, step, child_id=child.id)
            return advance.close_step(tx, adopted, Outcome(Status.COMPLETED, child.exit_code))
    # The step must wait before the launch, because a child with nothing left to do ends during its launch.
    queueing.make_wait(execution.tx, step)
    child_id = launching.launch(tx, _as_child_of(execution, request))
    tx.connection.execute(units.update().where(units.c.id == step.id).values(child_id=child_id))
    return None


def _as_child_of(parent: LockedExecution, request: Launch) -> Launch:
    """Give a child a new instance if its parent's was forced to be new.

    The child's key is derived from the parent's, so a restart of the parent finds the same child.
    """
    query = sa.select(instances.c.params_key).where(instances.c.id == parent.instance_id)
    parent_key = parent.tx.connection.execute(query).scalar_one()
    if not parent_key.startswith(NEW_PREFIX):
        return request
    return replace(request, key=launching.derived_key(f"{parent_key} {request.params.key}"))
