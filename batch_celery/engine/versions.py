"""Choosing the version of a job that a launch follows. The process that asks may hold older code than the workers."""

import time
from datetime import datetime

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.engine import definitions
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import ERRAND
from batch_celery.model.graph import Graph
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.status import Status
from batch_celery.model.step_keys import LISTENER, step_key
from batch_celery.repository.columns import AnyRow, now
from batch_celery.repository.schema import executions, jobs

_STARTED = time.monotonic()
_LEAVING = (NodeStatus.DRAINING, NodeStatus.UNREACHABLE)


def of_workers(tx: RepositoryTransaction, job_name: str, own_id: str, last: AnyRow | None) -> str:
    """The id of the definition to follow. `own_id` is this process's, and `last` is the execution to restart."""
    repository, connection = tx.repository, tx.connection
    query = sa.select(jobs.c.definition_id, jobs.c.registered_at, now()).where(jobs.c.name == job_name)
    if (row := connection.execute(query).first()) is None or row.definition_id == own_id:
        return own_id
    registered_id, registered_at, moment = row
    workers = [node for node in nodes.current(repository) if job_name in node.jobs and node.status not in _LEAVING]
    if last is None:
        # A new instance follows the launcher's version, which may be newer than the workers'. The exception is a
        # version that earlier workers ran and that no present worker has.
        if any(has_version(node, job_name, definitions.load(repository, connection, own_id)) for node in workers):
            return own_id
        if (last := _run_by_earlier_workers(connection, job_name, own_id, registered_at)) is None:
            return own_id
    if workers:
        # The worker that registered last may have gone again, as when a deploy is rolled back.
        graphs = {
            each: definitions.load(repository, connection, each) for each in (registered_id, own_id, last.definition_id)
        }
        held = (each for each, graph in graphs.items() if any(has_version(node, job_name, graph) for node in workers))
        return str(next(held, registered_id))
    # No worker is running. Guess from the order of events which version is newer, since the next worker will have that.
    deployed_since_our_start = (moment - registered_at).total_seconds() < time.monotonic() - _STARTED
    deployed_since_our_version_ran = own_id == last.definition_id and registered_at > last.created_at
    return str(registered_id) if deployed_since_our_start or deployed_since_our_version_ran else own_id


def _run_by_earlier_workers(
    connection: sa.Connection, job_name: str, definition_id: str, before: datetime
) -> AnyRow | None:
    query = sa.select(executions).where(executions.c.ended_at < before)
    query = query.filter_by(job_name=job_name, definition_id=definition_id, runner=None, status=Status.COMPLETED.value)
    return connection.execute(query.order_by(executions.c.id.desc()).limit(1)).first()


def has_version(worker: Node, job_name: str, graph: Graph) -> bool:
    """Whether a worker has the steps of this graph and no others."""
    wanted = {step_key(name, spec["kind"], None) for name, spec in graph["steps"].items() if spec["kind"] != LISTENER}
    of_partitions = {step_key(name, kind, "") for name in graph["steps"] for kind in ("chunk", "tasklet")}
    keys = {key for key in worker.steps.get(job_name, ()) if not key.endswith(step_key("", ERRAND, None))}
    return keys - of_partitions == wanted
