"""Why a running execution is not moving, in sentences."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.engine.repository import Repository
from batch_celery.model.caching import cached_property
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.settings import LOCAL
from batch_celery.model.step_keys import LISTENER, step_key
from batch_celery.queries import availability, locks
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, attempts, units

_LONGEST_SILENCE = 30.0
_MOST_NAMES = 5
_UNFIT = {
    NodeStatus.DISCONNECTED: "cannot reach their broker",
    NodeStatus.STALLED: "cannot take work from the database",
}

_SAME = ("instance_id", "execution_id", "job_name", "step_name", "kind", "queue", "phase", "handler", "node_id")
_GROUP = [units.c[name] for name in (*_SAME, "node_name", "pid", "parent_id")]
_OPEN = (
    sa.select(
        *_GROUP,
        sa.func.min(units.c.partition_name).label("partition_name"),
        # For a running unit, this is its claim or its last commit.
        sa.func.min(units.c.offer_at).label("offer_at"),
        sa.func.max(units.c.stalls).label("stalls"),
        now().label("now"),
    )
    .where(units.c.phase.in_([Phase.READY, Phase.RUNNING]))
    .group_by(*_GROUP)
)


class Obstacles:
    """One look at an execution, its child jobs and the cluster."""

    def __init__(
        self, repository: Repository, record: ExecutionRecord, jobs: Mapping[str, JobDefinition] | None = None
    ) -> None:
        """Only `jobs` know the URL of a step's `database=`."""
        self.repository, self.settings, self.jobs = repository, repository.settings, jobs or {}
        with repository.read() as connection:
            self.rows = connection.execute(_OPEN.where(_in_family(connection, record))).all()
        self.cluster = {node.id: node for node in nodes.current(repository)}
        self._locks: dict[str, str | None] = {}
        self._long = timedelta(seconds=min(self.settings.remove_after, _LONGEST_SILENCE))

    def all(self) -> list[str]:
        sentences = sorted({sentence for row in self.rows for sentence in self._explain(row)})
        if not any(map(self._unattended, self.rows)):
            return sentences
        # Workers that cannot write their heartbeats look dead, and starting another would not help.
        database = self.repository.main
        if locked := availability.table_lock(database, writing=True):
            return [locked]
        is_read_only, for_this_login = availability.read_only(database)
        if not is_read_only:
            return sentences
        stuck = "can record neither heartbeats nor work"
        if for_this_login:
            return [f"The database {database} is read-only for this login. Workers that share it {stuck}.", *sentences]
        remedy = f"Make it writable, or point {database.setting} at the primary."
        return [f"The database {database} is read-only, so workers on it {stuck}. {remedy}"]

    def lacks_a_worker(self) -> bool:
        """Whether some of its work has no live process that has it or could take it."""
        return any(self._unattended(row) for row in self.rows)

    def _explain(self, row: Any) -> Iterable[str]:
        if unattended := self._unattended(row):
            return [unattended]
        reasons = list(self._not_committing(row) if row.phase == Phase.RUNNING else self._not_taken(row))
        return [*reasons, *self._lost(row)] if row.stalls else reasons

    def _lost(self, row: Any) -> Iterator[str]:
        """So that a step which is lost again and again is never silent."""
        same = [units.c[name] == getattr(row, name) for name in (*_SAME, "pid")]
        losses = sa.select(attempts.c.reason, attempts.c.ended_at, units.c.stalls, units.c.claimed_at)
        losses = losses.join_from(units, attempts, attempts.c.unit_id == units.c.id).where(*same, units.c.stalls > 0)
        with self.repository.read() as connection:
            loss = connection.execute(losses.order_by(attempts.c.ended_at.desc()).limit(1)).first()
            # By then, a step that has not committed is reported as that.
            if loss is None or (row.phase == Phase.RUNNING and row.now - loss.claimed_at >= self._long):
                return
            since = max(loss.ended_at, row.now - self._long)
            committed = sa.and_(units.c.phase == Phase.RUNNING, units.c.offer_at > units.c.claimed_at)
            moved = sa.or_(committed & (units.c.offer_at > since), units.c.ended_at > since)
            siblings = sa.select(units.c.id).filter_by(instance_id=row.instance_id, parent_id=row.parent_id)
            siblings = siblings.where(units.c.step_name == row.step_name, units.c.stalls == 0, moved)
            if row.partition_name is not None and connection.execute(siblings.limit(1)).first():
                return
        times = "once" if loss.stalls == 1 else f"{loss.stalls} times"
        yield (
            f"Step {row.step_name!r} has lost its owner {times} since its last commit, and "
            f"{'has started' if row.phase == Phase.RUNNING else 'starts'} again. The latest reason: {loss.reason}."
        )

    def _unattended(self, row: Any) -> str | None:
        if row.phase == Phase.RUNNING or row.handler == LOCAL:
            return _without_owner(self.repository, row, self.cluster.get(row.node_id))
        return None if self._able(row) else _without_worker(row, list(self.cluster.values()))

    def _able(self, row: Any) -> list[Node]:
        able = [node for node in self.cluster.values() if node.can_run(row.job_name, row.queue, *_keys(row))]
        return [node for node in able if node.id == row.node_id] or able

    def _not_committing(self, row: Any) -> Iterator[str]:
        quiet = (row.now - row.offer_at).total_seconds()
        if quiet < self.settings.heartbeat_interval:
            return
        running = f"Step {row.step_name!r} is running on {row.node_name}"
        if lock := self._lock_of_process(row) or self._lock_in_own_database(row):
            yield f"{running}, and its process is waiting for {lock}."
        elif quiet >= self._long.total_seconds():
            # One sentence for all of the step's partitions on this node.
            oldest = min(other.offer_at for other in self._running(row) if other.node_id == row.node_id)
            hint = " It may be waiting for SQLite's write lock, which is taken." if self._is_write_locked else ""
            yield f"{running}, and has not committed for {(row.now - oldest).total_seconds():.0f} s.{hint}"

    def _lock_of_process(self, row: Any) -> str | None:
        # Asking about the node first saves a question for each of its slots.
        return self._lock_of(row.node_id) and locks.awaited_by(self.repository.main, row.node_id, row.pid)

    def _lock_in_own_database(self, row: Any) -> str | None:
        job = self.jobs.get(row.job_name)
        step = None if job is None else job.steps.get(row.step_name)
        # A function needs the step's context to give the URL.
        if step is None or step.database is None or callable(step.database):
            return None
        same = {name: getattr(row, name) for name in (*_SAME, "pid")}
        query = sa.select(units.c.id, units.c.attempt, units.c.node_id).filter_by(**same)
        with self.repository.read() as connection:
            longest_quiet = connection.execute(query.order_by(units.c.offer_at).limit(1)).first()
        if longest_quiet is None:
            return None
        return locks.awaited_in_own_database(self.repository, step.database, longest_quiet)

    def _running(self, row: Any) -> list[Any]:
        step = (Phase.RUNNING, row.execution_id, row.step_name)
        return [other for other in self.rows if (other.phase, other.execution_id, other.step_name) == step]

    def _not_taken(self, row: Any) -> Iterator[str]:
        # While some partitions run, it is no news that the others wait for them.
        if self._running(row):
            return
        waited = (row.now - self._ready_since(row)).total_seconds()
        if waited < self.settings.heartbeat_interval:
            return
        waiting = f"Step {row.step_name!r} is waiting"
        able = [self.cluster[row.node_id]] if row.handler == LOCAL else self._able(row)
        full = all(node.busy >= node.slots for node in able)
        if full:
            yield f"{waiting} for a free slot on {_names(able)}."
        if self._is_write_locked:
            yield f"{waiting} for SQLite's write lock, which another transaction holds."
        elif blocked := [(node, lock) for node in able if (lock := self._lock_of(node.id))]:
            yield from (f"{waiting} for {node.name}, which is waiting for {lock}." for node, lock in blocked)
        elif not full and waited >= min(2 * self.settings.unreachable_after, _LONGEST_SILENCE):
            yield (
                f"Step {row.step_name!r} has been ready for {waited:.0f} s, and no worker has started it. "
                f"See the log of {_names(able)}, and whether a transaction has locked the step's row in {units.name}."
            )

    def _ready_since(self, row: Any) -> datetime:
        """When anything last happened to the step or one of its partitions."""
        if row.parent_id is not None and row.partition_name is None:
            return row.offer_at  # type: ignore[no-any-return]  # An auxiliary unit, which may be a timer.
        same_step = sa.and_(*(units.c[name] == getattr(row, name) for name in ("instance_id", "execution_id")))
        moments = (units.c.created_at, units.c.claimed_at, units.c.ended_at, attempts.c.ended_at)
        query = sa.select(*map(sa.func.max, moments)).outerjoin_from(units, attempts, attempts.c.unit_id == units.c.id)
        with self.repository.read() as connection:
            latest = connection.execute(query.where(same_step, units.c.step_name == row.step_name)).one()
        return max(filter(None, latest), default=row.now)  # type: ignore[no-any-return]

    def _lock_of(self, node_id: str) -> str | None:
        if node_id not in self._locks:
            self._locks[node_id] = locks.awaited_by(self.repository.main, node_id)
        return self._locks[node_id]

    @cached_property
    def _is_write_locked(self) -> bool:
        return locks.is_write_locked(self.repository.main)


