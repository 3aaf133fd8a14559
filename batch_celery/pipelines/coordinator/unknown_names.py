"""Points out an external dependency on a name that nothing has. It is not refused: its app may have yet to start."""

from collections.abc import Collection, Mapping

import sqlalchemy as sa

from batch_celery.model.jobs import JobDefinition
from batch_celery.model.text import suggest
from batch_celery.pipelines.store import outside_runs


def hints(connection: sa.Connection, names: Collection[str], jobs: Mapping[str, JobDefinition]) -> dict[str, str]:
    """A sentence for each of `names` that neither this process's `jobs` nor the repository know."""
    if not names:
        return {}
    defined = {*jobs, *(spec["definition"] for job in jobs.values() for spec in getattr(job, "plan", {}).values())}
    unknown = [name for name in sorted(names) if name not in defined and not outside_runs.knows(connection, name)]
    known = {*defined, *outside_runs.registered_names(connection)} if unknown else set()
    return {
        name: f"No worker has a job named {name!r}, and none has ever run.{suggest(name, sorted(known))}"
        for name in unknown
    }
