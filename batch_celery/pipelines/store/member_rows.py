"""The rows of a pipeline: its members, dependencies, watches and inbox. Whoever changes them holds its lock."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model import codec
from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.pipelines.plan import STEP
from batch_celery.pipelines.store import watching
from batch_celery.pipelines.store.tables import dependencies, members, notices, watches
from batch_celery.pipelines.store.watching import Notice
from batch_celery.repository.columns import now
from batch_celery.repository.schema import Phase, executions, units

Row = Mapping[str, Any]

CANCELLED = "CANCELLED"
SUBMITTED = "pipeline_submissions"
"""The key under which a step with `database=` counts its submissions, in its checkpoint's `extensions`."""

RUNNING_JOBS = (
    sa.select(members.c.pipeline_id.label("instance_id"), executions.c.id.label("execution_id"))
    .join_from(members, executions, members.c.instance_id == executions.c.instance_id)
    .where(members.c.id != 0, members.c.closed_at.is_(None))
    .where(executions.c.status.in_([sa.literal(status.value) for status in RUNNING_STATUSES]))
)
"""The live executions of each pipeline's members, whoever launched them."""


def find(connection: sa.Connection, table: sa.Table, pipeline_id: int, **equal: Any) -> Sequence[Row]:
    rows: Any = connection.execute(sa.select(table).filter_by(pipeline_id=pipeline_id, **equal)).mappings().all()
    return list(rows)


def save(
    connection: sa.Connection, table: sa.Table, new: Sequence[Row], changed: Sequence[Row], gone: Sequence[Row]
) -> None:
    key = (table.c.pipeline_id == sa.bindparam("pipeline"), table.c.id == sa.bindparam("row"))
    if gone:
        keys = [{"pipeline": row["pipeline_id"], "row": row["id"]} for row in gone]
        connection.execute(table.delete().where(*key), keys)
    if new:
        connection.execute(table.insert(), new)
    if changed:
        rows = [dict(row) for row in changed]
        for row in rows:
            row["pipeline"], row["row"] = row.pop("pipeline_id"), row.pop("id")
        connection.execute(table.update().where(*key), rows)


def holding(connection: sa.Connection, instance_id: int) -> list[tuple[int, str]]:
    """The id and the name of each pipeline that has a job's instance as a member."""
    root = members.alias()
    query = sa.select(root.c.pipeline_id, root.c.name).where(
        members.c.instance_id == instance_id, root.c.pipeline_id == members.c.pipeline_id, root.c.id == 0
    )
    return [(row.pipeline_id, row.name) for row in connection.execute(query.order_by(root.c.pipeline_id))]


def definition_id(connection: sa.Connection, pipeline_id: int) -> str | None:
    """The definition that a pipeline's members follow: that of the last execution to have opened."""
    query = sa.select(executions.c.definition_id).join(members, members.c.execution_id == executions.c.id)
    found: str | None = connection.scalar(query.where(members.c.pipeline_id == pipeline_id, members.c.id == 0))
    return found


def announced(connection: sa.Connection, pipeline_id: int) -> list[str]:
    """The members that a pipeline's launch said were coming."""
    query = sa.select(watches.c.name).filter_by(instance_id=watching.COMING, pipeline_id=pipeline_id)
    return list(connection.scalars(query))


def arrived(connection: sa.Connection, pipeline_id: int) -> list[str]:
    """The members are stored now. Withdraw their announcement, and give their names."""
    if names := announced(connection, pipeline_id):
        # By the whole key, or MySQL may wait for the rows of a launch that has yet to commit.
        gone = watches.delete().filter_by(instance_id=watching.COMING, pipeline_id=pipeline_id)
        connection.execute(gone.where(watches.c.name == sa.bindparam("job")), [{"job": each} for each in names])
    return names


def watch(connection: sa.Connection, pipeline_id: int, instance_id: int, name: str) -> None:
    key = {"instance_id": instance_id, "name": name, "pipeline_id": pipeline_id}
    if connection.execute(sa.select(watches).filter_by(**key)).first() is None:
        connection.execute(watches.insert(), key)


def inbox(connection: sa.Connection, pipeline_id: int, limit: int | None, *conditions: Any) -> dict[int, Notice]:
    """The oldest notices, by id."""
    query = sa.select(notices).where(notices.c.pipeline_id == pipeline_id, *conditions).order_by(notices.c.id)
    rows = connection.execute(query.limit(limit))
    return {row.id: Notice(row.kind, row.name, row.instance_id, codec.loads(row.details)) for row in rows}


def submissions(connection: sa.Connection, pipeline_id: int, names: Collection[str]) -> list[Notice]:
    """The unread submissions of children with these names."""
    return list(
        inbox(connection, pipeline_id, None, notices.c.kind == watching.SUBMIT, notices.c.name.in_(names)).values()
    )


def checkpoints_with_submissions(connection: sa.Connection, instance_id: int) -> list[str]:
    counted = units.c.checkpoint.contains(f'"{SUBMITTED}":')
    return list(connection.scalars(sa.select(units.c.checkpoint).where(units.c.instance_id == instance_id, counted)))


def discard(connection: sa.Connection, notice_ids: Collection[int]) -> None:
    # One by one: given a list, MySQL may scan the table and wait for a notice that a step has yet to commit.
    if notice_ids:
        gone = notices.delete().where(notices.c.id == sa.bindparam("notice"))
        connection.execute(gone, [{"notice": each} for each in notice_ids])


def release(connection: sa.Connection, pipeline_id: int) -> None:
    """The pipeline can never run again, so it needs no news and holds nothing back from a purge."""
    connection.execute(watches.delete().where(watches.c.pipeline_id == pipeline_id))
    discard(connection, inbox(connection, pipeline_id, None))


def abandon(tx: RepositoryTransaction, pipeline_id: int) -> None:
    """Cancel what an abandoned pipeline has left undone, so that others stop waiting for it."""
    connection = tx.connection
    undone = (members.c.pipeline_id == pipeline_id, members.c.closed_at.is_(None))
    names = [*connection.scalars(sa.select(members.c.definition).where(*undone).distinct())]
    names += announced(connection, pipeline_id)
    if names:
        connection.execute(members.update().where(*undone).values(state=CANCELLED, closed_at=now()))
        release(connection, pipeline_id)
        watching.tell_changed(tx, pipeline_id, names)


def delete(connection: sa.Connection, pipeline_id: int) -> None:
    release(connection, pipeline_id)
    for table in (dependencies, members):
        connection.execute(table.delete().where(table.c.pipeline_id == pipeline_id))


def running_jobs(connection: sa.Connection, pipeline_id: int) -> list[int]:
    query = RUNNING_JOBS.with_only_columns(executions.c.id).where(members.c.pipeline_id == pipeline_id)
    return list(connection.scalars(query))


def completed_instances(pipeline_id: int) -> sa.Select[int]:
    """The instances of the members whose jobs have completed."""
    query = sa.select(members.c.instance_id).join(executions, executions.c.id == members.c.execution_id)
    return query.where(members.c.pipeline_id == pipeline_id, executions.c.status == Status.COMPLETED.value)


def launched_by_steps(connection: sa.Connection) -> dict[int, list[int]]:
    """The waiting pipelines that a JobStep launched, by the id of their root execution."""
    waiting = (units.c.phase == Phase.WAITING, units.c.kind == STEP, units.c.root_id != units.c.execution_id)
    found: dict[int, list[int]] = {}
    for row in connection.execute(sa.select(units.c.root_id, units.c.instance_id).where(*waiting)):
        found.setdefault(row.root_id, []).append(row.instance_id)
    return found
