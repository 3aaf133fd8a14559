"""The ways in which a claim ends. Each is applied in the transaction of the claim's last commit.

They are plain data, so that a step database can store one for a later owner to apply; see `stored_commits`.
That transaction may be repeated, so `apply` changes nothing outside it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from batch_celery.engine import advance, commits, composites, queueing, recovery, sleeping
from batch_celery.engine.commits import Commit
from batch_celery.engine.executions import LockedExecution, lock, merge_job_state
from batch_celery.engine.launching import Launch
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import RESUME, RUN, Unit
from batch_celery.model import codec
from batch_celery.model.flows import JobStep
from batch_celery.model.partitions import PlannedPartition
from batch_celery.model.results import STOPPED, Counts, Outcome
from batch_celery.model.status import Status
from batch_celery.model.steps import Step
from batch_celery.model.waits import Wait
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


@dataclass(frozen=True)
class Sleep:
    """The open transaction and the checkpoint commit as they stand, and the unit is offered again after the wait."""

    wait: Wait
    ends_call: bool = False
    """A tasklet's call has returned. That counts as a commit, and so as progress."""
    has_listeners: bool = False
    """Whether `after_step` must be called if the step is stopped meanwhile. `ClaimedUnit.conclude` sets this."""

    def apply(
        self, tx: RepositoryTransaction, unit: Unit, step: Step | None, saved: Checkpoint, work: Commit | None
    ) -> None:
        assert work is not None
        execution = lock(tx, unit.execution_id, unit.root_id)
        is_stopping = commits.commit(tx, unit, replace(work, counts=Counts(commits=int(self.ends_call))))
        if not (is_stopping or execution.stopping):
            sleeping.put_to_sleep(tx, unit, self.wait, RESUME if self.has_listeners else RUN)
        elif self.has_listeners:
            queueing.requeue(tx, execution, unit, stage=RESUME)
        else:
            advance.end_unit(tx, unit, STOPPED)


class _Opening:
    """The unit starts other units, and waits for them."""

    def apply(
        self, tx: RepositoryTransaction, unit: Unit, step: Step | None, saved: Checkpoint, work: Commit | None
    ) -> None:
        execution = lock(tx, unit.execution_id, unit.root_id)
        # Merged now, so that the partitions or inner steps see it.
        if saved.job_state:
            merge_job_state(execution, unit.step_name, saved.job_state)
        commits.commit(tx, unit, Commit(replace(saved, job_state={}).dump()))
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


Conclusion = End | HandOver | Sleep | OpenPartitions | OpenFlow | OpenJob
