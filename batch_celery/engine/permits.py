"""The rows of `batch_permit`. A limited execution has one for each of its limits, until it ends.

Only admission changes them, under its lock. A *scope* is one limit with one value of its `per`. A *line* is the waiting
executions of one job that have the same scopes. If the first in a line cannot start, none of them can.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import Repository
from batch_celery.model import codec
from batch_celery.model.job_limits import Limit, limits_of
from batch_celery.model.status import RUNNING_STATUSES
from batch_celery.repository.schema import executions, jobs, permits

WANTED: Final = "wanted"
BLOCKING: Final = "blocking"
"""Wanted, and its scope is full. The execution is looked at again when a permit of this scope is given back."""
GRANTED: Final = "granted"


class Permit(NamedTuple):
    execution_id: int
    scope: str
    line: str
    state: str


class Needs(NamedTuple):
    """What an execution needs in order to start."""

    execution_id: int
    root_id: int | None
    job_name: str
    params: Mapping[str, Any]
    limits: Mapping[str, Limit]
    """By scope."""


def needs_of(repository: Repository, connection: sa.Connection, execution_ids: Collection[int]) -> dict[int, Needs]:
    """The needs of those executions that have not ended.

    A limit has the size that the workers' version of the job gives it, so that a deploy also reaches what is waiting.
    """
    columns = ("id", "root_id", "job_name", "params", "definition_id", "runner", "status")
    query = sa.select(*(executions.c[name] for name in columns), jobs.c.definition_id.label("registered_id"))
    query = query.outerjoin_from(executions, jobs, jobs.c.name == executions.c.job_name)
    found = {}
    for row in connection.execute(query.where(executions.c.id.in_(execution_ids))).all():
        if row.status not in RUNNING_STATUSES:
            continue
        params = codec.loads(row.params)
        latest_id = row.registered_id if row.registered_id and row.runner is None else row.definition_id
        own, latest = (
            {limit.scope(row.job_name, params): limit for limit in limits_of(graph)}
            for graph in (definitions.load(repository, connection, each) for each in (row.definition_id, latest_id))
        )
        limits = {scope: latest.get(scope, limit) for scope, limit in own.items()}
        found[row.id] = Needs(row.id, row.root_id, row.job_name, params, limits)
    return found


def of(connection: sa.Connection, execution_ids: Collection[int]) -> dict[int, list[Permit]]:
    query = sa.select(*(permits.c[name] for name in Permit._fields)).where(permits.c.execution_id.in_(execution_ids))
    found: dict[int, list[Permit]] = {}
    for row in connection.execute(query):
        found.setdefault(row.execution_id, []).append(Permit(*row))
    return found


def add(connection: sa.Connection, wanting: Sequence[Needs]) -> list[Permit]:
    added = []
    for needs in wanting:
        line = hashlib.sha256(" ".join([needs.job_name, *sorted(needs.limits)]).encode()).hexdigest()
        added += [Permit(needs.execution_id, scope, line, WANTED) for scope in needs.limits]
    if added:
        connection.execute(permits.insert(), [permit._asdict() for permit in added])
    return added


def delete(connection: sa.Connection, execution_id: int) -> None:
    connection.execute(permits.delete().where(permits.c.execution_id == execution_id))


def grant(connection: sa.Connection, execution_id: int) -> None:
    connection.execute(permits.update().where(permits.c.execution_id == execution_id).values(state=GRANTED))


def block(connection: sa.Connection, execution_id: int, scope: str) -> None:
    state = sa.case((permits.c.scope == scope, BLOCKING), else_=WANTED)
    connection.execute(permits.update().where(permits.c.execution_id == execution_id).values(state=state))


def _in_order(column: sa.ColumnElement[str], state: str) -> sa.Select[int]:
    query = sa.select(permits.c.execution_id).where(column == sa.bindparam("key"), permits.c.state == state)
    return query.order_by(permits.c.execution_id)


_HOLDERS = _in_order(permits.c.scope, GRANTED)
_FIRST_BLOCKED = _in_order(permits.c.scope, BLOCKING).limit(1)
_FIRST_IN_LINE = sa.select(*(_in_order(permits.c.line, each).limit(1).scalar_subquery() for each in (WANTED, BLOCKING)))


def holders(connection: sa.Connection, scope: str) -> list[int]:
    return list(connection.scalars(_HOLDERS, {"key": scope}))


def first_blocked(connection: sa.Connection, scope: str) -> int | None:
    return connection.scalar(_FIRST_BLOCKED, {"key": scope})


def first_in_line(connection: sa.Connection, line: str) -> int | None:
    firsts: Sequence[int | None] = connection.execute(_FIRST_IN_LINE, {"key": line}).one()
    return min(filter(None, firsts), default=None)


def count_ahead(connection: sa.Connection, scope: str, execution_id: int) -> int:
    """How many earlier executions wait for a permit of this scope."""
    earlier = (permits.c.scope == scope, permits.c.state != GRANTED, permits.c.execution_id < execution_id)
    return connection.execute(sa.select(sa.func.count()).where(*earlier)).scalar_one()
