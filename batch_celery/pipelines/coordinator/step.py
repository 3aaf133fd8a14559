"""What a worker does with a pipeline's units: its one step, and its evaluation units."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa

from batch_celery.cluster import nodes
from batch_celery.engine import queueing
from batch_celery.engine.executions import lock
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit, get_unit
from batch_celery.model.nodes import Node
from batch_celery.model.settings import LOCAL
from batch_celery.model.status import Status
from batch_celery.pipelines.coordinator import dry_run, relaunching
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.evaluation import Evaluation
from batch_celery.pipelines.coordinator.read_only import ReadOnlyEvaluation
from batch_celery.pipelines.definition.plan import EVALUATION, STEP, Plan, external_names, member_keys
from batch_celery.pipelines.store import evaluation_units, execution_rows, inbox, locks, member_rows, plans
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import Phase
from batch_celery.runtime.extension_steps import ExtensionStep


@dataclass(frozen=True, repr=False)
class PipelineStep(ExtensionStep):
    """A pipeline's one step. It opens the execution, and then waits while its evaluations launch the members."""

    kind = STEP
    auxiliary_kinds = (EVALUATION,)
    name = STEP

    pipeline: CompiledPipeline

    def run(self, unit: Unit) -> None:
        pipeline, repository = self.pipeline, self.pipeline.batch.repository
        with repository.read() as connection:
            plan = plans.load(repository, connection, execution_rows.get(connection, unit.execution_id).definition_id)
        if (node := self._better_node(unit, plan)) is not None:
            return repository.transact(partial(queueing.place_on, unit=unit, node_id=node.id))
        if unit.kind == STEP:
            return dry_run.evaluate(pipeline, unit.instance_id, ReadOnlyEvaluation.open, partial(_open, pipeline, unit))
        if verify := evaluation_units.verifies(unit):
            locks.wait_for_open_transactions(repository, unit.instance_id, sorted(external_names(plan)))
        read = partial(ReadOnlyEvaluation.read_inbox, verify=verify)
        return dry_run.evaluate(pipeline, unit.instance_id, read, partial(_evaluate, pipeline, unit))

    def completed_instances(self, instance_id: int) -> sa.Select[int]:
        return member_rows.completed_instances(instance_id)

    def _better_node(self, unit: Unit, plan: Plan) -> Node | None:
        """In a rolling deploy, this worker may lack a member that the run was launched with. Another may have it."""
        if unit.handler == LOCAL or (needed := member_keys(plan)) <= member_keys(self.pipeline.plan):
            return None
        cluster = nodes.current(self.pipeline.batch.repository)
        able = [node for node in cluster if node.can_run(unit.job_name, unit.queue, *needed)]
        return min(able, key=lambda node: node.load / node.slots, default=None)


def _open(pipeline: CompiledPipeline, unit: Unit, cache: CallCache, tx: RepositoryTransaction) -> None:
    execution = lock(tx, unit.execution_id, unit.root_id)
    evaluation = Evaluation(pipeline, execution, queueing.make_wait(tx, unit), cache)
    evaluation.open()
    evaluation.finish()


def _evaluate(pipeline: CompiledPipeline, unit: Unit, cache: CallCache, tx: RepositoryTransaction) -> None:
    assert unit.parent_id is not None
    if get_unit(tx.connection, unit.parent_id).phase is None:
        return _evaluate_after_end(pipeline, unit, cache, tx)
    execution = lock(tx, unit.execution_id, unit.root_id)
    queueing.delete_auxiliary(tx, unit)
    step = get_unit(tx.connection, unit.parent_id)
    if step.phase == Phase.WAITING:
        evaluation = Evaluation(pipeline, execution, step, cache)
        evaluation.read_inbox(verify=evaluation_units.verifies(unit))
        evaluation.finish()
    elif step.phase is None and not inbox.is_empty(tx.connection, unit.instance_id):
        # The execution ended while we waited for its lock. Handling that needs the instance's lock, which the lock
        # order forbids taking now. So another evaluation does it.
        evaluation_units.wake(tx, unit.instance_id)
    return None


def _evaluate_after_end(pipeline: CompiledPipeline, unit: Unit, cache: CallCache, tx: RepositoryTransaction) -> None:
    """Handle notices that arrive after the unit's own execution has ended.

    If the pipeline has been restarted, the new execution reads them. Otherwise they are recorded here. If they show
    that a member's job has changed, as when somebody restarted it by hand, a halted pipeline is launched again.
    """
    execution, last = locks.lock_latest(tx, unit.instance_id)
    queueing.delete_auxiliary(tx, unit)
    if load_status(last.status).is_running:
        evaluation_units.wake(tx, unit.instance_id)
    elif last.status in (Status.FAILED, Status.STOPPED):
        evaluation = Evaluation(pipeline, execution, None, cache)
        evaluation.read_inbox()
        if evaluation.jobs_changed and relaunching.has_halted(last):
            relaunching.relaunch(evaluation, last)
        evaluation.finish()
