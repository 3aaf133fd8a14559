"""Giving one due time its run: a new execution, or one that is there already."""

import logging
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from batch_celery.api.schedule import Schedule
from batch_celery.engine import history, instance_keys, launching, run_overlap
from batch_celery.engine.launching import NEW_PREFIX, Launch
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.run_order import UNDATED, Place
from batch_celery.errors import AlreadyComplete, AlreadyRunning, DefinitionError, NotRestartable
from batch_celery.model import codec
from batch_celery.model.status import Status
from batch_celery.repository.columns import AnyRow
from batch_celery.schedules.store import runs
from batch_celery.schedules.store.cursors import Cursor

log = logging.getLogger("batch_celery")

_FAR = timedelta(days=400)


def request_for(schedule: Schedule, due: datetime) -> Launch:
    """This calls the user's code, so no lock may be held."""
    job, compute, timetable = schedule.job, schedule.params, schedule.timetable
    if not callable(compute):
        key = launching.derived_key(f"{schedule.name} {due.isoformat()}")
        return replace(job.request(compute, new=False), key=key)

    def key_at(moment: datetime) -> str | None:
        with suppress(Exception):  # What it needs for a later time, such as a file, may not be there yet.
            return job.params.check(compute(timetable.local(next(timetable.after(moment))))).key
        return None

    request = job.request(compute(timetable.local(due)), new=False)
    # A function that reads the clock would close today when it makes up last Tuesday. So it gets no launch at all.
    if key_at(due) == request.params.key == key_at(due + _FAR):
        raise DefinitionError(
            "Its params function gives the same identifying parameters whatever time is due. Compute them from its "
            "argument, as in lambda due: {'day': due.date()}. Or give a plain dict, for a new instance each time."
        )
    return request


def launch(tx: RepositoryTransaction, cursor: Cursor, due: datetime, request: Launch) -> int | None:
    """Record the due time's run. Returns the execution's id if it was launched here. The cursor must be locked."""
    key = request.key or instance_keys.find(tx, request.job_name, request.graph, request.params)
    if cursor.rules.range is not None:
        key = _key_in_backfill(tx, cursor, due, request, key)
    instance = runs.lock_instance(tx.connection, request.job_name, key)
    shown = cursor.rules.timetable.local(due).isoformat(" ")
    if instance is not None and (twin := _twin(tx, cursor, instance)) is not None:
        note = (
            f"Its parameters are those of {twin.isoformat(' ')}, and an instance runs once. "
            "Give each due time parameters of its own."
        )
        log.error("%s launched nothing for %s. %s", cursor, shown, note)
        runs.add_without_run(tx.connection, cursor, [due], runs.REFUSED, note)
        return None
    by = f"backfill {cursor.id}" if cursor.token else "schedule"
    try:
        with history.acting(by, f"due {shown}"):
            execution_id = launching.launch(tx, replace(request, key=key))
    except (AlreadyRunning, AlreadyComplete, NotRestartable) as refusal:
        # These come before anything is written that would have to be rolled back.
        if refusal.execution_id is not None:
            note = str(refusal) if isinstance(refusal, NotRestartable) else "It had been launched already."
            runs.add(tx, cursor, due, refusal.execution_id, launched=False, note=note)
        elif instance is not None and instance.purged_as is not None:
            note = f"It had ended {instance.purged_as} already, and has been purged."
            status = Status.COMPLETED if instance.purged_as == Status.COMPLETED else Status.ABANDONED
            runs.add_without_run(tx.connection, cursor, [due], status.value, note)
        else:
            raise
        log.log(
            logging.INFO if cursor.token else logging.WARNING, "%s launched nothing for %s. %s", cursor, shown, note
        )
        return None
    runs.add(tx, cursor, due, execution_id, launched=True, note=None)
    return execution_id


def _twin(tx: RepositoryTransaction, cursor: Cursor, instance: AnyRow) -> datetime | None:
    """Another due time that has this instance. One from before the times were changed is the same run, moved."""
    dues = (run.due for run in runs.of_instance(tx.connection, cursor, instance.id))
    return next(filter(cursor.rules.timetable.includes, dues), None)


def _key_in_backfill(tx: RepositoryTransaction, cursor: Cursor, due: datetime, request: Launch, usual: str) -> str:
    """An instance that an earlier `again` has added stands for the due time, so that a failed one is restarted."""
    assert cursor.rules.range is not None
    key, latest = usual, runs.latest_instance(tx.connection, cursor, due)
    is_repeat = latest is not None and latest.params_key.startswith(NEW_PREFIX)
    if latest is not None and is_repeat and request.params.agrees_with(codec.loads(latest.params)):
        key = latest.params_key
    instance = runs.lock_instance(tx.connection, request.job_name, key)
    if not cursor.rules.range.again or (instance is not None and _twin(tx, cursor, instance) is not None):
        return key
    repeat = launching.derived_key(f"{cursor.token} {usual}")
    if instance is not None:
        last = launching.latest_execution(tx.connection, instance.id)
        if instance.purged_as is not None or last is None:
            return repeat
        if Status(last.status).is_running:
            return key
        if last.status not in runs.UNFINISHED or not request.graph["restartable"]:
            return repeat
    return repeat if key == usual and _is_covered(tx, request) else key


def _is_covered(tx: RepositoryTransaction, request: Launch) -> bool:
    """Whether a later day has gone on from `ctx.last_run`, so that only a new instance may run this one."""
    per = request.graph.get("last_run_per", ())
    own = Place.of((0, codec.dumps(request.params.identifying)), per)
    with tx.repository.live_beside(tx.connection) as live:
        return own.moment != UNDATED and bool(run_overlap.covering_run(tx.connection, live, request.job_name, own, per))
