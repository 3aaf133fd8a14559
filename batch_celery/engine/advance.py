"""Ending a unit, and moving its job on in the same transaction."""

import sqlalchemy as sa

from batch_celery.engine import admission, calls, partitions, queueing
from batch_celery.engine.executions import LockedExecution, lock, lock_tree, send_lock
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import CLOSE, LIMITED, SENT, UNSENT, Unit, get_unit, steps_of
from batch_celery.model.graph import AFTER_JOB, BEFORE_JOB
from batch_celery.model.interpreter import JOB, Abandon, Finish, Start, Walk
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.model.step_keys import LISTENER
from batch_celery.model.stored import Format
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, executions, units

_AUXILIARY_KIND = Format("auxiliary unit's kind")
_END = units.update().where(queueing.UNCHANGED).values(phase=None, wake_at=None, ended_at=now())


def begin_job(execution: LockedExecution) -> None:
    """Queue an execution's first units. If the job has limits, they are held until it is admitted."""
    if is_limited := "limits" in execution.graph:
        admission.request(execution.tx, execution.id)
    walk = _walk(execution)
    if BEFORE_JOB in execution.graph["steps"]:
        walk.ask(BEFORE_JOB)
    else:
        walk.begin()
    _apply(execution, walk, held=is_limited)


def begin_flow(execution: LockedExecution, step: Unit) -> None:
    walk = _walk(execution)
    walk.begin(str(step.id), step.lane)
    _apply(execution, walk)


def end_unit(
    tx: RepositoryTransaction,
    unit: Unit,
    outcome: Outcome,
    *,
    began: bool = True,
    job_exit_code: str | None = None,
    **values: object,
) -> None:
    """Store a unit's outcome and start whatever follows. Raises Superseded if the unit fails the fence.

    `job_exit_code` is for a step that decides its job's exit code. Usually only an ending of the flow does that.
    """
    error = outcome.error
    lost = error is not None and error.lost
    values |= {"status": outcome.status.value, "exit_code": outcome.exit_code, "error": error, "lost": lost}
    if unit.parent_id is not None:
        lock_tree(tx, unit.root_id)
        successor = partitions.ready_successor(tx, unit) if unit.is_partition else None
        queueing.update_fenced(tx, unit, _END, **values)
        if successor is None:
            return _auxiliary_ended(tx, unit, outcome)
        return _partition_ended(tx, unit, outcome, has_ready_successor=successor.first() is not None)
    locked = send_lock(tx, unit.execution_id, unit.root_id)
    ended = tx.send(_END, queueing.fence(unit) | values)
    execution = locked()
    queueing.check_fence(unit, ended)
    if outcome.status is Status.COMPLETED and execution.graph["steps"][unit.step_name].get("keeps_calls"):
        calls.forget(tx.connection, unit)
    walk = _walk(execution)
    if job_exit_code is not None:
        walk.note_exit_code(unit.lane, outcome.status, job_exit_code)
    if unit.kind != LISTENER:
        walk.ended(unit.lane, outcome.status, outcome.exit_code, lost=lost, began=began)
    elif execution.verdict is not None:
        return _end_job(execution, execution.verdict)
    elif outcome.status is Status.COMPLETED:
        walk.begin()
    else:
        return _close_job(execution, outcome)
    return _apply(execution, walk)


def stop_partitions(tx: RepositoryTransaction, step: Unit) -> None:
    """End the partitions that are still queued. The others notice the stop at their next commit."""
    if partitions.stop_queued(tx.connection, step) and partitions.first_open(tx.connection, step) is None:
        close_step(tx, step, partitions.outcome(tx.connection, step))


def _auxiliary_ended(tx: RepositoryTransaction, unit: Unit, outcome: Outcome) -> None:
    by_kind = {kind: extension for extension in tx.repository.extensions for kind in extension.auxiliary_kinds}
    _AUXILIARY_KIND.choose(unit.kind, by_kind).auxiliary_ended(tx, unit, outcome)


