"""`ctx.last_run`: the completed instance that comes before another, in the order that `run_order` gives.

Nothing is stored until a step asks. The answer is then kept for the instance, so that it never changes.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

import sqlalchemy as sa

from batch_celery.engine import definitions, run_overlap
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.run_order import NEAR, UNDATED, Place
from batch_celery.errors import StepError
from batch_celery.model import codec
from batch_celery.model.last_run import LastRun
from batch_celery.model.params import Params
from batch_celery.model.status import Status
from batch_celery.repository.columns import AnyRow, upsert
from batch_celery.repository.schema import executions, instances, kept_runs, last_runs

_COPIED = ("params", "job_state", "ended_at")
_IS_COMPLETED = executions.c.status == Status.COMPLETED.value
_RUNNING = [status.value for status in Status if status.is_running]
_INSTANCES = sa.select(instances.c.id, instances.c.params)
_KEPT = sa.select(kept_runs.c.instance_id, kept_runs.c.identifying, kept_runs.c.ended_at)
_ANSWERS = sa.select(*(last_runs.c[name] for name in _COPIED))
_PAGE = 500


def of_instance(
    repository: Repository, job_name: str, instance_id: int, per: tuple[str, ...] | None = ()
) -> LastRun | None:
    """This commits by itself, whatever becomes of the caller's transaction. `per` is the job's `last_run_per`."""
    # On SQLite the answers are in the second file. Ids are used again if the first is deleted or restored without it.
    launches = sa.select(executions.c.created_at).filter_by(instance_id=instance_id).order_by(executions.c.number)
    with repository.read() as connection:
        launched = connection.scalars(launches).all()
    key = {"instance_id": instance_id, "launched_at": launched[0]}
    answer = _ANSWERS.filter_by(**key)
    with repository.connect_live() as connection:
        row = connection.execute(answer).first()
    if row is None:
        with repository.read() as connection, repository.live_beside(connection) as live:
            own = _place(connection, instance_id, per or ())
            _check_series(job_name, own, per)
            # A run that is refused gets no answer. So it is in nobody's way, and its restart looks afresh.
            run_overlap.check(connection, live, job_name, own, per or ())
            found = _find(connection, job_name, own, per or ())
        with repository.connect_live() as connection:
            # Of several partitions that ask at once, the first decides for all.
            upsert(connection, last_runs, key, {} if found is None else found._asdict())
            row = connection.execute(answer).one()
    _confirm(repository, job_name, instance_id, per or (), launched[-1])
    if row.params is None:
        return None
    return LastRun(Params(codec.loads(row.params)), codec.loads(row.job_state), row.ended_at)


def purging(tx: RepositoryTransaction, instance_id: int) -> None:
    """An instance's executions are about to be deleted. Keep a copy if a later instance may go on from it."""
    connection, unwanted = tx.connection, [instance_id]
    query = _completion(instance_id).join(instances, instances.c.id == executions.c.instance_id)
    query = query.add_columns(executions.c.job_name, instances.c.params.label("identifying"))
    if (run := connection.execute(query).first()) is not None:
        upsert(connection, kept_runs, {"instance_id": instance_id}, run._asdict())
        definition_id = connection.execute(query.with_only_columns(executions.c.definition_id)).scalar_one()
        per = definitions.load(tx.repository, connection, definition_id).get("last_run_per", ())
        rows = connection.execute(_KEPT.filter_by(job_name=run.job_name)).all()
        places = Place.of(next(row for row in rows if row.instance_id == instance_id), per).peers(rows, per)
        ids = {place.instance_id for place in places}
        last_success = max(rows, key=lambda row: row.ended_at).instance_id  # For the metric.
        unwanted = sorted(ids - {max(places).instance_id, max(ids), last_success})
    # A copy keeps its answer, which shows an earlier run that this one has covered its rows.
    with tx.repository.live_beside(connection) as live:
        for each in unwanted:
            connection.execute(kept_runs.delete().where(kept_runs.c.instance_id == each))
            live.execute(last_runs.delete().where(last_runs.c.instance_id == each))


@lru_cache(maxsize=64)
def _confirm(repository: Repository, job_name: str, instance_id: int, per: tuple[str, ...], at: datetime) -> None:
    """Two runs may both pass the check before either has stored its answer. `at` keys the cache."""
    with repository.read() as connection, repository.live_beside(connection) as live:
        run_overlap.check(connection, live, job_name, _place(connection, instance_id, per), per)


