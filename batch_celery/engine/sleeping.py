"""Units that become ready at a later time, and hold no slot until then.

They have a phase and an index of their own, so that no search for ready units passes over them.
"""

from typing import Any

import sqlalchemy as sa

from batch_celery.engine import partitions, queueing
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import OFFER_COLUMNS, SENT, UNSENT, Offer, Unit, phase_of
from batch_celery.model.settings import BROKER, DATABASE, LOCAL
from batch_celery.model.waits import Wait
from batch_celery.repository.columns import now, seconds_between
from batch_celery.repository.schema import Phase, units

_MOST_AT_ONCE = 500

_SLEEPERS = units.alias("sleeper")
# For MIN() with this condition, MariaDB reads every entry.
_FIRST = sa.select(_SLEEPERS.c.wake_at).where(_SLEEPERS.c.wake_at.is_not(None)).order_by(_SLEEPERS.c.wake_at)
WAKE_IN = seconds_between(now(), _FIRST.limit(sa.literal_column("1")).scalar_subquery())
"""In SQL: the seconds until the first unit is due, or NULL if none sleeps. It reads one entry of an index."""
IS_DUE = sa.bindparam("no_time", 0, type_=sa.Double) >= WAKE_IN

_SLEEP = (
    units.update()
    .where(queueing.UNCHANGED)
    .values(wake_at=now(sa.bindparam("sleep", type_=sa.Double)), offer_at=now(sa.bindparam("delay", type_=sa.Double)))
)
_TO_WAKE = sa.select(*OFFER_COLUMNS, units.c.handler)
_DUE = _TO_WAKE.where(units.c.wake_at <= now()).order_by(units.c.wake_at).limit(_MOST_AT_ONCE)
_WAKE = (
    units.update()
    .where(units.c.id == sa.bindparam("unit"), phase_of(units) == Phase.SLEEPING)
    .values(phase=Phase.READY, wake_at=None, offer_at=now(sa.bindparam("delay", type_=sa.Double)))
)


def put_to_sleep(tx: RepositoryTransaction, unit: Unit, wait: Wait, stage: str) -> None:
    """End a claim. The caller has locked the unit's execution, and has seen that it is not stopping."""
    where: dict[str, str | None] = {} if unit.handler == LOCAL else {"node_id": None}
    if unit.pacing in (SENT, UNSENT):
        # It leaves the plan's window now, and gets no more messages. Those of a large plan would flood the broker.
        where |= {"pacing": None, "handler": DATABASE}
        if (unsent := partitions.take_unsent(tx.connection, unit)) is not None:
            tx.offers.append(unsent)
    [values] = tx.repository.main.dialect.encodable(tx.connection, [queueing.asleep(wait.seconds, wait.reason)])
    queueing.update_fenced(tx, unit, _SLEEP, stage=stage, **where, **values)
    tx.wakes_nodes |= unit.handler != LOCAL  # So that they learn the time.


def wake_in(repository: Repository) -> float | None:
    with repository.read() as connection:
        seconds = connection.scalar(sa.select(WAKE_IN))
    return None if seconds is None else float(seconds)


def wake_due(repository: Repository) -> int:
    """Make ready some of the units that are due, and return how many. Raises Busy instead of waiting for a lock."""
    return repository.transact(lambda tx: _wake(tx, _DUE.with_for_update(skip_locked=True)), wait=False)


def wake_now(tx: RepositoryTransaction, *conditions: sa.ColumnElement[bool]) -> int:
    """Make some sleeping units ready before their time, and return how many."""
    return _wake(tx, _TO_WAKE.where(units.c.phase == Phase.SLEEPING, *conditions))


def _wake(tx: RepositoryTransaction, chosen: sa.Select[Any]) -> int:
    """Brokers do not delay messages reliably, so a unit's message is sent only now."""
    rows, settings = [], tx.repository.settings
    for row in tx.connection.execute(chosen).all():
        delay = 0.0
        if row.handler == BROKER and settings.has_broker and tx.can_publish:
            tx.offers.append(Offer._make(row[:-1]))
            delay = settings.rescue_after
        rows.append({"unit": row.id, "delay": delay})
    # One by one: given a list, MySQL may scan the table and wait for other rows' locks.
    if rows:
        tx.connection.execute(_WAKE, rows)
        tx.wakes_nodes = True
    return len(rows)
