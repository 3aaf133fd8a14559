"""What each kind of unit does with its claim. Chunk steps have a module of their own."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from batch_celery.errors import DefinitionError, StepError
from batch_celery.model import codec
from batch_celery.model.flows import JobStep
from batch_celery.model.graph import BEFORE_JOB
from batch_celery.model.limits import check_name
from batch_celery.model.partitions import Partitioned, check_plan, is_transferable
from batch_celery.model.results import COMPLETED, Counts, Outcome
from batch_celery.model.settings import LOCAL
from batch_celery.model.status import Status, combine
from batch_celery.model.steps import REPEAT, Chunk, Decider, Tasklet
from batch_celery.queries import execution_records
from batch_celery.queries.step_executions import LatestSteps
from batch_celery.runtime import ordering
from batch_celery.runtime.chunk.adapters import make_reader
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Conclusion, End, OpenJob, OpenPartitions
from batch_celery.runtime.replanning import partitions_left


def run_tasklet(run: ClaimedUnit, step: Tasklet) -> Conclusion:
    while True:
        run.piece = str(run.checkpoint.calls)
        result: object = step.fn(run.ctx)
        if result is not REPEAT and (result is not None or not run.told_to_stop):
            return End(completed(step.name, result))
        # A call that was told to stop may not have finished, so the next one keeps its idempotency key.
        run.checkpoint.calls += result is REPEAT
        run.commit(Counts(commits=1))
        if interruption := run.interruption():
            return interruption


def run_decider(run: ClaimedUnit, step: Decider) -> Conclusion:
    answer = check_name(step.fn(run.ctx), f"The answer of decider {step.name!r}", StepError)
    return End(Outcome(Status.COMPLETED, str(answer)))


def run_job_listeners(run: ClaimedUnit) -> Conclusion:
    name = run.unit.step_name
    arguments = () if name == BEFORE_JOB else (execution_records.verdict(run.worker.repository, run.unit.execution_id),)
    for hook in run.hooks(name):
        hook(run.ctx, *arguments)
    return End(COMPLETED)


def plan_partitions(run: ClaimedUnit, step: Partitioned) -> Conclusion:
    ctx = run.ctx
    needs_nodes = step.placement is not None or (step.grid_size is None and not run.checkpoint.planned)
    nodes = ctx.nodes if needs_nodes and run.unit.handler != LOCAL else []
    transferable = is_transferable(step, run.job.listeners, partition=True)
    if run.checkpoint.planned:
        plan = partitions_left(run, step)
    else:
        grid_size = step.grid_size or sum(node.slots for node in nodes) or 1
        if step.partitioner is not None:
            plan = check_plan(step, step.partitioner(ctx, grid_size), transferable=transferable)
        else:
            assert isinstance(step.step, Chunk)
            # Equal parts take unequal times. With two for each slot, whoever is done early takes more of the rest.
            parts = 2 * grid_size if step.grid_size is None and grid_size > 1 else grid_size
            plan = check_plan(step, make_reader(step.step, ctx).partitions(ctx, parts), transferable=transferable)
        run.checkpoint.planned = True
    node_ids = [node.id for node in islice(step.placement(nodes), len(plan))] if step.placement and nodes else []
    if 0 < len(node_ids) < len(plan):
        raise DefinitionError(
            f"The placement of step {step.name!r} gave {len(node_ids)} nodes for {len(plan)} partitions."
        )
    ordered, plan = ordering.decide(step, plan, ctx)
    return OpenPartitions(step.step.kind, plan, node_ids, ordered)


def aggregate_partitions(run: ClaimedUnit, step: Partitioned, outcome: Outcome) -> Conclusion:
    if step.aggregate is None or outcome.status is not Status.COMPLETED:
        return End(outcome)
    partitions = LatestSteps(run.worker.repository, run.unit.instance_id)[step.name].partitions
    result = step.aggregate(run.ctx, partitions)
    return End(outcome if result is None else completed(step.name, result))


def launch_child(run: ClaimedUnit, step: JobStep) -> Conclusion:
    # Saved, so that a restart meets the same child instance whatever the extractor would say by then.
    if run.checkpoint.child_params is None:
        given: Any = step.params(run.ctx) if callable(step.params) else step.params
        if given is None:
            given = _passed_down(run.ctx.params, step)
        run.checkpoint.child_params = vars(step.job.params.check(given))
    return OpenJob(codec.dumps(run.checkpoint.child_params))


def completed(step_name: str, exit_code: object) -> Outcome:
    if exit_code is None:
        return COMPLETED
    if not isinstance(exit_code, str):
        raise StepError(
            f"Step {step_name!r} returned {exit_code!r:.80}, but a step returns None, an exit code or REPEAT. "
            "Pass results on through ctx.state or ctx.job_state."
        )
    code = check_name(exit_code, f"The exit code of step {step_name!r}", StepError)
    return Outcome(Status.COMPLETED, combine(Status.COMPLETED, code))


def _passed_down(params: Mapping[str, Any], step: JobStep) -> dict[str, Any]:
    model = step.job.params
    return {name: value for name, value in params.items() if model.model is None or name in model.fields}
