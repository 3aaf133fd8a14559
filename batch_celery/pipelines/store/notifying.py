"""Tells pipelines what has become of the jobs that they watch.

The sender only inserts rows: a notice in the pipeline's inbox, and an evaluation unit that will read it. It takes none
of the pipeline's locks, so a step that ends a job can neither wait for a pipeline nor deadlock with one.
"""

from collections.abc import Iterable

from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model.results import Outcome
from batch_celery.pipelines.rules.notices import ChangedNotice, Notice, StatusNotice
from batch_celery.pipelines.store import evaluation_units, inbox, watch_rows


def send(tx: RepositoryTransaction, pipeline_id: int, notice: Notice) -> None:
    inbox.post(tx.connection, pipeline_id, notice)
    evaluation_units.wake(tx, pipeline_id)


def status_changed(execution: LockedExecution, outcome: Outcome) -> None:
    """A job has ended, been restarted or been abandoned."""
    _send_to_watchers(execution.tx, StatusNotice.of(execution.job_name, execution.instance_id, execution.id, outcome))


def members_changed(tx: RepositoryTransaction, pipeline_id: int, names: Iterable[str]) -> None:
    """A pipeline's members with these job names have been added, become final or been cancelled."""
    for name in sorted(watch_rows.watched_names(tx.connection).intersection(names)):
        _send_to_watchers(tx, ChangedNotice(name, pipeline_id), but=pipeline_id)


def _send_to_watchers(tx: RepositoryTransaction, notice: Notice, but: int | None = None) -> None:
    for pipeline_id in watch_rows.watchers(tx.connection, notice.instance_id, notice.name):
        if pipeline_id != but:
            send(tx, pipeline_id, notice)
