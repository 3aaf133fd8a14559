"""Taking ownership of a unit. What the owner then commits is in `commits`."""

import os
import uuid
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.faults import is_contention
from batch_celery.engine import queueing, stopping
from batch_celery.engine.offers import ClaimFilter, Start, due_units, place_of
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import UNIT_COLUMNS, Unit
from batch_celery.errors import RepositoryUnavailable
from batch_celery.model import limits
from batch_celery.model.settings import DATABASE
from batch_celery.model.status import Status
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, executions, units


@dataclass(frozen=True)
class Owner:
    """Who is claiming."""

    node_id: str
    node_name: str
    task_id: str | None


_BY_ID = units.c.id == sa.bindparam("unit")
_HAS_NO_TIME_LIMIT = sa.and_(units.c.time_limit.is_(None), units.c.soft_time_limit.is_(None))
_CLAIM_ANY = units.update().values(
    phase=Phase.RUNNING,
    status=Status.STARTED.value,
    attempt=units.c.attempt + 1,
    claimed_at=now(),
    offer_at=now(),
    started_at=sa.func.coalesce(units.c.started_at, now()),
)
_CLAIM = _CLAIM_ANY.where(queueing.UNCHANGED)
_CLAIM_RETURNING = _CLAIM.returning(*UNIT_COLUMNS, stopping.IS_ASKED)
_CLAIMED = sa.select(*UNIT_COLUMNS).where(units.c.claim == sa.bindparam("token"), units.c.phase == Phase.RUNNING)
_CLAIMED_BY_ID = _CLAIMED.where(_BY_ID)


def claim(repository: Repository, unit_id: int, attempt: int, owner: Owner) -> tuple[Unit, bool] | None:
    """Become the unit's one owner, if it is still ready at `attempt`. Also says whether its job is stopping."""
    values = {"unit": unit_id, "as_attempt": attempt, "in_phase": Phase.READY} | _claim_columns(owner)
    try:
        if repository.main.dialect.can_select_and_update_at_once:
            return _claim_at_once(repository, _CLAIM_RETURNING, values)
        return _claim_and_read(repository, values)
    except (RepositoryUnavailable, DBAPIError) as error:
        if isinstance(error, DBAPIError) and not is_contention(error):
            raise
        # The claim may have succeeded although its answer was lost. If so, the row has this claim's token.
        return _claim_and_read(repository, values)


def claim_after(
    repository: Repository, claim_filter: ClaimFilter, last: Unit, owner: Owner
) -> tuple[Unit, bool] | None:
    """Claim the next unit after `last` that has the database handler, the same priority and turn, and no time limit."""
    due = due_units(claim_filter, repository.extensions, Start.SAME_TURN)
    place = {"by_handler": DATABASE, "count": 1, **place_of(last.offer)}
    if not repository.main.dialect.can_select_and_update_at_once:
        with repository.read() as connection:
            found = connection.execute(_offers_after(due), place).first()
        return found and claim(repository, found.id, found.attempt, owner)
    values = place | _claim_columns(owner)
    try:
        return _claim_at_once(repository, _claim_after(due), values)
    except RepositoryUnavailable:
        with repository.read() as connection:
            return _read_claim(repository, connection, _CLAIMED, {"token": values["claim"]})


@lru_cache(maxsize=4)
def _offers_after(due: sa.Select[int]) -> sa.Select[int, int]:
    return due.where(_HAS_NO_TIME_LIMIT).with_only_columns(units.c.id, units.c.attempt)


@lru_cache(maxsize=4)
def _claim_after(due: sa.Select[int]) -> sa.Executable:
    chosen = due.where(_HAS_NO_TIME_LIMIT).with_for_update(skip_locked=True, key_share=True)
    return _CLAIM_ANY.where(units.c.id == chosen.correlate(None).scalar_subquery()).returning(
        *UNIT_COLUMNS, stopping.IS_ASKED
    )


def _claim_columns(owner: Owner) -> dict[str, Any]:
    return {
        "node_id": owner.node_id,
        "task_id": owner.task_id,
        "node_name": owner.node_name[: limits.NAME_LENGTH],
        "claim": uuid.uuid4().hex,
        "pid": os.getpid(),
    }


def _claim_at_once(
    repository: Repository, statement: sa.Executable, values: dict[str, Any]
) -> tuple[Unit, bool] | None:
    with repository.read() as connection:
        row = connection.execute(statement, values).first()
    return None if row is None else (Unit(*row[:-1]), row[-1])


def _claim_and_read(repository: Repository, values: dict[str, Any]) -> tuple[Unit, bool] | None:
    # With one writer, it is BEGIN that keeps waiting for the write lock.
    with repository.main.transaction() if repository.main.dialect.has_one_writer else repository.read() as connection:
        connection.execute(_CLAIM, values)
        return _read_claim(repository, connection, _CLAIMED_BY_ID, {"unit": values["unit"], "token": values["claim"]})


def _read_claim(
    repository: Repository, connection: sa.Connection, query: sa.Executable, values: dict[str, Any]
) -> tuple[Unit, bool] | None:
    if (row := connection.execute(query, values).first()) is None:
        return None
    unit = Unit(*row)
    return unit, stopping.stop_asked(repository, connection, unit.execution_id)


def mark_started(repository: Repository, execution_id: int) -> None:
    status = sa.case((executions.c.status == Status.STARTING.value, Status.STARTED.value), else_=executions.c.status)
    first = (executions.c.id == execution_id, executions.c.started_at.is_(None))
    started = executions.update().where(*first).values(started_at=now(), status=status)
    repository.transact(lambda tx: tx.connection.execute(started))
