"""Taking ownership of a unit. What the owner then commits is in `commits`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db import queued
from batch_celery.db.faults import is_contention
from batch_celery.engine import partitions, queueing, stopping
from batch_celery.engine.offers import ClaimFilter, Start, due_units, place_of
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import SENT, UNIT_COLUMNS, UNSENT, Offer, Unit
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


Claimed: TypeAlias = tuple[Unit, bool]
"""A unit, and whether its job is stopping."""

_BY_ID = units.c.id == sa.bindparam("unit")
_HAS_NO_TIME_LIMIT = sa.and_(units.c.time_limit.is_(None), units.c.soft_time_limit.is_(None))
_CLAIM_ANY = units.update().values(
    phase=Phase.RUNNING,
    status=Status.STARTED.value,
    attempt=units.c.attempt + 1,
    claimed_at=now(),
    offer_at=now(),
    started_at=sa.func.coalesce(units.c.started_at, now()),
    **{name: sa.bindparam(f"new_{name}") for name in ("node_id", "task_id", "node_name", "claim", "pid")},
)
_CLAIM = _CLAIM_ANY.where(queueing.UNCHANGED)
_CLAIMED_COLUMNS = (*UNIT_COLUMNS, stopping.IS_ASKED)
_CLAIM_RETURNING = _CLAIM.returning(*_CLAIMED_COLUMNS)
_CLAIMED = sa.select(*UNIT_COLUMNS).where(units.c.claim == sa.bindparam("token"), units.c.phase == Phase.RUNNING)
_CLAIMED_BY_ID = _CLAIMED.where(_BY_ID)

NEXT_PARTITION = partitions.successors(units, Phase.READY).where(
    sa.or_(units.c.node_id.is_(None), units.c.node_id == sa.bindparam("new_node_id")),
    # One whose message has been sent is left to that message. Taking it would narrow the plan's window.
    sa.case((units.c.pacing == UNSENT, True), (units.c.pacing == SENT, False), else_=units.c.offer_at <= now()),
)
"""The later partitions that a process may go on to. It needs no `ClaimFilter`, having just run one of the same plan."""


def claim_first(query: sa.Select[int]) -> sa.Update:
    """A statement that claims the first unit of a query that is not locked, and that has no time limit."""
    chosen = query.where(_HAS_NO_TIME_LIMIT).limit(sa.literal_column("1"))
    chosen = chosen.with_for_update(skip_locked=True, key_share=True)
    return _CLAIM_ANY.where(units.c.id == chosen.correlate(None).scalar_subquery())


_CLAIM_NEXT_PARTITION = claim_first(NEXT_PARTITION).returning(*_CLAIMED_COLUMNS)
# By name, since asking for its id would take a round trip. It is among the newest entries of the index of open units.
_CLAIM_NEW_STEP = claim_first(
    sa.select(units.c.id)
    .where(units.c.phase == sa.literal_column(f"'{Phase.READY}'"), units.c.handler == DATABASE, units.c.turn == 0)
    .where(units.c.priority == sa.bindparam("of_priority"), units.c.parent_id.is_(None))
    .where(units.c.execution_id == sa.bindparam("of_execution"), units.c.step_name == sa.bindparam("of_step"))
    .order_by(units.c.id.desc())
).returning(*_CLAIMED_COLUMNS)


def claim(repository: Repository, unit_id: int, attempt: int, owner: Owner) -> Claimed | None:
    """Become the unit's one owner, if it is still ready at `attempt`."""
    values = _values_by_id(unit_id, attempt, owner)
    try:
        if repository.main.dialect.can_select_and_update_at_once:
            return _claim_at_once(repository, _CLAIM_RETURNING, values)
        return _claim_and_read(repository, values)
    except (RepositoryUnavailable, DBAPIError) as error:
        if isinstance(error, DBAPIError) and not is_contention(error):
            raise
        # The claim may have succeeded although its answer was lost. If so, the row has this claim's token.
        return _claim_and_read(repository, values)


def claim_after(repository: Repository, claim_filter: ClaimFilter, last: Unit, owner: Owner) -> Claimed | None:
    """Claim the next unit after `last` that has the database handler, the same priority and turn, and no time limit."""
    due = due_units(claim_filter, repository.extensions, Start.SAME_TURN)
    place = {"by_handler": DATABASE, "count": 1, **place_of(last.offer)}
    if not repository.main.dialect.can_select_and_update_at_once:
        with repository.read() as connection:
            found = connection.execute(_offers_after(due), place).first()
        return found and claim(repository, found.id, found.attempt, owner)
    values = place | owner_values(owner)
    try:
        return _claim_at_once(repository, _claim_after(due), values)
    except RepositoryUnavailable:
        with repository.read() as connection:
            return _read_claim(repository, connection, _CLAIMED, {"token": values["new_claim"]})


