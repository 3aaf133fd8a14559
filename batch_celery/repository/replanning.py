"""What the launch of a pipeline does with its plan, before a worker has opened the execution."""

import sqlalchemy as sa

from batch_celery.model.graph import Graph
from batch_celery.repository import watching
from batch_celery.repository.schema import watches
from batch_celery.repository.store import Change


def announce(change: Change, pipeline_id: int, graph: Graph) -> None:
    """Let other pipelines know which members are coming, so that they do not take an older run for the latest."""
    names = {spec["definition"] for key, spec in graph.get("pipeline", {}).items() if key}
    if names:
        mark = {"instance_id": watching.COMING, "pipeline_id": pipeline_id}
        known = set(change.connection.scalars(sa.select(watches.c.name).filter_by(**mark)))
        if new := sorted(names - known):
            change.connection.execute(watches.insert(), [mark | {"name": name} for name in new])


def misfit(change: Change, pipeline_id: int, earlier: Graph, graph: Graph) -> str | None:
    """Why a restart cannot go on with the members of `graph`, and what to do about it."""
    if earlier.get("pipeline") == graph.get("pipeline"):
        return None
    return (
        "its members, dependencies or triggers have changed. Put them back as they were until this instance has "
        "completed."
    )
