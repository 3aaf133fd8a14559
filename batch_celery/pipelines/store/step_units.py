"""Finds the unit of a pipeline's one step."""

from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.units import UNIT_COLUMNS, Unit, steps_of
from batch_celery.model.status import Status
from batch_celery.pipelines.definition.plan import STEP
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import Phase, executions, units


class LatestStep(NamedTuple):
    """The step of a pipeline's latest execution, with what else is needed to queue an evaluation for it."""

    step: Unit
    status: Status
    """Of the execution."""
    runner: str | None
    definition_id: str


def latest(connection: sa.Connection, pipeline_id: int) -> LatestStep | None:
    query = (
        sa.select(*UNIT_COLUMNS, executions.c.status, executions.c.runner, executions.c.definition_id)
        .join(executions, executions.c.id == units.c.execution_id)
        .where(steps_of(pipeline_id), units.c.step_name == STEP, units.c.kind == STEP)
    )
    row = connection.execute(query.order_by(units.c.id.desc()).limit(1)).first()
    return None if row is None else LatestStep(Unit(*row[:-3]), load_status(row[-3]), row[-2], row[-1])


def launched_by_steps(connection: sa.Connection) -> dict[int, list[int]]:
    """The waiting pipelines that a JobStep launched, by the id of their root execution."""
    waiting = (units.c.phase == Phase.WAITING, units.c.kind == STEP, units.c.root_id != units.c.execution_id)
    found: dict[int, list[int]] = {}
    for row in connection.execute(sa.select(units.c.root_id, units.c.instance_id).where(*waiting)):
        found.setdefault(row.root_id, []).append(row.instance_id)
    return found
