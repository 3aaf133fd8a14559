"""Estimates how long an open step has to go.

Only the time in which an owner gained something counts towards its pace. So the time before a restart or a takeover
does not. Waits do, apart from the longest: one that comes once says nothing about the rest, but many will go on.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from statistics import fmean

import sqlalchemy as sa

from batch_celery.engine.units import partitions_of
from batch_celery.model.status import Status
from batch_celery.repository.columns import AnyRow, now
from batch_celery.repository.schema import Phase, units

_RECENT_PARTITIONS = 50
_LONGEST_GAP = timedelta(seconds=2)
"""Between two partitions. A longer gap was an outage, or other work."""
_GRACE_SECONDS = 10
"""How long a commit may be overdue before the estimate is withdrawn."""
_A_CENTURY = 100 * 365 * 86_400.0

_BEGUN = sa.select(
    units.c.progress,
    units.c.timed_seconds,
    units.c.timed_progress,
    units.c.wake_at,
    units.c.offer_at,
    units.c.node_id,
    now().label("now"),
).where(sa.func.coalesce(units.c.phase, "").in_([Phase.RUNNING, Phase.SLEEPING]))


def of_unit(connection: sa.Connection, unit_id: int, silent: Sequence[str]) -> timedelta | None:
    """None unless it is running or asleep. Nobody knows when a worker takes a ready one, or one of a `silent` node."""
    row = connection.execute(_BEGUN.where(units.c.id == unit_id)).first()
    if row is None or _stands_still(row, silent) or (pace := _pace(row)) is None:
        return None
    return _duration(_wait_left(row) + _work_left(row, pace))


def of_partitions(connection: sa.Connection, instance_id: int, step_id: int, silent: Sequence[str]) -> timedelta | None:
    """It assumes that as many partitions as now will go on side by side."""
    plan = partitions_of(instance_id, step_id)
    begun = connection.execute(_BEGUN.where(plan)).all()
    if any(_stands_still(row, silent) for row in begun):
        return None
    still_open = connection.execute(sa.select(sa.func.count()).where(plan, units.c.phase.is_not(None))).scalar_one()
    ended = sa.select(units.c.started_at, units.c.ended_at, now().label("now"))
    ended = ended.where(plan, units.c.status == Status.COMPLETED.value).order_by(units.c.ended_at.desc())
    recent = connection.execute(ended.limit(max(_RECENT_PARTITIONS, 4 * len(begun)))).all()
    # Between two short partitions, none may be running.
    if not still_open or not (begun or (recent and recent[0].now - recent[0].ended_at < _LONGEST_GAP)):
        return None
    paces = [pace for row in begun if (pace := _pace(row)) is not None]
    waits = [_wait_left(row) for row in begun]
    if paces:
        usual = fmean(paces)
        work = [_work_left(row, _pace(row) or usual) for row in begun]
        in_all = (sum(work) + usual * max(0, still_open - len(begun))) / len(begun)
        return _duration(max(min(waits) + in_all, *map(sum, zip(waits, work, strict=True))))
    if not recent:
        return None
    # The partitions are short, or do not know their totals. So go by how often one ends.
    each = _busy_seconds([(row.started_at, row.ended_at) for row in recent]) / len(recent)
    return _duration(max([min(waits, default=0.0) + each * still_open, *waits]))


def _stands_still(row: AnyRow, silent: Sequence[str]) -> bool:
    """Its node is silent, or it has not committed for twice as long as all of its remaining work should take."""
    if row.wake_at is not None:
        return False
    if row.node_id in silent:
        return True
    pace = _pace(row)
    return pace is not None and (row.now - row.offer_at).total_seconds() > 2 * _work_left(row, pace) + _GRACE_SECONDS


def _pace(row: AnyRow) -> float | None:
    """The seconds that the whole of a unit would take. Unknown if it has read more than its total."""
    return row.timed_seconds / row.timed_progress if row.timed_progress > 0 and row.progress < 1 else None


def _work_left(row: AnyRow, pace: float) -> float:
    return pace * (1 - float(row.progress or 0))


def _wait_left(row: AnyRow) -> float:
    return 0.0 if row.wake_at is None else max(0.0, float((row.wake_at - row.now).total_seconds()))


def _busy_seconds(periods: Sequence[tuple[datetime, datetime]]) -> float:
    busy, reached = timedelta(), min(periods)[0]
    for start, end in sorted(periods):
        if end > reached:
            busy += end - (start if start - reached > _LONGEST_GAP else reached)
            reached = end
    return busy.total_seconds()


def _duration(seconds: float) -> timedelta | None:
    return timedelta(seconds=seconds) if seconds < _A_CENTURY else None
