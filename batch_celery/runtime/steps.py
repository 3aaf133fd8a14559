"""What each kind of unit does with its claim. Chunk steps have the package `chunk`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from batch_celery.db.drivers.recording import recording_settings, with_values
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
from batch_celery.model.waits import Wait, refuse_wait
from batch_celery.queries import execution_records
from batch_celery.queries.step_executions import LatestSteps
from batch_celery.runtime import ordering
from batch_celery.runtime.call_keys import CallKey
from batch_celery.runtime.checkpoint import dump_child_params
from batch_celery.runtime.chunk.adapters import make_reader, make_source
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Conclusion, End, OpenJob, OpenPartitions, Sleep
from batch_celery.runtime.interruptions import Interrupted
from batch_celery.runtime.keyed import plans
from batch_celery.runtime.merging import merged_output
from batch_celery.runtime.replanning import partitions_left

AFTER_STEP_SUFFIX = "end"
"""The claim's `key_suffix` from the moment that `after_step` is called."""


def call_before_step(claim: ClaimedUnit) -> None:
    """Call the `before_step` listeners, unless an earlier claim of this unit has called them and committed."""
    checkpoint = claim.checkpoint
    if checkpoint.before_step_unit != claim.unit.id and (hooks := claim.hooks("before_step")):
        checkpoint.before_step_unit = claim.unit.id
        with recording_settings() as made:
            for hook in hooks:
                refuse_wait(hook(claim.ctx), "before_step listener", claim.unit.step_name)
        checkpoint.settings = with_values(claim.transaction.live(), made) if made else []


def call_after_step(claim: ClaimedUnit, outcome: Outcome) -> Outcome:
    """Call the `after_step` listeners, and return the outcome with any exit code that they gave."""
    if claim.step is None:
        return outcome
    claim.key_suffix = AFTER_STEP_SUFFIX
    for hook in claim.hooks("after_step"):
        if (exit_code := hook(claim.ctx, outcome)) is not None:
            what = f"The exit code from after_step of step {claim.unit.step_name!r}"
            outcome = replace(outcome, exit_code=str(check_name(exit_code, what, StepError)))
    return outcome


def run_tasklet(claim: ClaimedUnit, step: Tasklet) -> Conclusion:
    while True:
        key = CallKey(claim, step)
        try:
            result = key.call_tasklet()
        except Interrupted:
            claim.roll_back()
            return claim.interruptions.ending()
        if isinstance(result, End):  # Only the library's own tasklets choose their status.
            return result
        if isinstance(result, Wait):
            claim.checkpoint.waited_with_key |= key.was_used
            return Sleep(result, ends_call=True)
        if result is not REPEAT and (result is not None or not claim.interruptions.told_to_stop):
            return End(completed(step.name, result))
        # A call that was told to stop may not have finished, so the next one keeps its idempotency key.
        if result is REPEAT:
            key.advance()
        claim.commit(Counts(commits=1))
        if interruption := claim.interruptions.conclusion():
            return interruption


def run_decider(claim: ClaimedUnit, step: Decider) -> Conclusion:
    answer = check_name(step.fn(claim.ctx), f"The answer of decider {step.name!r}", StepError)
    return End(Outcome(Status.COMPLETED, str(answer)))


def run_job_listeners(claim: ClaimedUnit) -> Conclusion:
    name = claim.unit.step_name
    arguments = (
        () if name == BEFORE_JOB else (execution_records.verdict(claim.worker.repository, claim.unit.execution_id),)
    )
    for hook in claim.hooks(name):
        refuse_wait(hook(claim.ctx, *arguments), "listener", name)
    return End(COMPLETED)


def plan_partitions(claim: ClaimedUnit, step: Partitioned) -> Conclusion:
    ctx = claim.ctx
    needs_nodes = step.placement is not None or (step.grid_size is None and not claim.checkpoint.planned)
    nodes = ctx.nodes if needs_nodes and claim.unit.handler != LOCAL else []
    transferable = is_transferable(step, claim.job.listeners, partition=True)
    if claim.checkpoint.planned:
        plan = partitions_left(claim, step)
    else:
        grid_size = step.grid_size or sum(node.slots for node in nodes) or 1
        if step.partitioner is not None:
            plan = check_plan(step, step.partitioner(ctx, grid_size), transferable=transferable)
        elif step.key is not None:
            assert isinstance(step.step, Chunk)
            by_key = plans.plan(make_source(step.step, ctx), step.key, ctx, grid_size)
            plan = check_plan(step, by_key, transferable=transferable)
        else:
            assert isinstance(step.step, Chunk)
            # Parts of equal size take unequal times. With two parts for each slot, a fast slot can take over more.
            parts = 2 * grid_size if step.grid_size is None and grid_size > 1 else grid_size
            plan = check_plan(step, make_reader(step.step, ctx).partitions(ctx, parts), transferable=transferable)
        claim.checkpoint.planned = True
    node_ids = [node.id for node in islice(step.placement(nodes), len(plan))] if step.placement and nodes else []
    if 0 < len(node_ids) < len(plan):
        raise DefinitionError(
            f"The placement of step {step.name!r} gave {len(node_ids)} nodes for {len(plan)} partitions."
        )
    ordered, plan = ordering.decide(step, plan, ctx)
    return OpenPartitions(step.step.kind, plan, node_ids, ordered)


def aggregate_partitions(claim: ClaimedUnit, step: Partitioned, outcome: Outcome) -> Conclusion:
    if outcome.status is not Status.COMPLETED:
        return End(outcome)
    with merged_output(claim, step):
        if step.aggregate is None:
            return End(outcome)
        partitions = LatestSteps(claim.worker.repository, claim.unit.instance_id)[step.name].partitions
        result = step.aggregate(claim.ctx, partitions)
        return End(outcome if result is None else completed(step.name, result))


def launch_child(claim: ClaimedUnit, step: JobStep) -> Conclusion:
    # They are saved, so that a restart goes on with the same child instance even if `params` would now give others.
    if claim.checkpoint.child_params is None:
        given: object = step.params(claim.ctx) if callable(step.params) else step.params
        if given is None:
            given = _passed_down(claim.ctx.params, step)
        claim.checkpoint.child_params = dump_child_params(step.job.params.check(given))
    return OpenJob(codec.dumps(claim.checkpoint.child_params))


def completed(step_name: str, exit_code: object) -> Outcome:
    if exit_code is None:
        return COMPLETED
    if not isinstance(exit_code, str):
        raise StepError(
            f"Step {step_name!r} returned {exit_code!r:.80}, but a step returns None, an exit code or REPEAT. "
            "A tasklet may also return a Wait. Pass results on through ctx.state or ctx.job_state."
        )
    code = check_name(exit_code, f"The exit code of step {step_name!r}", StepError)
    return Outcome(Status.COMPLETED, combine(Status.COMPLETED, code))


def _passed_down(params: Mapping[str, Any], step: JobStep) -> dict[str, Any]:
    model = step.job.params
    return {name: value for name, value in params.items() if model.model is None or name in model.fields}
