"""Installs batch jobs in a Celery app, without changing any of its settings."""

import sys
from collections.abc import Sequence
from typing import Any

from celery import Celery, bootsteps
from celery.exceptions import SoftTimeLimitExceeded

from batch_celery.db import connections
from batch_celery.dispatch import config, internals, messages, tasks
from batch_celery.dispatch.publisher import Publisher
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.transport.link import Link
from batch_celery.dispatch.worker.node import WorkerNode
from batch_celery.engine.extensions import Extension
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Offer
from batch_celery.errors import BatchError
from batch_celery.model.caching import cached_property
from batch_celery.model.jobs import JobDefinition

internals.register_transport(config.SCHEME, "batch_celery.dispatch.transport.channel:Transport")
connections.interruptions.add(SoftTimeLimitExceeded)


class Dispatcher:
    """Nothing is read from the app's configuration until it is first needed."""

    def __init__(self, app: Celery, extensions: Sequence[Extension]) -> None:
        self.app, self.extensions = app, extensions
        self.jobs: dict[str, JobDefinition] = {}
        self.node: WorkerNode | None = None
        """Set in a worker's main process."""
        self.shared_state: SharedState | None = None
        self.publisher = Publisher(app, self.jobs)
        self._link = Link(app, lambda: self.repository)
        for name, base in ((messages.SENT_TASK, tasks.SentTask), (messages.TAKEN_TASK, tasks.TakenTask)):
            app.task(name=name, base=base, bind=True, shared=False, dispatcher=self)(tasks.run)
        app.steps["worker"].add(type("BatchNode", (NodeStep,), {"dispatcher": self, "__module__": __name__}))

    @cached_property
    def repository(self) -> Repository:
        return Repository(config.load_settings(self.app), self._publish, self.extensions)

    def pool_shared_state(self) -> SharedState:
        self.shared_state = self.shared_state or SharedState.of_parent()
        if self.shared_state is None:
            raise BatchError("Steps run as tasks only on a worker. To run a job in this process, call job.run().")
        return self.shared_state

    def defining_modules(self) -> list[str]:
        """The modules that hold the app, its Batch or one of its jobs."""
        jobs = self.jobs.values()
        ours = {id(each) for each in (self.app, *jobs, *(getattr(job, "batch", job) for job in jobs))}
        return [
            name
            for name, module in list(sys.modules.items())
            if name != "__main__" and not ours.isdisjoint(map(id, getattr(module, "__dict__", {}).values()))
        ]

    def close(self) -> None:
        self._link.close()
        self.publisher.close()
        if "repository" in vars(self):
            self.repository.close()

    def _publish(self, offers: Sequence[Offer]) -> None:
        self.publisher.publish(self.repository.id, offers)


class NodeStep(bootsteps.StartStopStep):  # type: ignore[misc]
    dispatcher: Dispatcher
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        dispatcher = self.dispatcher
        for job in dispatcher.jobs.values():
            _ = job.graph  # A job that cannot be finished stops the worker here, and not its heartbeat later.
        spawns = internals.spawns(worker)
        # Before the pool starts, so that its processes share this memory.
        dispatcher.shared_state = SharedState.for_spawned_pool() if spawns else SharedState()
        if spawns:
            # A spawned process imports only this list, to which Celery has just added the modules that have tasks.
            worker.app.conf.include = (*worker.app.conf.include, *dispatcher.defining_modules())
        self.node = dispatcher.node = WorkerNode(
            worker, dispatcher.repository, dispatcher.jobs, dispatcher.shared_state
        )

    def start(self, worker: Any) -> None:
        self.node.start()

    def close(self, worker: Any) -> None:
        self.node.drain()
