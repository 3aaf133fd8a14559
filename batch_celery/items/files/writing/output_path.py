"""Keeps the partition files of two runs from mixing under one path.

An execution registers in the path's `.runs` file before it publishes its first file. It is refused if a running
execution needs the same file names. If it replaces the files of a failed run, it marks that run as replaced. A replaced
run can never complete.
"""

from __future__ import annotations

import string

from sqlalchemy import Connection

from batch_celery.errors import StepError
from batch_celery.items.files.running_step import RunningStep
from batch_celery.items.files.writing.partition_files import partition_path
from batch_celery.items.files.writing.runs_file import PathWriter, RunsFile
from batch_celery.items.files.writing.target import Target
from batch_celery.items.reading import share_names
from batch_celery.model.caching import cached_property
from batch_celery.model.context import StepContext
from batch_celery.model.status import Status
from batch_celery.queries import partition_plans, step_files
from batch_celery.runtime import missing_outputs


class OutputPath:
    def __init__(self, target: Target, ctx: StepContext) -> None:
        self._path, self._ctx = target.path, ctx
        self._place, self._name = target.place, target.name(target.path)
        self._runs = RunsFile(target.place, self._path)

    @cached_property
    def _step(self) -> RunningStep:
        return RunningStep(self._ctx)

    def check(self) -> bool:
        """Raise if this partition may not publish. Returns whether its execution is already registered."""
        if self._ctx.partition_name is None:
            return False
        own, _ = self._load()
        if own.replaced_by is not None:
            raise StepError(
                f"Files that step {own.step_name!r} had written to {self._name} have been replaced by "
                f"{own.replaced_by}, so the rest would mix with that run's. Abandon this execution. A new instance, "
                "with --new, writes all of the files again and repeats all other work done so far. To keep the output "
                "of both runs, put a parameter into the path."
            )
        if own.execution_id != self._ctx.execution_id:
            if own.has_published:
                self._check_published(own)
            return False
        if own.blocked_by is not None:
            raise self._in_use(own.blocked_by)
        return own.has_published

    def reserve(self) -> None:
        """Call this before publishing a file."""
        # An unpartitioned step replaces its one file atomically. It only has to remove earlier partition files.
        if self._ctx.partition_name is None and not self._runs.exists():
            return
        if not self.check():
            with self._runs.locked():
                if not self.check():
                    self._register()

    def _check_published(self, own: PathWriter) -> None:
        """Fail if the file of a completed partition is missing, unless an `after_step` listener may have moved it."""
        if self._step.has_after_step_listener:
            return
        with self._step.read_repository() as connection:
            if "accepts_changed_files" in step_files.position_of(connection, self._step.root_id):
                return
            names = partition_plans.names(connection, own.plan, Status.COMPLETED)
        for name in sorted(names):
            if not self._place.exists(path := partition_path(self._path, name)):
                raise missing_outputs.refusal(self._place.file(path).name, own.step_name, self._step.root_id)

    def _register(self) -> None:
        """Add this execution to the list, and remove the files of earlier runs that would mix with its own."""
        ctx, (own, others) = self._ctx, self._load()
        own.execution_id, own.root_id = ctx.execution_id, self._step.root_id
        is_partition = ctx.partition_name is not None
        earlier = self._earlier_names(others)
        # An unpartitioned step that merges the partitions' files must leave them in place.
        if not is_partition and (self._reads(earlier) or any(other.is_part_of(own) for other in others)):
            return
        ctx.check_owner()
        with self._step.read_repository() as connection:
            if is_partition:
                name, values = partition_plans.first_partition(connection, own.plan)
                if "first_of" in values:
                    own.count, own.prefix = values["first_of"], name.rstrip(string.digits)
            unfinished = [(other, status) for other in others if (status := _status(connection, other, own))]
            running = (
                other for other, status in unfinished if status.is_running and _may_need_files(connection, other, own)
            )
            own.blocked_by = next((str(each) for each in running if _overlaps(connection, each, own)), None)
            if own.blocked_by is not None:
                self._runs.save([*others, own])
                raise self._in_use(own.blocked_by)
            stale = self._stale_names(connection, own, earlier)
            for other, _ in unfinished:
                if _overlaps(connection, other, own, Status.COMPLETED):
                    other.replaced_by = str(own)
        if stale:
            # Save `replaced_by` before removing any file, and keep the files listed until they are gone. A crash in
            # between then loses nothing.
            self._runs.save([*others, *([own] if own.has_published else [])])
            for name in stale:
                self._place.remove(partition_path(self._path, name))
        self._runs.forget_old_names()
        for other in others:
            other.count = 0
        own.has_published = True
        self._runs.save([*(other for other, _ in unfinished), *([own] if is_partition else [])])

    def _reads(self, names: set[str]) -> bool:
        """Whether the file of one of these partitions is this step's own input."""
        return any(self._place.file(partition_path(self._path, name)).name in self._step.files_read for name in names)

    def _stale_names(self, connection: Connection, own: PathWriter, earlier: set[str]) -> set[str]:
        """The numbered files to remove. That includes those that this run will replace, so a failure leaves no mix."""
        if not earlier:
            return earlier
        has_begun = own.has_published or partition_plans.names(connection, own.plan, Status.COMPLETED)
        if not own.count or has_begun or self._reads(earlier):
            return earlier - partition_plans.names(connection, own.plan)
        return earlier

    def _earlier_names(self, others: list[PathWriter]) -> set[str]:
        names = {name for other in others if other.has_published for name in share_names(other.count, other.prefix)}
        return names.union(self._runs.old_names())

    def _in_use(self, by: str) -> StepError:
        return StepError(
            f"{self._name} is in use by {by}, and the files of the two runs would mix. Restart this one once that has "
            "ended, which replaces its files. To keep both, put a parameter into the path."
        )

    def _load(self) -> tuple[PathWriter, list[PathWriter]]:
        """This step's entry, and the others."""
        step, runs = self._step, self._runs.load()
        plan = step.plan
        own = PathWriter(step.repository_id, plan.instance_id, plan.step_name, plan.visit, self._ctx.job_name, 0, 0)
        own = next((run for run in runs if (run.repository, run.plan) == (own.repository, own.plan)), own)
        return own, [run for run in runs if run is not own]


def _status(connection: Connection, other: PathWriter, own: PathWriter) -> Status | None:
    """The status of a run, or None if it can never write again."""
    if other.repository != own.repository:
        # Another repository cannot be queried. Treat its run as failed: it is then marked as replaced, and fails if it
        # goes on.
        return Status.FAILED
    status = partition_plans.latest_status(connection, other.plan)
    return None if status in (Status.COMPLETED, Status.ABANDONED) else status


def _may_need_files(connection: Connection, other: PathWriter, own: PathWriter) -> bool:
    """Whether a running job may still need its files, as its later steps might.

    Only that same job or its child may replace them, and only after the step that wrote them has ended.
    """
    return not other.is_part_of(own) or partition_plans.is_running(connection, other.plan)


def _overlaps(connection: Connection, other: PathWriter, own: PathWriter, status: Status | None = None) -> bool:
    """Whether our run replaces or removes files of the other's partitions, or of those with this status."""
    if not other.has_published or other.replaced_by is not None:
        return False
    if other.repository != own.repository:
        return True
    theirs = partition_plans.names(connection, other.plan, status)
    return bool(theirs if other.count else theirs & partition_plans.names(connection, own.plan))
