"""Watches. A watch says that a pipeline wants a notice when a job's instance ends or is restarted.

A watch has an instance and a job's name. Three special values give it other meanings.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from batch_celery.pipelines.definition.plan import ROOT, Plan
from batch_celery.pipelines.store.tables import notices, watches

ANY = 0
"""As the instance: the pipeline watches every instance of that name."""
COMING = -1
"""As the instance: the pipeline will have a member of that name, once a worker has opened its latest execution."""
KEPT = ""
"""As the name: the pipeline wants no notices, but the instance must not be purged."""

_WATCHERS = (
    sa.select(watches.c.pipeline_id)
    .where(watches.c.instance_id.in_([ANY, sa.bindparam("instance")]), watches.c.name == sa.bindparam("job"))
    .distinct()
)


def add(connection: sa.Connection, pipeline_id: int, instance_id: int, name: str) -> None:
    key = {"instance_id": instance_id, "name": name, "pipeline_id": pipeline_id}
    if connection.execute(sa.select(watches).filter_by(**key)).first() is None:
        connection.execute(watches.insert(), key)


def watchers(connection: sa.Connection, instance_id: int, name: str) -> Sequence[int]:
    return connection.scalars(_WATCHERS, {"instance": instance_id, "job": name}).all()


def watched_names(connection: sa.Connection) -> set[str]:
    """The names of which some pipeline watches every instance."""
    return set(connection.scalars(sa.select(watches.c.name).where(watches.c.instance_id == ANY).distinct()))


def announce(connection: sa.Connection, pipeline_id: int, plan: Plan) -> None:
    """Let other pipelines know which members are coming, so that they do not take an older run for the latest."""
    names = {spec["definition"] for key, spec in plan.items() if key != ROOT}
    if names and (new := sorted(names.difference(announced(connection, pipeline_id)))):
        coming = {"instance_id": COMING, "pipeline_id": pipeline_id}
        connection.execute(watches.insert(), [coming | {"name": name} for name in new])


def announced(connection: sa.Connection, pipeline_id: int) -> list[str]:
    """The members that a pipeline's launch said were coming."""
    query = sa.select(watches.c.name).filter_by(instance_id=COMING, pipeline_id=pipeline_id)
    return list(connection.scalars(query))


def withdraw_announcement(connection: sa.Connection, pipeline_id: int) -> list[str]:
    """Call this once the members are stored. It returns the names that had been announced."""
    if names := announced(connection, pipeline_id):
        # Delete by the whole primary key. Otherwise MySQL may wait for the rows of a launch that has yet to commit.
        gone = watches.delete().filter_by(instance_id=COMING, pipeline_id=pipeline_id)
        connection.execute(gone.where(watches.c.name == sa.bindparam("job")), [{"job": each} for each in names])
    return names


def clear(connection: sa.Connection, pipeline_id: int) -> None:
    connection.execute(watches.delete().where(watches.c.pipeline_id == pipeline_id))


def is_watched(connection: sa.Connection, instance_id: int) -> bool:
    """Whether a pipeline that can still run has this instance as a member, depends on it or has yet to look at it."""
    found = (sa.exists().where(table.c.instance_id == instance_id) for table in (watches, notices))
    return bool(connection.scalar(sa.select(sa.or_(*found))))
