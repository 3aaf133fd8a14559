"""Executions, as users and operators read them."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.engine import definitions, stopping
from batch_celery.engine.executions import no_such_execution
from batch_celery.engine.repository import Repository
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.repository.columns import AnyRow
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import executions, instances

_MAX_ID = 2**63 - 1


@dataclass(frozen=True)
class ExecutionRecord:
    id: int
    instance_id: int
    number: int
    job_name: str
    definition_id: str
    root_id: int | None
    runner: str | None
    status: Status
    exit_code: str
    error: Failure | None
    params: dict[str, Any]
    params_checked: bool
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    params_key: str
    identifying: dict[str, Any]


_RECORDS = sa.select(
    *(executions.c[each.name] for each in fields(ExecutionRecord)[:-2]),
    instances.c.params_key,
    instances.c.params.label("identifying"),
).join(instances, instances.c.id == executions.c.instance_id)
_RECORD = _RECORDS.where(executions.c.id == sa.bindparam("execution"))
_IS_RUNNING = sa.select(executions.c.id).where(
    executions.c.id == sa.bindparam("execution"), executions.c.ended_at.is_(None)
)


def get(repository: Repository, execution_id: int) -> ExecutionRecord:
    if not 0 < execution_id <= _MAX_ID:
        raise no_such_execution(execution_id)
    with repository.read_execution(execution_id) as connection:
        if found := _records(repository, connection, connection.execute(_RECORD, {"execution": execution_id}).all()):
            return found[0]
    raise no_such_execution(execution_id)


def has_ended(repository: Repository, execution_id: int) -> bool:
    """Cheap enough to poll. Also true of an execution that does not exist."""
    with repository.read() as connection:
        return connection.scalar(_IS_RUNNING, {"execution": execution_id}) is None


def get_many(repository: Repository, execution_ids: Collection[int]) -> dict[int, ExecutionRecord]:
    """Leaves out those that do not exist."""
    with repository.read_execution() as connection:
        rows = connection.execute(_RECORDS.where(executions.c.id.in_(execution_ids))).all()
        return {record.id: record for record in _records(repository, connection, rows)}


def job_state(repository: Repository, execution_id: int) -> dict[str, Any]:
    query = sa.select(executions.c.job_state).where(executions.c.id == execution_id)
    with repository.read_execution(execution_id) as connection:
        if (text := connection.scalar(query)) is None:
            raise no_such_execution(execution_id)
    return dict(codec.loads(text))


def verdict(repository: Repository, execution_id: int) -> Outcome | None:
    """How a job has ended, while its `after_job` listeners have yet to hear of it."""
    with repository.read() as connection:
        return connection.scalars(sa.select(executions.c.verdict).where(executions.c.id == execution_id)).first()


def graph(repository: Repository, record: ExecutionRecord) -> Graph:
    with repository.read() as connection:
        return definitions.load(repository, connection, record.definition_id)


def _records(repository: Repository, connection: sa.Connection, rows: Collection[AnyRow]) -> list[ExecutionRecord]:
    live = any(load_status(row.status).is_running for row in rows)
    asked = stopping.requests(repository, connection) if live else []

    def record(row: AnyRow) -> ExecutionRecord:
        status = Status.STOPPING if row.id in asked and load_status(row.status).is_running else load_status(row.status)
        values = row._asdict()
        values.update(status=status, params=codec.loads(row.params), identifying=codec.loads(row.identifying))
        return ExecutionRecord(**values)

    return [record(row) for row in rows]
