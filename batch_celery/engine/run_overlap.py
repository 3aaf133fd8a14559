"""Keeps two runs that read `ctx.last_run` from covering the same rows. They go one at a time, and in order.

Only a run that has read its last run can be in another's way, since any other has no watermark to go on from.
"""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from batch_celery.engine.instance_keys import NEW_PREFIX
from batch_celery.engine.run_order import UNDATED, Place
from batch_celery.errors import StepError
from batch_celery.model.status import Status
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import executions, instances, kept_runs, last_runs

_FIRST_PAGE = 50
_RUNS = sa.select(
    instances.c.id,
    instances.c.params,
    instances.c.params_key,
    executions.c.id.label("execution_id"),
    executions.c.status,
).join(executions, executions.c.instance_id == instances.c.id)
_later = executions.alias()
_UNFINISHED = _RUNS.where(
    executions.c.status.in_([each.value for each in Status if each not in (Status.COMPLETED, Status.ABANDONED)]),
    ~sa.exists().where(_later.c.instance_id == executions.c.instance_id, _later.c.number > executions.c.number),
)


def check(connection: sa.Connection, live: sa.Connection, job_name: str, own: Place, per: Sequence[str]) -> None:
    # This comes first, so that a run which completes meanwhile is seen by one of the two checks.
    for row in connection.execute(_UNFINISHED.where(executions.c.job_name == job_name)).all():
        if row.id != own.instance_id and own.peers([row], per) and has_read(live, row.id):
            remedy = (
                f"is still running. Restart this one after that, and give the job limits=[{limit(per)}]."
                if load_status(row.status).is_running
                else f"ended {row.status}. Restart that execution first, and then this one. Or abandon it, if the rows "
                "that it has committed may be written again."
            )
            raise StepError(
                f"This run of job {job_name!r} could cover the same rows as execution {row.execution_id}, which has "
                f"read ctx.last_run and {remedy}"
            )
    key = connection.execute(sa.select(instances.c.params_key).filter_by(id=own.instance_id)).scalar_one()
    if not _is_repeat(own, key) and (later := covering_run(connection, live, job_name, own, per)):
        raise StepError(
            f"The run of job {job_name!r} with {later} has gone on from ctx.last_run and completed, so it has covered "
            "this run's rows. Abandon this run. To run these parameters all the same, launch them with --new "
            "(new=True), or backfill them with --again."
        )


def covering_run(
    connection: sa.Connection, live: sa.Connection, job_name: str, own: Place, per: Sequence[str]
) -> Place | None:
    """A completed run that does not come before `own`, and has read its last run."""

    def covers(place: Place) -> bool:
        return place.instance_id > own.instance_id if own.moment == UNDATED else not place.precedes(own)

    for place, key in _completed(connection, live, job_name, own, per):
        if covers(place):
            return place
        if not _is_repeat(place, key):
            break  # This run has passed the same check, so all that ended before it come before it.
    # Executions are read before the copies, and a purge copies before it deletes.
    copies = sa.select(kept_runs.c.instance_id, kept_runs.c.identifying).filter_by(job_name=job_name)
    kept = own.peers(connection.execute(copies), per)
    return next((place for place in kept if covers(place) and has_read(live, place.instance_id)), None)


def has_read(live: sa.Connection, instance_id: int) -> bool:
    return bool(_readers(live, [instance_id]))


def limit(per: Sequence[str]) -> str:
    """The `Limit` that keeps the runs of one series apart, as code."""
    return f"Limit(1, per={list(per)!r})" if per else "Limit(1)"


def _is_repeat(place: Place, key: str) -> bool:
    """A day that is launched as a new instance is meant to repeat work."""
    return place.moment != UNDATED and key.startswith(NEW_PREFIX)


def _completed(
    connection: sa.Connection, live: sa.Connection, job_name: str, own: Place, per: Sequence[str]
) -> Iterator[tuple[Place, str]]:
    """The completed runs of the series that have read their last run, with their keys. The latest to end is first."""
    query = _RUNS.where(executions.c.job_name == job_name, executions.c.status == Status.COMPLETED.value)
    query, start, size = query.order_by(executions.c.ended_at.desc(), executions.c.id.desc()), 0, _FIRST_PAGE
    while rows := connection.execute(query.offset(start).limit(size)).all():
        keys = {row.id: row.params_key for row in rows if row.id != own.instance_id}
        places = own.peers((row for row in rows if row.id in keys), per)
        readers = _readers(live, [place.instance_id for place in places])
        yield from ((place, keys[place.instance_id]) for place in places if place.instance_id in readers)
        start, size = start + size, 4 * size


def _readers(live: sa.Connection, ids: Sequence[int]) -> set[int]:
    """Those of these instances that have read their last run."""
    among = last_runs.c.instance_id.in_(sa.bindparam("ids", ids, expanding=True, literal_execute=True))
    return set(live.scalars(sa.select(last_runs.c.instance_id).where(among))) if ids else set()
