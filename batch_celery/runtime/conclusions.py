"""The ways in which a claim ends. Each is applied in the transaction of the claim's last commit.

They are plain data, so that a step database can store one for a later owner to apply; see `stored_commits`.
"""

from __future__ import annotations

from dataclasses import dataclass

from batch_celery.engine import advance, commits, composites, recovery
from batch_celery.engine.commits import Commit
from batch_celery.engine.executions import LockedExecution, lock, merge_job_state
from batch_celery.engine.launching import Launch
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.model import codec
from batch_celery.model.flows import JobStep
from batch_celery.model.partitions import PlannedPartition
from batch_celery.model.results import Outcome
from batch_celery.model.status import Status
from batch_celery.model.steps import Step
from batch_celery.runtime.checkpoint import Checkpoint, load_child_params


@dataclass(frozen=True)
class End:
    """The unit ends, and its job moves on."""

    outcome: Outcome
    began: bool = True
    """False if the step was stopped before it had run, so that this start does not count against `start_limit`."""

    def apply(
        self, tx: RepositoryTransaction, unit: Unit, step: Step | None, saved: Checkpoint, work: Commit | None
    ) -> None:
        if work is not None and saved.job_state and self.outcome.status is Status.COMPLETED:
            merge_job_state(lock(tx, unit.execution_id, unit.root_id), unit.step_name, saved.job_state)
        values = {} if work is None else {"checkpoint": work.checkpoint}
        advance.end_unit(tx, unit, self.outcome, began=self.began, **values)


@dataclass(frozen=True)
class HandOver:
    """The unit is offered again, and its next claim goes on from the last commit."""

    reason: str

    def apply(
        self, tx: RepositoryTransaction, unit: Unit, step: Step | None, saved: Checkpoint, work: Commit | None
    ) -> None:
        recovery.hand_over(tx, unit, self.reason)


class _Opening:
    """The unit starts other units, and waits for them."""

    def apply(
        self, tx: RepositoryTransaction, unit: Unit, step: Step | None, saved: Checkpoint, work: Commit | None
    ) -> None:
        execution = lock(tx, unit.execution_id, unit.root_id)
        # Merged now, so that the partitions or inner steps see it.
        if saved.job_state:
            merge_job_state(execution, unit.step_name, saved.job_state)
            saved.job_state = {}
        commits.commit(tx, unit, Commit(saved.dump()))
        self.open(execution, unit, step)

    def open(self, execution: LockedExecution, unit: Unit, step: Step | None) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class OpenPartitions(_Opening):
    kind: str
    plan: list[PlannedPartition]
    node_ids: list[str]
    ordered: bool = False

    def open(self, execution: LockedExecution, unit: Unit, step: Step | None) -> None:
        composites.open_partitions(execution, unit, self.kind, self.plan, self.node_ids, ordered=self.ordered)


@dataclass(frozen=True)
class OpenFlow(_Opening):
    def open(self, execution: LockedExecution, unit: Unit, step: Step | None) -> None:
        composites.open_flow(execution, unit)


@dataclass(frozen=True)
class OpenJob(_Opening):
    params: str
    """`Checkpoint.child_params`, encoded."""

    def open(self, execution: LockedExecution, unit: Unit, step: Step | None) -> None:
        assert isinstance(step, JobStep)
        child, params = step.job, load_child_params(codec.loads(self.params))
        request = Launch(child.name, child.graph, params, runner=execution.runner, parent=unit)
        composites.open_job(execution, unit, request)


Conclusion = End | HandOver | OpenPartitions | OpenFlow | OpenJob
