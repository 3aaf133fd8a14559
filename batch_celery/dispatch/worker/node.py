"""A Celery worker as a node of the cluster."""

import atexit
import json
import logging
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from celery import signals

from batch_celery.db import connections, forking
from batch_celery.db.listening import ListeningSession
from batch_celery.dispatch import messages, routing
from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.dispatch.heartbeat import Heartbeat
from batch_celery.dispatch.internals import celery_request, celery_worker
from batch_celery.dispatch.internals.celery_request import HookedRequest
from batch_celery.dispatch.internals.celery_worker import Worker
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.worker.broker_watch import BrokerWatch
from batch_celery.dispatch.worker.lost_tasks import LostTask, LostTasks
from batch_celery.dispatch.worker.poller import Poller
from batch_celery.dispatch.worker.spare_slot import SpareSlot
from batch_celery.engine import admission, definitions, errands
from batch_celery.engine.extensions import errands_of
from batch_celery.engine.offers import ClaimFilter, list_steps
from batch_celery.engine.repository import CHANNEL, Repository, RepositoryTransaction
from batch_celery.engine.sweeping import Sweep
from batch_celery.engine.units import ERRAND
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.nodes import NodeStatus
from batch_celery.model.results import describe
from batch_celery.model.step_keys import step_key
from batch_celery.runtime.execute import Around

log = logging.getLogger("batch_celery")

SCOPE_VARIABLE = "_BATCH_CELERY_SCOPE"
"""Limits a worker to some jobs or one execution. `batch run --workers` sets it, as its worker ends with the command."""
_WATCH_INTERVAL = 0.5
_JOIN_WAIT = 10.0
_UPKEEP_INTERVAL = 3600.0