def _in_family(connection: sa.Connection, record: ExecutionRecord) -> sa.ColumnElement[bool]:
    if record.root_id is None:
        return units.c.root_id == record.id
    family, children = [], [record.id]
    while children:
        family += children
        waits = (units.c.phase == Phase.WAITING, units.c.execution_id.in_(children), units.c.child_id.is_not(None))
        children = list(connection.scalars(sa.select(units.c.child_id).where(*waits)))
    return units.c.execution_id.in_(family)


def _keys(row: Any) -> list[str]:
    return [] if row.kind == LISTENER else [step_key(row.step_name, row.kind, row.partition_name)]


def _names(cluster: list[Node]) -> str:
    names = ", ".join(node.name for node in cluster[:_MOST_NAMES])
    return names + (f" and {len(cluster) - _MOST_NAMES} more" if cluster[_MOST_NAMES:] else "")


def _without_owner(repository: Repository, row: Any, node: Node | None) -> str | None:
    if node is not None and node.status is not NodeStatus.UNREACHABLE:
        return None
    silence = "is gone" if node is None else f"has been silent for {node.silent_for:.0f} s"
    text = f"Step {row.step_name!r} belongs to {row.node_name or 'a job.run'}, which {silence}. "
    text += "Any live worker will recover it."
    if repository.main.is_sqlite and not repository.lock_files.is_released(row.node_id):
        text += (
            " If that process is frozen while writing, it holds SQLite's only write lock, and nothing can take over "
            "until it is resumed or killed."
        )
    return text


