"""The hooks through which a feature that is built on the engine hears what the engine does."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from batch_celery.engine.errands import Errand, Errands
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.model.graph import Graph
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.results import Outcome


class Extension:
    """Override the hooks that you need. Each runs in the engine's transaction, and so commits or fails with the change.

    Any process may advance any job, so a hook runs without the job's code, and runs again after a deadlock. It must
    call no user code, have no effect outside the transaction, and keep to the lock order in `engine.executions`.
    A hook that raises undoes the change. While `ended` keeps raising, its job can neither end nor be recovered.
    """

    auxiliary_kinds: Collection[str] = ()
    """The kinds of the auxiliary units that it queues; see `queueing.add_auxiliary`."""

    def restart_problem(self, tx: RepositoryTransaction, instance_id: int, earlier: Graph, graph: Graph) -> str | None:
        """Why an instance that last ran with `earlier` cannot go on with `graph`. An answer refuses the launch."""
        return None

    def launched(self, execution: LockedExecution) -> None:
        """An execution was added, and has no unit yet. It is a restart if its `number` is above 1."""

    def stopping(self, execution: LockedExecution) -> None:
        """An execution was asked to stop, and still has open work. One that could end at once gets only `ended`.

        Children are told before their parents.
        """

    def ended(self, execution: LockedExecution, outcome: Outcome) -> None:
        """An execution has ended. It is told again, with the status ABANDONED, if it is abandoned."""

    def auxiliary_ended(self, tx: RepositoryTransaction, unit: Unit, outcome: Outcome) -> None:
        """One of its auxiliary units has ended, as when it failed or its task was revoked. The root is locked."""

    def needs(self, tx: RepositoryTransaction, instance_id: int) -> bool:
        """Whether a purge must leave this instance alone."""
        return False

    def purged(self, tx: RepositoryTransaction, instance_id: int) -> None:
        """The executions of an instance are being deleted."""

    def purged_older(self, tx: RepositoryTransaction, age: float, job_name: str | None) -> None:
        """A purge is ending. Delete what belongs to no instance and is more than `age` seconds old."""

    def errands(self, job: JobDefinition) -> Mapping[str, Errand]:
        """The errands of a job that this process has the code for, by name. A worker takes only those."""
        return {}

    def registered(self, tx: RepositoryTransaction, jobs: Mapping[str, JobDefinition], *, temporary: bool) -> None:
        """A worker that has these jobs has started. It is `temporary` if it ends with a command."""

    def upkeep(self, tx: RepositoryTransaction, jobs: Mapping[str, JobDefinition]) -> None:
        """A worker that has these jobs, and is not temporary, has run for another hour."""

    def awaited_executions(self) -> sa.Select[int, int] | None:
        """A query for the live executions that its steps wait for, as `instance_id` of the step and `execution_id`.

        They are stopped with the step's own execution, and a worker that serves only that execution runs them too.
        """
        return None


def errands_of(extensions: Sequence[Extension], jobs: Mapping[str, JobDefinition], *, every: bool) -> Errands:
    """The errands that this process has the code for. Without `every`, only those that follow runs."""
    return {
        (job.name, name): errand
        for extension in extensions
        for job in jobs.values()
        for name, errand in extension.errands(job).items()
        if every or errand.follows_runs
    }


def awaited_executions(extensions: Sequence[Extension]) -> sa.Subquery | None:
    """The `awaited_executions` of all extensions together."""
    queries = [query for extension in extensions if (query := extension.awaited_executions()) is not None]
    if not queries:
        return None
    return (queries[0] if len(queries) == 1 else sa.union_all(*queries)).subquery("awaited")
