"""What becomes of a unit whose owner leaves it, or is lost."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import sqlalchemy as sa

from batch_celery.engine import advance, errands, queueing
from batch_celery.engine.executions import LockedExecution, lock
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import RUN, SETTLE, Unit, find_units, get_unit
from batch_celery.model.results import STOPPED, Failure, Outcome
from batch_celery.model.settings import LOCAL
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, attempts, units

OWNER_LOST = "OwnerLost"


@dataclass(frozen=True)
class OwnerFilter:
    """The running units of one task or one process of a node."""

    node_id: str
    task_id: str | None = None
    pid: int | None = None
    offer: tuple[int, int] | None = None
    """A unit's id and attempt number.

    That unit is included too, if it is still ready because the task never claimed it.
    """


def recover_owned(
    tx: RepositoryTransaction, which: OwnerFilter, reason: str, outcome: Outcome | None, spare: Collection[str] = ()
) -> list[Unit]:
    """Deal with the units that a task left unfinished, and return them.

    They end as `outcome`, or count as lost if that is None. Units of the task ids in `spare` are left alone.
    """
    owner = units.c.task_id == which.task_id if which.task_id else units.c.pid == which.pid
    left = sa.and_(units.c.phase == Phase.RUNNING, units.c.node_id == which.node_id, owner)
    if which.offer is not None:
        left |= sa.and_(units.c.id == which.offer[0], units.c.attempt == which.offer[1], units.c.phase == Phase.READY)
    settled = []
    for found in find_units(tx.connection, left):
        if found.task_id in spare:
            continue
        if found.phase == Phase.RUNNING and found.pid is not None:
            tx.repository.dying_processes.expect(which.node_id, found.pid)
        if not found.is_errand:
            lock(tx, found.execution_id, found.root_id)
        tx.connection.execute(sa.select(units.c.id).where(units.c.id == found.id).with_for_update())
        for unit in find_units(tx.connection, units.c.id == found.id, left):
            if outcome is None:
                owner_lost(tx, unit, reason)
            else:
                error = outcome.error and replace(outcome.error, step=unit.step_name, partition=unit.partition_name)
                end_from_outside(tx, unit, replace(outcome, error=error), reason)
            settled.append(unit)
    return settled


def hand_over(tx: RepositoryTransaction, unit: Unit, reason: str) -> None:
    """The owner gives the unit up right after a commit. No work is repeated, so the step need not be transferable."""
    execution = _lock_unchanged(tx, unit)
    _record_attempt(tx, unit, "yielded", reason)
    _requeue_or_stop(tx, execution, unit)


def hand_back(tx: RepositoryTransaction, node_id: str, task_id: str) -> None:
    """Give up the unit that may have been claimed for a task that will not run."""
    is_running = (units.c.phase == Phase.RUNNING, units.c.node_id == node_id, units.c.task_id == task_id)
    for unit in find_units(tx.connection, *is_running):
        hand_over(tx, unit, "it was claimed for a task that did not start")


def repeat(tx: RepositoryTransaction, unit: Unit, reason: str) -> None:
    """The owner has rolled back, and a second try may succeed. It counts towards `batch_max_takeovers`."""
    execution = _lock_unchanged(tx, unit)
    _record_attempt(tx, unit, "yielded", reason)
    _requeue_or_stop(tx, execution, unit, stalls=get_unit(tx.connection, unit.id).stalls + 1)


def owner_lost(tx: RepositoryTransaction, unit: Unit, reason: str, *, runner_gone: bool = False) -> Failure | None:
    """The owner was cut off in the middle of its work. Returns the failure, unless the unit will be taken over."""
    if unit.is_errand:
        errands.repeat(tx, unit)
        return None
    execution = _lock_unchanged(tx, unit)
    stalls = get_unit(tx.connection, unit.id).stalls + 1
    if runner_gone:
        remedy = "It ran under job.run, so no worker takes it over. Run the job again to go on"
    elif not unit.transferable and unit.stage != SETTLE:
        remedy = "It is not transferable, so it was not run again. Check its effects, then restart the job"
    elif stalls > tx.repository.settings.max_takeovers:
        remedy = (
            f"That makes {stalls} losses in a row without a commit, so the step itself may be the cause, as when it "
            "runs out of memory. Mend that, then restart the job"
        )
    else:
        _record_attempt(tx, unit, "lost", reason)
        _requeue_or_stop(tx, execution, unit, stalls=stalls)
        return None
    message = f"{unit} lost its owner: {reason}. {remedy}."
    failure = Failure(OWNER_LOST, message, step=unit.step_name, partition=unit.partition_name, lost=True)
    end_from_outside(tx, unit, Outcome.failed(failure), reason)
    return failure


def end_from_outside(tx: RepositoryTransaction, unit: Unit, outcome: Outcome, reason: str) -> None:
    """End a unit on behalf of an owner that cannot do so itself. An errand is queued again."""
    if unit.is_errand:
        errands.repeat(tx, unit)
        return
    execution = _lock_unchanged(tx, unit)
    # The step database may hold a commit that the repository lacks. A worker must look there before the unit ends.
    if unit.has_step_database and unit.attempt > 0 and unit.stage != SETTLE and unit.handler != LOCAL:
        _record_attempt(tx, unit, "lost", reason)
        queueing.requeue(tx, execution, unit, stage=SETTLE, verdict=outcome, stalls=0)
    else:
        advance.end_unit(tx, unit, unit.verdict if unit.stage == SETTLE and unit.verdict else outcome)


def _lock_unchanged(tx: RepositoryTransaction, unit: Unit) -> LockedExecution:
    """Lock a unit, so that its owner cannot commit between our decision and our update."""
    execution = lock(tx, unit.execution_id, unit.root_id)
    queueing.update_fenced(tx, unit, pid=unit.pid)
    return execution


def _requeue_or_stop(tx: RepositoryTransaction, execution: LockedExecution, unit: Unit, **values: int) -> None:
    if execution.stopping and unit.stage == RUN and not unit.has_step_database and execution.verdict is None:
        advance.end_unit(tx, unit, STOPPED)
    else:
        queueing.requeue(tx, execution, unit, **values)


def _record_attempt(tx: RepositoryTransaction, unit: Unit, outcome: Literal["yielded", "lost"], reason: str) -> None:
    if unit.phase == Phase.RUNNING:
        who = {name: getattr(unit, name) for name in ("attempt", "node_id", "node_name", "task_id")}
        what = {"outcome": outcome, "reason": reason, "started_at": unit.claimed_at, "ended_at": now()}
        tx.connection.execute(attempts.insert().values(unit_id=unit.id, **who, **what))