def _without_worker(row: Any, cluster: list[Node]) -> str:
    waiting = f"Step {row.step_name!r} is waiting, because"
    suited = [node for node in cluster if node.is_suited(row.job_name, row.queue, *_keys(row))]
    if troubles := [trouble for status, trouble in _UNFIT.items() if any(node.status is status for node in suited)]:
        return f"{waiting} the workers that could run it {' or '.join(troubles)}."
    live = [node for node in cluster if node.is_worker and node.status is NodeStatus.ACTIVE]
    remedy = "Start one: celery -A APP worker" + ("" if row.queue is None else f" -Q {row.queue}")
    if not live:
        why = "no worker is running on this database"
    elif not any(row.job_name in node.jobs for node in live):
        why = f"no live worker has the job {row.job_name!r}"
    elif not any(node.is_suited(row.job_name, row.queue) for node in live):
        why = "no live worker listens to " + ("the default queue" if row.queue is None else f"the queue {row.queue!r}")
    else:
        why = f"the live workers have a version of job {row.job_name!r} without that step"
        remedy = "Start a worker that has it, or stop the execution and restart it on the code that is deployed."
    if silent := [node for node in suited if node.status is NodeStatus.UNREACHABLE]:
        why += f". The heartbeat of {_names(silent)} has stopped"
    return f"{waiting} {why}. {remedy}"
