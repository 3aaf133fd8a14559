"""Errands: auxiliary units that belong to no execution, with which an extension has user code run on a worker.

An errand runs at least once, now or at a later time. It is taken, claimed and fenced like any other unit. It has no
step to fail, so whatever goes wrong only makes it come again. Its row is deleted when it is done.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from batch_celery.engine import queueing
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import ERRAND, RUN, Unit, phase_of
from batch_celery.model import codec
from batch_celery.model.settings import DATABASE, LOCAL
from batch_celery.model.status import EXECUTING, Status
from batch_celery.model.stored import Format
from batch_celery.repository.columns import AnyRow, clock, now
from batch_celery.repository.schema import Phase, units

QUEUE = "batch.errands"
"""No broker has this queue. A worker that has an errand's code takes it, whatever queues it listens to."""
PRIORITY = 1000
"""Above that of steps, so that an errand gets the next free slot however long a plan is."""
NO_EXECUTION = 0

_LONGEST_PAUSE = 300.0
_FORMAT = Format("errand")
_NEW = {
    **dict.fromkeys(("execution_id", "root_id", "instance_id"), NO_EXECUTION),
    "kind": ERRAND,
    "stage": RUN,
    "lane": "",
    "start": 0,
    "visit": 0,
    "queue": QUEUE,
    "priority": PRIORITY,
    "status": Status.STARTING.value,
    "exit_code": EXECUTING,
    "transferable": True,
    "has_step_database": False,
}
_IS_QUEUED = phase_of(units).in_([Phase.READY, Phase.SLEEPING])
_IS_DUE = sa.or_(
    sa.and_(units.c.phase == Phase.READY, units.c.handler == DATABASE, units.c.priority == PRIORITY),
    units.c.wake_at <= now(),
)
_ERRANDS = sa.select(units.c.id, units.c.job_name, units.c.step_name)


@dataclass(frozen=True)
class Errand:
    """The code of one of a job's errands."""

    run: Callable[[Repository, Unit], None]
    """Called outside any transaction. The unit's `parent_id` is the errand's subject."""
    follows_runs: bool = False
    """Whether a process that lives only for one run takes it too, as `job.run` does."""


Errands = Mapping[tuple[str, str], Errand]
"""By the name of the job and the name of the errand."""


def add(
    tx: RepositoryTransaction,
    job_name: str,
    name: str,
    data: Mapping[str, Any] | None = None,
    *,
    subject: int = 0,
    at: datetime | None = None,
) -> None:
    """Queue an errand, for now or for a time on the database's clock. This takes no lock.

    `subject` is any number by which the extension finds it again, such as an instance's id.
    """
    about = {"job_name": job_name, "step_name": name, "parent_id": subject}
    values = _NEW | about | {"checkpoint": codec.dumps(_FORMAT.stamp(data or {}))}
    tx.connection.execute(units.insert().values(created_at=now(), **values, **_queued(at)))
    tx.wakes_nodes = True


def data_of(unit: Unit) -> dict[str, Any]:
    return _FORMAT.open(codec.loads(unit.checkpoint or "{}"))


def remove(tx: RepositoryTransaction, job_name: str, name: str, subject: int = 0) -> None:
    """Delete the matching errands that are not running."""
    _delete_queued(tx, tx.connection.execute(_matching(job_name, name, subject)).all())


def remove_unclaimed(
    tx: RepositoryTransaction, job_names: Collection[str], names: Collection[str], age: float
) -> list[AnyRow]:
    """Delete the errands of these jobs and names that no worker has taken for `age` seconds, and return them."""
    old = _ERRANDS.where(_IS_DUE, units.c.kind == ERRAND, units.c.step_name.in_(names), units.c.offer_at < now(-age))
    rows = tx.connection.execute(old.add_columns(units.c.parent_id))
    return _delete_queued(tx, [row for row in rows if row.job_name in job_names])


def finish(tx: RepositoryTransaction, unit: Unit) -> None:
    """End a claim. What else the transaction writes is then written once, since this raises if the claim was lost."""
    queueing.delete_auxiliary(tx, unit)


def repeat(tx: RepositoryTransaction, unit: Unit) -> None:
    """Queue an errand again whose owner failed or was lost: at once the first time, and then after longer pauses."""
    pause = min(2.0 ** min(unit.stalls - 1, 10), _LONGEST_PAUSE)
    at = clock(tx.connection) + timedelta(seconds=pause) if unit.stalls else None
    again = units.update().where(queueing.UNCHANGED).values(stalls=unit.stalls + 1, **_queued(at))
    if tx.connection.execute(again, queueing.fence(unit)).rowcount != 1:
        raise queueing.superseded(unit)
    tx.wakes_nodes = True


def due(connection: sa.Connection, among: Errands) -> list[int]:
    """The ids of those of these errands that wait for a worker."""
    return _ids(connection, _ERRANDS.where(_IS_DUE, units.c.kind == ERRAND), among)


def first_overdue(connection: sa.Connection, among: Errands, age: float) -> AnyRow | None:
    """The `id` and `attempt` of one that has waited for `age` seconds. It has never been cut off."""
    # One that has killed a pool process could kill a whole worker from the spare slot.
    where = (_IS_DUE, units.c.kind == ERRAND, units.c.offer_at <= now(-age), units.c.stalls == 0)
    rows = connection.execute(_ERRANDS.add_columns(units.c.attempt).where(*where)).all()
    return min((row for row in rows if (row.job_name, row.step_name) in among), key=lambda row: row.id, default=None)


def running(connection: sa.Connection, among: Errands) -> list[int]:
    return _ids(connection, _ERRANDS.where(units.c.phase == Phase.RUNNING, units.c.kind == ERRAND), among)


def keep_for(tx: RepositoryTransaction, node_id: str, unit_ids: Collection[int]) -> None:
    """Give errands to a node that is no worker. It then finds them among its local units."""
    local = _queued(None) | {"handler": LOCAL, "node_id": node_id}
    for unit_id in unit_ids:
        tx.connection.execute(units.update().where(units.c.id == unit_id, _IS_QUEUED).values(local))


def _queued(at: datetime | None) -> dict[str, object]:
    phase = Phase.READY if at is None else Phase.SLEEPING
    return {"phase": phase, "wake_at": at, "offer_at": at or now(), "handler": DATABASE, "node_id": None}


def _matching(job_name: str, name: str, subject: int) -> sa.Select[int, str, str]:
    return _ERRANDS.filter_by(instance_id=NO_EXECUTION, parent_id=subject, step_name=name, job_name=job_name)


def _ids(connection: sa.Connection, query: sa.Select[int, str, str], among: Errands) -> list[int]:
    return sorted(row.id for row in connection.execute(query) if (row.job_name, row.step_name) in among)


def _delete_queued(tx: RepositoryTransaction, rows: Collection[AnyRow]) -> list[AnyRow]:
    """Returns those that it has deleted, and no other process has."""
    # One by one: given a list, MySQL may scan the table and wait for other rows' locks.
    return [
        row for row in rows if tx.connection.execute(units.delete().filter_by(id=row.id).where(_IS_QUEUED)).rowcount
    ]
