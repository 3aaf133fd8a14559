"""What became of each due time."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final

import sqlalchemy as sa

from batch_celery.engine.executions import LockedExecution, lock
from batch_celery.engine.launching import latest_execution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model.status import Status
from batch_celery.repository.columns import AnyRow
from batch_celery.repository.schema import executions, instances
from batch_celery.schedules.store.cursors import Cursor
from batch_celery.schedules.store.tables import cursors, due_times

RUNNING: Final = "RUNNING"
SKIPPED: Final = "SKIPPED"
REFUSED: Final = "REFUSED"
UNFINISHED: Final = (Status.FAILED.value, Status.STOPPED.value)
GAPS: Final = (*UNFINISHED, Status.ABANDONED.value, SKIPPED, REFUSED)


@dataclass(frozen=True)
class DueRun:
    """One due time, and its run."""

    job_name: str
    schedule: str
    due: datetime
    """In the schedule's time zone."""
    status: str
    """RUNNING, or how its latest execution ended. With no run, SKIPPED by an operator or REFUSED."""
    instance_id: int | None
    execution_id: int | None
    launched: bool
    """False if the run was there already, as after a launch by hand."""
    note: str | None
    ended_at: datetime | None
    backfill_id: int | None


def _load(cursor: Cursor, row: AnyRow) -> DueRun:
    due = cursor.rules.timetable.local(row.due)
    backfill_id = row.cursor_id if cursor.token or row.cursor_id != cursor.id else None
    rest = (row.status, row.instance_id, row.execution_id, row.launched, row.note, row.ended_at)
    return DueRun(cursor.job_name, cursor.name, due, *rest, backfill_id)


def _of(cursor: Cursor) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(due_times).where(due_times.c.cursor_id == cursor.id)


def _newest(
    connection: sa.Connection, cursor: Cursor, *where: sa.ColumnElement[bool], limit: int | None = 1
) -> list[DueRun]:
    rows = connection.execute(_of(cursor).where(*where).order_by(due_times.c.due.desc()).limit(limit))
    return [_load(cursor, row) for row in rows]


def between(
    connection: sa.Connection, cursor: Cursor, after: datetime | None = None, until: datetime | None = None
) -> list[DueRun]:
    where = [due_times.c.due > after] if after else []
    where += [due_times.c.due <= until] if until else []
    return _newest(connection, cursor, *where, limit=None)[::-1]


def with_status(connection: sa.Connection, cursor: Cursor, statuses: Iterable[str], limit: int) -> list[DueRun]:
    return _newest(connection, cursor, due_times.c.status.in_(list(statuses)), limit=limit)


def last(connection: sa.Connection, cursor: Cursor) -> DueRun | None:
    """The latest due time that had a run."""
    return next(iter(_newest(connection, cursor, due_times.c.status.not_in([SKIPPED, REFUSED]))), None)


def of_instance(connection: sa.Connection, cursor: Cursor, instance_id: int) -> list[DueRun]:
    return _newest(connection, cursor, due_times.c.instance_id == instance_id, limit=None)


def counts(connection: sa.Connection, cursor: Cursor) -> dict[tuple[str, bool], int]:
    """How many due times have each status, and whether the cursor launched them."""
    keys = (due_times.c.status, due_times.c.launched)
    query = sa.select(*keys, sa.func.count()).where(due_times.c.cursor_id == cursor.id).group_by(*keys)
    return {(status, launched): count for status, launched, count in connection.execute(query)}


def _same_schedule(cursor: Cursor) -> sa.Select[int]:
    return sa.select(cursors.c.id).filter_by(job_name=cursor.job_name, name=cursor.name)


def gaps(connection: sa.Connection, cursor: Cursor, limit: int) -> tuple[int, list[DueRun]]:
    """How many due times the schedule or its backfills have left undone, and the latest of them."""
    other = due_times.alias("other")
    failed_again = sa.and_(other.c.status.in_(GAPS), other.c.cursor_id > due_times.c.cursor_id)
    replaced = sa.exists().where(
        other.c.cursor_id.in_(_same_schedule(cursor)),
        other.c.due == due_times.c.due,
        sa.or_(other.c.status == Status.COMPLETED.value, failed_again),
    )
    found = sa.select(due_times).where(due_times.c.status.in_(GAPS), ~replaced)
    found = found.where(due_times.c.cursor_id.in_(_same_schedule(cursor)))
    total = connection.execute(found.with_only_columns(sa.func.count(due_times.c.due))).scalar_one()
    rows = connection.execute(found.order_by(due_times.c.due.desc()).limit(limit)).all()
    return total, [_load(cursor, row) for row in reversed(rows)]


