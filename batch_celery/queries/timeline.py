"""What a page needs to show an execution. However large the plan is, only a bounded number of rows is fetched."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine.units import partitions_of, steps_of
from batch_celery.model.results import Counts, Failure
from batch_celery.model.status import Status
from batch_celery.model.step_executions import Attempt
from batch_celery.model.text import is_found_only_in_secrets, redact, storable
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.columns import now, seconds_between
from batch_celery.repository.schema import COUNT_COLUMNS, attempts, executions, units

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
    phase: str | None
    node_id: str | None
    node_name: str | None
    task_id: str | None
    child_id: int | None
    started_at: datetime | None
    claimed_at: datetime | None
    ended_at: datetime | None
    counts: Counts
    attempts: Sequence[Attempt]


class PartitionFilter(NamedTuple):
    status: str = ""
    search: str = ""
    """A part of the name as it is shown, in any case."""

    def conditions(self, connection: sa.Connection, among: sa.ColumnElement[bool]) -> list[sa.ColumnElement[bool]]:
        status, search = (storable(text, len(text)) for text in self)
        found = [among, units.c.status == status] if status else [among]
        if search:
            found.append(units.c.partition_name.icontains(search, autoescape=True))
            may_hide = sa.or_(*map(units.c.partition_name.contains, ":=>"))
            names = connection.execute(sa.select(units.c.id, units.c.partition_name).where(*found, may_hide))
            if hidden := [each for each, name in names if is_found_only_in_secrets(search, [name], [redact(name)])]:
                # There may be more of them than a statement can have parameters.
                found.append(units.c.id.not_in(sa.bindparam("hidden", hidden, expanding=True, literal_execute=True)))
        return found


_EVERY = PartitionFilter()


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


def totals(connection: sa.Connection, record: ExecutionRecord) -> tuple[dict[int, Counts], Counts]:
    """The counts of each of this execution's steps, by id, and the sum of the earlier executions that it continues.

    They come from one statement, so they add up even while chunks are committed.
    """
    keys = (units.c.execution_id, sa.func.coalesce(units.c.parent_id, units.c.id))
    query = sa.select(*keys, *map(sa.func.sum, _COUNTS)).group_by(*keys)
    query = query.where(units.c.instance_id == record.instance_id, units.c.execution_id <= record.id)
    rows = [(row[0], row[1], Counts(*map(int, row[2:]))) for row in connection.execute(query)]
    own = {step_id: counts for execution_id, step_id, counts in rows if execution_id == record.id}
    return own, sum((counts for execution_id, _, counts in rows if execution_id != record.id), Counts())


def steps(connection: sa.Connection, record: ExecutionRecord, ids: Sequence[int]) -> list[TimelineEntry]:
    return _entries(
        connection, _ENTRIES.where(units.c.id.in_(ids), units.c.execution_id == record.id).order_by(units.c.id)
    )


def partitions(
    connection: sa.Connection,
    record: ExecutionRecord,
    step_id: int,
    limit: int,
    offset: int = 0,
    chosen: PartitionFilter = _EVERY,
) -> list[TimelineEntry]:
    """The failed ones first, then the others from the slowest down, then those that have not started."""
    ranked = sa.select(units.c.id).where(*chosen.conditions(connection, partitions_of(record.instance_id, step_id)))
    ids = connection.scalars(ranked.order_by(_URGENCY, _DURATION.desc(), units.c.id).limit(limit).offset(offset)).all()
    found = {entry.id: entry for entry in _entries(connection, _ENTRIES.where(units.c.id.in_(ids)))}
    return [found[each] for each in ids if each in found]


def partition_statuses(
    connection: sa.Connection, record: ExecutionRecord, step_id: int, search: str = ""
) -> Counter[str]:
    """How many partitions this execution of the step has in each status."""
    mine = PartitionFilter(search=search).conditions(connection, partitions_of(record.instance_id, step_id))
    query = sa.select(units.c.status, sa.func.count()).where(*mine).group_by(units.c.status)
    return Counter({row[0]: row[1] for row in connection.execute(query)})


def median_seconds(connection: sa.Connection, record: ExecutionRecord, step_id: int) -> float | None:
    """Of the partitions that have completed."""
    done = (partitions_of(record.instance_id, step_id), units.c.status == Status.COMPLETED.value)
    count = connection.execute(sa.select(sa.func.count()).where(*done)).scalar_one()
    middle = sa.select(_DURATION).where(*done).order_by(_DURATION).limit(1).offset(max(0, count - 1) // 2)
    return connection.scalar(middle) if count else None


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
