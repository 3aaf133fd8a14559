"""Why a running execution is not moving, in sentences."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.engine import stopping
from batch_celery.engine.repository import Repository
from batch_celery.model.caching import cached_property
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.nodes import Node
from batch_celery.model.settings import LOCAL
from batch_celery.queries import availability, held, locks, open_units, sleepers
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.open_units import UnitGroup
from batch_celery.queries.unattended import name_nodes, why_unattended
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, attempts, units

_LONGEST_SILENCE = 30.0
_STOPS = {
    "chunk": "to commit its open chunk",
    "tasklet": "to return. A tasklet ends early only if it checks ctx.stopping",
}


class Obstacles:
    """One look at an execution, its child jobs and the cluster."""

    def __init__(
        self, repository: Repository, record: ExecutionRecord, jobs: Mapping[str, JobDefinition] | None = None
    ) -> None:
        """`jobs` is needed to look into step databases, since their URLs are not stored."""
        self.repository, self.settings, self.jobs = repository, repository.settings, jobs or {}
        with repository.read() as connection:
            self.groups = open_units.groups_of(connection, record)
            self._sleeping = sleepers.sentences(connection, record, self.settings.timezone)
            self._is_stopping = stopping.stop_asked(repository, connection, record.id)
        self.record = record
        self.cluster = {node.id: node for node in nodes.current(repository)}
        self._locks: dict[str, str | None] = {}
        self._long_silence = timedelta(seconds=min(self.settings.remove_after, _LONGEST_SILENCE))

    def all(self) -> list[str]:
        sentences = sorted({sentence for group in self.groups for sentence in self._explain(group)}) + self._sleeping
        sentences += held.reasons(self.repository, self.record) + self._awaited_by_stop()
        if not any(map(self._unattended, self.groups)):
            return sentences
        # Workers that cannot write their heartbeats look dead, and starting another would not help.
        database = self.repository.main
        if locked := availability.table_lock(database, writing=True):
            return [locked]
        is_read_only, for_this_login = availability.writability(database)
        if not is_read_only:
            return sentences
        stuck = "can record neither heartbeats nor work"
        if for_this_login:
            return [f"The database {database} is read-only for this login. Workers that share it {stuck}.", *sentences]
        remedy = f"Make it writable, or point {database.setting} at the primary."
        return [f"The database {database} is read-only, so workers on it {stuck}. {remedy}"]

    def lacks_a_worker(self) -> bool:
        """Whether some of its work has no live process that has it or could take it."""
        return any(self._unattended(group) for group in self.groups)

    def blockers(self) -> list[str]:
        """Only the locks that its steps wait for, and the owners that they keep losing."""
        attended = [group for group in self.groups if not self._unattended(group)]
        found = {self._lock_sentence(group) for group in attended if group.phase == Phase.RUNNING}
        found.update(sentence for group in attended if group.stalls for sentence in self._losses(group))
        return sorted(filter(None, found))

    def _awaited_by_stop(self) -> list[str]:
        def sentence(group: UnitGroup) -> str:
            nodes = sorted({other.node_name or "" for other in self._running(group)})
            how = _STOPS.get(group.kind, "to return")
            return f"The stop waits for step {group.step_name!r} on {', '.join(nodes)} {how}."

        running = (group for group in self.groups if self._is_stopping and group.phase == Phase.RUNNING)
        return sorted({sentence(group) for group in running if not self._unattended(group)})

    def _explain(self, group: UnitGroup) -> Iterable[str]:
        if unattended := self._unattended(group):
            return [unattended]
        reasons = list(self._not_committing(group) if group.phase == Phase.RUNNING else self._not_taken(group))
        return [*reasons, *self._losses(group)] if group.stalls else reasons

    def _losses(self, group: UnitGroup) -> Iterator[str]:
        """Report that a step has lost its owner.

        One that is lost again and again would otherwise seem to be running.
        """
        losses = sa.select(attempts.c.reason, attempts.c.ended_at, units.c.stalls, units.c.claimed_at)
        losses = losses.join_from(units, attempts, attempts.c.unit_id == units.c.id)
        losses = losses.where(group.condition, units.c.stalls > 0)
        with self.repository.read() as connection:
            loss = connection.execute(losses.order_by(attempts.c.ended_at.desc()).limit(1)).first()
            # After this long, `_not_committing` reports the step instead.
            if loss is None or (group.phase == Phase.RUNNING and group.now - loss.claimed_at >= self._long_silence):
                return
            since = max(loss.ended_at, group.now - self._long_silence)
            committed = sa.and_(units.c.phase == Phase.RUNNING, units.c.offer_at > units.c.claimed_at)
            moved = sa.or_(committed & (units.c.offer_at > since), units.c.ended_at > since)
            siblings = sa.select(units.c.id).filter_by(instance_id=group.instance_id, parent_id=group.parent_id)
            siblings = siblings.where(units.c.step_name == group.step_name, units.c.stalls == 0, moved)
            if group.partition_name is not None and connection.execute(siblings.limit(1)).first():
                return
        times = "once" if loss.stalls == 1 else f"{loss.stalls} times"
        yield (
            f"Step {group.step_name!r} has lost its owner {times} since its last commit, and "
            f"{'has started' if group.phase == Phase.RUNNING else 'starts'} again. The latest reason: {loss.reason}."
        )

    def _unattended(self, group: UnitGroup) -> str | None:
        return why_unattended(self.repository, group, list(self.cluster.values()))

    def _able(self, group: UnitGroup) -> list[Node]:
        able = [node for node in self.cluster.values() if node.can_run(group.job_name, group.queue, *group.step_keys)]
        return [node for node in able if node.id == group.node_id] or able

    def _not_committing(self, group: UnitGroup) -> Iterator[str]:
        quiet = (group.now - group.offer_at).total_seconds()
        if quiet < self.settings.heartbeat_interval:
            return
        running = f"Step {group.step_name!r} is running on {group.node_name}"
        if sentence := self._lock_sentence(group):
            yield sentence
        elif quiet >= self._long_silence.total_seconds():
            # One sentence for all of the step's partitions on this node.
            oldest = min(other.offer_at for other in self._running(group) if other.node_id == group.node_id)
            hint = " It may be waiting for SQLite's write lock, which is taken." if self._is_write_locked else ""
            yield f"{running}, and has not committed for {(group.now - oldest).total_seconds():.0f} s.{hint}"

    def _lock_sentence(self, group: UnitGroup) -> str | None:
        lock = self._lock_of_process(group) or self._lock_in_own_database(group)
        running = f"Step {group.step_name!r} is running on {group.node_name}"
        return lock and f"{running}, and its process is waiting for {lock}."

    def _lock_of_process(self, group: UnitGroup) -> str | None:
        # Asking about the node first saves a question for each of its slots.
        return self._lock_of(group.node_id) and locks.awaited_by(self.repository.main, group.node_id, group.pid)

    def _lock_in_own_database(self, group: UnitGroup) -> str | None:
        job = self.jobs.get(group.job_name)
        step = None if job is None else job.steps.get(group.step_name)
        # A function needs the step's context to give the URL.
        if step is None or step.database is None or callable(step.database):
            return None
        query = sa.select(units.c.id, units.c.attempt, units.c.node_id).where(group.condition)
        with self.repository.read() as connection:
            longest_quiet = connection.execute(query.order_by(units.c.offer_at).limit(1)).first()
        if longest_quiet is None:
            return None
        return locks.awaited_in_own_database(self.repository, step.database, longest_quiet)

    def _running(self, group: UnitGroup) -> list[UnitGroup]:
        step = (Phase.RUNNING, group.execution_id, group.step_name)
        return [other for other in self.groups if (other.phase, other.execution_id, other.step_name) == step]

    def _not_taken(self, group: UnitGroup) -> Iterator[str]:
        # While some partitions run, it is normal that the others wait.
        if self._running(group):
            return
        waited = (group.now - self._ready_since(group)).total_seconds()
        if waited < self.settings.heartbeat_interval:
            return
        waiting = f"Step {group.step_name!r} is waiting"
        able = [self.cluster[group.node_id]] if group.handler == LOCAL else self._able(group)
        full = all(node.busy >= node.slots for node in able)
        if full:
            yield f"{waiting} for a free slot on {name_nodes(able)}."
        if self._is_write_locked:
            yield f"{waiting} for SQLite's write lock, which another transaction holds."
        elif blocked := [(node, lock) for node in able if (lock := self._lock_of(node.id))]:
            yield from (f"{waiting} for {node.name}, which is waiting for {lock}." for node, lock in blocked)
        elif not full and waited >= min(2 * self.settings.unreachable_after, _LONGEST_SILENCE):
            yield (
                f"Step {group.step_name!r} has been ready for {waited:.0f} s, and no worker has started it. "
                f"See the log of {name_nodes(able)}, and whether a transaction has locked the step's row "
                f"in {units.name}."
            )

    def _ready_since(self, group: UnitGroup) -> datetime:
        """When anything last happened to the step or one of its partitions."""
        if group.parent_id is not None and group.partition_name is None:
            return group.offer_at  # An auxiliary unit may have been queued with a delay.
        same_step = sa.and_(*(units.c[name] == getattr(group, name) for name in ("instance_id", "execution_id")))
        is_due = units.c.wake_at.is_(None) | (units.c.wake_at <= now())
        woken = sa.case((units.c.wait_reason.is_not(None) & (units.c.phase == group.phase) & is_due, units.c.offer_at))
        moments = (units.c.created_at, units.c.claimed_at, units.c.ended_at, attempts.c.ended_at, woken)
        query = sa.select(*map(sa.func.max, moments)).outerjoin_from(units, attempts, attempts.c.unit_id == units.c.id)
        with self.repository.read() as connection:
            latest = connection.execute(query.where(same_step, units.c.step_name == group.step_name)).one()
        return max(filter(None, latest), default=group.now)

    def _lock_of(self, node_id: str) -> str | None:
        if node_id not in self._locks:
            self._locks[node_id] = locks.awaited_by(self.repository.main, node_id)
        return self._locks[node_id]

    @cached_property
    def _is_write_locked(self) -> bool:
        return locks.is_write_locked(self.repository.main)
