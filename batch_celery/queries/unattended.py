"""Sentences about units that no live process has, or could take."""

from collections.abc import Sequence

from batch_celery.engine.repository import Repository
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.model.settings import LOCAL
from batch_celery.queries.open_units import UnitGroup
from batch_celery.repository.schema import Phase

_MOST_NAMES = 5
_UNFIT = {
    NodeStatus.DISCONNECTED: "cannot reach their broker",
    NodeStatus.STALLED: "cannot take work from the database",
}


def name_nodes(cluster: list[Node]) -> str:
    names = ", ".join(node.name for node in cluster[:_MOST_NAMES])
    return names + (f" and {len(cluster) - _MOST_NAMES} more" if cluster[_MOST_NAMES:] else "")


def why_unattended(repository: Repository, group: UnitGroup, cluster: Sequence[Node]) -> str | None:
    if group.phase == Phase.RUNNING or group.handler == LOCAL:
        return _without_owner(repository, group, next((node for node in cluster if node.id == group.node_id), None))
    is_able = any(node.can_run(group.job_name, group.queue, *group.step_keys) for node in cluster)
    return None if is_able else _without_worker(group, cluster)


def _without_owner(repository: Repository, group: UnitGroup, node: Node | None) -> str | None:
    if node is not None and node.status is not NodeStatus.UNREACHABLE:
        return None
    silence = "is gone" if node is None else f"has been silent for {node.silent_for:.0f} s"
    text = f"Step {group.step_name!r} belongs to {group.node_name or 'a job.run'}, which {silence}. "
    text += "Any live worker will recover it."
    if repository.main.dialect.has_one_writer and not repository.lock_files.is_released(group.node_id):
        text += (
            " If that process is frozen while writing, it holds SQLite's only write lock, and nothing can take over "
            "until it is resumed or killed."
        )
    return text


def _without_worker(group: UnitGroup, cluster: Sequence[Node]) -> str:
    waiting = f"Step {group.step_name!r} is waiting, because"
    suited = [node for node in cluster if node.is_suited(group.job_name, group.queue, *group.step_keys)]
    if troubles := [trouble for status, trouble in _UNFIT.items() if any(node.status is status for node in suited)]:
        return f"{waiting} the workers that could run it {' or '.join(troubles)}."
    live = [node for node in cluster if node.is_worker and node.status is NodeStatus.ACTIVE]
    remedy = "Start one: celery -A APP worker" + ("" if group.queue is None else f" -Q {group.queue}")
    if not live:
        why = "no worker is running on this database"
    elif not any(group.job_name in node.jobs for node in live):
        why = f"no live worker has the job {group.job_name!r}"
    elif not any(node.is_suited(group.job_name, group.queue) for node in live):
        why = "no live worker listens to " + (
            "the default queue" if group.queue is None else f"the queue {group.queue!r}"
        )
    else:
        why = f"the live workers have a version of job {group.job_name!r} without that step"
        remedy = "Start a worker that has it, or stop the execution and restart it on the code that is deployed."
    if silent := [node for node in suited if node.status is NodeStatus.UNREACHABLE]:
        why += f". The heartbeat of {name_nodes(silent)} has stopped"
    return f"{waiting} {why}. {remedy}"
