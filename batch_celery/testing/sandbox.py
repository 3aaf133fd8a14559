"""`Sandbox`: an existing Batch on a throwaway database."""

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from batch_celery.api.execution import Execution
from batch_celery.api.job import Job
from batch_celery.db import connections
from batch_celery.django import detection
from batch_celery.engine import sleeping
from batch_celery.engine.units import ERRAND, IS_AUXILIARY
from batch_celery.errors import DefinitionError
from batch_celery.model.flows import Flow
from batch_celery.model.partitions import Partitioned
from batch_celery.model.steps import Step, Tasklet
from batch_celery.model.waits import Wait
from batch_celery.repository import schema
from batch_celery.testing import isolation, worker
from batch_celery.testing.clock import SetClock
from batch_celery.testing.failures import Failures
from batch_celery.testing.process import LocalProcess
from batch_celery.testing.waits import SkippedWaits


class Sandbox:
    """Inside `with`, the jobs of `app` (named as after `celery -A`) use only the given database and broker."""

    def __init__(self, app: str, folder: Path, *, database_url: str | sa.URL, broker_url: str = "batch://") -> None:
        self.batch = worker.load(app)
        self.workers: list[LocalProcess] = []
        self._app_name, self._folder, self._broker_url = app, folder, broker_url
        self._url = connections.parse_url(database_url, "batch_database_url")
        self.db = sa.create_engine(self._url, poolclass=sa.NullPool)
        """The throwaway database, for making your tables and checking them."""
        self._stand_ins, self._failures = isolation.StandIns(folder), Failures(folder)

    def __enter__(self) -> Self:
        batch, app = self.batch, self.batch.app
        self._real = isolation.real_databases(app)
        djangos = self._djangos_databases()
        isolation.check_database(self._url, [*self._real, *djangos])
        isolation.check_broker(app, self._broker_url)
        for url in (*self._real, self._url):
            self._stand_ins.add(url, self._url)
        for real, test in djangos.items():
            if test is not None:
                self._stand_ins.add(real, test)
        self._real += djangos
        variables = isolation.environment(app, self._url, self._broker_url)
        (self._folder / worker.VARIABLES).write_text(json.dumps(variables))
        self._exits = ExitStack()
        self._exits.enter_context(worker.sandboxed(batch, self._folder))
        if self._url in djangos.values():
            self._exits.callback(self._forget_workers)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def _djangos_databases(self) -> dict[sa.URL, sa.URL | None]:
        """In a Django test run: each real database, with its test database. Workers are told of the latter."""
        if not detection.is_testing():
            return {}
        from batch_celery.testing import django_databases

        (self._folder / worker.DJANGO_DATABASES).write_text(django_databases.for_worker())
        return dict(django_databases.real_and_test())

    def _forget_workers(self) -> None:
        """Django's test database serves the next test too, where the killed workers would still count as nodes."""
        if self.workers:
            with self.batch.repository.connect_live() as connection:
                connection.execute(schema.nodes.delete())

    def stand_in(self, url: str | sa.URL, test_url: str | sa.URL | None = None) -> sa.Engine:
        """Give steps whose `database=` is `url` another one: `test_url`, or a new SQLite file."""
        real = connections.parse_url(url, "The url of stand_in")
        stand_in = connections.parse_url(test_url or self._stand_ins.default_for(real), "The test_url of stand_in")
        isolation.check_database(stand_in, [*self._real, real])
        self._stand_ins.add(real, stand_in)
        return sa.create_engine(stand_in, poolclass=sa.NullPool)

    def run_step(
        self,
        step: Step,
        params: Any = None,
        *,
        job_state: Mapping[str, Any] | None = None,
        partition: Mapping[str, Any] | None = None,
    ) -> Execution:
        """Run one step in this process, as a job of its own. After a failure, the same call restarts it.

        `job_state` is what earlier steps would have left, and `partition` the values of the one partition to run.
        """
        if partition is not None:
            inner: Any = step.step if isinstance(step, Partitioned) else step
            step = Partitioned(inner, lambda ctx, grid_size: {"test": partition}, database=step.database)
        given = Tasklet("given job_state", lambda ctx: ctx.job_state.update(job_state or {}))
        model = None if params is None or isinstance(params, Mapping) else type(params)
        job = Job(self.batch, f"step {step.name}", Flow(given, step) if job_state else step, params=model)
        self.batch.dispatcher.jobs[job.name] = job
        try:
            return job.run(params)
        finally:
            del self.batch.dispatcher.jobs[job.name]

    def fail_at(
        self, step: Step | str, item: int, *, partition: str | None = None, kill: bool = False
    ) -> AbstractContextManager[None]:
        """Fail a chunk step once, when the chunk with its `item`th item is written and not yet committed.

        With `kill`, the worker's pool process dies instead. Leaving the block fails if the item was never reached.
        """
        if not isinstance(item, int) or item < 1:
            raise DefinitionError(f"fail_at counts items from 1, but got {item!r}.")
        return self._failures.planned(step if isinstance(step, str) else step.name, item, partition, kill=kill)

    def skip_waits(self) -> None:
        """End each step's wait at once from now on, and those that have begun. It also holds for workers."""
        SkippedWaits(self._folder).switch_on()
        self.batch.repository.transact(lambda tx: sleeping.wake_now(tx, ~IS_AUXILIARY, schema.units.c.kind != ERRAND))

    @property
    def skipped_waits(self) -> list[Wait]:
        """The waits that steps have asked for since `skip_waits`."""
        return SkippedWaits(self._folder).all()

    def set_time(self, moment: datetime | str) -> None:
        """Move the clock of the app's schedules, which start at the first call. It stands still between calls.

        What is due runs to its end in this process, unless the test has started a worker.
        """
        found: object = moment
        with suppress(TypeError, ValueError):
            found = datetime.fromisoformat(moment)  # type: ignore[arg-type]
        if not isinstance(found, datetime) or found.tzinfo is None:
            raise DefinitionError(
                f"set_time takes a time with a zone, such as '2026-03-02 23:00+01:00', not {moment!r}."
            )
        SetClock(self.batch, self._folder).set(found, here=not self.workers)

    def start_worker(self, slots: int = 1) -> LocalProcess:
        """Start a prefork worker on every queue that the app's steps name, and wait until it is ready."""
        name = f"test-{len(self.workers) + 1}@localhost"
        plan = {"app": self._app_name, "folder": str(self._folder), "name": name, "slots": slots}
        # The path is set before any import, since pytest may be what made the app, or this package, importable.
        path = [str(each) for each in sys.path]
        script = f"import sys; sys.path[:] = {path!r}; import {worker.__name__} as w; w.main(sys.argv[1])"
        command = [sys.executable, "-u", "-c", script, json.dumps(plan)]
        process = self._exits.enter_context(LocalProcess(command, self._folder / f"{name}.log", name=name))
        self.workers.append(process)
        process.wait_for_log(worker.READY)
        return process
