"""How the jobs of a pipeline's open members stand, for those who read it."""

from collections import defaultdict

import sqlalchemy as sa

from batch_celery.model.status import Status
from batch_celery.pipelines.rules.records import ROOT_ID, MemberState
from batch_celery.pipelines.rules.run_state import JobFacts
from batch_celery.pipelines.store.tables import members
from batch_celery.repository.schema import Phase, executions, units

_WAITS = {
    Phase.RUNNING: None,
    Phase.READY: "slot",
    Phase.HELD: "limit",
    Phase.SLEEPING: "sleep",
}
"""Of the phases that a job's units are in, the first in this order says what the job is doing."""


def facts(connection: sa.Connection, pipeline_id: int) -> dict[int, JobFacts]:
    """By the id of each execution that has failed, was stopped, or is running with nothing in a slot."""
    own = sa.select(members.c.instance_id).filter_by(pipeline_id=pipeline_id, closed_at=None)
    of_members = executions.c.instance_id.in_(own.where(members.c.id != ROOT_ID))
    ended = sa.select(executions.c.id, executions.c.status, executions.c.error).where(of_members)
    found = {
        row.id: JobFacts(ended=row.status, error=row.error and str(row.error))
        for row in connection.execute(ended)
        if row.status in (Status.FAILED, Status.STOPPED)
    }
    phases = defaultdict(set)
    busy = sa.select(units.c.root_id, units.c.phase).distinct().where(units.c.phase.in_(list(_WAITS)))
    roots = sa.select(executions.c.id).where(of_members)
    for root_id, phase in connection.execute(busy.where(units.c.root_id.in_(roots))):
        phases[root_id].add(phase)
    for root_id, present in phases.items():
        if waits := next(_WAITS[phase] for phase in _WAITS if phase in present):
            found.setdefault(root_id, JobFacts(waits=waits))
    return found


def count_states(connection: sa.Connection, pipeline_id: int) -> dict[MemberState, int]:
    query = sa.select(members.c.state, sa.func.count()).filter_by(pipeline_id=pipeline_id)
    rows = connection.execute(query.where(members.c.id != ROOT_ID).group_by(members.c.state))
    return {MemberState(state): count for state, count in rows}


def waiting_ids(connection: sa.Connection, pipeline_id: int, *, has_run: bool, limit: int | None = None) -> list[int]:
    query = sa.select(members.c.id).filter_by(pipeline_id=pipeline_id, state=MemberState.WAITING.value)
    query = query.where(members.c.execution_id.is_not(None) if has_run else members.c.execution_id.is_(None))
    return list(connection.scalars(query.order_by(members.c.id).limit(limit)))


def open_members(connection: sa.Connection, instance_id: int) -> list[tuple[str, str]]:
    """The pipeline's name and the path of each member that would be cancelled if this instance were abandoned."""
    root = members.alias()
    query = sa.select(root.c.name, members.c.path).join_from(
        members, root, sa.and_(root.c.pipeline_id == members.c.pipeline_id, root.c.id == ROOT_ID)
    )
    query = query.where(members.c.instance_id == instance_id, members.c.id != ROOT_ID, members.c.closed_at.is_(None))
    return [(name, path) for name, path in connection.execute(query.order_by(root.c.pipeline_id))]
