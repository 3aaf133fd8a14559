"""The ready and running units of an execution and its child jobs, in groups."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.model.step_keys import LISTENER, step_key
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, units


class UnitGroup(NamedTuple):
    """Stands for the units of one step that are in the same phase and process, however many partitions there are."""

    instance_id: int
    execution_id: int
    job_name: str
    step_name: str
    kind: str
    queue: str | None
    phase: str
    handler: str
    node_id: str
    """None for ready units that any node may take."""
    pid: int | None
    node_name: str | None
    parent_id: int | None
    partition_name: str | None
    """The first one."""
    offer_at: datetime
    """The earliest one. For a running unit, this is the time of its claim or its last commit."""
    stalls: int
    """The highest count."""
    now: datetime

    @property
    def step_keys(self) -> list[str]:
        """What a worker must have besides the job."""
        return [] if self.kind == LISTENER else [step_key(self.step_name, self.kind, self.partition_name)]

    @property
    def condition(self) -> sa.ColumnElement[bool]:
        """The condition that finds the group's units again."""
        return sa.and_(*(units.c[name] == getattr(self, name) for name in _IDENTIFYING))


_IDENTIFYING = (
    *("instance_id", "execution_id", "job_name", "step_name", "kind"),
    *("queue", "phase", "handler", "node_id", "pid"),
)
_GROUP_BY = [units.c[name] for name in (*_IDENTIFYING, "node_name", "parent_id")]
NEEDS_A_NODE = units.c.phase.in_([Phase.READY, Phase.RUNNING]) | (units.c.wake_at <= now())
"""Only a node wakes a sleeping unit. One that is due therefore waits for a worker, like a ready one."""
_GROUPS = (
    sa.select(
        *_GROUP_BY,
        sa.func.min(units.c.partition_name).label("partition_name"),
        sa.func.min(units.c.offer_at).label("offer_at"),
        sa.func.max(units.c.stalls).label("stalls"),
        now().label("now"),
    )
    .where(NEEDS_A_NODE)
    .group_by(*_GROUP_BY)
)


def groups_of(connection: sa.Connection, record: ExecutionRecord) -> list[UnitGroup]:
    return [UnitGroup(**row._asdict()) for row in connection.execute(_GROUPS.where(in_family(connection, record)))]


def in_family(connection: sa.Connection, record: ExecutionRecord) -> sa.ColumnElement[bool]:
    if record.root_id is None:
        return units.c.root_id == record.id
    family, children = [], [record.id]
    while children:
        family += children
        waits = (units.c.phase == Phase.WAITING, units.c.execution_id.in_(children), units.c.child_id.is_not(None))
        children = list(connection.scalars(sa.select(units.c.child_id).where(*waits)))
    return units.c.execution_id.in_(family)
