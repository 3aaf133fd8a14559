"""Step executions, as users and operators read them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import lineage, partitions_of, steps_of
from batch_celery.model import codec
from batch_celery.model.caching import cached_property
from batch_celery.model.nodes import NodeStatus
from batch_celery.model.results import Counts, SkippedItem
from batch_celery.model.status import Status
from batch_celery.model.step_executions import Attempt, StepExecution
from batch_celery.model.step_keys import LISTENER
from batch_celery.queries import time_left
from batch_celery.repository.columns import AnyRow
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import COUNT_COLUMNS, SKIP_COLUMNS, attempts, skips, units

_COUNTS = [units.c[column] for column in COUNT_COLUMNS.values()]
_SUMS = [sa.func.coalesce(sa.func.sum(column), 0) for column in _COUNTS]
_IS_STEP = units.c.kind.not_in(("decider", LISTENER))
_PAGE = 1_000


@dataclass(frozen=True)
class StoredStepExecution(StepExecution):
    """A step execution that reads anything beyond the unit's own row on first use."""

    _row: AnyRow = field(repr=False, compare=False)
    _repository: Repository = field(repr=False, compare=False)

    @cached_property
    def counts(self) -> Counts:
        if self.kind == "partitioned":
            return self._sum(partitions_of(self._row.instance_id, self.id))
        return Counts(*(getattr(self._row, column) for column in COUNT_COLUMNS.values()))

    @cached_property
    def totals(self) -> Counts:
        """Its own share is not read again. While it runs, a second reading would disagree with `counts`."""
        own = self.id if self.partition is None else self._row.parent_id
        if not (earlier := [each for each in self._lineage if each < own]):
            return self.counts + Counts()
        if self.kind == "partitioned":
            return self.counts + self._sum(partitions_of(self._row.instance_id, *earlier))
        if self.partition is not None:
            same = units.c.partition_name == self.partition
            return self.counts + self._sum(partitions_of(self._row.instance_id, *earlier), same)
        return self.counts + self._sum(units.c.id.in_(earlier))

    @cached_property
    def state(self) -> Mapping[str, Any]:
        return self._decode(units.c.checkpoint).get("state", {})  # type: ignore[no-any-return]

    @cached_property
    def values(self) -> Mapping[str, Any]:
        return self._decode(units.c.partition_values)

    @cached_property
    def partitions(self) -> list[StepExecution]:
        if self.kind != "partitioned":
            return []
        found = _find(self._repository, partitions_of(self._row.instance_id, *self._lineage))
        return list({partition.partition: partition for partition in found}.values())

    @property
    def partition_statuses(self) -> dict[Status, int]:
        return {status: count for status, (count, _) in self._plan.items()}

    @property
    def progress(self) -> float | None:
        if self.status is Status.COMPLETED:
            return 1.0
        if not self._plan:
            return self._row.progress  # type: ignore[no-any-return]
        done = sum(count if status is Status.COMPLETED else share for status, (count, share) in self._plan.items())
        return done / sum(self.partition_statuses.values())

    @cached_property
    def time_left(self) -> timedelta | None:
        if self._row.phase is None or (self.kind != "partitioned" and self._row.timed_progress <= 0):
            return None
        silent = [node.id for node in nodes.current(self._repository) if node.status is NodeStatus.UNREACHABLE]
        with self._repository.read() as connection:
            if self.kind == "partitioned":
                return time_left.of_partitions(connection, self._row.instance_id, self.id, silent)
            return time_left.of_unit(connection, self.id, silent)

    @cached_property
    def attempts(self) -> list[Attempt]:
        query = sa.select(*(attempts.c[each.name] for each in fields(Attempt))).where(attempts.c.unit_id == self.id)
        with self._repository.read() as connection:
            return [Attempt(*row) for row in connection.execute(query.order_by(attempts.c.attempt))]

    @cached_property
    def _lineage(self) -> list[int]:
        with self._repository.read() as connection:
            return lineage(connection, self._row.instance_id, self.name, self._row.visit, self.id)

    @cached_property
    def _plan(self) -> dict[Status, tuple[int, float]]:
        if self.kind != "partitioned":
            return {}
        plan = partitions_of(self._row.instance_id, *self._lineage)
        if len(self._lineage) > 1:
            latest = sa.select(sa.func.max(units.c.id)).where(plan).group_by(units.c.partition_name)
            plan = units.c.id.in_(latest.correlate(None))
        query = sa.select(units.c.status, sa.func.count(), sa.func.sum(units.c.progress)).where(plan)
        with self._repository.read() as connection:
            rows = connection.execute(query.group_by(units.c.status)).all()
        return {load_status(status): (count, share or 0.0) for status, count, share in rows}

    def _sum(self, *conditions: sa.ColumnElement[bool]) -> Counts:
        with self._repository.read() as connection:
            return Counts(*map(int, connection.execute(sa.select(*_SUMS).where(*conditions)).one()))

    def _decode(self, column: sa.Column[Any]) -> dict[str, Any]:
        text = getattr(self._row, column.name)
        return {} if text is None else dict(codec.loads(text))


