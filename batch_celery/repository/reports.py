"""Executions, as users and operators read them."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.settings import LOCAL
from batch_celery.model.status import Status
from batch_celery.repository import definitions, nodes, stopping
from batch_celery.repository.executions import no_such_execution
from batch_celery.repository.nodes import Node, NodeStatus
from batch_celery.repository.schema import READY, RUNNING, executions, instances, units
from batch_celery.repository.store import Repository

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
    with repository.read() as connection:
        if found := _records(repository, connection, connection.execute(_RECORD, {"execution": execution_id}).all()):
            return found[0]
    raise no_such_execution(execution_id)


def has_ended(repository: Repository, execution_id: int) -> bool:
    """Cheap enough to poll. Also true of an execution that does not exist."""
    with repository.read() as connection:
        return connection.scalar(_IS_RUNNING, {"execution": execution_id}) is None


def search(
    repository: Repository, job_name: str | None, statuses: Collection[str], before: int | None, limit: int
) -> list[ExecutionRecord]:
    """Newest first."""
    query = _RECORDS.order_by(executions.c.id.desc()).limit(limit)
    if job_name is not None:
        query = query.where(executions.c.job_name == job_name)
    if statuses:
        query = query.where(executions.c.status.in_([str(status) for status in statuses]))
    if before is not None:
        query = query.where(executions.c.id < before)
    with repository.read() as connection:
        return _records(repository, connection, connection.execute(query).all())


def job_state(repository: Repository, execution_id: int) -> dict[str, Any]:
    query = sa.select(executions.c.job_state).where(executions.c.id == execution_id)
    with repository.read() as connection:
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


def obstacles(repository: Repository, record: ExecutionRecord) -> list[str]:
    """Why a running execution cannot get on at present. Waiting for a busy worker's slot is no obstacle."""
    columns = (units.c.job_name, units.c.step_name, units.c.queue, units.c.phase, units.c.handler, units.c.node_id)
    in_tree = units.c.root_id == record.id if record.root_id is None else units.c.execution_id == record.id
    query = sa.select(*columns, units.c.node_name).where(units.c.phase.in_([READY, RUNNING]), in_tree).distinct()
    with repository.read() as connection:
        rows = connection.execute(query).all()
    cluster = {node.id: node for node in nodes.current(repository)}
    found = (
        _without_owner(repository, row, cluster.get(row.node_id))
        if row.phase == RUNNING or row.handler == LOCAL
        else _without_worker(row, list(cluster.values()))
        for row in rows
    )
    return sorted({obstacle for obstacle in found if obstacle})


def _without_owner(repository: Repository, row: Any, node: Node | None) -> str | None:
    if node is not None and node.status is not NodeStatus.UNREACHABLE:
        return None
    silence = "is gone" if node is None else f"has been silent for {node.silent_for:.0f} s"
    text = f"Step {row.step_name!r} belongs to {row.node_name or 'a job.run'}, which {silence}. "
    text += "Any live worker will recover it."
    if repository.main.is_sqlite and not repository.lifelines.is_cut(row.node_id):
        text += (
            " If that process is frozen while writing, it holds SQLite's only write lock, and nothing can take over "
            "until it is resumed or killed."
        )
    return text


def _without_worker(row: Any, cluster: list[Node]) -> str | None:
    if any(node.can_run(row.job_name, row.queue) for node in cluster):
        return None
    if any(
        replace(node, status=NodeStatus.ACTIVE).can_run(row.job_name, row.queue)
        for node in cluster
        if node.status is NodeStatus.DISCONNECTED
    ):
        return f"Step {row.step_name!r} is waiting, because the workers that could run it cannot reach their broker."
    live = [node for node in cluster if node.is_worker and node.status is NodeStatus.ACTIVE]
    option = "" if row.queue is None else f" -Q {row.queue}"
    if not live:
        why = "no worker is running on this database"
    elif not any(row.job_name in node.jobs for node in live):
        why = f"no live worker has the job {row.job_name!r}"
    else:
        why = "no live worker listens to " + ("the default queue" if row.queue is None else f"the queue {row.queue!r}")
    return f"Step {row.step_name!r} is waiting, because {why}. Start one: celery -A APP worker{option}"


def _records(repository: Repository, connection: sa.Connection, rows: Collection[Any]) -> list[ExecutionRecord]:
    live = any(Status(row.status).is_running for row in rows)
    asked = stopping.requests(repository, connection) if live else []

    def record(row: Any) -> ExecutionRecord:
        status = Status.STOPPING if row.id in asked and Status(row.status).is_running else Status(row.status)
        decoded = {"params": codec.loads(row.params), "identifying": codec.loads(row.identifying)}
        return ExecutionRecord(**row._asdict() | decoded | {"status": status})

    return [record(row) for row in rows]
