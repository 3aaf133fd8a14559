"""A job's warnings: the exit codes of its completed steps that its flow does not route on."""

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import steps_of
from batch_celery.model.graph import Graph
from batch_celery.model.patterns import matches
from batch_celery.model.status import NOOP, Status
from batch_celery.repository.schema import executions, units

_PLAIN = (Status.COMPLETED.value, NOOP)


def is_warning(graph: Graph, step_name: str, exit_code: str) -> bool:
    """Whether an exit code is a warning, which it is unless the flow routes on it.

    A pattern that also matches plain COMPLETED, such as `*`, does not count as routing on it.
    """
    if exit_code in _PLAIN or graph["steps"].get(step_name, {}).get("handles_failure"):
        return False
    places = [flow["nodes"][step_name] for flow in graph["flows"] if step_name in flow["nodes"]]
    patterns = [[each["pattern"] for each in place.get("on", ())] for place in places]
    taken = [next((each for each in listed if matches(each, exit_code)), "*") for listed in patterns]
    return not taken or any(matches(each, Status.COMPLETED) for each in taken)


def of_execution(repository: Repository, connection: sa.Connection, execution_id: int) -> set[str]:
    """The warnings of a completed job, with those of its earlier executions and of its child jobs."""
    columns = (executions.c.instance_id, executions.c.definition_id)
    if (execution := connection.execute(sa.select(*columns).filter_by(id=execution_id)).first()) is None:
        return set()
    completed = (steps_of(execution.instance_id), units.c.status == Status.COMPLETED.value)
    query = sa.select(units.c.step_name, units.c.exit_code, units.c.execution_id, units.c.child_id).where(
        *completed,
        units.c.kind.not_in(("decider", "listener")),
        sa.or_(units.c.exit_code.not_in(_PLAIN), units.c.child_id.is_not(None)),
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
