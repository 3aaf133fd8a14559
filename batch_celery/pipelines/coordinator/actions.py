"""Carries out an operator's action, as an evaluation in the operator's own process."""

from batch_celery.engine import history
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import InvalidAction
from batch_celery.model.status import Status
from batch_celery.pipelines.coordinator import dry_run, relaunching, repeating
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.dry_run import Prepare
from batch_celery.pipelines.coordinator.evaluation import Evaluation
from batch_celery.pipelines.coordinator.read_only import ReadOnlyEvaluation
from batch_celery.pipelines.store import locks, step_units
from batch_celery.repository.schema import Phase


def act(
    pipeline: CompiledPipeline,
    pipeline_id: int,
    action: Prepare,
    entry: tuple[str, str],
    *,
    relaunches: bool,
    repeats: bool,
) -> int:
    """Return the id of the pipeline's latest execution.

    With `relaunches`, a halted pipeline gets a new one. With `repeats`, so does one that has completed.
    `entry` is the action and the detail for the history.
    """

    def prepare(evaluation: ReadOnlyEvaluation) -> None:
        evaluation.read_inbox()
        evaluation.rules.apply()
        action(evaluation)

    def record(execution: LockedExecution) -> None:
        history.record(execution.tx, entry[0], execution.job_name, (execution.instance_id, execution.id), entry[1])

    def work(cache: CallCache, tx: RepositoryTransaction) -> int:
        execution, last = (repeating.lock_last_repeat if repeats else locks.lock_latest)(tx, pipeline_id)
        record(execution)
        if is_copy := repeats and last.status == Status.COMPLETED:
            execution = repeating.launch_copy(execution, last)
            record(execution)  # The copy is another instance, with a history of its own.
        elif last.status in dry_run.OVER:
            raise InvalidAction(
                f"The pipeline is {last.status}, as execution {last.id}, so its members cannot be changed."
                + (" To run some of them again, use rerun with --downstream." * (last.status == Status.COMPLETED))
            )
        latest = step_units.latest(tx.connection, execution.instance_id)
        step = latest.step if latest and latest.step.phase == Phase.WAITING else None
        evaluation = Evaluation(pipeline, execution, step, cache)
        prepare(evaluation)
        if relaunches and relaunching.has_halted(last):
            relaunching.relaunch(evaluation, last)
        evaluation.finish()
        if is_copy and execution.runner is not None:
            repeating.leave_to_restart(execution)
        return max(execution.id, evaluation.run.root.execution_id or 0)

    return dry_run.evaluate(pipeline, pipeline_id, prepare, work)
