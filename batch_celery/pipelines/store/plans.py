"""The plans of stored definitions."""

from weakref import WeakKeyDictionary

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import Repository
from batch_celery.pipelines.definition.plan import Plan, plan_of
from batch_celery.pipelines.store import member_rows

_loaded: WeakKeyDictionary[Repository, dict[str, Plan]] = WeakKeyDictionary()


def load(repository: Repository, connection: sa.Connection, definition_id: str) -> Plan:
    """Empty if the job is not a pipeline. It is cached, because `plan_of` checks every member."""
    plans = _loaded.setdefault(repository, {})
    if definition_id not in plans:
        plans[definition_id] = plan_of(definitions.load(repository, connection, definition_id))
    return plans[definition_id]


def of_members(repository: Repository, connection: sa.Connection, pipeline_id: int) -> Plan:
    """The plan that a pipeline's stored members follow. It is empty if there are none."""
    definition_id = member_rows.definition_id(connection, pipeline_id)
    return {} if definition_id is None else load(repository, connection, definition_id)
