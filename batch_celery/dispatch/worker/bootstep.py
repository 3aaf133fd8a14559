"""The bootstep that makes a Celery worker a node."""

import sys
from collections.abc import Collection
from typing import Protocol

from celery import Celery, bootsteps

from batch_celery.dispatch.internals import celery_worker
from batch_celery.dispatch.internals.celery_worker import Worker
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.worker.node import WorkerNode
from batch_celery.engine.extensions import errands_of
from batch_celery.engine.repository import Repository
from batch_celery.model.jobs import JobDefinition
from batch_celery.runtime.execute import Around


class NodeDispatcher(Protocol):
    """What the bootstep needs of the app's Dispatcher. The bootstep sets `node` and `shared_state`."""

    jobs: dict[str, JobDefinition]
    node: WorkerNode | None
    shared_state: SharedState | None

    @property
    def repository(self) -> Repository: ...

    def outside_task(self) -> Around: ...


def install(app: Celery, dispatcher: NodeDispatcher) -> None:
    app.steps["worker"].add(type("BatchNode", (NodeStep,), {"dispatcher": dispatcher, "__module__": __name__}))


class NodeStep(bootsteps.StartStopStep):  # type: ignore[misc]
    dispatcher: NodeDispatcher
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Worker) -> None:
        """Celery calls this before the pool starts, so the pool's processes get the shared state."""
        dispatcher = self.dispatcher
        for job in dispatcher.jobs.values():
            _ = job.graph  # A bad definition raises here and stops the worker. Later it would break the heartbeat.
        errands_of(dispatcher.repository.extensions, dispatcher.jobs, every=True)  # The same goes for these.
        spawns = celery_worker.spawns(worker)
        shared_state = dispatcher.shared_state = SharedState.create(for_spawned_pool=spawns)
        if spawns:
            celery_worker.import_in_spawned_processes(worker, _defining_modules(worker.app, dispatcher.jobs.values()))
        self.node = dispatcher.node = WorkerNode(
            worker, dispatcher.repository, dispatcher.jobs, shared_state, dispatcher.outside_task()
        )

    def start(self, worker: Worker) -> None:
        self.node.start()

    def close(self, worker: Worker) -> None:
        self.node.drain()


def _defining_modules(app: Celery, jobs: Collection[JobDefinition]) -> list[str]:
    """The modules that hold the app, its Batch or one of its jobs."""
    ours = {id(each) for each in (app, *jobs, *(getattr(job, "batch", job) for job in jobs))}
    return [
        name
        for name, module in list(sys.modules.items())
        if name != "__main__" and not ours.isdisjoint(map(id, getattr(module, "__dict__", {}).values()))
    ]
