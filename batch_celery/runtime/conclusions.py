"""The ways in which a claim ends. Each is applied in the transaction of the claim's last commit.

They are plain data, so that one which was committed in a step's own database can be applied by a later owner.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from batch_celery.engine import advance, claims, composites, recovery
from batch_celery.engine.claims import Commit
from batch_celery.engine.executions import LockedExecution, lock, merge_job_state
from batch_celery.engine.launching import Launch
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.model import codec
from batch_celery.model.flows import JobStep
from batch_celery.model.params import CheckedParams
from batch_celery.model.partitions import PlannedPartition
from batch_celery.model.results import Outcome
from batch_celery.model.status import Status
from batch_celery.repository.columns import OutcomeJson
from batch_celery.runtime.checkpoint import Checkpoint

if TYPE_CHECKING:
    from batch_celery.runtime.claim import ClaimedUnit


@dataclass(frozen=True)
class End:
    outcome: Outcome
    began: bool = True

    def apply(self, tx: RepositoryTransaction, run: ClaimedUnit, work: Commit | None, saved: Checkpoint) -> None:
        unit = run.unit
        if work is not None and saved.job_state and self.outcome.status is Status.COMPLETED:
            merge_job_state(lock(tx, unit.execution_id, unit.root_id), unit.step_name, saved.job_state)
        values = {} if work is None else {"checkpoint": work.checkpoint}
        advance.end_unit(tx, unit, self.outcome, began=self.began, **values)


@dataclass(frozen=True)
class HandOver:
    reason: str

    def apply(self, tx: RepositoryTransaction, run: ClaimedUnit, work: Commit | None, saved: Checkpoint) -> None:
        recovery.hand_over(tx, run.unit, self.reason)


class _Opening:
    def apply(self, tx: RepositoryTransaction, run: ClaimedUnit, work: Commit | None, saved: Checkpoint) -> None:
        unit = run.unit
        execution = lock(tx, unit.execution_id, unit.root_id)
        # Merged now, so that the partitions or inner steps see it.
        if saved.job_state:
            merge_job_state(execution, unit.step_name, saved.job_state)
            saved.job_state = {}
        claims.commit(tx, unit, Commit(saved.dump()))
        self.open(execution, run)

    def open(self, execution: LockedExecution, run: ClaimedUnit) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class OpenPartitions(_Opening):
    kind: str
    plan: list[PlannedPartition]
    node_ids: list[str]
    ordered: bool = False

    def open(self, execution: LockedExecution, run: ClaimedUnit) -> None:
        composites.open_partitions(execution, run.unit, self.kind, self.plan, self.node_ids, ordered=self.ordered)


@dataclass(frozen=True)
class OpenFlow(_Opening):
    def open(self, execution: LockedExecution, run: ClaimedUnit) -> None:
        composites.open_flow(execution, run.unit)


@dataclass(frozen=True)
class OpenJob(_Opening):
    params: str

    def open(self, execution: LockedExecution, run: ClaimedUnit) -> None:
        assert isinstance(run.step, JobStep)
        child, params = run.step.job, CheckedParams(**codec.loads(self.params))
        request = Launch(child.name, child.graph, params, runner=execution.runner, parent=run.unit)
        composites.open_job(execution, run.unit, request)


Conclusion = End | HandOver | OpenPartitions | OpenFlow | OpenJob


def to_plain(conclusion: Conclusion) -> list[Any]:
    return [type(conclusion).__name__, asdict(conclusion)]


def from_plain(name: str, values: dict[str, Any]) -> Conclusion:
    if name == End.__name__:
        return End(OutcomeJson.revive(values["outcome"]))
    if name == OpenPartitions.__name__:
        plan = [PlannedPartition(*each) for each in values["plan"]]
        return OpenPartitions(values["kind"], plan, [], values.get("ordered", False))
    return OpenJob(**values) if name == OpenJob.__name__ else OpenFlow()