class WorkerNode:
    """Runs three threads: the heartbeat, the poller and the sweep. Only a fourth, the spare slot, has user code run."""

    def __init__(
        self,
        worker: Worker,
        repository: Repository,
        jobs: Mapping[str, JobDefinition],
        shared_state: SharedState,
        around: Around,
    ) -> None:
        self.worker, self.repository, self.jobs, self.shared_state = worker, repository, jobs, shared_state
        session = ListeningSession(repository.main, CHANNEL)
        self.heartbeat = Heartbeat(
            repository, worker.hostname, shared_state, session, self._node_fields, is_worker=True
        )
        self.broker = BrokerWatch(worker, repository.settings)
        steps_rank_last = routing.ranks_steps_last(worker.app, jobs.values())
        self.poller = Poller(
            worker, repository, shared_state, session, self.claim_filter, self.broker, steps_rank_last=steps_rank_last
        )
        self.lost_tasks = LostTasks(repository)
        self.sweeper = BackgroundLoop(
            "sweep", self._recover, wait_after_error=min(1.0, repository.settings.heartbeat_interval)
        )
        self.spare_slot = SpareSlot(worker, repository, jobs, shared_state, around, self.report)
        self._default_queue = routing.default_queue(worker.app, messages.BROKER_TASK)
        self._scope = json.loads(os.environ.get(SCOPE_VARIABLE, "{}"))
        self._is_temporary = bool(self._scope) or celery_worker.is_in_test(worker)
        self._known_filter: ClaimFilter | None = None
        self._steps: dict[str, list[str]] = {}
        self._queues: tuple[str, ...] = ()
        self._sweep_at, self._upkeep_at = 0.0, time.monotonic() + _UPKEEP_INTERVAL
        self._registered = self._left = False
        self._pid = os.getpid()

    def start(self) -> None:
        # A database that is down or silent must not keep the worker from its other tasks.
        joining = threading.Thread(target=self._join, name="batch-join", daemon=True)
        joining.start()
        joining.join(_JOIN_WAIT)
        signals.worker_ready.connect(self._on_ready)
        if celery_worker.is_in_test(self.worker):
            started, stopped = celery_worker.in_test_signals()
            started.connect(self._on_ready_in_test)
            stopped.connect(self._on_end_of_test)
        signals.worker_shutting_down.connect(self._on_shutting_down)
        # The bootstep's stop() would be too early for this, since the pool's tasks are still running then.
        signals.worker_shutdown.connect(self.leave)
        atexit.register(self.leave)
        celery_worker.before_soft_shutdown(self.worker, self.drain)

    def drain(self) -> None:
        """Take no more work, and have running steps hand over at their next commit."""
        self.shared_state.drain()
        self.heartbeat.loop.wake()

    def report(self, lost_task: LostTask) -> None:
        self.lost_tasks.report(lost_task)
        self.sweeper.wake()

    def leave(self, **_: object) -> None:
        """Leave the cluster, and recover this node's units at once. Other nodes would wait for `remove_after`."""
        if self._left or self._pid != os.getpid():
            return
        self._left = True
        self.shared_state.drain()
        self.poller.stop()
        self.spare_slot.loop.stop()
        self.sweeper.stop()
        for action in (self.lost_tasks.settle, self.heartbeat.leave, Sweep(self.repository, lambda: 0.0).run):
            try:
                action()
            except Exception as error:
                log.warning("Could not leave the cluster in order; other workers will notice. %s", describe(error))

    def _join(self) -> None:
        with forking.background_work.taken():
            with suppress(Exception):  # The heartbeat logs what is wrong, and the poller tries again.
                self.poller.session.open()
            self.heartbeat.loop.start(self.heartbeat.loop.once())
            self.sweeper.start(self.sweeper.once())

    def _on_ready(self, sender: Any, **_: object) -> None:
        if sender.controller is self.worker:
            self.broker.on_ready()
            self.poller.loop.start()
            if not self._scope:
                self.spare_slot.start()
            self.heartbeat.loop.wake()

    def _on_ready_in_test(self, consumer: Any, **_: object) -> None:
        self._on_ready(consumer)

    def _on_end_of_test(self, worker: Worker | None, **_: object) -> None:
        if worker is self.worker:
            self.leave()

    def _on_shutting_down(self, **_: object) -> None:
        # This runs in a signal handler, so it must not take a lock.
        self.shared_state.drain()
        self.poller.wake()

    def claim_filter(self) -> ClaimFilter:
        queues = tuple(celery_worker.consumed_queues(self.worker))
        jobs = tuple(sorted(self.jobs.keys() & self._scope.get("jobs", self.jobs)))
        known, node_id = self._known_filter, self.shared_state.node_id
        if known is None or (known.node_id, known.jobs, self._queues) != (node_id, jobs, queues):
            steps = {name: self.jobs[name].unit_keys() for name in jobs}
            self._steps = {name: steps[name] + self.jobs[name].version_keys() for name in jobs}
            takes_default, root_id = self._default_queue in queues, self._scope.get("execution")
            own = errands_of(
                self.repository.extensions, {name: self.jobs[name] for name in jobs}, every=not self._scope
            )
            for job_name, name in own:
                steps[job_name].append(step_key(name, ERRAND, None))
                self._steps[job_name].append(step_key(name, ERRAND, None))
            served = (*queues, errands.QUEUE) if own else queues
            known = self._known_filter = ClaimFilter(node_id, jobs, list_steps(steps), served, takes_default, root_id)
            self._queues = queues
        return known

    def _node_fields(self) -> dict[str, Any]:
        self.broker.request_ping()
        claim_filter, slots = self.claim_filter(), celery_worker.slots(self.worker)
        where = {"jobs": self._steps, "queues": self._queues, "takes_default": claim_filter.takes_default}
        return {
            "slots": slots,
            "busy": min(slots, celery_worker.reserved_count()),
            "status": self._status().value,
            **where,
        }

    def _status(self) -> NodeStatus:
        if self.shared_state.draining:
            return NodeStatus.DRAINING
        if not self.broker.answers:
            return NodeStatus.DISCONNECTED if self.repository.settings.has_broker else NodeStatus.STALLED
        return NodeStatus.STALLED if self.poller.is_stuck else NodeStatus.ACTIVE

    def _recover(self) -> float:
        """Recover the units of lost tasks, and sweep if that is due. Returns how long to wait."""
        node_id = self.shared_state.node_id
        connections.owner.set(node_id or None)
        requests = celery_request.current()
        # In other pools, a request's `worker_pid` may be the id of a thread or a greenlet.
        if celery_worker.has_pool_processes(self.worker):
            self.lost_tasks.watch("tasks", node_id, {request.worker_pid for request in requests if request.worker_pid})
        self._acknowledge_waiting(requests)
        try:
            self.lost_tasks.settle()
            if not self._registered:
                self.repository.transact(self._register, wait=False)
                self._registered = True
            if time.monotonic() >= self._upkeep_at and not self._is_temporary:
                self.repository.transact(self._keep_up, wait=False)
                self._upkeep_at = time.monotonic() + _UPKEEP_INTERVAL
        finally:
            # Sweep even if a lock made the above fail. The sweep may be what evicts the lock's holder.
            if time.monotonic() >= self._sweep_at:
                self._sweep(node_id)
        return min(_WATCH_INTERVAL, max(0.0, self._sweep_at - time.monotonic()))

    def _register(self, tx: RepositoryTransaction) -> None:
        definitions.register(tx, {name: job.graph for name, job in self.jobs.items()})
        if any(job.limits for job in self.jobs.values()):
            admission.reconsider(tx)
        for extension in self.repository.extensions:
            extension.registered(tx, self.jobs, temporary=self._is_temporary)

    def _keep_up(self, tx: RepositoryTransaction) -> None:
        for extension in self.repository.extensions:
            extension.upkeep(tx, self.jobs)

    def _acknowledge_waiting(self, requests: list[HookedRequest]) -> None:
        """Acknowledge messages that wait behind long steps, or RabbitMQ's consumer timeout would end the worker."""
        since = time.monotonic() - self.repository.settings.remove_after
        for request in requests:
            if request.type == messages.BROKER_TASK and not request.acknowledged and request.received_at < since:
                request.received_at = time.monotonic()
                celery_worker.in_event_loop(self.worker, request.acknowledge)

    def _sweep(self, node_id: str) -> None:
        sweep = Sweep(self.repository, lambda: self.heartbeat.steady_for).run()
        self.lost_tasks.watch("units", node_id, {pid for node, pid in sweep.running if node == node_id})
        interval = self.repository.settings.heartbeat_interval
        self._sweep_at = time.monotonic() + min(interval, sweep.again_in or interval)
