"""Admission: starting the executions that limits hold back, once there is room.

A launch or an ending only inserts a request, and takes no lock for it. So a launch in a caller's long transaction holds
up nobody, and decides nothing from an old snapshot. A transaction of our own then deals with the requests. It follows
right after the commit or, if that process dies or never sees the commit, in the next sweep.
"""

import heapq
import logging
import time
from collections.abc import Iterable

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.database import SelfDeadlock
from batch_celery.engine import permits, queueing
from batch_celery.engine.executions import lock
from batch_celery.engine.permits import BLOCKING, GRANTED, RESERVED, WANTED, Needs, Permit, Takers
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import find_units, phase_of, steps_of
from batch_celery.errors import BatchError, RepositoryUnavailable
from batch_celery.model.results import describe
from batch_celery.repository import schema
from batch_celery.repository.schema import Phase, admission_requests, units

log = logging.getLogger("batch_celery")

IS_DUE = sa.exists(admission_requests.select())
_BATCH = 500
_LONGEST_RUN = 2.0
"""After this many seconds, the remaining requests are left to the next run. The caller has work of its own."""


def request(tx: RepositoryTransaction, execution_id: int) -> None:
    """Say that a limited execution has been launched, or has ended."""
    tx.connection.execute(admission_requests.insert(), {"execution_id": execution_id})
    tx.follow_ups.add(run)


def reconsider(tx: RepositoryTransaction) -> None:
    """Have all that is held looked at again, because a deploy may have raised a limit."""
    blocked = sa.select(schema.permits.c.execution_id).where(schema.permits.c.state == BLOCKING)
    if rows := [{"execution_id": each} for each in sorted(tx.connection.scalars(blocked))]:
        tx.connection.execute(admission_requests.insert(), rows)
        tx.follow_ups.add(run)


def run(repository: Repository) -> None:
    """Deal with the requests. A failure is not raised: the caller's change is committed, and a sweep tries again."""
    deadline = time.monotonic() + _LONGEST_RUN
    try:
        while repository.transact(lambda tx: _Admission(tx).run(), wait=False) and time.monotonic() < deadline:
            pass
    except (RepositoryUnavailable, SelfDeadlock):
        pass
    except (BatchError, DBAPIError) as error:
        log.error("Could not start the executions that wait for a limit: %s", describe(error))


class _Admission:
    """One transaction. It keeps this true: the first execution of each line is blocked by a scope that is full.

    So it looks only at the lines and scopes that have changed, however many executions are held.
    """

    def __init__(self, tx: RepositoryTransaction) -> None:
        self.tx, self.connection = tx, tx.connection
        self.changed_lines: set[str] = set()
        self.freed: set[str] = set()
        """The scopes that got a permit back, and may still have room."""
        self.candidates: list[int] = []
        """A heap of executions, so that the earliest launch comes first."""
        self.considered: set[int] = set()

    def run(self) -> bool:
        """Answer the oldest requests, and say whether there may be more."""
        # This is the lock of admission. It comes before any execution's, and nothing else takes it.
        self.connection.execute(sa.select(schema.repository.c.id).with_for_update())
        oldest = sa.select(admission_requests).order_by(admission_requests.c.id).limit(_BATCH)
        if requests := self.connection.execute(oldest).all():
            self._read({each.execution_id for each in requests})
            # One by one: given a list, MySQL may scan the table and wait for a caller's uncommitted request.
            answered = admission_requests.delete().where(admission_requests.c.id == sa.bindparam("request"))
            self.connection.execute(answered, [{"request": each.id} for each in requests])
        self._add_candidates(self.changed_lines, self.freed)
        while self.candidates:
            if (execution_id := heapq.heappop(self.candidates)) not in self.considered:
                self.considered.add(execution_id)
                self._consider(execution_id)
        return len(requests) == _BATCH

    def _read(self, execution_ids: set[int]) -> None:
        """Add the permits of new executions, and delete those of ended ones."""
        running = permits.needs_of(self.tx.repository, self.connection, execution_ids)
        known = permits.of(self.connection, execution_ids)
        added = permits.add(self.connection, [needs for each, needs in running.items() if each not in known])
        self.changed_lines.update(permit.line for permit in added)
        for execution_id, own in known.items():
            if own[0].state != GRANTED:
                self.changed_lines.add(own[0].line)
            if execution_id not in running:
                self._delete(own)

    def _add_candidates(self, lines: Iterable[str], scopes: Iterable[str]) -> None:
        firsts = [permits.first_in_line(self.connection, line) for line in lines]
        firsts += [permits.first_blocked(self.connection, scope) for scope in scopes]
        for execution_id in filter(None, firsts):
            heapq.heappush(self.candidates, execution_id)

    def _consider(self, execution_id: int) -> None:
        own = permits.of(self.connection, [execution_id])[execution_id]
        needs = permits.needs_of(self.tx.repository, self.connection, [execution_id]).get(execution_id)
        full: dict[str, Takers] = {}
        if needs is None:  # It was stopped a moment ago.
            self._delete(own)
        elif full := self._full_scopes(needs):
            self._block(own, full)
        else:
            self._admit(needs)
        self._add_candidates([] if full else [own[0].line], self.freed.intersection(each.scope for each in own))

    def _delete(self, own: list[Permit]) -> None:
        permits.delete(self.connection, own[0].execution_id)
        self.freed.update(permit.scope for permit in own if permit.state in (GRANTED, RESERVED))

    def _full_scopes(self, needs: Needs) -> dict[str, Takers]:
        found = {scope: permits.takers(self.connection, scope, needs.execution_id) for scope in needs.limits}
        return {scope: takers for scope, takers in found.items() if takers.fill(needs.limits[scope])}

    def _block(self, own: list[Permit], full: dict[str, Takers]) -> None:
        execution_id, before = own[0].execution_id, {permit.scope: permit.state for permit in own}
        blocking = next((scope for scope in full if before[scope] == BLOCKING), next(iter(full)))
        with_room = RESERVED if len(full) < len(own) and self._reserves(execution_id, full) else WANTED
        states = {scope: WANTED if scope in full else with_room for scope in before} | {blocking: BLOCKING}
        if states != before:
            permits.set_states(self.connection, execution_id, states)
        self.freed.update(scope for scope in before if before[scope] == RESERVED and states[scope] == WANTED)
        self.freed.difference_update(full)

    def _reserves(self, execution_id: int, full: dict[str, Takers]) -> bool:
        """Whether it keeps the permits that are free. If not, later launches could keep its scopes full by turns.

        One that waits only for earlier launches does not, or one customer's queue would hold up the other customers.
        Nor does one that waits for a parent, whose child may need the very permit.
        """
        running = {each for takers in full.values() for each in takers.running}
        is_overtaken = max(running, default=0) > execution_id
        return is_overtaken and not permits.any_has_children(self.tx.repository, self.connection, running)

    def _admit(self, needs: Needs) -> None:
        # If a stop has just ended it, it has no held unit left, and the stop's request gives the permits back.
        execution = lock(self.tx, needs.execution_id, needs.root_id)
        permits.grant(self.connection, execution.id)
        held = (units.c.execution_id == execution.id, phase_of(units) == Phase.HELD)
        for unit in find_units(self.connection, steps_of(execution.instance_id), *held):
            queueing.requeue(self.tx, execution, unit)
        if permits.has_children(execution.graph):
            for behind in permits.reserving_behind(self.connection, needs.limits):
                self.considered.discard(behind)
                heapq.heappush(self.candidates, behind)
