"""The failures and takeovers of an execution. All of its units count, however few of them a page lists."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.model.results import Failure
from batch_celery.model.status import Status
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.schema import attempts, units


class Takeover(NamedTuple):
    step: str
    partition: str | None
    attempt: int
    lost_at: datetime
    reason: str
    lost_by: str | None
    taken_by: str | None
    """None until a node has claimed it again, and for good if the loss has failed it."""


def takeovers(connection: sa.Connection, record: ExecutionRecord, limit: int) -> tuple[int, list[Takeover]]:
    """How many attempts were lost, and the latest of them in the order of time."""
    lost = (_own(record), units.c.attempt > 0, attempts.c.unit_id == units.c.id, attempts.c.outcome == "lost")
    if not (count := connection.scalar(sa.select(sa.func.count()).where(*lost))):
        return 0, []
    later = attempts.alias("later")
    following = sa.select(later.c.node_name).where(later.c.unit_id == units.c.id, later.c.attempt > attempts.c.attempt)
    taken_by = sa.func.coalesce(
        following.order_by(later.c.attempt).limit(1).scalar_subquery(),
        sa.case((units.c.attempt > attempts.c.attempt, units.c.node_name)),
    )
    loss = (attempts.c.attempt, attempts.c.ended_at, attempts.c.reason, attempts.c.node_name)
    query = sa.select(units.c.step_name, units.c.partition_name, *loss, taken_by).where(*lost)
    rows = connection.execute(query.order_by(attempts.c.ended_at.desc()).limit(limit)).all()
    return count, [Takeover(*row) for row in reversed(rows)]


def partition_failures(connection: sa.Connection, record: ExecutionRecord, limit: int) -> tuple[int, list[Failure]]:
    """How many partitions have failed, and the errors of the first of them."""
    failed = (_own(record), units.c.partition_name.is_not(None), units.c.status == Status.FAILED.value)
    if not (count := connection.scalar(sa.select(sa.func.count()).where(*failed))):
        return 0, []
    # Sorting by id in SQL would let the planner walk the whole table in that order.
    first = sorted(connection.scalars(sa.select(units.c.id).where(*failed)))[:limit]
    errors = connection.scalars(sa.select(units.c.error).where(units.c.id.in_(first)).order_by(units.c.id))
    return count, list(filter(None, errors))


def _own(record: ExecutionRecord) -> sa.ColumnElement[bool]:
    return sa.and_(units.c.instance_id == record.instance_id, units.c.execution_id == record.id)