def claim_ahead(tx: RepositoryTransaction, last: Unit) -> Callable[[], Claimed | None] | None:
    """In the transaction that ends the claim of `last`: claim the unit that its process is to run next, if any.

    That is the step which was reserved, or else the next partition that has no message. The result is to be asked for
    after the commit.
    """
    reserver = tx.reserver
    is_one_statement = tx.repository.main.dialect.can_select_and_update_at_once
    if reserver is None:
        return None
    if tx.reserved is not None:
        (offer, inserted), owner = tx.reserved, reserver.next_owner()
        if not is_one_statement:
            return _claim_within(tx, offer._replace(id=inserted.scalar()), owner)
        step = {"of_execution": offer.execution_id, "of_step": offer.step_name, "of_priority": offer.priority}
        answer = tx.send(_CLAIM_NEW_STEP, step | owner_values(owner))
    elif tx.unsent is not None and reserver.wants(tx.unsent):
        tx.offers.remove(tx.unsent)
        return _claim_within(tx, tx.unsent, reserver.next_owner())
    elif is_one_statement and last.is_partition and last.handler == DATABASE and reserver.may_go_on():
        answer = tx.send(_CLAIM_NEXT_PARTITION, partitions.place(last) | owner_values(reserver.next_owner()))
    else:
        return None
    return lambda: claimed_from(answer.first())


def _claim_within(tx: RepositoryTransaction, offer: Offer, owner: Owner) -> Callable[[], Claimed | None]:
    values = _values_by_id(offer.id, offer.attempt, owner)
    if tx.repository.main.dialect.can_select_and_update_at_once:
        answer = tx.send(_CLAIM_RETURNING, values)
        return lambda: claimed_from(answer.first())
    claimed = _claim_on(tx.repository, tx.connection, values)
    return lambda: claimed


def claimed_from(row: Sequence[Any] | None) -> Claimed | None:
    """`row` has the `UNIT_COLUMNS`, and then whether the job is stopping."""
    return None if row is None else (Unit(*row[:-1]), row[-1])


@lru_cache(maxsize=4)
def _offers_after(due: sa.Select[int]) -> sa.Select[int, int]:
    return due.where(_HAS_NO_TIME_LIMIT).with_only_columns(units.c.id, units.c.attempt)


@lru_cache(maxsize=4)
def _claim_after(due: sa.Select[int]) -> sa.Executable:
    return claim_first(due).returning(*_CLAIMED_COLUMNS)


def _values_by_id(unit_id: int, attempt: int, owner: Owner) -> dict[str, Any]:
    return {"unit": unit_id, "as_attempt": attempt, "in_phase": Phase.READY} | owner_values(owner)


def owner_values(owner: Owner) -> dict[str, Any]:
    """The parameters that every statement which claims has."""
    return {
        "new_node_id": owner.node_id,
        "new_task_id": owner.task_id,
        "new_node_name": owner.node_name[: limits.NAME_LENGTH],
        "new_claim": os.urandom(16).hex(),
        "new_pid": os.getpid(),
    }


def _claim_at_once(repository: Repository, statement: sa.Executable, values: dict[str, Any]) -> Claimed | None:
    with repository.read() as connection:
        return claimed_from(queued.send(connection, statement, values).first())


def _claim_and_read(repository: Repository, values: dict[str, Any]) -> Claimed | None:
    # With one writer, it is BEGIN that keeps waiting for the write lock.
    with repository.main.transaction() if repository.main.dialect.has_one_writer else repository.read() as connection:
        return _claim_on(repository, connection, values)


def _claim_on(repository: Repository, connection: sa.Connection, values: dict[str, Any]) -> Claimed | None:
    connection.execute(_CLAIM, values)
    return _read_claim(repository, connection, _CLAIMED_BY_ID, {"unit": values["unit"], "token": values["new_claim"]})


def _read_claim(
    repository: Repository, connection: sa.Connection, query: sa.Executable, values: dict[str, Any]
) -> Claimed | None:
    if (row := connection.execute(query, values).first()) is None:
        return None
    unit = Unit(*row)
    return unit, stopping.stop_asked(repository, connection, unit.execution_id)


def mark_started(repository: Repository, execution_id: int) -> None:
    status = sa.case((executions.c.status == Status.STARTING.value, Status.STARTED.value), else_=executions.c.status)
    first = (executions.c.id == execution_id, executions.c.started_at.is_(None))
    started = executions.update().where(*first).values(started_at=now(), status=status)
    repository.transact(lambda tx: tx.connection.execute(started))
