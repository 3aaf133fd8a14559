"""What pipelines read about the engine's instances and executions."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.executions import no_such_execution
from batch_celery.engine.repository import Repository
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.queries import warnings
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import executions, instances, units

SUBMITTED = "pipeline_submissions"
"""The key under which a step with `database=` counts its submissions, in its checkpoint's `extensions`."""


class ExecutionRow(NamedTuple):
    id: int
    root_id: int | None
    instance_id: int
    number: int
    job_name: str
    definition_id: str
    runner: str | None
    status: str
    exit_code: str
    error: Failure | None
    params: str
    params_checked: bool
    created_at: datetime
    ended_at: datetime | None

    @property
    def outcome(self) -> Outcome:
        return Outcome(load_status(self.status), self.exit_code, self.error)


class InstanceRow(NamedTuple):
    params_key: str
    params: str
    """Only those that identify it."""


_EXECUTIONS = sa.select(*(executions.c[name] for name in ExecutionRow._fields))


def find(connection: sa.Connection, execution_id: int) -> ExecutionRow | None:
    row = connection.execute(_EXECUTIONS.where(executions.c.id == execution_id)).first()
    return None if row is None else ExecutionRow(*row)


def get(connection: sa.Connection, execution_id: int) -> ExecutionRow:
    if (found := find(connection, execution_id)) is None:
        raise no_such_execution(execution_id)
    return found


def latest(connection: sa.Connection, instance_id: int) -> ExecutionRow | None:
    query = _EXECUTIONS.where(executions.c.instance_id == instance_id).order_by(executions.c.number.desc())
    row = connection.execute(query.limit(1)).first()
    return None if row is None else ExecutionRow(*row)


def ended_at(connection: sa.Connection, execution_id: int) -> datetime | None:
    found = find(connection, execution_id)
    return None if found is None else found.ended_at


def warnings_of(repository: Repository, connection: sa.Connection, execution_id: int, status: str) -> set[str]:
    """Only a job that has completed has warnings."""
    return warnings.of_execution(repository, connection, execution_id) if status == Status.COMPLETED else set()


def instance(connection: sa.Connection, instance_id: int) -> InstanceRow:
    query = sa.select(instances.c.params_key, instances.c.params).filter_by(id=instance_id)
    return InstanceRow(*connection.execute(query).one())


def find_instance(connection: sa.Connection, job_name: str, key: str) -> int | None:
    found = connection.scalar(sa.select(instances.c.id).filter_by(job_name=job_name, params_key=key))
    return None if found is None else int(found)


def instance_of(connection: sa.Connection, execution_id: int) -> tuple[int, int]:
    """The instance of an execution, and the execution's number in it."""
    row = connection.execute(sa.select(executions.c.instance_id, executions.c.number).filter_by(id=execution_id)).one()
    return row.instance_id, row.number


def checkpoints_with_submissions(connection: sa.Connection, instance_id: int) -> list[str]:
    counted = units.c.checkpoint.contains(f'"{SUBMITTED}":')
    return list(connection.scalars(sa.select(units.c.checkpoint).where(units.c.instance_id == instance_id, counted)))
