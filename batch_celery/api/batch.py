"""All that a `Batch` does, apart from choosing its extensions and participants."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import date
from typing import Any, Self

from celery import Celery

from batch_celery.api import launch_task
from batch_celery.api.execution import Execution
from batch_celery.api.job import Job
from batch_celery.api.launcher import Launcher, Transaction
from batch_celery.cluster import nodes
from batch_celery.dispatch.dispatcher import Dispatcher
from batch_celery.engine import definitions, purging
from batch_celery.engine.extensions import Extension
from batch_celery.engine.history import acting
from batch_celery.engine.launching import Launch
from batch_celery.engine.repository import Repository
from batch_celery.errors import ConfigurationError, DefinitionError, NotFound
from batch_celery.model.flows import FlowElement, JobStep
from batch_celery.model.for_each import rates_of
from batch_celery.model.job_limits import Limit, check_together
from batch_celery.model.nodes import Node
from batch_celery.model.params import ParamsModel
from batch_celery.model.rates import check_rates
from batch_celery.model.settings import Duration, Settings, seconds
from batch_celery.model.status import Status
from batch_celery.model.text import suggest
from batch_celery.queries import execution_records
from batch_celery.queries.execution_search import PAGE_SIZE, RecordPages, Search, end_of, start_of
from batch_celery.queries.params_filter import ParamsFilter
from batch_celery.runtime.transaction.step_transaction import ParticipantFactory

_ATTRIBUTE = "_batch_celery"


class BaseBatch:
    def __init__(
        self, app: Celery, extensions: Sequence[Extension], participants: Sequence[ParticipantFactory]
    ) -> None:
        if hasattr(app, _ATTRIBUTE):
            raise ConfigurationError(f"The Celery app {app.main!r} already has a Batch. Import and use that one.")
        setattr(app, _ATTRIBUTE, self)
        self.app = app
        self.dispatcher = Dispatcher(app, extensions, participants)
        self.launcher = Launcher(self.dispatcher)
        self._jobs: dict[str, Job] = {}
        self._handles: dict[str, type[Execution]] = {}
        launch_task.register(self)

    @classmethod
    def of(cls, app: Celery) -> Self:
        """The Batch that was made for `app`."""
        batch = getattr(app, _ATTRIBUTE, None)
        if not isinstance(batch, cls):
            raise ConfigurationError(
                f"The Celery app {app.main!r} has no batch jobs. Name your app with -A, and call Batch(app) in it."
            )
        return batch

    @property
    def repository(self) -> Repository:
        repository = self.dispatcher.repository
        repository.framework.before_use()
        return repository

    @property
    def settings(self) -> Settings:
        return self.repository.settings

    @property
    def jobs(self) -> Mapping[str, Job]:
        """The jobs that are defined in this process."""
        return self._jobs

    def job(
        self,
        name: str,
        flow: FlowElement,
        *,
        params: type | None = None,
        restartable: bool = True,
        listeners: Sequence[object] = (),
        deadline: Duration | None = None,
        limits: Sequence[Limit] = (),
        last_run_per: str | Sequence[str] | None = None,
    ) -> Job:
        """Define a job. `params` is a dataclass or a pydantic model; `listeners` apply to the job and all its steps."""
        job = Job(
            self,
            name,
            flow,
            params=params,
            restartable=restartable,
            listeners=listeners,
            deadline=deadline,
            limits=limits,
            last_run_per=last_run_per,
        )
        for step in job.steps.values():
            if isinstance(step, JobStep) and self._jobs.get(step.job.name) is not step.job:
                raise DefinitionError(
                    f"Job {name!r}: step {step.name!r} launches {step.job.name!r}, which belongs to another Batch. "
                    "Define both jobs on the same one."
                )
        self.add(job)
        return job

    def add(self, job: Job, handle: type[Execution] = Execution) -> None:
        """Register a job or a pipeline. `handle` is the class of its executions."""
        if (name := job.name) in self._jobs:
            raise DefinitionError(f"There is already a job named {name!r}. Rename one, since history is kept by name.")
        check_together(job, self._jobs.values())
        if rates := list(rates_of({name: job.steps})):
            check_rates([*rates_of({each.name: each.steps for each in self._jobs.values()}), *rates])
        self._jobs[name] = self.dispatcher.jobs[name] = job
        self._handles[name] = handle

    def launch(
        self,
        name: str,
        params: Any = None,
        *,
        connection: Transaction | None = None,
        new: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> Execution:
        """Launch a job by name. This process needs none of its code, once a worker that has it has been started."""
        with acting(by, reason):
            execution_id = self.launcher.launch(self.request(name, params, new=new), connection)
        return self._handles.get(name, Execution)(self, execution_id)

    def request(self, name: str, params: Any, *, new: bool) -> Launch:
        if name in self._jobs:
            return self._jobs[name].request(params, new=new)
        if (graph := definitions.registered(self.repository, name)) is None:
            raise self.no_such_job(name)
        checked = ParamsModel.from_description(name, graph["params"], graph.get("files")).check_launch(params)
        return Launch(name, graph, checked, new=new, params_checked=graph["params"] is None)

    def no_such_job(self, name: str) -> NotFound:
        known = sorted({*self._jobs, *definitions.registered_names(self.repository)})
        return NotFound(
            f"There is no job named {name!r}.{suggest(name, known)} "
            + (
                f"The jobs are: {', '.join(known)}."
                if known
                else "Define one with batch.job(), in a module of the app."
            )
        )

    def execution(self, execution_id: int) -> Execution:
        """Look an execution up. Raises NotFound."""
        return self._handle(execution_records.get(self.repository, execution_id))

    def executions(
        self,
        job: str | None = None,
        *,
        status: Status | str | Collection[Status | str] = (),
        params: Mapping[str, Any] | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
        before: int | None = None,
        limit: int | None = None,
    ) -> list[Execution]:
        """All executions that match, newest first, or the newest `limit` of them.

        `params` gives values that some of the parameters must have. `since` and `until` bound the time of the launch,
        and a date stands for its whole day. `before` is an execution's id.
        """
        statuses = [status] if isinstance(status, str) else status
        wanted = None if params is None else ParamsFilter(params, self._params_model)
        zone = self.settings.timezone
        search = Search(job, statuses, wanted, start_of(since, "since", zone), end_of(until, "until", zone), before)
        found = search.run(self.repository, limit)
        if not found and wanted is not None and job is not None:
            wanted.check(job)
        pages = RecordPages(self.repository, [execution_id for execution_id, _ in found])
        # Only the newest records are read now, so that a long history does not fill the memory.
        read_now = len(found) if limit is not None else PAGE_SIZE
        handles = []
        for index, (execution_id, job_name) in enumerate(found):
            if index >= read_now:
                handles.append(self._handles.get(job_name, Execution)(self, execution_id, pages=pages))
            elif (record := pages.get(execution_id)) is not None:
                handles.append(self._handle(record))
        return handles

    def _params_model(self, name: str) -> ParamsModel:
        if name in self._jobs:
            return self._jobs[name].params
        graph = definitions.registered(self.repository, name)
        return ParamsModel.from_description(name, graph and graph["params"], graph and graph.get("files"))

    def _handle(self, record: execution_records.ExecutionRecord) -> Execution:
        return self._handles.get(record.job_name, Execution)(self, record.id, record)

    def nodes(self) -> list[Node]:
        """The workers, and the processes that are inside `job.run`."""
        return nodes.current(self.repository)

    def purge(self, older_than: Duration, *, job: str | None = None, dry_run: bool = False) -> int:
        """Delete old executions that can never run again, and return their number. Their instances stay refused."""
        age = seconds(older_than, "older_than", ConfigurationError, zero=True)
        return purging.purge(self.repository, age, job, dry_run=dry_run)

    def migrate(self) -> str | None:
        """Create or upgrade the tables. Returns the revision that they had, or None if there were none."""
        return self.repository.upgrade()

    def close(self) -> None:
        """Close idle connections. They open again on the next use."""
        self.dispatcher.close()
