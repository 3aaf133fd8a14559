"""Looking from outside at pipelines: which ones a run is a member of, and which ones need an operator."""

from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.model.status import RUNNING_STATUSES
from batch_celery.pipelines.rules.records import ROOT_ID, Activity, MemberState, RootRecord
from batch_celery.pipelines.store import formats
from batch_celery.pipelines.store.tables import members
from batch_celery.repository.schema import executions

_MOST_PIPELINES = 10
_CLOSED = [state.value for state in MemberState if state.is_closed]
_FOR_AN_OPERATOR = (Activity.STUCK, Activity.SUSPENDED, Activity.PENDING)

_SAME_RUN = sa.select(members.c.id).where(members.c.instance_id == executions.c.instance_id)
IS_SETTLED = _SAME_RUN.exists() & ~_SAME_RUN.where(members.c.state.not_in(_CLOSED)).exists()
"""In a statement on batch_execution: it is a member's, and its pipeline has accepted or given up that member."""


class Membership(NamedTuple):
    pipeline: str
    execution_id: int
    """The pipeline's latest."""
    path: str


def of_instance(connection: sa.Connection, instance_id: int) -> list[Membership]:
    held = sa.select(members.c.pipeline_id, members.c.path).where(
        members.c.instance_id == instance_id, members.c.pipeline_id != instance_id
    )
    found = []
    for pipeline_id, path in connection.execute(
        held.order_by(members.c.pipeline_id.desc()).limit(_MOST_PIPELINES)
    ).all():
        runs = sa.select(executions.c.job_name, executions.c.id).where(executions.c.instance_id == pipeline_id)
        if (latest := connection.execute(runs.order_by(executions.c.number.desc()).limit(1)).first()) is not None:
            found.append(Membership(latest.job_name, latest.id, path))
    return found


def needing_an_operator(connection: sa.Connection) -> dict[int, dict[Activity, int]]:
    """By the execution of each such running pipeline, how many of its members need one for each reason."""
    query = sa.select(members, executions.c.id.label("running_id")).where(
        executions.c.status.in_([status.value for status in RUNNING_STATUSES]),
        members.c.pipeline_id == executions.c.instance_id,
        members.c.id == ROOT_ID,
    )
    found = {}
    for row in connection.execute(query).mappings():
        root = formats.load_member(dict(row))
        assert isinstance(root, RootRecord)
        if counts := {each: root.activity_counts[each] for each in _FOR_AN_OPERATOR if each in root.activity_counts}:
            found[row["running_id"]] = counts
    return found
