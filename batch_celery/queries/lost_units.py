"""Units that have lost their owner. Their rows say that they run, until a live worker recovers them."""

from collections.abc import Collection

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.engine.repository import Repository
from batch_celery.model.nodes import NodeStatus
from batch_celery.repository.schema import Phase, attempts, executions, units


def ids(repository: Repository) -> set[int]:
    """Of those that have not been recovered yet."""
    query = sa.select(units.c.id).where(_has_silent_owner(repository))
    with repository.read() as connection:
        return set(connection.scalars(query))


def task_ids(repository: Repository, execution_ids: Collection[int]) -> set[str]:
    """The tasks that they ran in. Of units that have been recovered, only these executions' are looked for."""
    unrecovered = sa.select(units.c.task_id).where(_has_silent_owner(repository))
    recovered = sa.select(attempts.c.task_id).where(
        executions.c.id.in_(execution_ids),
        units.c.instance_id == executions.c.instance_id,
        attempts.c.unit_id == units.c.id,
        attempts.c.outcome == "lost",
    )
    with repository.read() as connection:
        return {each for query in (unrecovered, recovered) for each in connection.scalars(query) if each}


def _has_silent_owner(repository: Repository) -> sa.ColumnElement[bool]:
    silent = [node.id for node in nodes.current(repository) if node.status is NodeStatus.UNREACHABLE]
    return sa.and_(units.c.phase == Phase.RUNNING, units.c.node_id.in_(silent))
