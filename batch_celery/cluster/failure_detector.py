"""Judging silent nodes. Every node does this in its sweeps; none is in charge."""

import logging
import math
from collections.abc import Callable

from batch_celery.cluster import nodes
from batch_celery.cluster.liveness import LockFiles
from batch_celery.model.nodes import Node, NodeStatus
from batch_celery.repository.storage import Storage

log = logging.getLogger("batch_celery")


class FailureDetector:
    """One look at the cluster.

    `steadiness` gives the seconds for which this node's own heartbeat has been unbroken. No more of another node's
    silence than that counts against it. So after a database outage, in which nobody could beat, nobody is removed.

    With `runners_only` it judges only the nodes of `job.run`, and leaves workers alone.
    """

    def __init__(self, storage: Storage, steadiness: Callable[[], float], *, runners_only: bool = False) -> None:
        self._storage, self._steadiness, self._runners_only = storage, steadiness, runners_only
        self._lock_files = LockFiles(storage.main)
        self._steady_for = 0.0
        self.again_in: float | None = None
        """In how many seconds to look again, if a node will count as dead by then."""

    def remove_dead(self) -> dict[str, Node]:
        """Remove the dead nodes, mark the silent ones as unreachable, and return all that are left by id."""
        everyone = nodes.survey(self._storage)
        if any(map(self._judges, everyone)):
            # Asked only now, since an outage may have come and gone during the read.
            self._steady_for = self._steadiness()
        return {node.id: node for node in everyone if not (self._judges(node) and self._remove_if_dead(node))}

    def has_died(self, node: Node) -> bool:
        """Whether its listening session has ended and it has also missed a heartbeat."""
        if not node.session_closed:
            return False
        # A live node whose session was merely dropped still beats on time.
        wait = self._storage.settings.overdue_after - self._silence_of(node)
        if wait >= 0:
            self.again_in = min(wait + 0.01, self.again_in or math.inf)
        return wait < 0

    def _judges(self, node: Node) -> bool:
        return not (self._runners_only and node.is_worker)

    def _silence_of(self, node: Node) -> float:
        return min(node.silent_for, self._steady_for)

    def _remove_if_dead(self, node: Node) -> bool:
        storage, settings = self._storage, self._storage.settings
        dead = self._lock_files.is_released(node.id) or (not node.is_worker and self.has_died(node))
        if dead or self._silence_of(node) > settings.remove_after:
            # Evict it first. It may hold an execution's lock, and once its row is gone nothing may point to it.
            storage.main.evict(node.id)
            if nodes.remove(storage, node):
                log.warning("Removed node %s (%s), silent for %.0f s.", node.name, node.id, node.silent_for)
                self._lock_files.forget(node.id)
                return True
        elif node.status is not NodeStatus.UNREACHABLE and self._silence_of(node) > settings.unreachable_after:
            nodes.mark_unreachable(storage, node)
        return False
