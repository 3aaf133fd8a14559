"""The errand that moves a cursor on: it launches what is due, reports what is late, and sets its next alarm.

Any number of them may run at once. The user's code runs first, without a lock. Its result is used only if the locked
cursor is still as it was read, and each launch commits together with the cursor's new position.
"""

import logging
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from batch_celery.api.schedule import Schedule
from batch_celery.engine import errands
from batch_celery.engine.launching import Launch
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.errors import LaunchRefused
from batch_celery.model.results import describe
from batch_celery.schedules import lateness, launching, order
from batch_celery.schedules.clock import Clock
from batch_celery.schedules.rules import Rules
from batch_celery.schedules.store import cursors, runs
from batch_celery.schedules.store.cursors import Cursor, State

log = logging.getLogger("batch_celery")

_LAUNCHES_IN_A_TURN = 50
_LOOK_AGAIN = timedelta(minutes=5)
_HORIZON = timedelta(days=30 * 366)


def wake(tx: RepositoryTransaction, cursor: Cursor) -> None:
    """Have a worker look at the cursor now. This takes no lock, so that a job's end can call it."""
    errands.add(tx, cursor.job_name, cursor.errand_name, subject=cursor.id)


@dataclass
class _Outlook:
    """What the schedule's code says of a cursor that cannot launch anything now."""

    position: datetime
    next_due: datetime | None
    problem: str | None = None
    late: list[datetime] | None = None
    """The late times that have no run. None if `skip` failed, so that they are not known."""


