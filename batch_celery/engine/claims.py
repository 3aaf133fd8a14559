"""Taking ownership of a unit, and committing as its owner."""

import os
import uuid
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.encodings import encodable
from batch_celery.db.faults import is_contention
from batch_celery.engine import queueing, stopping
from batch_celery.engine.offers import ClaimFilter, due_units
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import UNIT_COLUMNS, Unit
from batch_celery.errors import RepositoryUnavailable, SkipLimitExceeded
from batch_celery.model import limits
from batch_celery.model.results import Counts, SkippedItem
from batch_celery.model.settings import DATABASE
from batch_celery.model.status import Status
from batch_celery.repository.columns import now
from batch_celery.repository.schema import COUNT_COLUMNS, Phase, executions, skips, stop_requests, units


@dataclass(frozen=True)
class Owner:
    node_id: str
    node_name: str
    task_id: str | None


@dataclass
class Commit:
    """What a chunk or a tasklet's call adds to its unit."""

    checkpoint: str
    counts: Counts = field(default_factory=Counts)
    skipped: list[SkippedItem] = field(default_factory=list)
    progress: float | None = None
    total_skip_limit: int | None = None


# Spelt out, because SQLAlchemy drops the tables' names from a subquery in RETURNING.
_STOP_ASKED = sa.literal_column(
    f"(EXISTS (SELECT 1 FROM {executions.name} e WHERE e.id = {units.name}.execution_id AND e.status = 'STOPPING')"
    f" OR EXISTS (SELECT 1 FROM {stop_requests.name} r WHERE r.execution_id = {units.name}.execution_id))",
    sa.Boolean,
)
_BY_ID = units.c.id == sa.bindparam("unit")
_HAS_NO_TIME_LIMIT = sa.and_(units.c.time_limit.is_(None), units.c.soft_time_limit.is_(None))
_TAKE = units.update().values(
    phase=Phase.RUNNING,
    status=Status.STARTED.value,
    attempt=units.c.attempt + 1,
    claimed_at=now(),
    offer_at=now(),
    started_at=sa.func.coalesce(units.c.started_at, now()),
)
_CLAIM = _TAKE.where(queueing.UNCHANGED)
_CLAIM_RETURNING = _CLAIM.returning(*UNIT_COLUMNS, _STOP_ASKED)
_CLAIMED = sa.select(*UNIT_COLUMNS).where(units.c.claim == sa.bindparam("token"), units.c.phase == Phase.RUNNING)
_CLAIMED_BY_ID = _CLAIMED.where(_BY_ID)
_COMMIT = (
    units.update()
    .where(queueing.UNCHANGED)
    .values({column: units.c[column] + sa.bindparam(name) for name, column in COUNT_COLUMNS.items()})
    # A commit that holds no chunk or call, such as a writer's finish, is one that every successor can make again.
    .values(stalls=sa.case((sa.bindparam("advances", type_=sa.Boolean), 0), else_=units.c.stalls))
    # A running unit is not on offer, so the column is free to tell `waiting_for` of its claim or last commit.
    .values(offer_at=now())
)
_COMMIT_RETURNING = _COMMIT.returning(_STOP_ASKED)
_STATUS = sa.select(executions.c.status).where(executions.c.id == sa.bindparam("execution"))
_OWNED = sa.select(units.c.id).where(queueing.UNCHANGED)


def claim(repository: Repository, unit_id: int, attempt: int, owner: Owner) -> tuple[Unit, bool] | None:
    """Become the unit's one owner, if it is still ready at `attempt`. Also says whether its job is stopping."""
    values = {"unit": unit_id, "as_attempt": attempt, "in_phase": Phase.READY} | _signature(owner)
    try:
        if repository.main.is_postgresql:
            return _claim_at_once(repository, _CLAIM_RETURNING, values)
        return _claim_and_read(repository, values)
    except (RepositoryUnavailable, DBAPIError) as error:
        if isinstance(error, DBAPIError) and not is_contention(error):
            raise
        # The claim may have gone through although its answer was lost. The token tells.
        return _claim_and_read(repository, values)


def claim_after(
    repository: Repository, claim_filter: ClaimFilter, last: Unit, owner: Owner
) -> tuple[Unit, bool] | None:
    """Claim the next database-mode unit of the same priority as `last`, of those that have no time limit."""
    due = due_units(claim_filter, repository.extensions, after=True)
    place = {"by_handler": DATABASE, "count": 1, "of_priority": last.priority, "after": last.id}
    if not repository.main.is_postgresql:
        with repository.read() as connection:
            found = connection.execute(_offers_after(due), place).first()
        return found and claim(repository, found.id, found.attempt, owner)
    values = place | _signature(owner)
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
    return _TAKE.where(units.c.id == chosen.correlate(None).scalar_subquery()).returning(*UNIT_COLUMNS, _STOP_ASKED)


