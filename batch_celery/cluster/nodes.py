"""The registry of live processes. All times are the database's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from batch_celery.engine.repository import Repository
from batch_celery.repository.columns import now
from batch_celery.repository.schema import READY, RUNNING, nodes, units


class NodeStatus(StrEnum):
    ACTIVE = "ACTIVE"
    DRAINING = "DRAINING"
    DISCONNECTED = "DISCONNECTED"
    """From its broker. Celery then starts no task, wherever that comes from."""
    STALLED = "STALLED"
    """Its heartbeat goes on, but its search for work is stuck or keeps failing."""
    UNREACHABLE = "UNREACHABLE"


@dataclass(frozen=True)
class Node:
    """One start of a worker, or one call of `job.run`."""

    id: str
    name: str
    pid: int
    is_worker: bool
    status: NodeStatus
    slots: int
    busy: int
    """The tasks that it is running."""
    load: int
    """Those tasks, and the partitions that are placed on it."""
    queues: Sequence[str]
    takes_default: bool
    """Whether it runs steps that name no queue."""
    jobs: Sequence[str]
    started_at: datetime
    heartbeat_at: datetime
    silent_for: float
    """Seconds since its last heartbeat."""
    session_closed: bool
    """PostgreSQL no longer has the connection that it keeps open for as long as it lives."""
    steps: Mapping[str, Sequence[str]] = field(repr=False, hash=False)
    """The keys of each job's steps. Empty for a worker on version 0.1.0, which takes any step of its jobs."""

    def can_run(self, job_name: str, queue: str | None, *step_keys: str) -> bool:
        return self.status is NodeStatus.ACTIVE and self.is_suited(job_name, queue, *step_keys)

    def is_suited(self, job_name: str, queue: str | None, *step_keys: str) -> bool:
        """Whether it has the code and listens to the queue, whatever its status."""
        listens = self.takes_default if queue is None else queue in self.queues
        has_steps = all(key in self.steps.get(job_name, step_keys) for key in step_keys)
        return self.is_worker and listens and job_name in self.jobs and has_steps


_SESSION_CLOSED: sa.ColumnElement[bool] = sa.literal_column(
    "session_pid IS NOT NULL AND NOT EXISTS (SELECT 1 FROM pg_stat_get_activity(session_pid))"
)


def register(repository: Repository, node_id: str, **facts: Any) -> None:
    with repository.read_live() as connection:
        connection.execute(nodes.insert().values(id=node_id, started_at=now(), heartbeat_at=now(), **facts))


_BEAT = nodes.update().where(nodes.c.id == sa.bindparam("node")).values(heartbeat_at=now())


def beat(repository: Repository, node_id: str, **facts: Any) -> bool:
    """Record a heartbeat. False if the node has been removed."""
    with repository.read_live() as connection:
        return connection.execute(_BEAT, {"node": node_id, **facts}).rowcount == 1


def mark_unreachable(repository: Repository, node: Node) -> None:
    with repository.read_live() as connection:
        connection.execute(nodes.update().where(_still_silent(node)).values(status=NodeStatus.UNREACHABLE.value))


def remove(repository: Repository, node: Node) -> bool:
    """Remove a node, unless it has beaten since it was read."""
    with repository.read_live() as connection:
        return connection.execute(nodes.delete().where(_still_silent(node))).rowcount == 1


def leave(repository: Repository, node_id: str) -> None:
    with repository.read_live() as connection:
        connection.execute(nodes.delete().where(nodes.c.id == node_id))


def survey(repository: Repository) -> list[Node]:
    """Every node as it is stored."""
    closed = _SESSION_CLOSED if repository.main.is_postgresql else sa.false()
    query = sa.select(nodes, now().label("now"), closed.label("closed")).order_by(nodes.c.name, nodes.c.started_at)
    with repository.read_live() as connection:
        rows = connection.execute(query).all()
    same = ("id", "name", "pid", "is_worker", "slots", "queues", "takes_default", "busy", "started_at", "heartbeat_at")
    return [
        Node(
            **{name: getattr(row, name) for name in same},
            status=NodeStatus(row.status),
            load=row.busy,
            jobs=list(row.jobs),
            steps=row.jobs if isinstance(row.jobs, dict) else {},
            silent_for=max(0.0, (row.now - row.heartbeat_at).total_seconds()),
            session_closed=bool(row.closed),
        )
        for row in rows
    ]


def current(repository: Repository) -> list[Node]:
    """Every node with its present load, and UNREACHABLE if it is, even where no sweep has said so yet."""
    held = sa.select(units.c.node_id, units.c.phase, sa.func.count())
    held = held.where(units.c.phase.in_([READY, RUNNING]), units.c.node_id.is_not(None))
    with repository.read() as connection:
        counts = {(row[0], row[1]): row[2] for row in connection.execute(held.group_by(units.c.node_id, units.c.phase))}
    settings = repository.settings

    def refresh(node: Node) -> Node:
        limit = settings.overdue_after if node.session_closed else settings.unreachable_after
        gone = node.silent_for > limit or repository.lock_files.is_released(node.id)
        busy = max(node.busy, counts.get((node.id, RUNNING), 0))
        load = busy + counts.get((node.id, READY), 0)
        return replace(node, busy=busy, load=load, status=NodeStatus.UNREACHABLE if gone else node.status)

    return [refresh(node) for node in survey(repository)]


def _still_silent(node: Node) -> sa.ColumnElement[bool]:
    return sa.and_(nodes.c.id == node.id, nodes.c.heartbeat_at == node.heartbeat_at)
