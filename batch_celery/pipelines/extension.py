"""What pipelines do when the engine launches, ends, stops or purges a job."""

import sqlalchemy as sa

from batch_celery.engine import advance
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.extensions import Extension
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit, get_unit
from batch_celery.model.graph import Graph
from batch_celery.model.results import Outcome
from batch_celery.model.status import EXECUTING, Status
from batch_celery.pipelines.plan import EVALUATION, plan_of
from batch_celery.pipelines.store import evaluation_units, member_rows, plan_changes, watching
from batch_celery.repository.schema import Phase


class PipelineExtension(Extension):
    auxiliary_kinds = (EVALUATION,)

    def restart_problem(self, tx: RepositoryTransaction, instance_id: int, earlier: Graph, graph: Graph) -> str | None:
        return plan_changes.misfit(tx, instance_id, earlier, graph)

    def launched(self, execution: LockedExecution) -> None:
        if execution.number > 1:
            watching.tell_status(execution, Outcome(Status.STARTING, EXECUTING))
        if plan := plan_of(execution.graph):
            plan_changes.announce(execution.tx, execution.instance_id, plan)

    def stopping(self, execution: LockedExecution) -> None:
        if plan_of(execution.graph):
            evaluation_units.stop_if_idle(execution)

    def ended(self, execution: LockedExecution, outcome: Outcome) -> None:
        watching.tell_status(execution, outcome)
        if outcome.status is Status.ABANDONED:
            member_rows.abandon(execution.tx, execution.instance_id)

    def auxiliary_ended(self, tx: RepositoryTransaction, unit: Unit, outcome: Outcome) -> None:
        # An evaluation that succeeds deletes itself. This one failed or was stopped, and so does its pipeline.
        assert unit.parent_id is not None
        if (step := get_unit(tx.connection, unit.parent_id)).phase == Phase.WAITING:
            advance.end_unit(tx, step, outcome)

    def needs(self, tx: RepositoryTransaction, instance_id: int) -> bool:
        return watching.is_watched(tx.connection, instance_id)

    def purged(self, tx: RepositoryTransaction, instance_id: int) -> None:
        member_rows.delete(tx.connection, instance_id)

    def awaited_executions(self) -> sa.Select[int, int]:
        return member_rows.RUNNING_JOBS
