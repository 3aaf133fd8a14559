"""The rows of a pipeline: its members, dependencies, watches and inbox. Whoever changes them holds its lock."""

import heapq
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.model import codec
from batch_celery.model.status import RUNNING, Status
from batch_celery.repository import watching
from batch_celery.repository.columns import now
from batch_celery.repository.schema import WAITING, dependencies, executions, members, notices, units, watches
from batch_celery.repository.store import Change
from batch_celery.repository.watching import Notice

Row = Mapping[str, Any]

CANCELLED = "CANCELLED"
_PAGE = 100


def find(connection: sa.Connection, table: sa.Table, pipeline_id: int, **equal: Any) -> Sequence[Row]:
    rows: Any = connection.execute(sa.select(table).filter_by(pipeline_id=pipeline_id, **equal)).mappings().all()
    return list(rows)


def save(connection: sa.Connection, table: sa.Table, new: Sequence[Row], changed: Sequence[Row]) -> None:
    if new:
        connection.execute(table.insert(), new)
    if changed:
        key = (table.c.pipeline_id == sa.bindparam("pipeline"), table.c.id == sa.bindparam("row"))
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


def discard(connection: sa.Connection, notice_ids: Collection[int]) -> None:
    # One by one: given a list, MySQL may scan the table and wait for a notice that a step has yet to commit.
    if notice_ids:
        gone = notices.delete().where(notices.c.id == sa.bindparam("notice"))
        connection.execute(gone, [{"notice": each} for each in notice_ids])


def release(connection: sa.Connection, pipeline_id: int) -> None:
    """The pipeline can never run again, so it needs no news and holds nothing back from a purge."""
    connection.execute(watches.delete().where(watches.c.pipeline_id == pipeline_id))
    discard(connection, inbox(connection, pipeline_id, None))


def abandon(change: Change, pipeline_id: int) -> None:
    """Cancel what an abandoned pipeline has left undone, so that others stop waiting for it."""
    connection = change.connection
    undone = (members.c.pipeline_id == pipeline_id, members.c.closed_at.is_(None))
    names = connection.scalars(sa.select(members.c.definition).where(*undone).distinct()).all()
    if names:
        connection.execute(members.update().where(*undone).values(state=CANCELLED, closed_at=now()))
        release(connection, pipeline_id)
        watching.tell_changed(change, pipeline_id, names)


def delete(connection: sa.Connection, pipeline_id: int) -> None:
    release(connection, pipeline_id)
    for table in (dependencies, members):
        connection.execute(table.delete().where(table.c.pipeline_id == pipeline_id))


def running_jobs(connection: sa.Connection, pipeline_id: int | sa.ScalarSelect[int]) -> list[int]:
    """The live executions of a pipeline's members, whoever launched them."""
    query = sa.select(executions.c.id).join(members, members.c.instance_id == executions.c.instance_id)
    own = (members.c.pipeline_id == pipeline_id, members.c.id != 0, members.c.closed_at.is_(None))
    live = executions.c.status.in_([status.value for status in RUNNING])
    return list(connection.scalars(query.where(*own, live).distinct().order_by(executions.c.id)))


def roots_under(root_id: int) -> sa.Select[Any]:
    """A root execution, and those of the members of any pipelines in its tree, however deep they are nested."""
    start = sa.select(executions.c.id).where(executions.c.id == root_id)
    roots = start.correlate(None).cte("roots", recursive=True, nesting=True)
    steps = units.alias("pipeline_step")
    below = (
        sa.select(members.c.execution_id)
        .join_from(roots, steps, sa.and_(steps.c.phase == WAITING, steps.c.root_id == roots.c.id))
        .join(members, members.c.pipeline_id == steps.c.instance_id)
        .where(members.c.state == "RUNNING")
    )
    return sa.select(roots.union(below.correlate(None)).c.id)


def elsewhere(
    connection: sa.Connection, name: str, pipeline_id: int, since: datetime | None, texts: Collection[str]
) -> Iterator[Row]:
    """Runs of `name` outside a pipeline, the latest submitted first, without those that closed before `since`.

    Each has all of `texts` somewhere in its parameters. A row with `details` is another pipeline's member. The others
    are instances of a job that was launched on its own, or that went on after its member was cancelled.
    """
    theirs = sa.select(members).where(
        members.c.definition == name, members.c.pipeline_id != pipeline_id, members.c.state != CANCELLED
    )
    first, later = executions.alias(), executions.alias()
    last = executions.c
    outlived = sa.and_(
        members.c.state == CANCELLED, sa.or_(last.ended_at.is_(None), last.ended_at > members.c.closed_at)
    )
    alone = (
        sa.select(
            last.id, last.instance_id, last.status, last.exit_code, last.params, last.ended_at, first.c.created_at
        )
        .join(first, sa.and_(first.c.instance_id == last.instance_id, first.c.number == 1))
        .where(
            last.job_name == name,
            last.instance_id != pipeline_id,
            last.status != Status.ABANDONED.value,
            ~sa.exists().where(later.c.instance_id == last.instance_id, later.c.number > last.number),
            ~sa.exists().where(members.c.instance_id == last.instance_id, members.c.definition == name, ~outlived),
        )
    )
    for text in texts:
        theirs, alone = theirs.where(members.c.details.contains(text)), alone.where(last.params.contains(text))
    if since is not None:
        theirs = theirs.where(sa.or_(members.c.closed_at.is_(None), members.c.closed_at >= since))
        alone = alone.where(sa.or_(last.status != Status.COMPLETED.value, last.ended_at >= since))
    queries = (
        theirs.order_by(members.c.created_at.desc(), members.c.pipeline_id.desc(), members.c.id.desc()),
        alone.order_by(first.c.id.desc()),
    )
    return heapq.merge(*(_pages(connection, each) for each in queries), key=lambda row: row["created_at"], reverse=True)


def _pages(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[Row]:
    """Each page is twice the last, since the database passes over all the earlier rows to find it."""
    offset, size = 0, _PAGE
    while True:
        rows: Any = connection.execute(query.limit(size).offset(offset)).mappings().all()
        yield from rows
        if len(rows) < size:
            return
        offset, size = offset + size, size * 2
