"""Sentences about the steps that have stepped aside until a later time."""

from datetime import tzinfo

import sqlalchemy as sa

from batch_celery.engine.units import IS_AUXILIARY
from batch_celery.model import times
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.open_units import in_family
from batch_celery.repository.columns import now
from batch_celery.repository.schema import units


def sentences(connection: sa.Connection, record: ExecutionRecord, zone: tzinfo) -> list[str]:
    """One for each step, with the reason of the partition that is due first."""
    family = sa.and_(units.c.wake_at > now(), in_family(connection, record), ~IS_AUXILIARY)
    step = (units.c.instance_id, units.c.parent_id, units.c.step_name)
    found = []
    for group in connection.execute(sa.select(*step, sa.func.count()).where(family).group_by(*step)).all():
        same_step = [column == value for column, value in zip(step, group, strict=False)]
        query = sa.select(units.c.wake_at, units.c.wait_reason).where(family, *same_step)
        if (first := connection.execute(query.order_by(units.c.wake_at).limit(1)).first()) is None:
            continue
        until = f"until {times.show(first.wake_at, zone)}"
        if group.parent_id is None:
            text = f"Step {group.step_name!r} is waiting {until}"
        elif group[-1] == 1:
            text = f"A partition of step {group.step_name!r} is waiting {until}"
        else:
            text = f"{group[-1]:,} partitions of step {group.step_name!r} are waiting, the first {until}"
        found.append(f"{text}: {first.wait_reason.rstrip('.')}." if first.wait_reason else f"{text}.")
    return sorted(found)
