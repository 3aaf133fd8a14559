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
from batch_celery.pipelines.definition.plan import EVALUATION, is_pipeline, plan_of
from batch_celery.pipelines.rules import restart_checks
from batch_celery.pipelines.store import endings, member_rows, notifying, plans, stored_run, watch_rows
from batch_celery.repository.schema import Phase


class PipelineExtension(Extension):
    auxiliary_kinds = (EVALUATION,)

    def restart_problem(self, tx: RepositoryTransaction, instance_id: int, earlier: Graph, graph: Graph) -> str | None:
        if problem := restart_checks.kind_problem(earlier, graph):
            return problem
        new = plan_of(graph)
        old = plans.of_members(tx.repository, tx.connection, instance_id) if new else {}
        if not old or old == new:
            return None
        return restart_checks.member_problem(old, new, stored_run.all_members(tx.connection, instance_id))

    def launched(self, execution: LockedExecution) -> None:
        if execution.number > 1:
            notifying.status_changed(execution, Outcome(Status.STARTING, EXECUTING))
        if plan := plan_of(execution.graph):
            watch_rows.announce(execution.tx.connection, execution.instance_id, plan)

    def stopping(self, execution: LockedExecution) -> None:
        if is_pipeline(execution.graph):
            endings.stop_if_idle(execution)

    def ended(self, execution: LockedExecution, outcome: Outcome) -> None:
        notifying.status_changed(execution, outcome)
        if outcome.status is Status.ABANDONED:
            endings.abandon(execution.tx, execution.instance_id)

    def auxiliary_ended(self, tx: RepositoryTransaction, unit: Unit, outcome: Outcome) -> None:
        # An evaluation that succeeds deletes its unit. So this one failed or was stopped, and the pipeline ends the
        # same way.
        assert unit.parent_id is not None
        if (step := get_unit(tx.connection, unit.parent_id)).phase == Phase.WAITING:
            advance.end_unit(tx, step, outcome)

    def needs(self, tx: RepositoryTransaction, instance_id: int) -> bool:
        return watch_rows.is_watched(tx.connection, instance_id)

    def purged(self, tx: RepositoryTransaction, instance_id: int) -> None:
        endings.purge(tx.connection, instance_id)

    def awaited_executions(self) -> sa.Select[int, int]:
        return member_rows.RUNNING_JOBS
