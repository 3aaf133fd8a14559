"""Reading the runs outside a pipeline, for its external dependencies."""

import heapq
import json
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.model.status import Status
from batch_celery.pipelines.store import watching
from batch_celery.pipelines.store.member_rows import CANCELLED, Row
from batch_celery.pipelines.store.tables import members, watches
from batch_celery.repository.schema import executions, jobs

_PAGE = 100


def coming(connection: sa.Connection, name: str) -> list[Row]:
    """The pipelines' executions that have yet to open and may have a member `name`, the latest launched first."""
    later, last = executions.alias(), executions.c
    query = (
        sa.select(last.id, last.instance_id, last.job_name, last.definition_id, last.params, last.created_at)
        .join(watches, watches.c.pipeline_id == last.instance_id)
        .where(
            watches.c.instance_id == watching.COMING,
            watches.c.name == name,
            ~sa.exists().where(later.c.instance_id == last.instance_id, later.c.number > last.number),
        )
    )
    rows: Any = connection.execute(query.order_by(last.created_at.desc(), last.instance_id.desc())).mappings().all()
    return list(rows)


def latest_definition(connection: sa.Connection, name: str) -> str | None:
    """The definition that a worker has registered for a job or, failing that, the one that it last ran with."""
    registered = sa.select(jobs.c.definition_id).where(jobs.c.name == name)
    last = sa.select(executions.c.definition_id).filter_by(job_name=name).order_by(executions.c.id.desc()).limit(1)
    found: str | None = connection.scalar(registered) or connection.scalar(last)
    return found


def runs(
    connection: sa.Connection, name: str, pipeline_id: int, since: datetime | None, clues: Mapping[str, Collection[str]]
) -> Iterator[Row]:
    """Runs of `name` outside a pipeline, the latest submitted first, without those that closed before `since`.

    A run that has a parameter named in `clues` is left out unless its parameters hold one of that name's texts.
    A row with `details` is another pipeline's member. The others are instances of a job that was launched on its own,
    or that went on after its member was cancelled.
    """
    root = members.alias()
    pipeline_name = sa.select(root.c.name).where(root.c.pipeline_id == members.c.pipeline_id, root.c.id == 0)
    theirs = sa.select(members, pipeline_name.scalar_subquery().label("pipeline_name")).where(
        members.c.definition == name, members.c.pipeline_id != pipeline_id, members.c.state != CANCELLED
    )
    first, later = executions.alias(), executions.alias()
    last = executions.c
    outlived = sa.and_(
        members.c.state == CANCELLED, sa.or_(last.ended_at.is_(None), last.ended_at > members.c.closed_at)
    )
    alone = (
        sa.select(last.id, last.instance_id, last.definition_id, last.status, last.exit_code, last.params)
        .add_columns(last.ended_at, first.c.created_at)
        .join(first, sa.and_(first.c.instance_id == last.instance_id, first.c.number == 1))
        .where(
            last.job_name == name,
            last.instance_id != pipeline_id,
            last.status != Status.ABANDONED.value,
            ~sa.exists().where(later.c.instance_id == last.instance_id, later.c.number > last.number),
            ~sa.exists().where(members.c.instance_id == last.instance_id, members.c.definition == name, ~outlived),
        )
    )
    # Until its job is launched, a member lacks the job's defaults and conversions.
    unlaunched = sa.and_(members.c.execution_id.is_(None), members.c.closed_at.is_(None))
    for param, texts in clues.items():
        theirs = theirs.where(sa.or_(unlaunched, _may_have(members.c.details, param, texts)))
        alone = alone.where(_may_have(last.params, param, texts))
    if since is not None:
        theirs = theirs.where(sa.or_(members.c.closed_at.is_(None), members.c.closed_at >= since))
        alone = alone.where(sa.or_(last.status != Status.COMPLETED.value, last.ended_at >= since))
    queries = (
        theirs.order_by(members.c.created_at.desc(), members.c.pipeline_id.desc(), members.c.id.desc()),
        alone.order_by(first.c.id.desc()),
    )
    return heapq.merge(*(_pages(connection, each) for each in queries), key=lambda row: row["created_at"], reverse=True)


def _may_have(stored: sa.Column[str], param: str, texts: Collection[str]) -> sa.ColumnElement[bool]:
    lacks = ~stored.contains(f"{json.dumps(param)}:", autoescape=True)
    return sa.or_(*(stored.contains(text, autoescape=True) for text in texts), lacks)


def _pages(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[Row]:
    """Each page is twice the last, since the database passes over all the earlier rows to find it."""
    offset, size = 0, _PAGE
    while True:
        rows: Any = connection.execute(query.limit(size).offset(offset)).mappings().all()
        yield from rows
        if len(rows) < size:
            return
        offset, size = offset + size, size * 2
