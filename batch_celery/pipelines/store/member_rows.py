"""The rows of a pipeline's members and dependencies. Whoever changes them holds the pipeline's lock."""

from collections.abc import Sequence

import sqlalchemy as sa

from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.pipelines.rules.records import ROOT_ID, MemberState
from batch_celery.pipelines.store.formats import Row
from batch_celery.pipelines.store.tables import dependencies, members
from batch_celery.repository.columns import now
from batch_celery.repository.schema import executions, instances

RUNNING_JOBS = (
    sa.select(members.c.pipeline_id.label("instance_id"), executions.c.id.label("execution_id"))
    .join_from(members, executions, members.c.instance_id == executions.c.instance_id)
    .where(members.c.id != ROOT_ID, members.c.closed_at.is_(None))
    .where(executions.c.status.in_([sa.literal(status.value) for status in RUNNING_STATUSES]))
)
"""The live executions of each pipeline's members, whoever launched them."""


def find(connection: sa.Connection, table: sa.Table, pipeline_id: int, **equal: object) -> Sequence[Row]:
    query = sa.select(table).filter_by(pipeline_id=pipeline_id, **equal)
    return [row._asdict() for row in connection.execute(query)]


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


def copy(connection: sa.Connection, source_id: int, pipeline_id: int, execution_id: int) -> list[tuple[int, str]]:
    """Give a new instance the members of another. Returns the instance and the name of each job that has run."""
    of_source = sa.select(members.c.instance_id).where(members.c.pipeline_id == source_id)
    present = set(connection.scalars(sa.select(instances.c.id).where(instances.c.id.in_(of_source))))
    rows = {
        table: [{**row, "pipeline_id": pipeline_id} for row in find(connection, table, source_id)]
        for table in (members, dependencies)
    }
    for row in rows[members]:
        if row["id"] == ROOT_ID:
            row.update(instance_id=pipeline_id, execution_id=execution_id)
        elif row["instance_id"] not in present:  # It has never run, or has been purged.
            row["instance_id"] = None
    for table, copies in rows.items():
        save(connection, table, copies, [], [])
    return [(row["instance_id"], row["definition"]) for row in rows[members] if row["instance_id"] in present]


def holding(connection: sa.Connection, instance_id: int) -> list[tuple[int, str]]:
    """The id and the name of each pipeline that has a job's instance as a member."""
    root = members.alias()
    query = sa.select(root.c.pipeline_id, root.c.name).where(
        members.c.instance_id == instance_id, root.c.pipeline_id == members.c.pipeline_id, root.c.id == ROOT_ID
    )
    return [(row.pipeline_id, row.name) for row in connection.execute(query.order_by(root.c.pipeline_id))]


def definition_id(connection: sa.Connection, pipeline_id: int) -> str | None:
    """The definition that a pipeline's members follow: that of the last execution to have opened."""
    query = sa.select(executions.c.definition_id).join(members, members.c.execution_id == executions.c.id)
    found: str | None = connection.scalar(query.where(members.c.pipeline_id == pipeline_id, members.c.id == ROOT_ID))
    return found


def open_names(connection: sa.Connection, pipeline_id: int) -> list[str]:
    """The job names of the members that are not closed."""
    query = sa.select(members.c.definition).filter_by(pipeline_id=pipeline_id, closed_at=None)
    return list(connection.scalars(query.distinct()))


def close_open(connection: sa.Connection, pipeline_id: int, state: MemberState) -> None:
    chosen = members.update().filter_by(pipeline_id=pipeline_id, closed_at=None)
    connection.execute(chosen.values(state=state.value, closed_at=now()))


def delete(connection: sa.Connection, pipeline_id: int) -> None:
    for table in (dependencies, members):
        connection.execute(table.delete().where(table.c.pipeline_id == pipeline_id))


def running_jobs(connection: sa.Connection, pipeline_id: int) -> list[int]:
    query = RUNNING_JOBS.with_only_columns(executions.c.id).where(members.c.pipeline_id == pipeline_id)
    return list(connection.scalars(query))


def completed_instances(pipeline_id: int) -> sa.Select[int]:
    """The instances of the members whose jobs have completed, and are not to run again."""
    query = sa.select(members.c.instance_id).join(executions, executions.c.id == members.c.execution_id)
    query = query.where(members.c.state.not_in([MemberState.WAITING.value, MemberState.READY.value]))
    return query.where(members.c.pipeline_id == pipeline_id, executions.c.status == Status.COMPLETED.value)
