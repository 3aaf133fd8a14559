"""What a page needs to show an execution. However large the plan is, only a bounded number of rows is fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine.units import partitions_of, steps_of
from batch_celery.model.results import Counts, Failure, SkippedItem
from batch_celery.model.status import Status
from batch_celery.model.step_executions import Attempt
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.columns import now, seconds_between
from batch_celery.repository.schema import COUNT_COLUMNS, SKIP_COLUMNS, attempts, executions, skips, units

_COUNTS = [units.c[column] for column in COUNT_COLUMNS.values()]
_ATTEMPTS = 1_000

_DURATION = seconds_between(units.c.started_at, sa.func.coalesce(units.c.ended_at, now()))
_URGENCY = sa.case((units.c.status == Status.FAILED.value, 0), (units.c.started_at.is_(None), 2), else_=1)


@dataclass(frozen=True)
class TimelineEntry:
    """A step execution or a partition."""

    id: int
    step_name: str
    partition_name: str | None
    kind: str
    status: str
    exit_code: str
    error: Failure | None
    progress: float | None
    attempt: int
    node_name: str | None
    task_id: str | None
    child_id: int | None
    started_at: datetime | None
    claimed_at: datetime | None
    ended_at: datetime | None
    counts: Counts
    attempts: Sequence[Attempt]


class Latest(NamedTuple):
    """How a step or a decider last stood."""

    execution_id: int
    status: str
    exit_code: str


def siblings(connection: sa.Connection, record: ExecutionRecord) -> dict[int, int]:
    """The ids of the instance's executions before and after this one, by their number."""
    near = executions.c.number.in_([record.number - 1, record.number + 1])
    query = sa.select(executions.c.number, executions.c.id).where(executions.c.instance_id == record.instance_id, near)
    return {row.number: row.id for row in connection.execute(query)}


def latest_steps(connection: sa.Connection, record: ExecutionRecord) -> dict[str, Latest]:
    """How each step last stood, including steps that have run only in an earlier execution."""
    newest = sa.select(sa.func.max(units.c.id)).where(steps_of(record.instance_id), units.c.execution_id <= record.id)
    ids = connection.scalars(newest.group_by(units.c.step_name)).all()
    query = sa.select(units.c.step_name, *(units.c[name] for name in Latest._fields)).where(units.c.id.in_(ids))
    return {row[0]: Latest(*row[1:]) for row in connection.execute(query)}


def totals(connection: sa.Connection, record: ExecutionRecord) -> tuple[Counts, Counts]:
    """The counts of this execution, and those of the earlier ones that it continues."""
    query = sa.select(units.c.execution_id, *map(sa.func.sum, _COUNTS)).group_by(units.c.execution_id)
    query = query.where(units.c.instance_id == record.instance_id, units.c.execution_id <= record.id)
    found = {row[0]: Counts(*map(int, row[1:])) for row in connection.execute(query)}
    return found.pop(record.id, Counts()), sum(found.values(), Counts())


def steps(connection: sa.Connection, record: ExecutionRecord, ids: Sequence[int]) -> list[TimelineEntry]:
    return _entries(
        connection, _ENTRIES.where(units.c.id.in_(ids), units.c.execution_id == record.id).order_by(units.c.id)
    )


def partitions(
    connection: sa.Connection, record: ExecutionRecord, step_id: int, limit: int, offset: int = 0
) -> list[TimelineEntry]:
    """The failed ones first, then the others from the slowest down, then those that have not started."""
    ranked = sa.select(units.c.id).where(partitions_of(record.instance_id, step_id))
    ids = connection.scalars(ranked.order_by(_URGENCY, _DURATION.desc(), units.c.id).limit(limit).offset(offset)).all()
    found = {entry.id: entry for entry in _entries(connection, _ENTRIES.where(units.c.id.in_(ids)))}
    return [found[each] for each in ids if each in found]


def partition_summary(connection: sa.Connection, record: ExecutionRecord, step_id: int) -> tuple[int, float | None]:
    """How many partitions this execution of the step has, and the median duration of those that completed."""
    mine, completed = partitions_of(record.instance_id, step_id), units.c.status == Status.COMPLETED.value
    counts = sa.select(sa.func.count(), sa.func.count(sa.case((completed, 1)))).where(mine)
    count, done = connection.execute(counts).one()
    middle = sa.select(_DURATION).where(mine, completed).order_by(_DURATION).limit(1).offset(max(0, done - 1) // 2)
    return count, connection.scalar(middle) if done else None


def skipped(
    connection: sa.Connection, record: ExecutionRecord, after: int, limit: int
) -> list[tuple[int, SkippedItem]]:
    """A page of what this execution and the earlier ones skipped, with the ids to page by."""
    columns = [skips.c[column] for column in SKIP_COLUMNS.values()]
    query = sa.select(skips.c.id, *columns)
    query = query.where(skips.c.instance_id == record.instance_id, skips.c.execution_id <= record.id)
    rows = connection.execute(query.where(skips.c.id > after).order_by(skips.c.id).limit(limit))
    return [(row.id, SkippedItem(*row[1:])) for row in rows]


_OWN = [units.c[each.name] for each in fields(TimelineEntry)[:-2]]
_ENTRIES = sa.select(*_OWN, *_COUNTS)


def _entries(connection: sa.Connection, query: sa.Select[Any]) -> list[TimelineEntry]:
    rows = connection.execute(query).all()
    earlier: dict[int, list[Attempt]] = {row.id: [] for row in rows}
    history = sa.select(attempts.c.unit_id, *(attempts.c[each.name] for each in fields(Attempt)))
    history = history.where(attempts.c.unit_id.in_(earlier)).order_by(attempts.c.ended_at.desc()).limit(_ATTEMPTS)
    for row in connection.execute(history):
        earlier[row.unit_id].insert(0, Attempt(*row[1:]))
    own = len(_OWN)
    return [TimelineEntry(*row[:own], counts=Counts(*row[own:]), attempts=earlier[row.id]) for row in rows]  # type: ignore[misc]