def _signature(owner: Owner) -> dict[str, Any]:
    return vars(owner) | {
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
    # SQLite needs BEGIN in order to wait for its lock.
    with repository.main.transaction() if repository.main.is_sqlite else repository.read() as connection:
        connection.execute(_CLAIM, values)
        return _read_claim(repository, connection, _CLAIMED_BY_ID, {"unit": values["unit"], "token": values["claim"]})


def _read_claim(
    repository: Repository, connection: sa.Connection, query: sa.Executable, values: dict[str, Any]
) -> tuple[Unit, bool] | None:
    if (row := connection.execute(query, values).first()) is None:
        return None
    unit = Unit(*row)
    return unit, stop_asked(repository, connection, unit.execution_id)


def commit(tx: RepositoryTransaction, unit: Unit, work: Commit) -> bool:
    """Store a checkpoint behind the fence, and return whether the job is stopping."""
    connection = tx.connection
    values = {name: getattr(work.counts, name) for name in COUNT_COLUMNS} | queueing.fence(unit)
    values |= {"checkpoint": work.checkpoint, "progress": work.progress, "advances": work.counts.commits > 0}
    if tx.repository.main.is_postgresql:
        if (stopping_now := connection.scalar(_COMMIT_RETURNING, values)) is None:
            raise queueing.superseded(unit)
    else:
        queueing.update_fenced(tx, unit, _COMMIT, **values)
        stopping_now = stop_asked(tx.repository, connection, unit.execution_id)
    # Last, since this may lock the partition's step, and everyone else locks the partition first.
    if work.skipped:
        _store_skips(tx, unit, work)
    return bool(stopping_now)


def _store_skips(tx: RepositoryTransaction, unit: Unit, work: Commit) -> None:
    connection = tx.connection
    if work.total_skip_limit is not None:
        if unit.parent_id is not None:
            # Partitions take turns here, or two of them could each use up the same allowance.
            connection.execute(sa.select(units.c.id).where(units.c.id == unit.parent_id).with_for_update())
        same_work = {"instance_id": unit.instance_id, "step_name": unit.step_name, "visit": unit.visit}
        earlier = sa.select(sa.func.count()).select_from(skips).filter_by(**same_work)
        total = len(work.skipped) + connection.execute(earlier).scalar_one()
        if total > work.total_skip_limit:
            last = work.skipped[-1]
            raise SkipLimitExceeded(
                f"Step {unit.step_name!r} would skip {total} items in all, and its total_limit is "
                f"{work.total_skip_limit}. The last one: {last.error_type}: {last.error.rstrip('.')}. "
                "Mend the cause or raise the limit, then restart."
            )
    place = {
        "instance_id": unit.instance_id,
        "execution_id": unit.execution_id,
        "unit_id": unit.id,
        "visit": unit.visit,
    }
    rows = [vars(skipped) | place for skipped in work.skipped]
    for row in rows:
        row["step_name"], row["partition_name"] = row.pop("step"), row.pop("partition")
    connection.execute(skips.insert(), encodable(connection, rows))


def stop_asked(repository: Repository, connection: sa.Connection, execution_id: int) -> bool:
    # The request first: it is deleted only after the status has changed.
    if execution_id in stopping.requests(repository, connection):
        return True
    return bool(connection.scalar(_STATUS, {"execution": execution_id}) == Status.STOPPING)


def skip_count(repository: Repository, unit: Unit) -> int:
    """How much of its allowance the unit used under earlier owners."""
    skipped = units.c.read_skip_count + units.c.process_skip_count + units.c.write_skip_count
    with repository.read() as connection:
        return int(connection.execute(sa.select(skipped).where(units.c.id == unit.id)).scalar_one())


def check_owner(connection: sa.Connection, unit: Unit) -> None:
    if connection.scalar(_OWNED, queueing.fence(unit)) is None:
        raise queueing.superseded(unit)


def mark_started(repository: Repository, execution_id: int) -> None:
    status = sa.case((executions.c.status == Status.STARTING.value, Status.STARTED.value), else_=executions.c.status)
    first = (executions.c.id == execution_id, executions.c.started_at.is_(None))
    started = executions.update().where(*first).values(started_at=now(), status=status)
    repository.transact(lambda tx: tx.connection.execute(started))
