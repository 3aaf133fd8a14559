"""Keeps a process registered as a node of the cluster."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from batch_celery.cluster import nodes
from batch_celery.db import connections
from batch_celery.db.listening import ListeningSession
from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.engine.repository import Repository
from batch_celery.model import limits
from batch_celery.model.nodes import NodeStatus

log = logging.getLogger("batch_celery")


class Heartbeat:
    """Registers a node and records its heartbeats. The thread does nothing else, so that nothing can delay them.

    `describe` returns the columns of the node's row that each heartbeat updates.
    """

    def __init__(
        self,
        repository: Repository,
        name: str,
        shared_state: SharedState,
        session: ListeningSession,
        describe: Callable[[], dict[str, Any]],
        *,
        is_worker: bool,
    ) -> None:
        self.repository, self.name, self.shared_state, self.session = (
            repository,
            name[: limits.NAME_LENGTH],
            shared_state,
            session,
        )
        self.describe, self.is_worker = describe, is_worker
        self.node_id: str | None = None
        interval = repository.settings.heartbeat_interval
        self.loop = BackgroundLoop("heartbeat", self.beat, wait_after_error=interval / 6)
        self._lock_file = ExitStack()
        self._steady_since: float | None = None
        self._last_beat = 0.0
        self._stored_jobs: object = None

    @property
    def steady_for(self) -> float:
        """For how many seconds this node has recorded heartbeats without a gap."""
        moment = time.monotonic()
        return 0.0 if self._steady_since is None or self._has_gap(moment) else moment - self._steady_since

    def beat(self) -> float:
        if not self.is_worker:  # On a worker, the poller renews the session.
            self.session.renew()
        began = time.monotonic()
        fields = {"status": NodeStatus.ACTIVE.value, "session_pid": self.session.pid} | self.describe()
        # The list of jobs and steps is long, so it is written only when it has changed.
        changed = {name: value for name, value in fields.items() if name != "jobs" or value != self._stored_jobs}
        try:
            connections.owner.set(self.node_id)
            if self.node_id is None or not nodes.beat(self.repository, self.node_id, **changed):
                self._register(fields)
        except BaseException:
            self._steady_since = None
            raise
        assert self.node_id is not None
        ended = time.monotonic()
        if self._steady_since is None or self._has_gap(ended):
            self._steady_since = ended
        self._last_beat, self._stored_jobs = ended, fields["jobs"]
        self.shared_state.beat(self.node_id, began)
        return max(0.0, began + self.repository.settings.heartbeat_interval - ended)

    def leave(self) -> None:
        self.loop.stop()
        with self._lock_file:
            if self.node_id is not None:
                nodes.leave(self.repository, self.node_id)

    def _has_gap(self, moment: float) -> bool:
        return moment - self._last_beat > 2 * self.repository.settings.heartbeat_interval

    def _register(self, fields: dict[str, Any]) -> None:
        if self.node_id is not None:
            log.warning("This node was taken for dead and its work was recovered. It joins again under a new id.")
        # The old id is never used again, so that the claims made under it stay invalid.
        node_id = uuid.uuid4().hex
        if self.node_id is not None:
            # The start of an id names the process, which is still the same.
            process = connections.process_of(self.node_id)
            node_id = process + node_id[len(process) :]
        _ = self.repository.id  # The first read checks the tables, or creates them.
        self._lock_file.close()
        self._lock_file.enter_context(self.repository.lock_files.hold(node_id))
        nodes.register(self.repository, node_id, name=self.name, pid=os.getpid(), is_worker=self.is_worker, **fields)
        self.node_id, self._steady_since = node_id, None