def steps_of_execution(repository: Repository, instance_id: int, execution_id: int) -> list[StepExecution]:
    return _find(repository, steps_of(instance_id), units.c.execution_id == execution_id, _IS_STEP)


def listener_calls(repository: Repository, instance_id: int, execution_id: int) -> list[StepExecution]:
    return _find(repository, steps_of(instance_id), units.c.execution_id == execution_id, units.c.kind == LISTENER)


class LatestSteps(Mapping[str, StepExecution]):
    """Each step of an instance by name, as its latest execution apart from the unit `other_than`."""

    def __init__(self, repository: Repository, instance_id: int, other_than: int | None = None) -> None:
        self._repository = repository
        self._conditions = [steps_of(instance_id), _IS_STEP]
        self._conditions += [] if other_than is None else [units.c.id != other_than]

    def __getitem__(self, name: str) -> StepExecution:
        latest = sa.select(sa.func.max(units.c.id)).where(*self._conditions, units.c.step_name == name).correlate(None)
        if found := _find(self._repository, units.c.id == latest.scalar_subquery()):
            return found[0]
        raise KeyError(f"Step {name!r} has not run in this instance; {list(self)} have.")

    def __iter__(self) -> Iterator[str]:
        query = sa.select(units.c.step_name).where(*self._conditions).order_by(units.c.id)
        with self._repository.read() as connection:
            return iter(dict.fromkeys(connection.scalars(query)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def skipped_items(repository: Repository, instance_id: int, up_to: int, step: str | None) -> Iterator[SkippedItem]:
    """What an instance skipped in its executions up to and including `up_to`, in the order of the commits."""
    columns = [skips.c[column] for column in SKIP_COLUMNS.values()]
    query = sa.select(skips.c.id, *columns).where(skips.c.instance_id == instance_id, skips.c.execution_id <= up_to)
    query = query if step is None else query.where(skips.c.step_name == step)
    after = 0
    while True:
        with repository.read() as connection:
            rows = connection.execute(query.where(skips.c.id > after).order_by(skips.c.id).limit(_PAGE)).all()
        yield from (SkippedItem(*row[1:]) for row in rows)
        if len(rows) < _PAGE:
            return
        after = rows[-1].id


def _find(repository: Repository, *conditions: sa.ColumnElement[bool]) -> list[StepExecution]:
    with repository.read() as connection:
        rows = connection.execute(sa.select(units).where(*conditions).order_by(units.c.id)).all()
    same = ("id", "execution_id", "kind", "exit_code", "error", "attempt", "node_name", "pid", "task_id", "child_id")
    return [
        StoredStepExecution(
            **{name: getattr(row, name) for name in (*same, "started_at", "claimed_at", "ended_at")},
            name=row.step_name,
            partition=row.partition_name,
            status=load_status(row.status),
            _row=row,
            _repository=repository,
        )
        for row in rows
    ]
