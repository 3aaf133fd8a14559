"""Committing as a unit's owner: its checkpoint, its counts and its skipped items, all behind the fence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine import calls, queueing, stopping
from batch_celery.engine.calls import StoredCall
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.errors import SkipLimitExceeded
from batch_celery.model.results import Counts, SkippedItem
from batch_celery.repository.columns import now
from batch_celery.repository.schema import COUNT_COLUMNS, SKIP_COLUMNS, skips, units


class Pace(NamedTuple):
    """How long it took to gain how much progress. The sums give the time left."""

    seconds: float = 0.0
    progress: float = 0.0


@dataclass
class Commit:
    """What a chunk or a tasklet's call adds to its unit."""

    checkpoint: str
    counts: Counts = field(default_factory=Counts)
    skipped: list[SkippedItem] = field(default_factory=list)
    progress: float | None = None
    """None leaves it as it is."""
    total_skip_limit: int | None = None
    pace: Pace = field(default_factory=Pace)
    calls: list[StoredCall] = field(default_factory=list)


_COMMIT = (
    units.update()
    .where(queueing.UNCHANGED)
    .values({column: units.c[column] + sa.bindparam(name) for name, column in COUNT_COLUMNS.items()})
    # Only a chunk or a call counts as progress. Any later owner could repeat another commit, such as a writer's finish.
    .values(stalls=sa.case((sa.bindparam("advances", type_=sa.Boolean), 0), else_=units.c.stalls))
    # A running unit is not on offer, so this column holds the time of its last commit. `waiting_for` reads it.
    .values(offer_at=now())
    .values(progress=sa.func.coalesce(sa.bindparam("share", type_=sa.Double), units.c.progress))
    .values(timed_seconds=units.c.timed_seconds + sa.bindparam("took", type_=sa.Double))
    .values(timed_progress=units.c.timed_progress + sa.bindparam("gained", type_=sa.Double))
)
_COMMIT_RETURNING = _COMMIT.returning(stopping.IS_ASKED)
_OWNED = sa.select(units.c.id).where(queueing.UNCHANGED)


def commit(tx: RepositoryTransaction, unit: Unit, work: Commit) -> bool:
    """Store a checkpoint behind the fence, and return whether the job is stopping."""
    return send_commit(tx, unit, work)()


def send_commit(tx: RepositoryTransaction, unit: Unit, work: Commit) -> Callable[[], bool]:
    """Like `commit`, but the checkpoint can travel with the COMMIT, which then raises if it fails the fence.

    The unit is neither checked nor locked before that, unless the result is asked for.
    """
    values = {name: getattr(work.counts, name) for name in COUNT_COLUMNS} | queueing.fence(unit)
    values |= {"checkpoint": work.checkpoint, "share": work.progress, "advances": work.counts.commits > 0}
    values |= {"took": work.pace.seconds, "gained": work.pace.progress}
    is_stopping = _send_checkpoint(tx, unit, values)
    if work.calls or work.skipped:
        is_stopping()
    if work.calls:
        calls.store(tx.connection, unit, work.calls)
    # This comes last because it may lock the partition's step. The lock order is the partition, then its step.
    if work.skipped:
        _store_skips(tx, unit, work)
    return is_stopping


def _send_checkpoint(tx: RepositoryTransaction, unit: Unit, values: dict[str, Any]) -> Callable[[], bool]:
    if tx.repository.main.dialect.can_select_and_update_at_once:
        return tx.send(_COMMIT_RETURNING, values, if_no_row=partial(queueing.superseded, unit)).scalar
    queueing.update_fenced(tx, unit, _COMMIT, **values)
    is_stopping = stopping.stop_asked(tx.repository, tx.connection, unit.execution_id)
    return lambda: is_stopping


def _store_skips(tx: RepositoryTransaction, unit: Unit, work: Commit) -> None:
    connection = tx.connection
    if work.total_skip_limit is not None:
        if unit.parent_id is not None:
            # Lock the step, or two partitions could each use up what is left of the limit.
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
    rows = [place | {column: getattr(item, name) for name, column in SKIP_COLUMNS.items()} for item in work.skipped]
    connection.execute(skips.insert(), tx.repository.main.dialect.encodable(connection, rows))


def skip_count(repository: Repository, unit: Unit) -> int:
    """How many items the unit has skipped under earlier owners."""
    skipped = units.c.read_skip_count + units.c.process_skip_count + units.c.write_skip_count
    with repository.read() as connection:
        return int(connection.execute(sa.select(skipped).where(units.c.id == unit.id)).scalar_one())


def check_owner(connection: sa.Connection, unit: Unit) -> None:
    if connection.scalar(_OWNED, queueing.fence(unit)) is None:
        raise queueing.superseded(unit)
