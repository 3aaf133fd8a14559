"""Common changes as one statement, on PostgreSQL. Each does nothing unless the case is the simple one."""

import sqlalchemy as sa

from batch_celery.engine import partitions, queueing
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Unit, phase_of
from batch_celery.model.results import Outcome
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, units

# Far enough ahead that nobody is about to claim it.
_AHEAD = 32
_LATER = partitions.successors(units.alias("later"), Phase.READY).limit(_AHEAD).subquery()
_OTHER = units.alias("other")
# The lock keeps that partition from ending before this one has, so whichever ends last finds no other open.
_STILL_READY = (
    sa.select(_OTHER.c.id)
    .where(_OTHER.c.id == sa.select(sa.func.max(_LATER.c.id)).scalar_subquery(), phase_of(_OTHER) == Phase.READY)
    .where(sa.exists(sa.select(units.c.id).where(queueing.UNCHANGED).with_for_update(key_share=True).cte().select()))
    .with_for_update(read=True, skip_locked=True)
    .cte("still_ready")
)
_END_PARTITION = (
    units.update()
    .where(units.c.id == sa.bindparam("unit"), sa.exists(_STILL_READY.select()))
    .values(
        phase=None,
        ended_at=now(),
        status=sa.bindparam("end_status"),
        exit_code=sa.bindparam("end_code"),
        checkpoint=sa.bindparam("end_checkpoint"),
    )
)


def end_partition(repository: Repository, unit: Unit, outcome: Outcome, checkpoint: str) -> bool:
    """End a completed partition while a later one is ready. That moves no job on, so it needs no execution's lock."""
    values = {"end_status": outcome.status.value, "end_code": outcome.exit_code, "end_checkpoint": checkpoint}
    with repository.read() as connection:
        return connection.execute(_END_PARTITION, queueing.fence(unit) | partitions.place(unit) | values).rowcount == 1
