"""Finding out whether a step's partitions have all ended, at a cost that does not grow with the plan.

A counter in the step's row would be slow. While an old snapshot is open, as under pg_dump, each update of one row costs
more than the last.
"""

from typing import Any

import sqlalchemy as sa

from batch_celery.db.queued import Answer
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import (
    OFFER_COLUMNS,
    SENT,
    STOPPABLE,
    UNIT_COLUMNS,
    UNSENT,
    Offer,
    Unit,
    lineage,
    partitions_of,
    phase_of,
)
from batch_celery.model.results import STOPPED, Outcome
from batch_celery.model.settings import BROKER, DATABASE
from batch_celery.model.status import Status, combine, worst
from batch_celery.repository.columns import now
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import Phase, units


def successors(table: sa.FromClause, phase: str) -> sa.Select[int]:
    """An indexed query for the later partitions of the same plan that are in `phase`. `place` gives its parameters."""
    return (
        sa.select(table.c.id)
        .where(
            # A literal, so that a prepared plan can use the partial index.
            table.c.phase == sa.literal_column(f"'{phase}'"),
            table.c.handler == sa.bindparam("by_handler"),
            table.c.priority == sa.bindparam("of_priority"),
            table.c.turn == sa.bindparam("in_turn"),
            table.c.id > sa.bindparam("unit"),
            table.c.parent_id == sa.bindparam("parent"),
            table.c.partition_name.is_not(None),
        )
        .order_by(table.c.id)
    )


def place(partition: Unit) -> dict[str, Any]:
    return {
        "by_handler": partition.handler,
        "of_priority": partition.priority,
        "in_turn": partition.execution_id,
        "unit": partition.id,
        "parent": partition.parent_id,
    }


_NEXT_READY = successors(units, Phase.READY).limit(1)
_NEXT_WAITING = successors(units, Phase.WAITING).with_only_columns(*UNIT_COLUMNS).limit(1)
_NEXT_UNSENT = _NEXT_READY.where(units.c.pacing == UNSENT).with_only_columns(*OFFER_COLUMNS)
_MARK_SENT = (
    units.update()
    .where(units.c.id == sa.bindparam("unit"), phase_of(units) == Phase.READY, units.c.pacing == UNSENT)
    .values(pacing=SENT)
)


def ready_successor(tx: RepositoryTransaction, partition: Unit) -> Answer:
    """It has a row if a later partition is ready."""
    return tx.send(_NEXT_READY, place(partition))


def take_unsent(connection: sa.Connection, partition: Unit) -> Offer | None:
    """The next partition whose message is yet to be sent. The caller must send it."""
    after = place(partition) | {"by_handler": BROKER}
    while row := connection.execute(_NEXT_UNSENT, after).first():
        if connection.execute(_MARK_SENT, {"unit": row.id}).rowcount:
            return Offer(*row)
        after["unit"] = row.id  # Another process has just taken it. A message for it would narrow the window for good.
    return None


def first_waiting(connection: sa.Connection, ended: Unit) -> Unit | None:
    """The first partition that `max_parallel` still holds back."""
    # The partition that ended may have changed its handler, as it does when it is placed on a node.
    for handler in dict.fromkeys([ended.handler, BROKER, DATABASE]):
        if row := connection.execute(_NEXT_WAITING, place(ended) | {"by_handler": handler}).first():
            return Unit(*row)
    return None


def first_open(connection: sa.Connection, step: Unit, after: Unit | None = None) -> Unit | None:
    """The first partition that has not ended.

    Passing the one that just ended as `after` is faster in an ordered plan.
    """
    row = None if after is None else connection.execute(_NEXT_WAITING, place(after)).first()
    if row is None:
        query = sa.select(*UNIT_COLUMNS).where(partitions_of(step.instance_id, step.id), units.c.phase.is_not(None))
        row = connection.execute(query.order_by(units.c.id).limit(1)).first()
    return None if row is None else Unit(*row)


def other_checkpoints(connection: sa.Connection, partition: Unit, containing: str) -> list[str]:
    """The checkpoints of the plan's other partitions that contain a text, in earlier executions too."""
    steps = lineage(connection, partition.instance_id, partition.step_name, partition.visit, partition.id)
    others = (partitions_of(partition.instance_id, *steps), units.c.partition_name != partition.partition_name)
    query = sa.select(units.c.checkpoint).where(*others, units.c.checkpoint.contains(containing, autoescape=True))
    return list(connection.scalars(query))


def other_values(connection: sa.Connection, partition: Unit, limit: int | None) -> dict[str, str]:
    """The values of the plan's other partitions, by name."""
    steps = lineage(connection, partition.instance_id, partition.step_name, partition.visit, partition.id)
    others = (partitions_of(partition.instance_id, *steps), units.c.partition_name != partition.partition_name)
    query = sa.select(units.c.partition_name, units.c.partition_values).where(*others).limit(limit)
    return dict(connection.execute(query).all())


def stop_queued(connection: sa.Connection, step: Unit) -> int:
    queued = units.update().where(
        partitions_of(step.instance_id, step.id), STOPPABLE | (units.c.phase == Phase.WAITING)
    )
    stopped = queued.values(status=STOPPED.status.value, exit_code=STOPPED.exit_code, phase=None, ended_at=now())
    return connection.execute(stopped.values(wake_at=None)).rowcount


def outcome(connection: sa.Connection, step: Unit) -> Outcome:
    """The step's outcome, from those of its partitions.

    Partitions that completed in earlier executions count too, so that their exit codes still show.
    """
    steps = lineage(connection, step.instance_id, step.step_name, step.visit, step.id)
    relevant = sa.or_(units.c.parent_id == step.id, units.c.status == Status.COMPLETED.value)
    query = sa.select(units.c.status, units.c.exit_code).where(partitions_of(step.instance_id, *steps), relevant)
    results = connection.execute(query.distinct()).all()
    status = worst(load_status(result.status) for result in results)
    if status is Status.COMPLETED:
        return Outcome(status, combine(status, *(result.exit_code for result in results)))
    # Ignore the exit codes of partitions that did better. One of them could route the failed step as a success.
    exit_code = combine(*(result.exit_code for result in results if result.status == status))
    failed = sa.select(units.c.error).where(partitions_of(step.instance_id, step.id), units.c.error.is_not(None))
    return Outcome(status, exit_code, connection.scalar(failed.order_by(units.c.lost.desc(), units.c.id).limit(1)))