def _partition_ended(
    tx: RepositoryTransaction, partition: Unit, outcome: Outcome, *, has_ready_successor: bool
) -> None:
    """Set the next partition going if the plan is paced or ordered, or end the step after its last."""
    assert partition.parent_id is not None
    connection = tx.connection
    if partition.pacing == LIMITED and (waiting := partitions.first_waiting(connection, partition)):
        queueing.requeue(tx, lock(tx, waiting.execution_id, waiting.root_id), waiting, node_id=waiting.node_id)
        return
    if partition.pacing in (SENT, UNSENT) and (unsent := partitions.take_unsent(connection, partition)):
        tx.offers.append(unsent)
        tx.unsent = unsent
        return
    if has_ready_successor:
        return
    step = get_unit(connection, partition.parent_id)
    if step.phase != Phase.WAITING:
        return
    following = partitions.first_open(connection, step, after=partition)
    if following is None:
        close_step(tx, step, partitions.outcome(connection, step))
    elif following.phase == Phase.WAITING and outcome.status is Status.COMPLETED:
        execution = lock(tx, step.execution_id, step.root_id)
        queueing.requeue(tx, execution, following, node_id=following.node_id)
    elif following.phase == Phase.WAITING:
        # A restart must not apply this partition's rows after those of a later one.
        stop_partitions(tx, step)


def close_step(tx: RepositoryTransaction, step: Unit, outcome: Outcome) -> None:
    """End a step whose partitions, flow or child job have ended.

    If user code is to run at that point, the step is queued again instead, in the stage CLOSE.
    """
    execution = lock(tx, step.execution_id, step.root_id)
    if execution.graph["steps"][step.step_name].get("closes"):
        queueing.requeue(tx, execution, step, stage=CLOSE, verdict=outcome)
    else:
        end_unit(tx, step, outcome)


def _walk(execution: LockedExecution) -> Walk:
    return Walk(execution.graph, execution.position, stopping=execution.stopping)


def _apply(execution: LockedExecution, walk: Walk, *, held: bool = False) -> None:
    tx = execution.tx
    # Saved first: an action may end another unit of this execution, which reads the position again.
    execution.update(position=walk.position)
    for action in walk.actions:
        if isinstance(action, Start):
            queueing.add_step(tx, execution, action, held=held)
        elif isinstance(action, Abandon):
            step = (steps_of(execution.instance_id), units.c.step_name == action.name, units.c.start == action.start)
            # By id, or MySQL would wait for the locks of the other rows that it scans.
            step_id = tx.connection.scalar(sa.select(units.c.id).where(*step))
            tx.connection.execute(units.update().where(units.c.id == step_id).values(status=Status.ABANDONED.value))
        elif action.scope == JOB:
            _close_job(execution, _outcome_of_flow(execution, action))
        else:
            close_step(tx, get_unit(tx.connection, int(action.scope)), _outcome_of_flow(execution, action))


def _close_job(execution: LockedExecution, outcome: Outcome) -> None:
    # A job that is stopped before any worker touched it must end even if there is no worker.
    if AFTER_JOB not in execution.graph["steps"] or (execution.stopping and execution.started_at is None):
        return _end_job(execution, outcome)
    execution.update(verdict=outcome)
    walk = _walk(execution)
    walk.ask(AFTER_JOB)
    return _apply(execution, walk)


def _end_job(execution: LockedExecution, outcome: Outcome) -> None:
    tx = execution.tx
    ended = executions.update().where(executions.c.id == execution.id).values(ended_at=now(), verdict=None)
    tx.connection.execute(
        ended, {"status": outcome.status.value, "exit_code": outcome.exit_code, "error": outcome.error}
    )
    execution.status, execution.verdict = outcome.status.value, None
    if "limits" in execution.graph:
        admission.request(tx, execution.id)
    for extension in tx.repository.extensions:
        extension.ended(execution, outcome)
    if execution.parent_unit_id is not None:
        close_step(tx, get_unit(tx.connection, execution.parent_unit_id), outcome)


def _outcome_of_flow(execution: LockedExecution, finish: Finish) -> Outcome:
    if finish.status is not Status.FAILED:
        return Outcome(finish.status, finish.exit_code)
    error, cause = None, finish.result.get("cause")
    if cause is not None:
        query = sa.select(units.c.error).where(steps_of(execution.instance_id), units.c.step_name == cause)
        error = execution.tx.connection.scalar(query.order_by(units.c.id.desc()).limit(1))
    if "problem" in finish.result:
        kind, message = finish.result["problem"]
        error = Failure(kind, message, error and (error.root_cause or str(error)), error and error.traceback, cause)
    elif error is None:
        error = Failure("FlowFailed", f"The flow reached a fail, with the exit code {finish.exit_code!r}.", step=cause)
    return Outcome(finish.status, finish.exit_code, error)
