"""`ctx.last_run`: the completed instance that comes before another.

Instances whose identifying parameters hold a date or a time are in the order of that, so that running an old day
neither sees a later day's watermark nor moves it back. Others are in the order of their launch.

Nothing is stored until a step asks. The answer is then kept for the instance, so that it never changes.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.errors import StepError
from batch_celery.model import codec
from batch_celery.model.last_run import LastRun
from batch_celery.model.params import Params
from batch_celery.model.status import Status
from batch_celery.model.text import without_secrets
from batch_celery.repository.columns import AnyRow, upsert
from batch_celery.repository.schema import executions, instances, kept_runs, last_runs

_ISO_START = re.compile(r"\d{4}-\d\d(-\d\d|$)")
_UNDATED = datetime.min.replace(tzinfo=UTC)
_COPIED = ("params", "job_state", "ended_at")
_IS_COMPLETED = executions.c.status == Status.COMPLETED.value
_RUNNING = [status.value for status in Status if status.is_running]


class _Place(NamedTuple):
    """Where an instance stands among those of its job."""

    moment: datetime
    instance_id: int
    identifying: str


def of_instance(repository: Repository, job_name: str, instance_id: int) -> LastRun | None:
    """This commits by itself, whatever becomes of the caller's transaction."""
    # On SQLite the answers are in the second file. Ids are used again if the first is deleted or restored without it.
    launches = sa.select(executions.c.created_at).filter_by(instance_id=instance_id).order_by(executions.c.number)
    with repository.read() as connection:
        first_launch, *restarts = connection.scalars(launches)
    key = {"instance_id": instance_id, "launched_at": first_launch}
    answer = sa.select(*(last_runs.c[name] for name in _COPIED)).filter_by(**key)
    with repository.connect_live() as connection:
        row = connection.execute(answer).first()
    if restarts:
        _check_restart(repository, job_name, instance_id, row)
    if row is None:
        with repository.read() as connection:
            found = _find(connection, job_name, instance_id)
        with repository.connect_live() as connection:
            # Of several partitions that ask at once, the first decides for all.
            upsert(connection, last_runs, key, {} if found is None else found._asdict())
            row = connection.execute(answer).one()
    if row.params is None:
        return None
    return LastRun(Params(codec.loads(row.params)), codec.loads(row.job_state), row.ended_at)


def purging(tx: RepositoryTransaction, instance_id: int) -> None:
    """An instance's executions are about to be deleted. Keep a copy if a later instance may go on from it."""
    connection = tx.connection
    with tx.repository.live_beside(connection) as live:
        live.execute(last_runs.delete().where(last_runs.c.instance_id == instance_id))
    query = _completion(instance_id).add_columns(executions.c.job_name, instances.c.params.label("identifying"))
    if (run := connection.execute(query.join(instances, instances.c.id == executions.c.instance_id)).first()) is None:
        return
    upsert(connection, kept_runs, {"instance_id": instance_id}, run._asdict())
    kept = sa.select(kept_runs.c.instance_id, kept_runs.c.identifying, kept_runs.c.ended_at)
    rows = connection.execute(kept.where(kept_runs.c.job_name == run.job_name)).all()
    latest = {
        max(_places(rows)).instance_id,
        max(row.instance_id for row in rows),
        max(rows, key=lambda row: row.ended_at).instance_id,  # For the metric of the last success.
    }
    for row in rows:
        if row.instance_id not in latest:
            connection.execute(kept_runs.delete().where(kept_runs.c.instance_id == row.instance_id))


def _check_restart(repository: Repository, job_name: str, instance_id: int, answer: AnyRow | None) -> None:
    """Refuse to go on if another run has covered this one's rows while it stood still."""
    query = sa.select(instances.c.id, instances.c.params, executions.c.ended_at, executions.c.id.label("execution_id"))
    query = query.join(executions, executions.c.instance_id == instances.c.id).where(
        executions.c.job_name == job_name, executions.c.status.in_([Status.COMPLETED.value, *_RUNNING])
    )
    with repository.read() as connection:
        rows = connection.execute(query).all()
    runs = dict(zip(_places(rows), rows, strict=True))
    if (own := next((place for place in runs if place.instance_id == instance_id), None)) is None:
        return  # It has ended meanwhile, so the caller can commit nothing.
    # A run that was launched after its day, or a later one, had run is meant to repeat work.
    is_repeat = own.moment != _UNDATED and any(
        place.moment >= own.moment and place.instance_id < instance_id for place in runs
    )
    rivals = [] if is_repeat else sorted(place for place in runs if place > own)
    if answer is not None and (before := max((place for place in runs if _precedes(place, own)), default=None)):
        ended_at = runs[before].ended_at
        if ended_at is None or answer.ended_at is None or ended_at > answer.ended_at:
            rivals.insert(0, before)
    with repository.connect_live() as connection:
        for place in rivals:
            # One that has not read its last run has no watermark to go on from.
            if connection.execute(sa.select(last_runs.c.instance_id).filter_by(instance_id=place.instance_id)).first():
                raise StepError(
                    f"Execution {runs[place].execution_id} of job {job_name!r} has gone on from ctx.last_run while "
                    "this run stood still, so both would cover the same rows. Abandon this run, and the next one "
                    "covers whatever is left. To run these parameters all the same, launch them with --new (new=True)."
                )


