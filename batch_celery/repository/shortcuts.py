"""Common changes as one statement, on PostgreSQL. Each does nothing unless the case is the simple one."""

from typing import cast

import sqlalchemy as sa

from batch_celery.model.results import Outcome
from batch_celery.repository import queueing
from batch_celery.repository.columns import now
from batch_celery.repository.schema import units
from batch_celery.repository.store import Repository
from batch_celery.repository.units import Unit

# Each part waits for the one before it, so the locks are taken in the usual order: the partition, then its step.
_OWNED = sa.select(units.c.id).where(queueing.UNCHANGED).with_for_update(key_share=True).cte("owned")
_STEP = cast(sa.Alias, units.alias("step"))
_COUNTED = (
    sa.update(_STEP)
    .where(_STEP.c.id == sa.bindparam("parent"), _STEP.c.remaining > 1, sa.exists(_OWNED.select()))
    .values(remaining=_STEP.c.remaining - 1)
    .returning(_STEP.c.id)
    .cte("counted")
)
_END_PARTITION = (
    units.update()
    .where(units.c.id == sa.bindparam("unit"), sa.exists(_COUNTED.select()))
    .values(
        phase=None,
        ended_at=now(),
        status=sa.bindparam("end_status"),
        exit_code=sa.bindparam("end_code"),
        checkpoint=sa.bindparam("end_checkpoint"),
    )
)


def end_partition(repository: Repository, unit: Unit, outcome: Outcome, checkpoint: str) -> bool:
    """End a completed partition that is not its step's last. That moves no job on, so it needs no execution's lock."""
    values = {"end_status": outcome.status.value, "end_code": outcome.exit_code, "end_checkpoint": checkpoint}
    with repository.read() as connection:
        return (
            connection.execute(_END_PARTITION, queueing.fence(unit) | values | {"parent": unit.parent_id}).rowcount == 1
        )
