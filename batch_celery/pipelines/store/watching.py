"""Telling pipelines what has become of the jobs that they watch.

Whoever has news only inserts: a notice in the pipeline's inbox, and a *round*, a unit that will read the inbox.
It takes no lock of the pipeline's, so a step that ends a job can neither wait for a pipeline nor deadlock with one.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine import definitions, queueing
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import UNIT_COLUMNS, Unit, steps_of
from batch_celery.model import codec
from batch_celery.model.results import Outcome
from batch_celery.model.status import Status
from batch_celery.pipelines.plan import EVALUATION, STEP
from batch_celery.pipelines.store.tables import notices, watches
from batch_celery.repository.schema import executions, units

ANY = 0
"""In a watch: every instance of the name."""
COMING = -1
"""In a watch: the pipeline has a member of that name, and its latest execution has yet to open."""
KEPT = ""
"""In a watch: no news is wanted, but the instance must not be purged."""

# A round's stage.
READ = "read"
VERIFY = "verify"
"""It also looks for ends that were being committed while a watch was added, and so left no notice."""

# A notice's kind.
STATUS = "status"
CHANGED = "changed"
SUBMIT = "submit"

_RESTARTABLE = (Status.FAILED, Status.STOPPED)
_WATCHERS = (
    sa.select(watches.c.pipeline_id)
    .where(watches.c.instance_id.in_([ANY, sa.bindparam("instance")]), watches.c.name == sa.bindparam("job"))
    .distinct()
)


class Notice(NamedTuple):
    kind: str
    name: str
    instance_id: int
    details: dict[str, Any]


class Anchor(NamedTuple):
    """The step of a pipeline's latest execution, and how that execution stands."""

    step: Unit
    status: Status
    runner: str | None
    definition_id: str


def status_notice(name: str, instance_id: int, execution_id: int, outcome: Outcome) -> Notice:
    details = {"execution_id": execution_id, "status": outcome.status, "exit_code": outcome.exit_code}
    return Notice(STATUS, name, instance_id, details | {"lost": outcome.error is not None and outcome.error.lost})


def tell_status(execution: LockedExecution, outcome: Outcome) -> None:
    """A job has ended, been restarted or been abandoned."""
    tell(execution.tx, status_notice(execution.job_name, execution.instance_id, execution.id, outcome))


def tell(tx: RepositoryTransaction, notice: Notice, but: int | None = None) -> None:
    for pipeline_id in tx.connection.scalars(_WATCHERS, {"instance": notice.instance_id, "job": notice.name}).all():
        if pipeline_id != but:
            post(tx, pipeline_id, notice)
            wake(tx, pipeline_id)


def tell_changed(tx: RepositoryTransaction, pipeline_id: int, names: Iterable[str]) -> None:
    """Members with these names have been added, become final or been cancelled."""
    watched = sa.select(watches.c.name).where(watches.c.instance_id == ANY).distinct()
    for name in sorted(set(names).intersection(tx.connection.scalars(watched))):
        tell(tx, Notice(CHANGED, name, pipeline_id, {}), but=pipeline_id)


def post(tx: RepositoryTransaction, pipeline_id: int, notice: Notice) -> None:
    values = notice._asdict() | {"pipeline_id": pipeline_id, "details": codec.dumps(notice.details)}
    tx.connection.execute(notices.insert(), values)


def wake(tx: RepositoryTransaction, pipeline_id: int) -> None:
    """Queue a round. A pipeline that has ended gets one too, since its members can still be restarted by hand."""
    found = anchor(tx.connection, pipeline_id)
    if found is not None and (found.status.is_running or (found.status in _RESTARTABLE and found.runner is None)):
        add_round(tx, found)


def anchor(connection: sa.Connection, pipeline_id: int) -> Anchor | None:
    query = (
        sa.select(*UNIT_COLUMNS, executions.c.status, executions.c.runner, executions.c.definition_id)
        .join(executions, executions.c.id == units.c.execution_id)
        .where(steps_of(pipeline_id), units.c.step_name == STEP, units.c.kind == STEP)
    )
    row = connection.execute(query.order_by(units.c.id.desc()).limit(1)).first()
    return None if row is None else Anchor(Unit(*row[:-3]), Status(row[-3]), row[-2], row[-1])


def add_round(tx: RepositoryTransaction, at: Anchor, stage: str = READ, delay: float | None = None) -> None:
    spec = definitions.load(tx.repository, tx.connection, at.definition_id)["steps"][STEP]
    queueing.add_auxiliary(tx, at.step, spec, at.runner, EVALUATION, stage, delay)


def is_watched(connection: sa.Connection, instance_id: int) -> bool:
    """Whether a pipeline that can still run has this instance as a member, depends on it or has yet to look at it."""
    found = (sa.exists().where(table.c.instance_id == instance_id) for table in (watches, notices))
    return bool(connection.scalar(sa.select(sa.or_(*found))))