def _find(connection: sa.Connection, job_name: str, instance_id: int) -> AnyRow | None:
    of_job = sa.select(instances.c.id, instances.c.params).where(instances.c.job_name == job_name)
    [own] = _places(connection.execute(of_job.where(instances.c.id == instance_id)))
    others = of_job.join(executions, executions.c.instance_id == instances.c.id)
    others = others.where(executions.c.job_name == job_name, instances.c.id != instance_id)
    # These are read first, so that one which completes meanwhile is in at least one of the lists.
    running = _places(connection.execute(others.where(executions.c.status.in_(_RUNNING))))
    completed = others.where(_IS_COMPLETED)
    if own.moment == _UNDATED:
        completed = completed.order_by(instances.c.id.desc()).limit(1)
    # Executions are read before the copies, and a purge copies before it deletes. So no instance slips between them.
    places = _places(connection.execute(completed))
    kept = _places(
        connection.execute(sa.select(kept_runs.c.instance_id, kept_runs.c.identifying).filter_by(job_name=job_name))
    )
    places += kept
    if own.moment == _UNDATED:
        best = max(places, key=lambda place: place.instance_id, default=None)
        between = [place for place in running if (best.instance_id if best else 0) < place.instance_id < instance_id]
    else:
        if not all(_precedes(place, own) for place in kept):
            places += _places(connection.execute(of_job.where(instances.c.purged_as == Status.COMPLETED.value)))
        best = max((place for place in places if _precedes(place, own)), default=None)
        between = [place for place in running if _precedes(place, own) and (best is None or best < place)]
    if between:
        raise StepError(
            f"ctx.last_run of job {job_name!r} would be the run with {_shown(max(between))}, which is still running. "
            "Both would cover the same rows. Restart this one after that, and give the job limits=[Limit(1)]."
        )
    if best is None:
        return None
    copy = sa.select(*(kept_runs.c[name] for name in _COPIED)).where(kept_runs.c.instance_id == best.instance_id)
    if run := connection.execute(_completion(best.instance_id)).first() or connection.execute(copy).first():
        return run
    raise StepError(
        f"ctx.last_run of job {job_name!r} would be the run with {_shown(best)}, which has "
        "been purged. A purge keeps only the latest run. Give this one its starting point as a parameter."
    )


def _shown(place: _Place) -> str:
    return f"{without_secrets(codec.loads(place.identifying))!r:.200}"


def _completion(instance_id: int) -> sa.Select[str, str, datetime]:
    query = sa.select(executions.c.params, executions.c.job_state, executions.c.ended_at)
    return (
        query.where(executions.c.instance_id == instance_id, _IS_COMPLETED)
        .order_by(executions.c.number.desc())
        .limit(1)
    )


def _precedes(place: _Place, own: _Place) -> bool:
    # A day that is run again as a new instance is to repeat its work, so it must not go on from itself.
    return place < own and (
        place.moment < own.moment
        or codec.canonical(codec.loads(place.identifying)) != codec.canonical(codec.loads(own.identifying))
    )


def _places(rows: Iterable[AnyRow]) -> list[_Place]:
    """Each row starts with an instance's id and its identifying parameters."""
    return [_Place(max(map(_moment, codec.loads(row[1]).values()), default=_UNDATED), row[0], row[1]) for row in rows]


def _moment(value: object) -> datetime:
    # A job with no model of its parameters gets text from a command line.
    if isinstance(value, str) and (found := _ISO_START.match(value)):
        with suppress(ValueError):
            value = datetime.fromisoformat(value if found[1] else f"{value}-01")
    if not isinstance(value, date):
        return _UNDATED
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
