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
from batch_celery.model.graph import Graph
from batch_celery.model.job_limits import Limit, limits_of
from batch_celery.model.status import RUNNING_STATUSES
from batch_celery.repository.schema import executions, jobs, permits

WANTED: Final = "wanted"
BLOCKING: Final = "blocking"
"""Wanted, and its scope is full. The execution is looked at again when a permit of this scope is given back."""
RESERVED: Final = "reserved"
"""Wanted, and counted as taken by later launches, while the execution waits for another scope."""
GRANTED: Final = "granted"

_OWN_WORK = {"tasklet", "chunk", "decider", "partitioned", "flow", "listener"}
"""The kinds of step that wait for no other job."""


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


def set_states(connection: sa.Connection, execution_id: int, by_scope: Mapping[str, str]) -> None:
    state = sa.case(dict(by_scope), value=permits.c.scope)
    connection.execute(permits.update().where(permits.c.execution_id == execution_id).values(state=state))


def _in_order(column: sa.ColumnElement[str], state: str) -> sa.Select[int]:
    query = sa.select(permits.c.execution_id).where(column == sa.bindparam("key"), permits.c.state == state)
    return query.order_by(permits.c.execution_id)


_TAKERS = sa.select(permits.c.execution_id, permits.c.state).where(
    permits.c.scope == sa.bindparam("key"), permits.c.state.in_([GRANTED, RESERVED])
)
_FIRST_BLOCKED = _in_order(permits.c.scope, BLOCKING).limit(1)
_FIRST_IN_LINE = sa.select(*(_in_order(permits.c.line, each).limit(1).scalar_subquery() for each in (WANTED, BLOCKING)))


class Takers(NamedTuple):
    """The executions that count against a scope's size."""

    running: list[int]
    reserving: list[int]

    def fill(self, limit: Limit) -> bool:
        return len(self.running) + len(self.reserving) >= limit.size


def takers(connection: sa.Connection, scope: str, execution_id: int) -> Takers:
    """As one execution sees them. Only earlier ones reserve against it, so no two can wait for each other."""
    rows = sorted(map(tuple, connection.execute(_TAKERS, {"key": scope})))
    reserving = [each for each, state in rows if state == RESERVED and each < execution_id]
    return Takers([each for each, state in rows if state == GRANTED], reserving)


def has_children(graph: Graph) -> bool:
    """Whether it waits for other jobs, as a pipeline does."""
    return any(step["kind"] not in _OWN_WORK for step in graph["steps"].values())


def any_has_children(repository: Repository, connection: sa.Connection, execution_ids: Collection[int]) -> bool:
    query = sa.select(executions.c.definition_id).where(executions.c.id.in_(execution_ids)).distinct()
    return any(has_children(definitions.load(repository, connection, each)) for each in connection.scalars(query).all())


def reserving_behind(connection: sa.Connection, scopes: Collection[str]) -> list[int]:
    """The executions that have reserved a permit while they wait for one of these scopes."""
    other = permits.alias("other")
    has_reserved = sa.exists().where(other.c.execution_id == permits.c.execution_id, other.c.state == RESERVED)
    blocked = sa.select(permits.c.execution_id).where(permits.c.scope.in_(scopes), permits.c.state == BLOCKING)
    return list(connection.scalars(blocked.where(has_reserved)))


def first_blocked(connection: sa.Connection, scope: str) -> int | None:
    return connection.scalar(_FIRST_BLOCKED, {"key": scope})


def first_in_line(connection: sa.Connection, line: str) -> int | None:
    firsts: Sequence[int | None] = connection.execute(_FIRST_IN_LINE, {"key": line}).one()
    return min(filter(None, firsts), default=None)


def count_ahead(connection: sa.Connection, scope: str, execution_id: int) -> int:
    """How many earlier executions wait for a permit of this scope."""
    earlier = (permits.c.scope == scope, permits.c.state != GRANTED, permits.c.execution_id < execution_id)
    return connection.execute(sa.select(sa.func.count()).where(*earlier)).scalar_one()
