"""Sets continuation up when a worker starts."""

from celery import Celery, bootsteps

from batch_celery.dispatch import messages
from batch_celery.dispatch.continuation.current_tasks import CurrentTasks
from batch_celery.dispatch.continuation.task import ContinuingTask
from batch_celery.dispatch.internals import celery_request, celery_worker
from batch_celery.dispatch.internals.celery_worker import Worker
from batch_celery.dispatch.tasks import UnitTask


def install(app: Celery) -> type[UnitTask]:
    """Add continuation to the app's workers. Returns the class to register in the place of `UnitTask`."""
    app.steps["worker"].add(BatchContinuation)
    return ContinuingTask


class BatchContinuation(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)

    def include_if(self, worker: Worker) -> bool:
        return _tasks(worker)[0].dispatcher.repository.settings.continuation

    def create(self, worker: Worker) -> None:
        """Celery calls this before the pool starts, so the pool's processes get the shared memory."""
        current_tasks = CurrentTasks.create(for_spawned_pool=celery_worker.spawns(worker))
        for task in _tasks(worker):
            task.current_tasks = current_tasks

    def start(self, worker: Worker) -> None:
        celery_worker.before_control_commands(worker, _refresh_requests)


def _tasks(worker: Worker) -> list[ContinuingTask]:
    return [worker.app.tasks[name] for name in (messages.BROKER_TASK, messages.POLLED_TASK)]


def _refresh_requests() -> None:
    """So that `inspect active` and terminate find the tasks that are running now."""
    for request in celery_request.current():
        request.refresh()
