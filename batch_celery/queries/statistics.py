"""Figures about the whole repository, for metrics and overviews."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.repository import Repository
from batch_celery.engine.units import CLOSE, ERRAND, IS_AUXILIARY
from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.repository.columns import clock, now
from batch_celery.repository.schema import Phase, attempts, executions, kept_runs, units

TAKEOVERS = "takeovers"
ITEMS = {
    "read": units.c.read_count,
    "written": units.c.written_count,
    "filtered": units.c.filtered_count,
    "skipped": units.c.read_skip_count + units.c.process_skip_count + units.c.write_skip_count,
}
_GIVEN_UP = sa.select(sa.func.max(attempts.c.ended_at)).where(attempts.c.unit_id == units.c.id).scalar_subquery()
# An auxiliary unit may have been queued with a delay. It is not waiting for a worker until that is over.
READY_SINCE = sa.case(
    (IS_AUXILIARY, units.c.offer_at),
    (units.c.wait_reason.is_not(None), units.c.offer_at),
    (units.c.attempt == 0, units.c.created_at),
    (units.c.stage == CLOSE, units.c.offer_at),
    else_=sa.func.coalesce(_GIVEN_UP, units.c.offer_at),
)

_OVERLAP = timedelta(minutes=1)
"""Each reading looks back this much further, because `ended_at` is set some time before it is committed."""
_PAGE = 500
_KEPT_SUCCESSES = sa.select(kept_runs.c.job_name, kept_runs.c.ended_at)


def job_names(repository: Repository) -> list[str]:
    """The names of the jobs that have any execution."""
    with repository.read() as connection:
        return list(connection.scalars(sa.select(executions.c.job_name).distinct()))


def newest_executions(repository: Repository, names: Collection[str], before: int | None, limit: int) -> list[int]:
    """The ids of the newest executions of the named jobs."""
    with repository.read() as connection:
        query = sa.select(executions.c.id).where(executions.c.job_name.in_(names))
        query = query if before is None else query.where(executions.c.id < before)
        return list(connection.scalars(query.order_by(executions.c.id.desc()).limit(limit)))


def count_running(repository: Repository) -> int:
    query = sa.select(sa.func.count()).where(executions.c.status.in_([status.value for status in RUNNING_STATUSES]))
    with repository.read() as connection:
        return connection.execute(query).scalar_one()


class JobFigures(NamedTuple):
    statuses: Counter[str]
    last_success: datetime | None
    """It outlasts a purge."""
    running_for: float
    """The seconds since the launch of the oldest execution that has not ended, or 0."""


def job_figures(repository: Repository, label: Callable[[str], str]) -> dict[str, JobFigures]:
    """Jobs that `label` gives one name are taken together. This reads every execution once, since no index would do."""
    keys = (executions.c.job_name, executions.c.status)
    spans = (sa.func.min(executions.c.created_at), sa.func.max(executions.c.ended_at))
    with repository.read() as connection:
        rows = connection.execute(sa.select(*keys, sa.func.count(), *spans).group_by(*keys)).all()
        successes = [(row[0], row[-1]) for row in rows if row.status == Status.COMPLETED]
        successes += [(row.job_name, row.ended_at) for row in connection.execute(_KEPT_SUCCESSES)]
        moment = clock(connection)
    statuses: defaultdict[str, Counter[str]] = defaultdict(Counter)
    ages: defaultdict[str, float] = defaultdict(float)
    for job, status, count, first_launch, _ in rows:
        statuses[label(job)][status] += count
        if status in RUNNING_STATUSES:
            ages[label(job)] = max(ages[label(job)], (moment - first_launch).total_seconds())
    latest = {label(job): ended_at for job, ended_at in sorted(successes, key=lambda success: success[1])}
    return {name: JobFigures(statuses[name], latest.get(name), ages[name]) for name in {*statuses, *latest}}


def waiting(repository: Repository) -> tuple[int, float]:
    """How many units are ready for a worker, and for how many seconds the oldest has been."""
    query = sa.select(sa.func.count(), sa.func.min(READY_SINCE), now())
    # Only a node wakes a sleeping unit. With no node, one that is due would never be counted.
    query = query.where((units.c.phase == Phase.READY) | (units.c.wake_at <= now()))
    # An errand may be a signal that no worker has a receiver for.
    query = query.where(sa.or_(~IS_AUXILIARY, units.c.offer_at <= now()), units.c.kind != ERRAND)
    with repository.read() as connection:
        count, oldest, moment = connection.execute(query).one()
    return count, 0.0 if oldest is None else max(0.0, (moment - oldest).total_seconds())


class RunningTotals:
    """Adds up items and takeovers, by job, from its first reading on.

    It sums only the units of executions that may have changed since the last reading. So old units cost nothing, and
    purging them never makes a total fall.
    """

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._read_at: datetime | None = None
        self._seen: dict[int, Counter[str]] = {}
        self._totals: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def read(self) -> dict[str, Counter[str]]:
        with self.repository.read() as connection:
            moment = clock(connection)
            recent = sa.or_(
                executions.c.ended_at.is_(None), executions.c.ended_at > (self._read_at or moment) - _OVERLAP
            )
            query = sa.select(executions.c.id, executions.c.instance_id, executions.c.job_name).where(recent)
            rows = connection.execute(query).all()
            found = _sums(connection, sorted({row.instance_id for row in rows}))
        if self._read_at is not None:
            for row in rows:
                self._totals[row.job_name] += found[row.id] - self._seen.get(row.id, Counter())
        self._read_at, self._seen = moment, {row.id: found[row.id] for row in rows}
        return {job: counts.copy() for job, counts in self._totals.items()}


def _sums(connection: sa.Connection, instance_ids: list[int]) -> defaultdict[int, Counter[str]]:
    """The items and takeovers of each execution. It takes instance ids, because units are indexed by instance."""
    items = sa.select(units.c.execution_id, *(sa.func.sum(column).label(name) for name, column in ITEMS.items()))
    lost = sa.select(units.c.execution_id, sa.func.count().label(TAKEOVERS))
    lost = lost.join(attempts, attempts.c.unit_id == units.c.id).where(attempts.c.outcome == "lost")
    found: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for first in range(0, len(instance_ids), _PAGE):
        page = units.c.instance_id.in_(instance_ids[first : first + _PAGE])
        for query in (items, lost):
            for row in connection.execute(query.where(page).group_by(units.c.execution_id)):
                found[row[0]].update(dict(zip(row._fields[1:], map(int, row[1:]), strict=True)))
    return found