def _place(connection: sa.Connection, instance_id: int, per: Sequence[str]) -> Place:
    return Place.of(connection.execute(_INSTANCES.filter_by(id=instance_id)).one(), per)


def _check_series(job_name: str, own: Place, per: Sequence[str] | None) -> None:
    """Only the user knows whether a parameter picks the rows, as a customer does, or just names the run."""
    if per is None and (names := own.undated_names()):
        raise StepError(
            f"Job {job_name!r} reads ctx.last_run, and its runs can differ in {', '.join(map(repr, names))}. So one "
            "could go on from another's watermark, and miss rows. If each value has rows of its own, as a customer "
            f"does, give the job last_run_per={names!r}. If all runs go through the same rows, give it "
            "last_run_per=[]. Then restart."
        )
    if missing := [name for name in per or () if name not in codec.loads(own.identifying)]:
        raise StepError(
            f"Job {job_name!r} has last_run_per={missing[0]!r}, but this run has no identifying parameter of that "
            "name. Launch it with one, or correct the name."
        )


def _find(connection: sa.Connection, job_name: str, own: Place, per: Sequence[str]) -> AnyRow | None:
    others = _others(job_name, own.instance_id)
    # These are read first, so that one which completes meanwhile is in at least one of the lists.
    running = own.peers(connection.execute(others.where(executions.c.status.in_(_RUNNING))), per)
    # Executions are read before the copies, and a purge copies before it deletes. So no instance slips between them.
    places = _candidates(connection, others.where(_IS_COMPLETED), own, per)
    kept = own.peers(connection.execute(_KEPT.filter_by(job_name=job_name)), per)
    places += kept
    if own.moment == UNDATED:
        best = max(places, key=lambda place: place.instance_id, default=None)
        between = [
            place for place in running if (best.instance_id if best else 0) < place.instance_id < own.instance_id
        ]
    else:
        if not all(place.precedes(own) for place in kept):
            purged = _INSTANCES.filter_by(job_name=job_name, purged_as=Status.COMPLETED.value)
            places += own.peers(connection.execute(purged), per)
        best = max((place for place in places if place.precedes(own)), default=None)
        between = [place for place in running if place.precedes(own) and (best is None or best < place)]
    if between:
        raise StepError(
            f"ctx.last_run of job {job_name!r} would be the run with {max(between)}, which is still running. "
            "Both would cover the same rows. Restart this one after that, and give the job "
            f"limits=[{run_overlap.limit(per)}]."
        )
    if best is None:
        return None
    copy = sa.select(*(kept_runs.c[name] for name in _COPIED)).where(kept_runs.c.instance_id == best.instance_id)
    if run := connection.execute(_completion(best.instance_id)).first() or connection.execute(copy).first():
        return run
    raise StepError(
        f"ctx.last_run of job {job_name!r} would be the run with {best}, which has "
        "been purged. A purge keeps only the latest run. Give this one its starting point as a parameter."
    )


def _candidates(
    connection: sa.Connection, completed: sa.Select[int, str], own: Place, per: Sequence[str]
) -> list[Place]:
    """Completed runs among which the last one is. A long history is seldom decoded in full."""
    if own.moment != UNDATED:
        near = own.peers(connection.execute(completed.where(own.may_be_near())), per)
        if any(place.precedes(own) and own.moment - place.moment <= NEAR for place in near):
            return near
        return own.peers(connection.execute(completed), per)
    page = newest = completed.order_by(instances.c.id.desc()).limit(_PAGE if per else 1)
    while rows := connection.execute(page).all():
        if places := own.peers(rows, per):
            return places
        page = newest.where(instances.c.id < rows[-1].id)
    return []


def _others(job_name: str, instance_id: int) -> sa.Select[int, str]:
    query = _INSTANCES.join(executions, executions.c.instance_id == instances.c.id)
    return query.where(
        instances.c.job_name == job_name, executions.c.job_name == job_name, instances.c.id != instance_id
    )


def _completion(instance_id: int) -> sa.Select[str, str, datetime]:
    query = sa.select(executions.c.params, executions.c.job_state, executions.c.ended_at)
    return (
        query.where(executions.c.instance_id == instance_id, _IS_COMPLETED)
        .order_by(executions.c.number.desc())
        .limit(1)
    )
