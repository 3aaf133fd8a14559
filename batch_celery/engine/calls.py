"""What has become of the calls of a `ForEach`, by their items' keys. The rows go when the step completes."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

import sqlalchemy as sa

from batch_celery.engine import queueing
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit, steps_of
from batch_celery.repository.columns import ID, LONG_TEXT
from batch_celery.repository.schema import NAME, TOKEN, WORD, required, table, units

calls = table(
    "batch_call",
    sa.Column("instance_id", ID, primary_key=True, autoincrement=False),
    sa.Column("step_name", NAME, primary_key=True),
    sa.Column("visit", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("item_key", TOKEN, primary_key=True),
    sa.Column("partition_name", NAME),
    required("item", TOKEN),
    required("state", WORD),
    sa.Column("data", LONG_TEXT),
    sa.Index("batch_call_by_state", "instance_id", "state", "item"),
)

_AT_ONCE = 500


class State:
    OPEN: Final = "open"
    """The call is yet to succeed. `data` has its retries, if it has been made."""
    RETURNED: Final = "returned"
    """`data` has the result, which the writer is yet to get."""
    SKIPPED: Final = "skipped"
    """The skip is recorded, but the item's chunk is still open."""
    DONE: Final = "done"
    """The item's chunk has committed."""


class StoredCall(NamedTuple):
    item_key: str
    partition_name: str | None
    item: str
    """A digest of what tells this item from another with the same key."""
    state: str
    data: str | None = None


def find(connection: sa.Connection, unit: Unit, keys: Sequence[str]) -> dict[str, StoredCall]:
    query = sa.select(*(calls.c[name] for name in StoredCall._fields)).filter_by(**_step_of(unit))
    pages = (connection.execute(query.where(calls.c.item_key.in_(page))).all() for page in _pages(keys))
    return {row.item_key: StoredCall(*row) for page in pages for row in page}


def unwritten(connection: sa.Connection, unit: Unit) -> list[StoredCall]:
    """The calls of this unit's work that are open, or whose results the writer is yet to get."""
    own = _step_of(unit) | {"partition_name": unit.partition_name}
    query = sa.select(*(calls.c[name] for name in StoredCall._fields)).filter_by(**own)
    return [
        StoredCall(*row) for row in connection.execute(query.where(calls.c.state.in_([State.OPEN, State.RETURNED])))
    ]


def count_done(connection: sa.Connection, unit: Unit, items: Collection[str]) -> dict[str, int]:
    """How many items with each of these digests have committed."""
    query = sa.select(calls.c.item, sa.func.count()).filter_by(**_step_of(unit), state=State.DONE).group_by("item")
    pages = (connection.execute(query.where(calls.c.item.in_(page))).all() for page in _pages(list(items)))
    return {item: count for page in pages for item, count in page}


def store(connection: sa.Connection, unit: Unit, rows: Sequence[StoredCall]) -> None:
    """Add or replace rows. The caller has passed the fence."""
    _delete(connection, unit, [row.item_key for row in rows])
    connection.execute(calls.insert(), [_step_of(unit) | row._asdict() for row in rows])


def reserve(tx: RepositoryTransaction, unit: Unit, rows: Sequence[StoredCall]) -> None:
    """Take keys for a partition before it uses them. Raises IntegrityError if another partition has one of them."""
    _pass_fence(tx, unit)
    # In one order, so that two partitions cannot each wait for a key that the other has.
    store(tx.connection, unit, sorted(rows, key=lambda row: row.item_key))


def release(tx: RepositoryTransaction, unit: Unit, keys: Sequence[str]) -> None:
    """Give up the keys of open calls."""
    _pass_fence(tx, unit)
    _delete(tx.connection, unit, keys)


def rescue(tx: RepositoryTransaction, unit: Unit, rows: Sequence[StoredCall]) -> str | None:
    """Store rows for a claim that cannot commit, or does not know whether it has. Returns the unit's checkpoint."""
    checkpoint = _pass_fence(tx, unit)
    found = find(tx.connection, unit, [row.item_key for row in rows]).values()
    taken = {each.item_key for each in found if each.state != State.OPEN}
    if new := [row for row in rows if row.item_key not in taken]:
        store(tx.connection, unit, new)
    return checkpoint


def count_fresh_restarts(connection: sa.Connection, unit: Unit) -> int:
    """How many of the step's visits began because a restart ran the completed step again, and not in a loop."""
    query = sa.select(units.c.execution_id, units.c.visit).filter_by(step_name=unit.step_name).order_by(units.c.id)
    rows = connection.execute(query.where(steps_of(unit.instance_id))).all()
    return sum(one.execution_id != other.execution_id and one.visit != other.visit for one, other in pairwise(rows))


def forget(connection: sa.Connection, step: Unit) -> None:
    connection.execute(calls.delete().filter_by(**_step_of(step)))


def purge(connection: sa.Connection, instance_id: int) -> None:
    connection.execute(calls.delete().filter_by(instance_id=instance_id))


def _pass_fence(tx: RepositoryTransaction, unit: Unit) -> str | None:
    """Lock the unit, if this claim still owns it, and return its checkpoint."""
    locked = sa.select(units.c.checkpoint).where(queueing.UNCHANGED).with_for_update()
    if (own := tx.connection.execute(locked, queueing.fence(unit)).first()) is None:
        raise queueing.superseded(unit)
    checkpoint: str | None = own.checkpoint
    return checkpoint


def _delete(connection: sa.Connection, unit: Unit, keys: Sequence[str]) -> None:
    own = calls.delete().filter_by(**_step_of(unit), partition_name=unit.partition_name)
    for page in _pages(keys):
        connection.execute(own.where(calls.c.item_key.in_(page), calls.c.state != State.DONE))


def _step_of(unit: Unit) -> dict[str, object]:
    return {"instance_id": unit.instance_id, "step_name": unit.step_name, "visit": unit.visit}


def _pages(values: Sequence[str]) -> list[Sequence[str]]:
    return [values[start : start + _AT_ONCE] for start in range(0, len(values), _AT_ONCE)]
