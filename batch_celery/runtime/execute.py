"""The path that every unit takes, however it reached this process: claim, run, fenced commit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import TypeAlias

from batch_celery.db import connections
from batch_celery.db.database import reconnect_timeout
from batch_celery.engine import claims, history, recovery, tracing
from batch_celery.engine.claims import Owner
from batch_celery.engine.launching import NEW_PREFIX
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import CLOSE, RESUME, RUN, SETTLE, Unit
from batch_celery.errors import (
    DefinitionError,
    InputError,
    InvalidParameters,
    NotFound,
    SchemaMismatch,
    StorageUnavailable,
    Superseded,
)
from batch_celery.model.flows import FlowStep, JobStep
from batch_celery.model.for_each import ForEach
from batch_celery.model.graph import AFTER_JOB
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.params import Params
from batch_celery.model.partitions import Partitioned
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import STOPPED, Counts
from batch_celery.model.steps import Chunk, Decider, Step, Tasklet
from batch_celery.model.text import without_secrets
from batch_celery.queries import execution_records
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.runtime import changed_files, context, errands, error_handling, steps
from batch_celery.runtime.chunk import throttle
from batch_celery.runtime.chunk.calls.loop import CallLoop
from batch_celery.runtime.chunk.loop import ChunkLoop
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Conclusion, End, HandOver, OpenFlow, Sleep
from batch_celery.runtime.extension_steps import ExtensionStep
from batch_celery.runtime.report import Report as Report
from batch_celery.runtime.worker_context import WorkerContext

log = logging.getLogger("batch_celery")

Around: TypeAlias = Callable[[Unit, Callable[[], Report], Callable[[Exception], Report]], Report]
"""Wraps a claim. It calls its second argument to run the unit, or its third to fail the unit without running it."""


def run_unit(worker: WorkerContext, unit_id: int, attempt: int, around: Around | None = None) -> Report | None:
    """Claim and run a unit, or return None if it has already been claimed.

    If this raises, the unit may still be marked as running. The caller must then have it recovered.
    """
    with working_for(worker.repository, worker.owner):
        claimed = claims.claim(worker.repository, unit_id, attempt, worker.owner)
    return claimed and run_claimed(worker, *claimed, around)


def run_claimed(worker: WorkerContext, unit: Unit, stop_asked: bool, around: Around | None = None) -> Report:
    around = around or _just_run
    with working_for(worker.repository, worker.owner):
        return _run_errand(worker, unit, around) if unit.is_errand else _run_step(worker, unit, stop_asked, around)


def _just_run(unit: Unit, run: Callable[[], Report], refuse: Callable[[Exception], Report]) -> Report:
    return run()


def _run_errand(worker: WorkerContext, unit: Unit, around: Around) -> Report:
    run = partial(_acting, f"{unit.step_name} of {unit.job_name}", worker, unit, partial(errands.run, worker, unit))
    return around(unit, run, partial(errands.fail, worker, unit))


def _run_step(worker: WorkerContext, unit: Unit, stop_asked: bool, around: Around) -> Report:
    def run() -> Report:
        step = worker.jobs[unit.job_name].steps.get(unit.step_name)
        kind = step.kind if isinstance(step, ExtensionStep) else "job"
        actor = f"{kind} {unit.job_name} (execution {unit.execution_id})"
        return _acting(actor, worker, unit, partial(_run_to_conclusion, worker, unit, stop_asked))

    def refuse(error: Exception) -> Report:
        return _unless_superseded(worker, unit, lambda: error_handling.refuse_start(worker.repository, unit, error))

    if not tracing.is_on():
        return around(unit, run, refuse)
    with tracing.claim_span(worker.repository, unit) as span:
        report = around(unit, run, refuse)
        tracing.record_result(span, report.result, report.counts, report.outcome)
        return report


def _acting(actor: str, worker: WorkerContext, unit: Unit, work: Callable[[], Report]) -> Report:
    """`actor` is who the history names for what the unit's code launches or stops."""
    token = history.actor.set(history.Actor(actor))
    try:
        return _unless_superseded(worker, unit, work)
    finally:
        history.actor.reset(token)


def _unless_superseded(worker: WorkerContext, unit: Unit, work: Callable[[], Report]) -> Report:
    try:
        return work()
    except Superseded as error:
        log.warning("%s", error)
        # The error may have come from the fence in the step's own database. The repository then still has this
        # claim as the owner, and nobody else would ever recover the unit.
        with suppress(Superseded, NotFound):
            worker.repository.transact(partial(recovery.owner_lost, unit=unit, reason=str(error).rstrip(".")))
        return Report(unit, "superseded", Counts())


@contextmanager
def working_for(repository: Repository, owner: Owner) -> Iterator[None]:
    """Tag this thread's connections with the owner's node, and have them wait out a short outage."""
    tag, waiting = connections.owner.set(owner.node_id), reconnect_timeout.set(repository.settings.remove_after)
    try:
        yield
    finally:
        reconnect_timeout.reset(waiting)
        connections.owner.reset(tag)


