"""A job's warnings: the exit codes of its completed steps that its flow does not route on."""

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import steps_of
from batch_celery.model.graph import PLAIN_EXIT_CODES, is_warning
from batch_celery.model.status import Status
from batch_celery.repository.schema import executions, units


def of_execution(repository: Repository, connection: sa.Connection, execution_id: int) -> set[str]:
    """The warnings of a completed job, with those of its earlier executions and of its child jobs."""
    columns = (executions.c.instance_id, executions.c.definition_id)
    if (execution := connection.execute(sa.select(*columns).filter_by(id=execution_id)).first()) is None:
        return set()
    completed = (steps_of(execution.instance_id), units.c.status == Status.COMPLETED.value)
    query = sa.select(units.c.step_name, units.c.exit_code, units.c.execution_id, units.c.child_id).where(
        *completed,
        units.c.kind.not_in(("decider", "listener")),
        sa.or_(units.c.exit_code.not_in(PLAIN_EXIT_CODES), units.c.child_id.is_not(None)),
    )
    found = set()
    for step in connection.execute(query.distinct()).all():
        graph = definitions.load(repository, connection, execution.definition_id)
        spec = graph["steps"].get(step.step_name, {})
        if spec.get("allow_start_if_complete"):
            # A restart has done this step afresh, so only its latest result counts.
            latest = sa.select(sa.func.max(units.c.execution_id)).where(*completed, units.c.step_name == step.step_name)
            if connection.scalar(latest) != step.execution_id:
                continue
        if is_warning(graph, step.step_name, step.exit_code):
            found.add(step.exit_code)
        if step.child_id is not None and not spec.get("handles_failure"):
            found |= of_execution(repository, connection, step.child_id)
    return found
