"""What a Celery worker's main process does for batch jobs."""

import atexit
import json
import logging
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from celery import signals

from batch_celery.dispatch import internals, messages, routing
from batch_celery.dispatch.broker import BrokerWatch
from batch_celery.dispatch.casualties import Casualties, Casualty
from batch_celery.dispatch.duty import Duty
from batch_celery.dispatch.heartbeat import Heartbeat
from batch_celery.dispatch.taker import Taker
from batch_celery.dispatch.vitals import Vitals
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import describe
from batch_celery.model.step_keys import member_keys, step_keys
from batch_celery.repository import definitions, engines, forking
from batch_celery.repository.lifelines import Session
from batch_celery.repository.nodes import NodeStatus
from batch_celery.repository.offers import Reach, list_steps
from batch_celery.repository.store import CHANNEL, Repository
from batch_celery.repository.sweeping import Sweep

log = logging.getLogger("batch_celery")

SCOPE_VARIABLE = "_BATCH_CELERY_SCOPE"
"""Set by `batch run --workers`, whose worker goes away with the command and so must start nobody else's work."""
_WATCH_INTERVAL = 0.5
_JOIN_WAIT = 10.0


class WorkerNode:
    """Three threads: one beats, one takes work, and one recovers work. None of them runs user code."""

    def __init__(self, worker: Any, repository: Repository, jobs: Mapping[str, JobDefinition], vitals: Vitals) -> None:
        self.worker, self.repository, self.jobs, self.vitals = worker, repository, jobs, vitals
        session = Session(repository.main, CHANNEL)
        self.heartbeat = Heartbeat(repository, worker.hostname, vitals, session, self._facts, is_worker=True)
        self.broker = BrokerWatch(worker, repository.settings)
        last = routing.ranks_steps_last(worker.app, jobs.values())
        self.taker = Taker(worker, repository, vitals, session, self.reach, self.broker, steps_rank_last=last)
        self.casualties = Casualties(repository)
        self.sweeper = Duty("sweep", self._patrol, rest_after_error=min(1.0, repository.settings.heartbeat_interval))
        self._default_queue = routing.default_queue(worker.app, messages.SENT_TASK)
        self._scope = json.loads(os.environ.get(SCOPE_VARIABLE, "{}"))
        self._known_reach: Reach | None = None
        self._steps: dict[str, list[str]] = {}
        self._sweep_at = 0.0
        self._registered = self._left = False
        self._pid = os.getpid()

    def start(self) -> None:
        # A database that is down or silent must not keep the worker from its other tasks.
        joining = threading.Thread(target=self._join, name="batch-join", daemon=True)
        joining.start()
        joining.join(_JOIN_WAIT)
        signals.worker_ready.connect(self._on_ready)
        signals.worker_shutting_down.connect(self._on_shutting_down)
        # Not in the bootstep's stop(), which runs before the pool has drained.
        signals.worker_shutdown.connect(self.leave)
        atexit.register(self.leave)
        internals.before_soft_shutdown(self.worker, self.drain)

    def drain(self) -> None:
        self.vitals.drain()
        self.heartbeat.duty.wake()

    def report(self, casualty: Casualty) -> None:
        self.casualties.report(casualty)
        self.sweeper.wake()

    def leave(self, **_: Any) -> None:
        """Whatever is still marked as ours is recovered at once, rather than after the removal time."""
        if self._left or self._pid != os.getpid():
            return
        self._left = True
        self.vitals.drain()
        self.taker.stop()
        self.sweeper.stop()
        for farewell in (self.casualties.settle, self.heartbeat.leave, Sweep(self.repository, lambda: 0.0).run):
            try:
                farewell()
            except Exception as error:
                log.warning("Could not leave the cluster in order; other workers will notice. %s", describe(error))

    def _join(self) -> None:
        with forking.background_work.taken():
            with suppress(Exception):  # The heartbeat logs what is wrong, and the taker tries again.
                self.taker.session.open()
            self.heartbeat.duty.start(self.heartbeat.duty.once())
            self.sweeper.start(self.sweeper.once())

    def _on_ready(self, sender: Any, **_: Any) -> None:
        if sender.controller is self.worker:
            internals.before_control_commands(self.worker, self._follow_streaks)
            self.broker.on_ready()
            self.taker.duty.start()
            self.heartbeat.duty.wake()

    def _follow_streaks(self) -> None:
        for request in internals.requests():
            if request.type == messages.TAKEN_TASK:
                request.follow()

    def _on_shutting_down(self, **_: Any) -> None:
        # In a signal handler, so nothing that takes a lock.
        self.vitals.drain()
        self.taker.wake()

    def reach(self) -> Reach:
        queues = tuple(internals.consumed_queues(self.worker))
        jobs = tuple(sorted(self.jobs.keys() & self._scope.get("jobs", self.jobs)))
        known, node_id = self._known_reach, self.vitals.node_id
        # A Reach caches its statements.
        if known is None or (known.node_id, known.jobs, known.queues) != (node_id, jobs, queues):
            steps = {name: list(step_keys(self.jobs[name], *self.jobs[name].steps)) for name in jobs}
            self._steps = {name: steps[name] + sorted(member_keys(self.jobs[name].graph)) for name in jobs}
            takes_default, root_id = self._default_queue in queues, self._scope.get("execution")
            known = self._known_reach = Reach(node_id, jobs, list_steps(steps), queues, takes_default, root_id)
        return known

    def _facts(self) -> dict[str, Any]:
        self.broker.ask()
        reach, slots = self.reach(), internals.slots(self.worker)
        where = {"jobs": self._steps, "queues": reach.queues, "takes_default": reach.takes_default}
        return {"slots": slots, "busy": min(slots, internals.tasks_in_hand()), "status": self._status().value, **where}

    def _status(self) -> NodeStatus:
        if self.vitals.draining:
            return NodeStatus.DRAINING
        if not self.broker.answers:
            return NodeStatus.DISCONNECTED if self.repository.settings.has_broker else NodeStatus.STALLED
        return NodeStatus.STALLED if self.taker.is_stuck else NodeStatus.ACTIVE

    def _patrol(self) -> float:
        node_id = self.vitals.node_id
        engines.owner.set(node_id or None)
        ours = [
            request for request in internals.requests() if request.type in (messages.SENT_TASK, messages.TAKEN_TASK)
        ]
        if internals.has_pool_processes(self.worker):
            self.casualties.watch("tasks", node_id, {request.worker_pid for request in ours if request.worker_pid})
        self._release_messages(ours)
        try:
            self.casualties.settle()
            if not self._registered:
                graphs = {name: job.graph for name, job in self.jobs.items()}
                self.repository.transact(partial(definitions.register, graphs=graphs), wait=False)
                self._registered = True
        finally:
            # Even if that met a lock, since it may take this sweep to evict the holder.
            if time.monotonic() >= self._sweep_at:
                self._sweep(node_id)
        return min(_WATCH_INTERVAL, max(0.0, self._sweep_at - time.monotonic()))

    def _release_messages(self, requests: list[Any]) -> None:
        """Acknowledge messages that wait behind long steps, or RabbitMQ's consumer timeout would end the worker."""
        since = time.monotonic() - self.repository.settings.remove_after
        for request in requests:
            if request.type == messages.SENT_TASK and not request.acknowledged and request.received_at < since:
                request.received_at = time.monotonic()
                internals.in_event_loop(self.worker, request.acknowledge)

    def _sweep(self, node_id: str) -> None:
        sweep = Sweep(self.repository, lambda: self.heartbeat.steady_for).run()
        self.casualties.watch("units", node_id, {pid for node, pid in sweep.running if node == node_id})
        interval = self.repository.settings.heartbeat_interval
        self._sweep_at = time.monotonic() + min(interval, sweep.again_in or interval)