def _run_to_conclusion(worker: WorkerContext, unit: Unit, stop_asked: bool) -> Report:
    job = worker.jobs[unit.job_name]
    try:
        if not unit.is_auxiliary:  # That may run while a limit still holds its execution back.
            _mark_started(worker.repository, unit.execution_id)
        params = _params(worker.repository, job, unit.execution_id)
        if not stop_asked:
            changed_files.check(worker, _execution(worker.repository, unit.execution_id), unit, params)
        claim = ClaimedUnit(worker, unit, job, partial(context.ClaimContext, params=params), stop_asked=stop_asked)
    except (InvalidParameters, InputError, StorageUnavailable, SchemaMismatch, ValueError) as error:
        return error_handling.refuse_start(worker.repository, unit, error)

    token = context.running.set(claim.ctx)
    try:
        conclusion = _work(claim)
    except BaseException as error:
        claim.roll_back()
        if isinstance(error, Superseded) or worker.is_shutdown(error):
            raise
        return error_handling.end_claim(claim, error)
    finally:
        context.running.reset(token)
        claim.close()
    if isinstance(conclusion, End):
        return Report(unit, "ended", claim.counts, conclusion.outcome)
    if isinstance(conclusion, Sleep):
        return Report(unit, "sleeping", claim.counts)
    return Report(unit, "handed over" if isinstance(conclusion, HandOver) else "opened", claim.counts)


@lru_cache(maxsize=64)
def _execution(repository: Repository, execution_id: int) -> ExecutionRecord:
    return execution_records.get(repository, execution_id)


@lru_cache(maxsize=64)
def _mark_started(repository: Repository, execution_id: int) -> None:
    if _execution(repository, execution_id).started_at is None:
        claims.mark_started(repository, execution_id)


def _params(repository: Repository, job: JobDefinition, execution_id: int) -> Params:
    record = _execution(repository, execution_id)
    if record.params_checked:
        return job.params.restore(record.params)
    # The job was launched by name, from a process that could not run its validators.
    checked = job.params.check_stored(record.params, {})
    if not record.params_key.startswith(NEW_PREFIX) and not checked.agrees_with(record.params):
        raise InvalidParameters(
            f"Job {job.name!r} was launched by name with {without_secrets(record.params)!r:.500}, which its own "
            f"validators turn into {without_secrets(checked.values)!r:.500}. That is another instance, so launch it "
            "with those values."
        )
    return job.params.restore(checked.values)


def _work(claim: ClaimedUnit) -> Conclusion | None:
    """Do the unit's work and end its claim. None if an extension has done both."""
    unit = claim.unit
    conclusion = None if unit.kind == "listener" else claim.bind(_find_step(claim))
    if conclusion is not None:
        claim.conclude(conclusion)
    elif claim.interruptions.stop_asked and unit.stage == RUN and unit.step_name != AFTER_JOB:
        claim.conclude(conclusion := End(STOPPED, began=unit.attempt > 1), save=False)
    elif isinstance(claim.step, ExtensionStep):
        claim.step.run(unit)
    else:
        conclusion = _run_stage(claim)
        if isinstance(conclusion, End):
            conclusion = End(steps.call_after_step(claim, conclusion.outcome))
        claim.conclude(conclusion)
    return conclusion


def _find_step(claim: ClaimedUnit) -> Step:
    unit = claim.unit
    step = claim.job.steps.get(unit.step_name)
    if step is None or unit.offer.step_key not in step.unit_keys():
        raise DefinitionError(
            f"Job {unit.job_name!r} on {unit.node_name} has no {unit.kind} step named {unit.step_name!r}, which it had "
            "when this execution was launched. Deploy the same code to every worker, then restart the job."
        )
    return step


def _run_stage(claim: ClaimedUnit) -> Conclusion:
    unit, step = claim.unit, claim.step
    unit.check_stage()
    if claim.checkpoint.before_step_unit == unit.id and claim.checkpoint.settings:
        claim.transaction.repeat_settings(claim.checkpoint.settings)
    if unit.stage in (CLOSE, SETTLE):
        assert unit.verdict is not None
        if unit.stage == CLOSE and isinstance(step, Partitioned):
            return steps.aggregate_partitions(claim, step, unit.verdict)
        return End(unit.verdict)
    if unit.stage == RESUME and claim.interruptions.stop_asked:
        return End(STOPPED)
    if step is None:
        return steps.run_job_listeners(claim)
    steps.call_before_step(claim)
    match step:
        case Tasklet():
            return steps.run_tasklet(claim, step)
        case ForEach():
            return throttle.before_opening(claim, step) or CallLoop(claim, step).run()
        case Chunk():
            return throttle.before_opening(claim, step) or ChunkLoop(claim, step).run()
        case Decider():
            return steps.run_decider(claim, step)
        case Partitioned():
            return steps.plan_partitions(claim, step)
        case JobStep():
            return steps.launch_child(claim, step)
        case FlowStep():
            return OpenFlow()
    raise DefinitionError(f"Step {step.name!r} is a {type(step).__name__}, which is no kind of step that can be run.")
