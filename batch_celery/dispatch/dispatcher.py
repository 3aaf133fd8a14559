"""Installs batch jobs in a Celery app, without changing any of its settings."""

from collections.abc import Callable, Sequence

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from batch_celery.db import connections
from batch_celery.dispatch import config, continuation, tasks
from batch_celery.dispatch.internals import kombu_transport
from batch_celery.dispatch.publisher import Publisher
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.tasks import base_task
from batch_celery.dispatch.transport.link import Link
from batch_celery.dispatch.worker import bootstep
from batch_celery.dispatch.worker.node import WorkerNode
from batch_celery.engine.extensions import Extension
from batch_celery.engine.framework import Framework
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Offer
from batch_celery.errors import BatchError
from batch_celery.model.caching import cached_property
from batch_celery.model.jobs import JobDefinition
from batch_celery.runtime.execute import Around
from batch_celery.runtime.transaction.step_transaction import ParticipantFactory

kombu_transport.register(config.SCHEME, "batch_celery.dispatch.transport.database_transport:Transport")
connections.interruptions.add(SoftTimeLimitExceeded)


class Dispatcher:
    """Holds what one app's tasks and workers share. It reads the app's configuration only when that is first needed."""

    def __init__(
        self, app: Celery, extensions: Sequence[Extension], participants: Sequence[ParticipantFactory]
    ) -> None:
        self.app, self.extensions, self.participants = app, extensions, participants
        self.jobs: dict[str, JobDefinition] = {}
        self.find_framework: Callable[[], Framework] = Framework
        self.node: WorkerNode | None = None
        """Set in a worker's main process."""
        self.shared_state: SharedState | None = None
        self.publisher = Publisher(app, self.jobs)
        self._link = Link(app, lambda: self.repository)
        tasks.register(app, self, continuation.install(app))
        bootstep.install(app, self)

    @cached_property
    def repository(self) -> Repository:
        framework = self.find_framework()
        return Repository(config.load_settings(self.app, framework), self._publish, self.extensions, framework)

    def outside_task(self) -> Around:
        """Puts the app's base Task around a unit that runs in no task."""
        return base_task.under_job_run(self.app, self.repository.framework)

    def pool_shared_state(self) -> SharedState:
        """The shared state, for a task in the pool. A spawned process has to open it first."""
        self.shared_state = self.shared_state or SharedState.of_parent()
        if self.shared_state is None:
            raise BatchError("Steps run as tasks only on a worker. To run a job in this process, call job.run().")
        return self.shared_state

    def close(self) -> None:
        self._link.close()
        self.publisher.close()
        if "repository" in vars(self):
            self.repository.close()

    def reset(self) -> None:
        """Close the repository, and read the settings again on its next use."""
        self.close()
        vars(self).pop("repository", None)

    def _publish(self, offers: Sequence[Offer]) -> None:
        self.publisher.publish(self.repository.id, offers)
