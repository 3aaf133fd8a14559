"""The work that waits in the whole repository, and what no live process has or could take."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.repository import Repository
from batch_celery.engine.units import ERRAND, IS_AUXILIARY
from batch_celery.model.nodes import Node
from batch_celery.queries import open_units, statistics
from batch_celery.queries.open_units import UnitGroup
from batch_celery.queries.unattended import why_unattended
from batch_celery.repository.columns import AnyRow, now
from batch_celery.repository.schema import Phase, units

_KINDS = [
    units.c[name] for name in ("job_name", "step_name", "kind", "queue", "phase", "handler", "node_id", "node_name")
]
_ANY = ("instance_id", "execution_id", "pid", "parent_id", "partition_name", "offer_at", "stalls")
_BACKLOG = (
    sa.select(
        *_KINDS,
        *(sa.func.min(units.c[name]).label(name) for name in _ANY),
        now().label("now"),
        sa.func.count().label("units"),
        sa.func.count(units.c.execution_id.distinct()).label("executions"),
        sa.func.min(statistics.READY_SINCE).label("since"),
    )
    .where(open_units.NEEDS_A_NODE, units.c.kind != ERRAND)
    .where(~IS_AUXILIARY | (units.c.offer_at <= now()) | (units.c.phase == Phase.RUNNING))
    .group_by(*_KINDS)
)


class Work(NamedTuple):
    """The units of one step of a job that stand alike, in all of its executions."""

    job_name: str
    step_name: str
    queue: str | None
    is_claimed: bool
    """It does not wait for a claim. Its owner has gone silent."""
    units: int
    executions: int
    first_execution_id: int
    since: datetime
    problem: str | None
    """Why no live process has it or could take it."""


def waiting_work(repository: Repository, cluster: Sequence[Node]) -> list[Work]:
    """All that no live process is working on, apart from what sleeps or is held. The longest wait comes first."""
    with repository.read() as connection:
        rows = connection.execute(_BACKLOG).all()
    found = (_work(repository, row, cluster) for row in rows)
    return _merged(work for work in found if work.problem or not work.is_claimed)


def quiet_executions(repository: Repository, quiet_for: timedelta, limit: int) -> list[int]:
    """Those with a unit that has lost an owner since its last commit, or that has run for a while without a commit."""
    is_quiet = (units.c.phase == Phase.RUNNING) & (units.c.offer_at < now(-quiet_for.total_seconds()))
    query = sa.select(units.c.root_id).where(
        units.c.phase.in_([Phase.READY, Phase.RUNNING]), units.c.kind != ERRAND, is_quiet | (units.c.stalls > 0)
    )
    order = (sa.func.max(units.c.stalls).desc(), sa.func.min(units.c.offer_at))
    with repository.read() as connection:
        return list(connection.scalars(query.group_by(units.c.root_id).order_by(*order).limit(limit)))


def _work(repository: Repository, row: AnyRow, cluster: Sequence[Node]) -> Work:
    group = UnitGroup(**{name: getattr(row, name) for name in UnitGroup._fields})
    is_claimed = group.phase == Phase.RUNNING
    return Work(
        *(group.job_name, group.step_name, group.queue, is_claimed, row.units, row.executions, group.execution_id),
        since=group.offer_at if is_claimed else row.since,
        problem=why_unattended(repository, group, cluster),
    )


def _merged(found: Iterable[Work]) -> list[Work]:
    """Units that differ only in how they will reach a worker are one line to an operator."""
    merged: dict[object, Work] = {}
    for work in sorted(found, key=lambda work: work.since):
        key = (work.job_name, work.step_name, work.queue, work.is_claimed, work.problem)
        if (first := merged.get(key)) is not None:
            work = first._replace(units=first.units + work.units, executions=max(first.executions, work.executions))
        merged[key] = work
    return list(merged.values())
