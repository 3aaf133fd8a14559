"""Common changes as one statement, for a dialect that `can_select_and_update_at_once`.

Each does nothing unless the case is the simple one. The caller then uses the general way.
"""

import sqlalchemy as sa

from batch_celery.engine import partitions, queueing
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Unit, phase_of
from batch_celery.model.results import Outcome
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, units

# The ready partition to lock is up to this many places ahead, so that nobody is about to claim it.
_AHEAD = 32
_LATER = partitions.successors(units.alias("later"), Phase.READY).limit(_AHEAD).subquery()
_OTHER = units.alias("other")
# Lock a later partition that is still ready. It cannot end before this one has, so this one is not the step's last.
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
    """End a completed partition if a later one is ready, and say whether it did.

    That does not advance the job, so it needs no lock on the execution.
    """
    values = {"end_status": outcome.status.value, "end_code": outcome.exit_code, "end_checkpoint": checkpoint}
    with repository.read() as connection:
        return connection.execute(_END_PARTITION, queueing.fence(unit) | partitions.place(unit) | values).rowcount == 1
