"""`Execution`: one run of a job."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Literal, Self

from batch_celery.api.step_list import Steps
from batch_celery.db.drivers.silence import time_limit
from batch_celery.db.faults import TablesLocked, WaitUnanswered
from batch_celery.engine import definitions, stopping
from batch_celery.engine.history import acting
from batch_celery.engine.launching import Launch
from batch_celery.errors import InvalidAction, InvalidParameters, NotFound, RepositoryUnavailable, WaitTimeout
from batch_celery.model.graph import Graph
from batch_celery.model.params import CheckedParams, Params, ParamsModel
from batch_celery.model.results import Counts, Failure, SkipExport, SkippedItem
from batch_celery.model.settings import Duration, seconds
from batch_celery.model.status import Status
from batch_celery.model.step_executions import StepExecution
from batch_celery.model.text import without_secrets
from batch_celery.queries import availability, execution_records, history_entries, step_executions
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.execution_search import RecordPages
from batch_celery.queries.history_entries import HistoryEntry
from batch_celery.queries.obstacles import Obstacles

if TYPE_CHECKING:
    from batch_celery.api.batch import BaseBatch

_FIRST_POLL = 0.005
_GRACE_PERIOD = 0.2
"""For how many seconds past its time-out `wait` still waits for the status, and then for the reason."""
_SHORTEST_TIME_LIMIT = 1.0
"""Even `wait(0)` must have the time to connect and read the status."""


class Execution:
    """A handle on an execution. While it runs, every attribute that can change is read afresh from the database."""

    def __init__(
        self,
        batch: BaseBatch,
        execution_id: int,
        record: ExecutionRecord | None = None,
        *,
        pages: RecordPages | None = None,
    ) -> None:
        self.batch, self.id = batch, execution_id
        self._record, self._pages = record, pages

    def __repr__(self) -> str:
        known = f" of {self._record.job_name}: {self._record.status}" if self._record else ""
        return f"<Execution {self.id}{known}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Execution) and (other.batch, other.id) == (self.batch, self.id)

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def record(self) -> ExecutionRecord:
        """The execution's own fields, all from the latest read. This makes no query once they have been read."""
        return self._known() or self._read()

    def refresh(self) -> Self:
        self._read()
        return self

    @property
    def job_name(self) -> str:
        return self.record.job_name

    @property
    def params(self) -> Params:
        return Params(self.record.params)

    @property
    def status(self) -> Status:
        # FAILED and STOPPED can still become ABANDONED.
        known = self._known()
        return known.status if known and known.status is Status.COMPLETED else self._read().status

    @property
    def exit_code(self) -> str:
        return self._current().exit_code

    @property
    def error(self) -> Failure | None:
        """Why it failed, with the step, the partition and the root cause."""
        return self._current().error

    @property
    def created_at(self) -> datetime:
        return self.record.created_at

    @property
    def started_at(self) -> datetime | None:
        return self._current().started_at

    @property
    def ended_at(self) -> datetime | None:
        return self._current().ended_at

    @property
    def steps(self) -> Steps:
        """The steps that this execution ran. Those that a restart passed over are in `instance_steps`."""
        return Steps(step_executions.steps_of_execution(self.batch.repository, self.record.instance_id, self.id))

    @property
    def instance_steps(self) -> Mapping[str, StepExecution]:
        """The latest execution of every step that has run in this instance, by name."""
        return step_executions.LatestSteps(self.batch.repository, self.record.instance_id)

    @property
    def listener_errors(self) -> list[Failure]:
        """What `before_job` and `after_job` listeners raised."""
        calls = step_executions.listener_calls(self.batch.repository, self.record.instance_id, self.id)
        return [call.error for call in calls if call.error is not None]

    @property
    def counts(self) -> Counts:
        """The sum over this execution's steps."""
        return sum((step.counts for step in self.steps), Counts())

    @property
    def job_state(self) -> Mapping[str, Any]:
        return execution_records.job_state(self.batch.repository, self.id)

    @property
    def graph(self) -> Graph:
        """The flow as it was when this execution was launched."""
        return execution_records.graph(self.batch.repository, self.record)

    @property
    def waiting_for(self) -> list[str]:
        """Why it is not moving, in sentences. It may wait for a worker, a free slot, a lock or a slow step."""
        return self._explained(lambda: Obstacles(self.batch.repository, self.record, self.batch.jobs).all())

    @property
    def history(self) -> list[HistoryEntry]:
        """Who launched, stopped, restarted or changed any execution of this instance, oldest first."""
        return history_entries.of_instance(self.batch.repository, self.record.instance_id, self.id)

    def skips(self, step: str | None = None) -> Iterator[SkippedItem]:
        """The items that this execution, and the ones that it continues, have skipped."""
        return step_executions.skipped_items(self.batch.repository, self.record.instance_id, self.id, step)

    def export_skips(
        self,
        file: IO[bytes],
        *,
        format: Literal["text", "xlsx"] | None = None,
        step: str | None = None,
        source: str | os.PathLike[str] | None = None,
        verbatim: bool = False,
    ) -> SkipExport:
        """Write the skipped records to an open binary file, which can be mended and loaded like the original.

        Without `format`, a file whose name ends in .xlsx gets a workbook, and any other gets text.
        """
        from batch_celery.api import skips  # Importing the readers would slow the start of every app.

        if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
            raise InvalidAction(f"export_skips needs a file that is open with the mode 'wb', not {file!r:.200}.")
        format = format or skips.format_for(getattr(file, "name", ""))
        export, write = skips.prepare_export(self, skips.chosen_skips(self, step, source), format, verbatim)
        write(file)
        return export

    def wait(self, timeout: Duration | None = None) -> Self:
        """Wait until the execution has ended with any status, even through a database outage. Raises `WaitTimeout`."""
        self.batch.repository.require_committed(self.id, "wait for")
        limit = float("inf") if timeout is None else seconds(timeout, "timeout", InvalidAction, zero=True)
        try:
            with time_limit(max(limit + _GRACE_PERIOD, _SHORTEST_TIME_LIMIT)):
                if self._ends_within(limit):
                    return self
        except RepositoryUnavailable as error:
            with time_limit(_GRACE_PERIOD):
                cause = availability.table_lock(self.batch.repository.main, writing=False) or error
            raise WaitUnanswered(f"Execution {self.id} was not seen to end within {limit:g} s. {cause}") from error
        sentences = [f"Execution {self.id} of job {self.job_name!r} is still {self.record.status} after {limit:g} s."]
        with suppress(RepositoryUnavailable), time_limit(2 * _GRACE_PERIOD):
            sentences += self.waiting_for
        raise WaitTimeout(" ".join(sentences))

    def _ends_within(self, limit: float) -> bool:
        deadline, pause = time.monotonic() + limit, _FIRST_POLL
        while True:
            try:
                is_late = time.monotonic() >= deadline
                if (
                    is_late or execution_records.has_ended(self.batch.repository, self.id)
                ) and not self._read().status.is_running:
                    return True
                if is_late:
                    return False
            except RepositoryUnavailable:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(max(0.0, min(pause, deadline - time.monotonic())))
            # The pause grows slowly, so that noticing the end adds at most 2.5% to the time waited.
            pause = min(pause * 1.025, self.batch.settings.poll_interval)

    def stop(self, *, by: str | None = None, reason: str | None = None) -> Self:
        """Ask it to stop: open chunks commit, nothing further starts, and a restart goes on from there."""
        self.batch.repository.require_committed(self.id, "stop")
        with acting(by, reason):
            stopping.stop(self.batch.repository, self.id)
        return self.refresh()

    def abandon(self, *, by: str | None = None, reason: str | None = None) -> Self:
        """Give up a failed or stopped execution. Its instance can never be launched again."""
        with acting(by, reason):
            self.batch.repository.transact_for_caller(partial(stopping.abandon, execution_id=self.id), self.id)
        return self.refresh()

    def restart(
        self,
        params: Mapping[str, Any] | None = None,
        *,
        here: bool = False,
        accept_changed_files: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> Self:
        """Go on from this execution, and return the new one. `params` changes non-identifying parameters.

        With `here`, run it to its end in this thread, as `job.run` does. With `accept_changed_files`, go on although a
        file has changed since a completed step read it: that step's results stay, and the new content is not read.
        """
        batch, record = self.batch, self.record
        job = batch.jobs.get(record.job_name)
        if job is None and (here or params):
            raise NotFound(f"That needs the code of job {record.job_name!r}, which this process has not defined.")
        changed = self.changed_params(job.params, params) if job and params else None
        request = self.restart_request(changed, accept_changed_files)
        with acting(by, reason):
            return type(self)(batch, batch.launcher.run(request) if here else batch.launcher.launch(request))

    def changed_params(self, model: ParamsModel, changes: Mapping[str, Any]) -> CheckedParams:
        """Its parameters with some changes, none of which may be to what identifies it."""
        record = self.record
        checked = model.check_stored(record.params, changes)
        # A parameter that the job has gained since counts as having had its default.
        defaults = {name: each["default"] for name, each in (model.describe() or {}).items() if "default" in each}
        if not checked.agrees_with({name: defaults.get(name) for name in changes} | record.params):
            raise InvalidParameters(
                f"{sorted(changes)} would change what identifies execution {self.id}, which is "
                f"{without_secrets(record.identifying)!r:.500}. A launch with other values is another instance, which "
                "does all of the work again."
            )
        return checked

    def restart_request(self, changed: CheckedParams | None, accepts_changed_files: bool) -> Launch:
        record = self.record
        job = self.batch.jobs.get(record.job_name)
        return Launch(
            record.job_name,
            job.graph if job else definitions.registered(self.batch.repository, record.job_name) or self.graph,
            changed or CheckedParams(record.params, record.identifying),
            key=record.params_key,
            params_checked=record.params_checked,
            restarts=self.id,
            accepts_changed_files=accepts_changed_files,
        )

    def _explained(self, reasons: Callable[[], list[str]]) -> list[str]:
        try:
            return availability.unless_locked(self.batch.repository.main, reasons)
        except TablesLocked as error:
            return [str(error)]

    def _current(self) -> ExecutionRecord:
        known = self._known()
        return known if known and not known.status.is_running else self._read()

    def _known(self) -> ExecutionRecord | None:
        return self._record or (self._pages.get(self.id) if self._pages else None)

    def _read(self) -> ExecutionRecord:
        self._record = execution_records.get(self.batch.repository, self.id)
        return self._record
