"""The ways in which a pipeline's execution ends, and what each leaves of its rows."""

from dataclasses import replace

import sqlalchemy as sa

from batch_celery.engine import advance, stopping
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.model.results import STOPPED, Outcome
from batch_celery.model.status import Status
from batch_celery.pipelines.rules import job_status
from batch_celery.pipelines.store import evaluation_units, inbox, member_rows, notifying, step_units, watch_rows
from batch_celery.repository.schema import Phase


def end(execution: LockedExecution, step: Unit, outcome: Outcome) -> None:
    tx, status = execution.tx, outcome.status
    advance.end_unit(tx, step, replace(outcome, exit_code=status.value), job_exit_code=outcome.exit_code)
    if status is Status.COMPLETED:
        _stop_watching(tx.connection, execution.instance_id)


def end_cancelled(execution: LockedExecution, step: Unit) -> None:
    """End a pipeline that was cancelled as a whole. It is ABANDONED, since a restart would have nothing to run."""
    end(execution, step, STOPPED)
    stopping.mark_abandoned(execution, STOPPED.exit_code)
    _stop_watching(execution.tx.connection, execution.instance_id)


def stop_if_idle(execution: LockedExecution) -> None:
    """End a stopping pipeline at once if it has no job running. Otherwise an evaluation ends it after the last job."""
    tx, pipeline_id = execution.tx, execution.instance_id
    latest = step_units.latest(tx.connection, pipeline_id)
    if latest and latest.step.phase == Phase.WAITING and not member_rows.running_jobs(tx.connection, pipeline_id):
        evaluation_units.delete_queued(tx, latest.step, (evaluation_units.READ, evaluation_units.VERIFY))
        end(execution, latest.step, STOPPED)
        evaluation_units.wake(tx, pipeline_id)


def abandon(tx: RepositoryTransaction, pipeline_id: int) -> None:
    """Close what an abandoned pipeline has left undone, so that other pipelines stop waiting for it."""
    connection = tx.connection
    if names := member_rows.open_names(connection, pipeline_id) + watch_rows.announced(connection, pipeline_id):
        member_rows.close_open(connection, pipeline_id, job_status.AFTER_ABANDON)
        _stop_watching(connection, pipeline_id)
        notifying.members_changed(tx, pipeline_id, names)


def purge(connection: sa.Connection, pipeline_id: int) -> None:
    _stop_watching(connection, pipeline_id)
    member_rows.delete(connection, pipeline_id)


def _stop_watching(connection: sa.Connection, pipeline_id: int) -> None:
    """The pipeline can never run again, so it needs no notices and keeps no other job from being purged."""
    watch_rows.clear(connection, pipeline_id)
    inbox.clear(connection, pipeline_id)
