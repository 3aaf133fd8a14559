"""The three ways to launch: by itself, inside the caller's transaction, and in this process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from sqlalchemy import Connection

from batch_celery.dispatch import local
from batch_celery.dispatch.dispatcher import Dispatcher
from batch_celery.dispatch.tasks import base_task
from batch_celery.engine import callers_transaction, launching
from batch_celery.engine.launching import Launch
from batch_celery.errors import AlreadyRunning, ConfigurationError
from batch_celery.queries import execution_records

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

Transaction: TypeAlias = "Connection | Session"


class Launcher:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.starts_own_worker = False
        """True if this process will start a worker, with its own code, to run what it launches."""

    def launch(self, request: Launch, connection: Transaction | None = None) -> int:
        repository = self.dispatcher.repository
        if self.starts_own_worker:
            request = replace(request, keeps_graph=True)
        repository.framework.before_use()
        if connection is not None:
            with callers_transaction.joining(repository, _connection_of(connection)) as tx:
                return launching.launch(tx, request)
        work = partial(launching.launch, request=request)
        if request.runner is None and (execution_id := repository.framework.launch(repository, work)) is not None:
            return execution_id
        launch = partial(repository.transact, work)
        try:
            return launch()
        except AlreadyRunning as refusal:
            if refusal.execution_id is None or execution_records.get(repository, refusal.execution_id).runner is None:
                raise
        # The running execution belongs to a `job.run`, whose process may have died.
        local.recover_runners(repository)
        return launch()

    def run(self, request: Launch) -> int:
        return self.run_launched(lambda node_id: self.launch(replace(request, runner=node_id)))

    def run_launched(self, launch: Callable[[str], int]) -> int:
        """Run the execution that `launch` adds for the node whose id it is given."""
        self.dispatcher.repository.framework.before_use()
        self.dispatcher.repository.framework.before_run()
        execution_id = local.run_here(
            self.dispatcher.repository,
            self.dispatcher.jobs,
            self.dispatcher.participants,
            base_task.under_job_run(self.dispatcher.app, self.dispatcher.repository.framework),
            launch,
        )
        # Its last act was to fail the jobs of any `job.run` that had died.
        self.run_errands()
        return execution_id

    def run_errands(self, *, every: bool = False) -> None:
        """Run the errands that are due in this thread. Without `every`, only those that follow runs."""
        dispatcher = self.dispatcher
        around = base_task.under_job_run(dispatcher.app, dispatcher.repository.framework)
        local.run_errands(dispatcher.repository, dispatcher.jobs, around, every=every)


def _connection_of(transaction: Transaction) -> Connection:
    found = transaction.connection() if callable(getattr(transaction, "get_bind", None)) else transaction  # type: ignore[operator]
    if not isinstance(found, Connection):
        raise ConfigurationError(f"connection= takes a SQLAlchemy Connection or Session, but got {transaction!r:.80}.")
    return found
