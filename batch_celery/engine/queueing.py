"""Making units ready."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.db.queued import Answer
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import (
    LIMITED,
    OFFER_COLUMNS,
    RUN,
    SENT,
    UNSENT,
    Offer,
    Unit,
    partitions_of,
    phase_of,
    steps_of,
)
from batch_celery.errors import Superseded
from batch_celery.model.graph import StepSpec
from batch_celery.model.interpreter import Start
from batch_celery.model.partitions import PlannedPartition
from batch_celery.model.settings import BROKER, DATABASE, LOCAL
from batch_celery.model.status import EXECUTING, Status
from batch_celery.repository.columns import new_id, now
from batch_celery.repository.schema import Phase, attempts, units

_INSERT = units.insert().values(created_at=now(), offer_at=now(sa.bindparam("delay", type_=sa.Double)))
_INSERT_ASLEEP = _INSERT.values(wake_at=now(sa.bindparam("sleep", type_=sa.Double)))
_NEW_UNIT = {"status": Status.STARTING.value, "exit_code": EXECUTING, "phase": Phase.READY, "stage": RUN}
_INHERITED = ("execution_id", "root_id", "instance_id", "job_name", "step_name", "lane", "start", "visit")
"""What a partition or an auxiliary unit shares with its step."""
_PLANNED_COLUMNS = ("partition_name", "partition_values", "transferable", "checkpoint", "progress")
"""The column of each field of `PlannedPartition`."""
_BATCH_ROWS = 5_000
_BATCH_BYTES = 8_000_000
_SMALLEST_WINDOW = 8

UNCHANGED = sa.and_(
    units.c.id == sa.bindparam("unit"),
    units.c.attempt == sa.bindparam("as_attempt"),
    phase_of(units) == sa.bindparam("in_phase"),
)
"""The fence: the unit has the attempt number and phase that the caller last saw. `fence` gives the parameters."""

_UPDATE = units.update().where(UNCHANGED)
_REQUEUE = _UPDATE.values(phase=Phase.READY, wake_at=None, offer_at=now(sa.bindparam("delay", type_=sa.Double)))


def fence(unit: Unit) -> dict[str, Any]:
    return {"unit": unit.id, "as_attempt": unit.attempt, "in_phase": unit.phase}


def superseded(unit: Unit) -> Superseded:
    return Superseded(f"{unit} has moved on since attempt {unit.attempt}, which therefore commits nothing more.")


def update_fenced(tx: RepositoryTransaction, unit: Unit, statement: sa.Update = _UPDATE, /, **values: object) -> None:
    check_fence(unit, tx.send(statement, fence(unit) | values))


def check_fence(unit: Unit, answer: Answer) -> None:
    """`answer` is that of an UPDATE whose condition is `UNCHANGED`."""
    if answer.count() != 1:
        raise superseded(unit)


def asleep(seconds: float, reason: str) -> dict[str, Any]:
    """The values of a unit that becomes ready after `seconds`; see `sleeping`."""
    return {"phase": Phase.SLEEPING, "delay": seconds, "sleep": seconds, "wait_reason": reason}


def add_step(tx: RepositoryTransaction, execution: LockedExecution, start: Start, *, held: bool = False) -> None:
    """Queue a step, a decider or a job listener. One that is `held` is not ready until `requeue` makes it so."""
    spec = execution.graph["steps"][start.name]
    values: dict[str, Any] = {
        "execution_id": execution.id,
        "root_id": execution.root_id,
        "instance_id": execution.instance_id,
        "job_name": execution.job_name,
        "step_name": start.name,
        "partition_name": None,
        "kind": spec["kind"],
        "lane": start.lane,
        "start": start.start,
        "visit": start.visit,
        "previous_step": start.previous,
        "attempt": 0,
        **_options(spec),
        **_route(tx, execution.runner, spec),
        **_NEW_UNIT,
    }
    if start.resumes:
        earlier = sa.select(units.c.checkpoint, units.c.progress, units.c.child_id).where(
            steps_of(execution.instance_id), units.c.step_name == start.name, units.c.start == start.start - 1
        )
        values |= tx.connection.execute(earlier).one()._asdict()
    if held:
        tx.send(_INSERT, values | {"phase": Phase.HELD})
        return
    offer = Offer(id=0, **{name: values[name] for name in Offer._fields if name != "id"})
    may_reserve = values["handler"] == DATABASE and tx.reserved is None
    inserted = tx.send(_INSERT, values)
    if may_reserve and tx.reserver is not None and tx.reserver.wants(offer):
        tx.reserved = offer, inserted
    else:
        # Only a message needs the id, and waiting for it may take a round trip.
        offers = [offer._replace(id=inserted.scalar())] if values["handler"] == BROKER else []
        _announce(tx, values["handler"], offers)


def add_auxiliary(
    tx: RepositoryTransaction,
    step: Unit,
    spec: StepSpec,
    runner: str | None,
    kind: str,
    stage: str,
    delay: float | None,
) -> None:
    """Queue a unit for an extension's step, to be ready now or after `delay` seconds. It needs no lock.

    `spec` and `runner` are those of the step and its execution. The extension gives `kind` and `stage` their meaning.
    """
    # Brokers do not delay messages reliably, so a delayed unit always uses the database handler.
    where = _route(tx, runner, spec if delay is None else {**spec, "handler": DATABASE})
    values = {name: getattr(step, name) for name in (*_INHERITED, "queue")} | _NEW_UNIT | where
    values |= {"parent_id": step.id, "kind": kind, "stage": stage, "transferable": True, "has_step_database": False}
    insert, values = (_INSERT, values) if delay is None else (_INSERT_ASLEEP, values | asleep(delay, ""))
    unit_id = new_id(tx.connection.execute(insert, values))
    _announce(tx, where["handler"], [step.offer._replace(id=unit_id, attempt=0, kind=kind)])


def add_partitions(
    tx: RepositoryTransaction,
    execution: LockedExecution,
    step: Unit,
    kind: str,
    plan: Sequence[PlannedPartition],
    node_ids: Sequence[str],
    *,
    ordered: bool,
) -> None:
    """Queue a plan. `node_ids` has a node for each partition, or is empty if any node may take them.

    In an `ordered` plan only the first partition is ready. Each of the others waits for the one before it.
    With `max_parallel` only that many are ready, and each of the others waits for any one to end.
    """
    spec = execution.graph["steps"][step.step_name]
    shared = {name: getattr(step, name) for name in (*_INHERITED, "previous_step")}
    shared |= {"parent_id": step.id, "kind": kind, **_options(spec), **_route(tx, execution.runner, spec), **_NEW_UNIT}
    ready = 1 if ordered else min(spec.get("max_parallel", len(plan)), len(plan))
    shared |= {"turn": execution.id, "pacing": LIMITED if ready < len(plan) and not ordered else None}
    window = _window(tx, step, len(plan)) if shared["handler"] == BROKER and ready == len(plan) else len(plan)
    pacing, node_id = shared.pop("pacing"), shared.pop("node_id")
    times = sa.select(now(), now(shared.pop("delay")))
    del shared["phase"], shared["transferable"]
    for batch in _batches(plan):
        part = plan[batch.start : batch.stop]
        columns: dict[str, Sequence[Any]] = {
            "phase": [Phase.READY if index < ready else Phase.WAITING for index in batch],
            "pacing": [pacing if window >= len(plan) else SENT if index < window else UNSENT for index in batch],
            "node_id": node_ids[batch.start : batch.stop] or [node_id] * len(part),
            **dict(zip(_PLANNED_COLUMNS, zip(*part, strict=True), strict=True)),
        }
        shared["created_at"], shared["offer_at"] = tx.connection.execute(times).one()
        tx.repository.main.dialect.insert_many(tx.connection, units, shared, columns)
    offers = []
    if shared["handler"] == BROKER:
        query = sa.select(*OFFER_COLUMNS).where(partitions_of(step.instance_id, step.id), units.c.phase == Phase.READY)
        offers = [Offer(*row) for row in tx.connection.execute(query.order_by(units.c.id).limit(window))]
    _announce(tx, shared["handler"], offers)


def _batches(plan: Sequence[PlannedPartition]) -> Iterator[range]:
    """The places of the partitions that are inserted together."""
    first = size = 0
    for end, partition in enumerate(plan, 1):
        size += len(partition.values) + len(partition.checkpoint or "")
        if end == len(plan) or end - first == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield range(first, end)
            first, size = end, 0


def _window(tx: RepositoryTransaction, step: Unit, partitions: int) -> int:
    """How many of a plan's messages to keep in the broker: as many as the workers run and prefetch.

    Any more would only stand in the way of other jobs. The partitions without a message are ready all the same, so a
    worker that has nothing to do takes them from the database. That widens the window when the cluster grows.
    """
    if partitions <= _SMALLEST_WINDOW:
        return partitions
    slots = sum(node.slots for node in nodes.current(tx.repository) if node.can_run(step.job_name, step.queue))
    return max(_SMALLEST_WINDOW, slots * (1 + tx.repository.settings.prefetch_multiplier))


def requeue(tx: RepositoryTransaction, execution: LockedExecution, unit: Unit, **values: object) -> None:
    """Make a running or waiting unit ready again. From here on its last owner fails the fence."""
    where = _route(tx, execution.runner, execution.graph["steps"][unit.step_name])
    update_fenced(tx, unit, _REQUEUE, **where | values)
    _announce(tx, where["handler"], [unit.offer])


def place_on(tx: RepositoryTransaction, unit: Unit, node_id: str) -> None:
    """Give up a claim before any work was done, and make the unit ready for one node."""
    update_fenced(tx, unit, phase=Phase.READY, handler=DATABASE, node_id=node_id)
    tx.wakes_nodes = True


def make_wait(tx: RepositoryTransaction, step: Unit, **values: int) -> Unit:
    """End a step's claim. The step stays open, and holds no slot, until what it waits for has ended."""
    update_fenced(tx, step, phase=Phase.WAITING, stalls=0, **values)
    return replace(step, phase=Phase.WAITING)


