"""Installs batch jobs in a Celery app, without changing any of its settings."""

import sys
from collections.abc import Sequence
from typing import Any

from celery import Celery, bootsteps
from celery.exceptions import SoftTimeLimitExceeded

from batch_celery.dispatch import config, internals, messages, tasks
from batch_celery.dispatch.link import Link
from batch_celery.dispatch.node import WorkerNode
from batch_celery.dispatch.publisher import Publisher
from batch_celery.dispatch.vitals import Vitals
from batch_celery.errors import BatchError
from batch_celery.model.caching import cached_property
from batch_celery.model.jobs import JobDefinition
from batch_celery.repository import engines
from batch_celery.repository.store import Repository
from batch_celery.repository.units import Offer

internals.register_transport(config.SCHEME, "batch_celery.dispatch.transport:Transport")
engines.interruptions.add(SoftTimeLimitExceeded)


class Engine:
    """Nothing is read from the app's configuration until it is first needed."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self.jobs: dict[str, JobDefinition] = {}
        self.node: WorkerNode | None = None
        """Set in a worker's main process."""
        self.vitals: Vitals | None = None
        self.publisher = Publisher(app, self.jobs)
        self._link = Link(app, lambda: self.repository)
        for name, base in ((messages.SENT_TASK, tasks.SentTask), (messages.TAKEN_TASK, tasks.TakenTask)):
            app.task(name=name, base=base, bind=True, shared=False, engine=self)(tasks.run)
        app.steps["worker"].add(type("BatchNode", (NodeStep,), {"engine": self, "__module__": __name__}))

    @cached_property
    def repository(self) -> Repository:
        return Repository(config.load_settings(self.app), self._publish)

    def pool_vitals(self) -> Vitals:
        self.vitals = self.vitals or Vitals.of_parent()
        if self.vitals is None:
            raise BatchError("Steps run as tasks only on a worker. To run a job in this process, call job.run().")
        return self.vitals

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
    engine: Engine
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        engine = self.engine
        for job in engine.jobs.values():
            _ = job.graph  # A job that cannot be finished stops the worker here, and not its heartbeat later.
        spawns = internals.spawns(worker)
        # Before the pool starts, so that its processes share this memory.
        engine.vitals = Vitals.for_spawned_pool() if spawns else Vitals()
        if spawns:
            # A spawned process imports only this list, to which Celery has just added the modules that have tasks.
            worker.app.conf.include = (*worker.app.conf.include, *engine.defining_modules())
        self.node = engine.node = WorkerNode(worker, engine.repository, engine.jobs, engine.vitals)

    def start(self, worker: Any) -> None:
        self.node.start()

    def close(self, worker: Any) -> None:
        self.node.drain()
