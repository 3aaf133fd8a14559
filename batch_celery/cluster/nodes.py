"""The registry of live processes. All times are the database's."""

from dataclasses import replace

import sqlalchemy as sa

from batch_celery.cluster.liveness import LockFiles
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.stored import Format
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, nodes, units
from batch_celery.repository.storage import Storage

_STATUS = Format("node status")
_STATUSES = {status.value: status for status in NodeStatus}


def register(storage: Storage, node_id: str, **columns: object) -> None:
    with storage.connect_live() as connection:
        connection.execute(nodes.insert().values(id=node_id, started_at=now(), heartbeat_at=now(), **columns))


_BEAT = nodes.update().where(nodes.c.id == sa.bindparam("node")).values(heartbeat_at=now())


def beat(storage: Storage, node_id: str, **columns: object) -> bool:
    """Record a heartbeat. False if the node has been removed."""
    with storage.connect_live() as connection:
        return connection.execute(_BEAT, {"node": node_id, **columns}).rowcount == 1


def mark_unreachable(storage: Storage, node: Node) -> None:
    with storage.connect_live() as connection:
        connection.execute(nodes.update().where(_still_silent(node)).values(status=NodeStatus.UNREACHABLE.value))


def remove(storage: Storage, node: Node) -> bool:
    """Remove a node, unless it has had a heartbeat since it was read."""
    with storage.connect_live() as connection:
        return connection.execute(nodes.delete().where(_still_silent(node))).rowcount == 1


def leave(storage: Storage, node_id: str) -> None:
    with storage.connect_live() as connection:
        connection.execute(nodes.delete().where(nodes.c.id == node_id))


def survey(storage: Storage) -> list[Node]:
    """Every node as it is stored."""
    is_gone = storage.live.dialect.session_is_gone_sql
    closed = sa.false() if is_gone is None else sa.literal_column(is_gone.format(nodes.c.session_pid.name))
    query = sa.select(nodes, now().label("now"), closed.label("closed")).order_by(nodes.c.name, nodes.c.started_at)
    with storage.connect_live() as connection:
        rows = connection.execute(query).all()
    same = ("id", "name", "pid", "is_worker", "slots", "queues", "takes_default", "busy", "started_at", "heartbeat_at")
    return [
        Node(
            **{name: getattr(row, name) for name in same},
            status=_STATUS.choose(row.status, _STATUSES),
            load=row.busy,
            jobs=list(row.jobs),
            steps=row.jobs,
            silent_for=max(0.0, (row.now - row.heartbeat_at).total_seconds()),
            session_closed=bool(row.closed),
        )
        for row in rows
    ]


def current(storage: Storage) -> list[Node]:
    """Every node with its present load, and UNREACHABLE if it is, even where no sweep has said so yet."""
    held = sa.select(units.c.node_id, units.c.phase, sa.func.count())
    held = held.where(units.c.phase.in_([Phase.READY, Phase.RUNNING]), units.c.node_id.is_not(None))
    with storage.read() as connection:
        counts = {(row[0], row[1]): row[2] for row in connection.execute(held.group_by(units.c.node_id, units.c.phase))}
    settings = storage.settings

    def refresh(node: Node) -> Node:
        limit = settings.overdue_after if node.session_closed else settings.unreachable_after
        gone = node.silent_for > limit or LockFiles(storage.main).is_released(node.id)
        if gone or node.status is NodeStatus.UNREACHABLE:
            # Its last heartbeat and its claims say what it was doing, and not what it does.
            return replace(node, busy=0, load=0, status=NodeStatus.UNREACHABLE)
        busy = max(node.busy, counts.get((node.id, Phase.RUNNING), 0))
        # All units of a `job.run` are its own from the start. They are not placed on it.
        return replace(node, busy=busy, load=busy + node.is_worker * counts.get((node.id, Phase.READY), 0))

    return [refresh(node) for node in survey(storage)]


def _still_silent(node: Node) -> sa.ColumnElement[bool]:
    return sa.and_(nodes.c.id == node.id, nodes.c.heartbeat_at == node.heartbeat_at)
