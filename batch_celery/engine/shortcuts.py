"""Common changes as one statement, for a dialect that `can_select_and_update_at_once`.

Each does nothing unless the case is the simple one. The caller then uses the general way.
"""

import sqlalchemy as sa

from batch_celery.db import queued
from batch_celery.engine import claims, partitions, queueing, stopping
from batch_celery.engine.repository import Repository, Reserver
from batch_celery.engine.units import LIMITED, OFFER_COLUMNS, SENT, UNIT_COLUMNS, UNSENT, Offer, Unit, phase_of
from batch_celery.model.results import Outcome
from batch_celery.model.settings import BROKER
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, units

# The ready partition to lock is up to this many places ahead, so that nobody is about to claim it.
_AHEAD = 32
_BY_BROKER = {"by_handler": BROKER}
_LATER = partitions.successors(units.alias("later"), Phase.READY).limit(_AHEAD).subquery()
_OTHER = units.alias("other")
_IS_OWNED = sa.exists(sa.select(units.c.id).where(queueing.UNCHANGED).with_for_update(key_share=True).cte().select())
# Lock a later partition that is still ready. It cannot end before this one has, so this one is not the step's last.
_STILL_READY = (
    sa.select(_OTHER.c.id)
    .where(_OTHER.c.id == sa.select(sa.func.max(_LATER.c.id)).scalar_subquery(), phase_of(_OTHER) == Phase.READY)
    .where(_IS_OWNED)
    .with_for_update(read=True, skip_locked=True)
    .cte("still_ready")
)
_END = (
    units.update()
    .where(units.c.id == sa.bindparam("unit"))
    .values(
        phase=None,
        ended_at=now(),
        status=sa.bindparam("end_status"),
        exit_code=sa.bindparam("end_code"),
        checkpoint=sa.bindparam("end_checkpoint"),
    )
)
_END_PARTITION = _END.where(sa.exists(_STILL_READY.select()))

# In a plan with a window, the later partition to lock is the one whose message is next.
_NEXT_UNSENT = (
    partitions.successors(_OTHER, Phase.READY)
    .where(_OTHER.c.pacing == UNSENT, _IS_OWNED)
    .limit(1)
    .with_for_update(key_share=True, skip_locked=True)
    .cte("next_unsent")
)
_END_AND_SEND = (
    units.update()
    .where(units.c.id == _NEXT_UNSENT.select().scalar_subquery())
    .values(pacing=SENT)
    .returning(*OFFER_COLUMNS)
    .add_cte(_END.where(sa.exists(_NEXT_UNSENT.select())).cte("ended"))
)

# If this process goes on to a later partition, that is the one to lock.
_CLAIMED = claims.claim_first(claims.NEXT_PARTITION.where(_IS_OWNED)).returning(*UNIT_COLUMNS).cte("claimed")
_END_AND_CLAIM = sa.select(_CLAIMED, stopping.is_asked(_CLAIMED.name)).add_cte(
    _END.where(sa.exists(sa.select(_CLAIMED.c.id))).cte("ended")
)


def end_partition(
    repository: Repository, unit: Unit, outcome: Outcome, checkpoint: str, reserver: Reserver | None
) -> bool:
    """End a completed partition if a later one is ready, and say whether it did. `reserver` may get that one.

    That does not advance the job, so it needs no lock on the execution.
    """
    if unit.pacing == LIMITED:
        return False
    values = {"end_status": outcome.status.value, "end_code": outcome.exit_code, "end_checkpoint": checkpoint}
    values |= queueing.fence(unit) | partitions.place(unit)
    with repository.read() as connection:
        # In a broker's plan without a window, every partition has its message.
        if (unit.handler != BROKER or unit.pacing is not None) and reserver is not None and reserver.may_go_on():
            row = queued.send(connection, _END_AND_CLAIM, values | claims.owner_values(reserver.next_owner())).first()
            reserver.reserve(claims.claimed_from(row))
            if row is not None:
                return True
        if unit.pacing is None or not (row := queued.send(connection, _END_AND_SEND, values | _BY_BROKER).first()):
            return queued.send(connection, _END_PARTITION, values).count() == 1
    repository.publish([Offer(*row)])
    return True
