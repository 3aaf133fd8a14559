"""The auxiliary units that run a pipeline's evaluations."""

from collections.abc import Collection

import sqlalchemy as sa

from batch_celery.engine import definitions, queueing
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit, auxiliaries_of
from batch_celery.model.status import Status
from batch_celery.model.stored import Format
from batch_celery.pipelines.definition.plan import EVALUATION, STEP
from batch_celery.pipelines.store import step_units
from batch_celery.pipelines.store.step_units import LatestStep
from batch_celery.repository.schema import Phase, units

# The stages of an evaluation unit.
READ = "read"
"""It reads the inbox and applies the rules."""
VERIFY = "verify"
"""It also looks for jobs that ended while a watch was being added, and so left no notice."""

_FORMAT = Format("stage of a pipeline's evaluation")
_RESTARTABLE = (Status.FAILED, Status.STOPPED)


def verifies(unit: Unit) -> bool:
    """Whether its stage is VERIFY. Raises SchemaMismatch for an unknown stage."""
    return _FORMAT.choose(unit.stage, {READ: False, VERIFY: True})


def add(tx: RepositoryTransaction, latest: LatestStep, stage: str = READ, delay: float | None = None) -> None:
    spec = definitions.load(tx.repository, tx.connection, latest.definition_id)["steps"][STEP]
    queueing.add_auxiliary(tx, latest.step, spec, latest.runner, EVALUATION, stage, delay)


def wake(tx: RepositoryTransaction, pipeline_id: int) -> None:
    """Queue an evaluation. A pipeline that failed or was stopped gets one too, as its jobs can be restarted by hand."""
    found = step_units.latest(tx.connection, pipeline_id)
    if found is not None and (found.status.is_running or (found.status in _RESTARTABLE and found.runner is None)):
        add(tx, found)


def delete_queued(tx: RepositoryTransaction, step: Unit, stages: Collection[str] = (READ,)) -> None:
    """Delete the evaluations that are still queued, because the current one does their work.

    Call this before reading the inbox. Each was committed together with its notice, so the inbox then has them all.
    """
    phases = (Phase.READY, Phase.SLEEPING)
    queued = (units.c.phase.in_(phases), units.c.stage.in_(list(stages)), units.c.attempt == 0)
    query = sa.select(units.c.id, units.c.phase, units.c.stage).where(auxiliaries_of(step))
    found = [row.id for row in tx.connection.execute(query) if row.phase in phases and row.stage in stages]
    for unit_id in found:
        tx.connection.execute(units.delete().where(units.c.id == unit_id, *queued))