def delete_auxiliary(tx: RepositoryTransaction, unit: Unit) -> None:
    """End an auxiliary unit's claim by deleting it behind its fence, for a unit whose history is of no use."""
    if tx.connection.execute(units.delete().where(UNCHANGED), fence(unit)).rowcount != 1:
        raise superseded(unit)
    if unit.attempt > 1:
        tx.connection.execute(attempts.delete().where(attempts.c.unit_id == unit.id))


def _options(spec: StepSpec) -> dict[str, Any]:
    return {
        "queue": spec.get("queue"),
        "priority": spec.get("priority", 0),
        "time_limit": spec.get("time_limit"),
        "soft_time_limit": spec.get("soft_time_limit"),
        "transferable": spec.get("transferable", False),
        "has_step_database": spec.get("external", False),
    }


def _route(tx: RepositoryTransaction, runner: str | None, spec: StepSpec) -> dict[str, Any]:
    settings = tx.repository.settings
    if runner is not None:
        return {"handler": LOCAL, "node_id": runner, "delay": 0.0}
    if spec.get("handler", settings.mode) == BROKER and settings.has_broker and tx.can_publish:
        # Hide the row from pollers for a while. After that any node may take it, in case the message was lost.
        return {"handler": BROKER, "node_id": None, "delay": settings.rescue_after}
    return {"handler": DATABASE, "node_id": None, "delay": 0.0}


def _announce(tx: RepositoryTransaction, handler: str, offers: list[Offer]) -> None:
    if handler == BROKER:
        tx.offers += offers
    elif handler == DATABASE:
        tx.wakes_nodes = True