class Advance:
    """One turn of a cursor. With a `runner`, the launches are for that `job.run` node, and it stops after the first."""

    def __init__(
        self, repository: Repository, clock: Clock, schedule: Schedule, cursor_id: int, runner: str | None = None
    ) -> None:
        self._repository, self._clock, self._schedule = repository, clock, schedule
        self._cursor_id, self._runner = cursor_id, runner
        self._errand_name = Rules.of(schedule).errand_name(schedule.name)
        self.launched: list[int] = []

    def run(self) -> bool:
        """Returns whether there may be more to launch."""
        for _ in range(_LAUNCHES_IN_A_TURN):
            with self._repository.read() as connection:
                cursor, now = cursors.get(connection, self._cursor_id), self._clock.now(connection)
                if cursor is None or not cursor.is_live or cursor.errand_name != self._errand_name:
                    return False
                may_launch = cursor.state is State.ACTIVE and order.held_by(connection, cursor) is None
            outlook = self._step(cursor, now, may_launch)
            if outlook is not None and self._repository.transact(partial(self._rest, cursor, now, outlook)):
                return False
            if self.launched and self._runner is not None:
                return True
        # Give the slot back between turns, however much there is to make up.
        assert cursor is not None
        self._repository.transact(partial(wake, cursor=cursor))
        return True

    def _step(self, cursor: Cursor, now: datetime, may_launch: bool) -> _Outlook | None:
        """Deal with one due time, or else say how things stand."""
        try:
            outlook = self._look(cursor, now)
            due = self._pending(cursor, now, outlook.next_due) if may_launch else None
        except Exception as error:
            return self._failed(cursor, _Outlook(cursor.position, cursor.next_due), "Its skip= failed.", error)
        if due is None:
            return outlook
        try:
            request = replace(launching.request_for(self._schedule, due), runner=self._runner)
        except Exception as error:
            return self._refused(cursor, due, outlook, error)
        try:
            execution_id = self._repository.transact(partial(self._launch, cursor, due, request))
        except LaunchRefused as refusal:
            return self._refused(cursor, due, outlook, refusal)
        self.launched += [] if execution_id is None else [execution_id]
        return None

    def _look(self, cursor: Cursor, now: datetime) -> _Outlook:
        timetable, skip, span = cursor.rules.timetable, self._schedule.skip, cursor.rules.range
        next_due = next(timetable.between(cursor.position, span.until if span else now + _HORIZON, skip), None)
        position = cursor.position
        if span is None and (next_due is None or next_due > now):
            # Pass the holidays that are over, so that a later change of `skip` does not bring them back.
            position = timetable.latest(position, now) or position
        return _Outlook(position, next_due, late=lateness.unlaunched(cursor, now, skip))

    def _pending(self, cursor: Cursor, now: datetime, next_due: datetime | None) -> datetime | None:
        if next_due is None or next_due > now:
            return None
        if cursor.rules.computes_params:
            return next_due
        return cursor.rules.timetable.latest(cursor.position, now, self._schedule.skip)

    def _refused(self, cursor: Cursor, due: datetime, outlook: _Outlook, error: Exception) -> _Outlook | None:
        """A schedule keeps the time until the cause is mended. A backfill reports it, and can be run again."""
        if cursor.rules.range is not None:
            self._repository.transact(partial(self._pass_over, cursor, due, describe(error)))
            return None
        shown = cursor.rules.timetable.local(due).isoformat(" ")
        return self._failed(cursor, outlook, f"It cannot launch {shown}.", error)

    def _failed(self, cursor: Cursor, outlook: _Outlook, what: str, error: Exception) -> _Outlook:
        problem = f"{what} {describe(error)}"
        if problem != cursor.problem:
            log.error("%s is held up, and will keep trying. %s", cursor, problem, exc_info=error)
        return replace(outlook, problem=problem)

    def _lock(self, tx: RepositoryTransaction, seen: Cursor) -> Cursor | None:
        """The locked cursor, unless someone has moved or changed it since it was seen."""
        cursor = cursors.get(tx.connection, seen.id, lock=True)
        if cursor is None or (cursor.position, cursor.state, cursor.rules) != (seen.position, seen.state, seen.rules):
            return None
        return cursor

    def _launch(self, seen: Cursor, due: datetime, request: Launch, tx: RepositoryTransaction) -> int | None:
        if (cursor := self._lock(tx, seen)) is None or order.held_by(tx.connection, cursor) is not None:
            return None
        execution_id = launching.launch(tx, cursor, due, request)
        lateness.launched(tx, cursor, due)
        cursors.update(tx.connection, cursor, position=due, next_due=None, problem=None)
        return execution_id

    def _pass_over(self, seen: Cursor, due: datetime, note: str, tx: RepositoryTransaction) -> None:
        if (cursor := self._lock(tx, seen)) is not None:
            runs.add_without_run(tx.connection, cursor, [due], runs.REFUSED, note)
            cursors.update(tx.connection, cursor, position=due, next_due=None, problem=None)

    def _rest(self, seen: Cursor, now: datetime, outlook: _Outlook, tx: RepositoryTransaction) -> bool:
        """Store the outlook and set the next alarm. False if there is something to do after all."""
        if (cursor := self._lock(tx, seen)) is None:
            return False
        # This comes before the runs are read. A run that ends later adds an errand, which then stays.
        errands.remove(tx, cursor.job_name, cursor.errand_name, cursor.id)
        is_held = order.held_by(tx.connection, cursor) is not None
        is_due = outlook.next_due is not None and outlook.next_due <= now
        if is_due and cursor.state is State.ACTIVE and not is_held and outlook.problem is None:
            return False
        if outlook.late is None:
            lateness.report_known(tx, cursor, now)
        else:
            cursor = lateness.report(tx, cursor, now, outlook.late)
        values = {"position": outlook.position, "next_due": outlook.next_due, "problem": outlook.problem}
        cursor = cursors.update(tx.connection, cursor, **values)
        lateness.settle(tx, cursor, now)
        alarms = [] if outlook.late is None else [lateness.next_check(cursor)]
        if outlook.problem is not None:
            alarms.append(now + timedelta(seconds=tx.repository.settings.remove_after))
        elif cursor.rules.range is not None:
            if (is_held or not is_due) and not runs.with_status(tx.connection, cursor, [runs.RUNNING], 1):
                self._end(tx, cursor, is_due)
        elif not is_due:
            # A holiday gets a look as well, since `skip` may change until then.
            alarms.append(next(cursor.rules.timetable.after(now), None))
        if is_due and is_held and cursor.state is State.ACTIVE:
            # The run's end wakes the cursor. But if that races with a deploy, the errand is for the old workers.
            alarms.append(now + _LOOK_AGAIN)
        if (alarm := min(filter(None, alarms), default=None)) is not None:
            # The clock is read again, since an errand that was removed above may have been for a later time.
            if alarm <= self._clock.now(tx.connection):
                wake(tx, cursor)
            elif self._clock.runs_by_itself:
                errands.add(tx, cursor.job_name, cursor.errand_name, subject=cursor.id, at=alarm)
        return True

    def _end(self, tx: RepositoryTransaction, cursor: Cursor, is_due: bool) -> None:
        # The run that held it may have completed since that was read. Its errand then goes on.
        if is_due and order.held_by(tx.connection, cursor) is None:
            return
        rules = cursor.rules
        if not is_due and rules.range is not None:
            # Whoever began it may not have known the holidays.
            rules = replace(rules, range=replace(rules.range, total=sum(runs.counts(tx.connection, cursor).values())))
        cursors.update(tx.connection, cursor, state=State.ENDED, rules=rules)