def latest_instance(connection: sa.Connection, cursor: Cursor, due: datetime) -> AnyRow | None:
    """The newest instance that the schedule or any of its backfills has run for this due time."""
    query = sa.select(instances).join(due_times, due_times.c.instance_id == instances.c.id)
    query = query.where(due_times.c.cursor_id.in_(_same_schedule(cursor)), due_times.c.due == due)
    return connection.execute(query.order_by(instances.c.id.desc()).limit(1)).first()


def lock_instance(connection: sa.Connection, job_name: str, key: str) -> AnyRow | None:
    query = sa.select(instances).filter_by(job_name=job_name, params_key=key)
    return connection.execute(query.with_for_update()).first()


def add_without_run(
    connection: sa.Connection, cursor: Cursor, dues: Iterable[datetime], status: str, note: str
) -> None:
    same = {"cursor_id": cursor.id, "status": status, "launched": False, "note": note}
    if rows := [same | {"due": due} for due in dues]:
        connection.execute(due_times.insert(), rows)


def add(
    tx: RepositoryTransaction, cursor: Cursor, due: datetime, execution_id: int, *, launched: bool, note: str | None
) -> None:
    """Make an execution the run of a due time. Its lock keeps it from ending unnoticed meanwhile."""
    root_id = tx.connection.scalar(sa.select(executions.c.root_id).where(executions.c.id == execution_id))
    execution = lock(tx, execution_id, root_id)
    if is_running := Status(execution.status).is_running:
        _follow(execution)
    run = {"instance_id": execution.instance_id, "execution_id": execution_id, "launched": launched, "note": note}
    status = RUNNING if is_running else execution.status
    tx.connection.execute(due_times.insert().values(cursor_id=cursor.id, due=due, status=status, **run))


def lock_latest(tx: RepositoryTransaction, instance_id: int) -> LockedExecution:
    tx.connection.execute(sa.select(instances.c.id).where(instances.c.id == instance_id).with_for_update())
    latest = latest_execution(tx.connection, instance_id)
    assert latest is not None, "A purge keeps the runs whose deadline is still watched."
    return lock(tx, latest.id, latest.root_id)


def _follow(execution: LockedExecution) -> None:
    execution.position["scheduled"] = True
    execution.update(position=execution.position)


def restarted(execution: LockedExecution) -> None:
    if set_status(execution, RUNNING, None):
        _follow(execution)


def set_status(execution: LockedExecution, status: str, ended_at: datetime | None) -> bool:
    """Returns whether the execution is the run of any due time."""
    update = due_times.update().where(due_times.c.instance_id == execution.instance_id)
    values = {"status": status, "execution_id": execution.id, "ended_at": ended_at}
    return bool(execution.tx.connection.execute(update.values(values)).rowcount)


def purge(connection: sa.Connection, cursor: Cursor, instance_id: int) -> None:
    """Delete an instance's due times, and earlier ones that had no run.

    A backfill keeps its due times until it is purged itself, since its status and counts are made from them.
    """
    if cursor.token:
        runless = {"instance_id": None, "execution_id": None, "note": "Its run has been purged."}
        connection.execute(due_times.update().filter_by(cursor_id=cursor.id, instance_id=instance_id).values(runless))
        return
    own = due_times.delete().where(due_times.c.cursor_id == cursor.id)
    for run in of_instance(connection, cursor, instance_id):
        connection.execute(own.where(due_times.c.due == run.due))
        connection.execute(own.where(due_times.c.due < run.due, due_times.c.instance_id.is_(None)))


def has_run(connection: sa.Connection, cursor: Cursor) -> bool:
    return bool(_newest(connection, cursor, due_times.c.instance_id.is_not(None)))
