"""What is worth knowing about an execution although nothing is wrong, in sentences."""

from collections.abc import Iterator, Mapping

import sqlalchemy as sa

from batch_celery.engine import definitions, history
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import partitions_of, steps_of
from batch_celery.model import times
from batch_celery.model.for_each import rates_of
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.rates import Rate
from batch_celery.model.status import Status
from batch_celery.queries import history_entries
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.schema import Phase, units

_MOST_SHARERS = 5


def about(repository: Repository, record: ExecutionRecord, jobs: Mapping[str, JobDefinition]) -> list[str]:
    """`jobs` is needed for the rates, which are not stored."""
    if not record.status.is_running:
        return _late_stop(repository, record)
    with repository.read() as connection:
        return [*_turns(repository, connection, record), *_rates(connection, record, jobs)]


def _late_stop(repository: Repository, record: ExecutionRecord) -> list[str]:
    if record.status not in (Status.COMPLETED, Status.FAILED):
        return []
    entries = history_entries.of_instance(repository, record.instance_id, record.id)
    stops = [entry for entry in entries if (entry.action, entry.execution_id) == (history.STOP, record.id)]
    ending = "It finished all of its work" if record.status is Status.COMPLETED else "It failed before it could stop"
    zone = repository.settings.timezone
    return [f"The stop by {stop.by} at {times.show(stop.at, zone)} came too late. {ending}." for stop in stops[:1]]


def _turns(repository: Repository, connection: sa.Connection, record: ExecutionRecord) -> Iterator[str]:
    specs = definitions.load(repository, connection, record.definition_id)["steps"]
    if not (limits := {name: spec["max_parallel"] for name, spec in specs.items() if "max_parallel" in spec}):
        return
    open_steps = sa.select(units.c.id, units.c.step_name).where(
        steps_of(record.instance_id), units.c.step_name.in_(limits), units.c.phase == Phase.WAITING
    )
    for step_id, name in connection.execute(open_steps).all():
        waiting = (partitions_of(record.instance_id, step_id), units.c.phase == Phase.WAITING)
        if count := connection.scalar(sa.select(sa.func.count()).where(*waiting)):
            yield (
                f"Step {name!r} has max_parallel={limits[name]}, so {count:,} of its partitions "
                f"{'waits for its' if count == 1 else 'wait for their'} turn."
            )


def _rates(connection: sa.Connection, record: ExecutionRecord, jobs: Mapping[str, JobDefinition]) -> Iterator[str]:
    def rate_of(job: str, step: str) -> Rate | None:
        if job not in jobs or step not in jobs[job].steps:
            return None
        return next((rate for rate, _ in rates_of({job: {step: jobs[job].steps[step]}})), None)

    if record.job_name not in jobs or not any(rates_of({record.job_name: jobs[record.job_name].steps})):
        return
    query = sa.select(units.c.execution_id, units.c.job_name, units.c.step_name).where(units.c.phase == Phase.RUNNING)
    callers = [(each, step, rate_of(job, step)) for each, job, step in sorted(connection.execute(query.distinct()))]
    for execution_id, step, rate in callers:
        if execution_id != record.id or rate is None:
            continue
        others = sorted({each for each, _, theirs in callers if theirs == rate} - {record.id})
        names = ", ".join(f"execution {each}" for each in others[:_MOST_SHARERS])
        names += f" and {len(others) - _MOST_SHARERS:,} more" if others[_MOST_SHARERS:] else ""
        yield f"Step {step!r} calls no faster than {rate!r} allows." + (f" It shares that with {names}." * bool(others))
