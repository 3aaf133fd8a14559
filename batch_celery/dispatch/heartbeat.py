"""A process's membership of the cluster."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from batch_celery.cluster import nodes
from batch_celery.cluster.liveness import Session
from batch_celery.db import connections
from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.engine.repository import Repository
from batch_celery.model import limits
from batch_celery.model.nodes import NodeStatus

log = logging.getLogger("batch_celery")


class Heartbeat:
    """Registers a node and keeps it alive from a thread that does nothing else, so that nothing can hold it up."""

    def __init__(
        self,
        repository: Repository,
        name: str,
        shared_state: SharedState,
        session: Session,
        facts: Callable[[], dict[str, Any]],
        *,
        is_worker: bool,
    ) -> None:
        self.repository, self.name, self.shared_state, self.session = (
            repository,
            name[: limits.NAME_LENGTH],
            shared_state,
            session,
        )
        self.facts, self.is_worker = facts, is_worker
        self.node_id: str | None = None
        interval = repository.settings.heartbeat_interval
        self.loop = BackgroundLoop("heartbeat", self.beat, rest_after_error=interval / 6)
        self._lifeline = ExitStack()
        self._steady_since: float | None = None
        self._last_beat = 0.0
        self._stored_jobs: object = None

    @property
    def steady_for(self) -> float:
        """For how long this node has been beating without a gap."""
        moment = time.monotonic()
        return 0.0 if self._steady_since is None or self._has_gap(moment) else moment - self._steady_since

    def beat(self) -> float:
        if not self.is_worker:  # A worker's search for work looks after the session.
            self.session.renew()
        began = time.monotonic()
        facts = {"status": NodeStatus.ACTIVE.value, "session_pid": self.session.pid} | self.facts()
        # The list of jobs and steps is long, and seldom changes.
        news = {name: value for name, value in facts.items() if name != "jobs" or value != self._stored_jobs}
        try:
            connections.owner.set(self.node_id)
            if self.node_id is None or not nodes.beat(self.repository, self.node_id, **news):
                self._register(facts)
        except BaseException:
            self._steady_since = None
            raise
        assert self.node_id is not None
        ended = time.monotonic()
        if self._steady_since is None or self._has_gap(ended):
            self._steady_since = ended
        self._last_beat, self._stored_jobs = ended, facts["jobs"]
        self.shared_state.beat(self.node_id, began)
        return max(0.0, began + self.repository.settings.heartbeat_interval - ended)

    def leave(self) -> None:
        self.loop.stop()
        with self._lifeline:
            if self.node_id is not None:
                nodes.leave(self.repository, self.node_id)

    def _has_gap(self, moment: float) -> bool:
        return moment - self._last_beat > 2 * self.repository.settings.heartbeat_interval

    def _register(self, facts: dict[str, Any]) -> None:
        if self.node_id is not None:
            log.warning("This node was taken for dead and its work was recovered. It joins again under a new id.")
        # Never the old id: what was claimed under that must stay disowned.
        node_id = uuid.uuid4().hex
        if self.node_id is not None:
            process = connections.process_of(self.node_id)
            node_id = process + node_id[len(process) :]
        _ = self.repository.id
        self._lifeline.close()
        self._lifeline.enter_context(self.repository.lock_files.hold(node_id))
        nodes.register(self.repository, node_id, name=self.name, pid=os.getpid(), is_worker=self.is_worker, **facts)
        self.node_id, self._steady_since = node_id, None
