"""What a file writer needs to know of its own partitioned step, and of others that write to the same path."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine.launching import latest_execution
from batch_celery.engine.units import partitions_of, steps_of
from batch_celery.model import codec
from batch_celery.model.status import Status
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import units


class Plan(NamedTuple):
    """Names the partitions of a step, over all the executions that continue its work."""

    instance_id: int
    step_name: str
    visit: int


def names(connection: sa.Connection, plan: Plan, status: Status | None = None) -> set[str]:
    query = sa.select(units.c.partition_name).where(_partitions(connection, plan))
    return set(connection.scalars(query if status is None else query.where(units.c.status == status.value)))


def first_partition(connection: sa.Connection, plan: Plan) -> tuple[str, dict[str, Any]]:
    """The name and the values of the plan's first partition."""
    query = sa.select(units.c.partition_name, units.c.partition_values).where(_partitions(connection, plan))
    name, values = connection.execute(query.order_by(units.c.id).limit(1)).one()
    return name, codec.loads(values or "{}")


def is_running(connection: sa.Connection, plan: Plan) -> bool:
    unended = sa.select(units.c.id).where(_partitions(connection, plan), units.c.phase.is_not(None))
    return connection.scalar(unended.limit(1)) is not None


def latest_status(connection: sa.Connection, plan: Plan) -> Status | None:
    """The status of the latest execution of the plan's instance. None once that has been purged."""
    last = latest_execution(connection, plan.instance_id)
    return None if last is None else load_status(last.status)


def _partitions(connection: sa.Connection, plan: Plan) -> sa.ColumnElement[bool]:
    steps = (
        sa.select(units.c.id).where(steps_of(plan.instance_id)).filter_by(step_name=plan.step_name, visit=plan.visit)
    )
    return partitions_of(plan.instance_id, *connection.scalars(steps))
