"""Reading the runs outside a pipeline, for its external dependencies."""

import heapq
import json
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.model.status import Status
from batch_celery.pipelines.rules.records import ROOT_ID, MemberState
from batch_celery.pipelines.store import formats, watch_rows
from batch_celery.pipelines.store.formats import Row
from batch_celery.pipelines.store.tables import members, watches
from batch_celery.repository.schema import executions, instances, jobs

_PAGE = 100


def coming(connection: sa.Connection, name: str) -> list[Row]:
    """The pipelines' executions that have yet to open and may have a member `name`, the latest launched first."""
    later, last = executions.alias(), executions.c
    query = (
        sa.select(last.id, last.instance_id, last.job_name, last.definition_id, last.params, last.created_at)
        .join(watches, watches.c.pipeline_id == last.instance_id)
        .where(
            watches.c.instance_id == watch_rows.COMING,
            watches.c.name == name,
            ~sa.exists().where(later.c.instance_id == last.instance_id, later.c.number > last.number),
        )
    )
    return [
        row._asdict() for row in connection.execute(query.order_by(last.created_at.desc(), last.instance_id.desc()))
    ]


def latest_definition(connection: sa.Connection, name: str) -> str | None:
    """The definition that a worker has registered for a job or, failing that, the one that it last ran with."""
    registered = sa.select(jobs.c.definition_id).where(jobs.c.name == name)
    last = sa.select(executions.c.definition_id).filter_by(job_name=name).order_by(executions.c.id.desc()).limit(1)
    found: str | None = connection.scalar(registered) or connection.scalar(last)
    return found


def knows(connection: sa.Connection, name: str) -> bool:
    """Whether a job, a pipeline or a milestone of this name was ever registered or launched."""
    columns = (jobs.c.name, instances.c.job_name, members.c.definition)
    return bool(connection.scalar(sa.select(sa.or_(*(sa.exists().where(column == name) for column in columns)))))


def registered_names(connection: sa.Connection) -> list[str]:
    return list(connection.scalars(sa.select(jobs.c.name)))


def runs(
    connection: sa.Connection,
    name: str,
    pipeline_id: int,
    since: datetime | None,
    search_texts: Mapping[str, Collection[str]],
) -> Iterator[Row]:
    """Runs of `name` outside a pipeline, the latest first, without those that closed before `since`.

    `search_texts` is a rough filter. A run that has one of its parameters is left out unless the stored parameters
    contain one of the texts for it.

    A row with `details` is another pipeline's member. Any other row is an instance that was launched on its own, or
    that went on after its member was cancelled.
    """
    root = members.alias()
    pipeline_name = sa.select(root.c.name).where(root.c.pipeline_id == members.c.pipeline_id, root.c.id == ROOT_ID)
    theirs = sa.select(members, pipeline_name.scalar_subquery().label("pipeline_name")).where(
        members.c.definition == name,
        members.c.pipeline_id != pipeline_id,
        members.c.state != MemberState.CANCELLED.value,
    )
    first, later = executions.alias(), executions.alias()
    last = executions.c
    outlived = sa.and_(
        members.c.state == MemberState.CANCELLED.value,
        sa.or_(last.ended_at.is_(None), last.ended_at > members.c.closed_at),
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
    # A member lacks its job's defaults and conversions until the job is launched, so it cannot be filtered yet.
    unlaunched = sa.and_(members.c.execution_id.is_(None), members.c.closed_at.is_(None))
    for param, texts in search_texts.items():
        # If the format has a key of the same name, the text cannot show that a member lacks the parameter.
        if param not in formats.MEMBER_KEYS:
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
    """Read a query in pages. They double in size, because the database scans all the earlier rows for each one."""
    offset, size = 0, _PAGE
    while True:
        rows = [row._asdict() for row in connection.execute(query.limit(size).offset(offset))]
        yield from rows
        if len(rows) < size:
            return
        offset, size = offset + size, size * 2
