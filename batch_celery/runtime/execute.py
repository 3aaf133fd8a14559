"""The path that every unit takes, however it reached this process: claim, run, fenced commit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from sqlalchemy.exc import DBAPIError

from batch_celery.db import connections
from batch_celery.db.database import reconnect_timeout
from batch_celery.db.drivers.recording import recording_settings, with_values
from batch_celery.db.faults import is_contention, is_disconnect
from batch_celery.engine import advance, claims, recovery
from batch_celery.engine.claims import Owner
from batch_celery.engine.launching import NEW_PREFIX
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import CLOSE, RUN, SETTLE, Unit
from batch_celery.errors import (
    DefinitionError,
    InputError,
    InvalidParameters,
    NotFound,
    RepositoryUnavailable,
    StepError,
    Superseded,
)
from batch_celery.model.flows import JobStep
from batch_celery.model.graph import AFTER_JOB
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.limits import check_name
from batch_celery.model.params import Params
from batch_celery.model.partitions import Partitioned
from batch_celery.model.results import STOPPED, Counts, Failure, Outcome, causes, describe
from batch_celery.model.steps import Chunk, Decider, Step, Tasklet
from batch_celery.queries import execution_records
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.runtime import changed_files, context, steps
from batch_celery.runtime.chunk.loop import ChunkLoop
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Conclusion, End, HandOver, OpenFlow
from batch_celery.runtime.extension_steps import ExtensionStep
from batch_celery.runtime.worker_context import WorkerContext

log = logging.getLogger("batch_celery")


@dataclass(frozen=True)
class Report:
    """What became of a claim."""

    unit: Unit
    result: str
    counts: Counts
    outcome: Outcome | None = None


def run_unit(worker: WorkerContext, unit_id: int, attempt: int) -> Report | None:
    """Claim and run a unit, or return None if someone else has got to it.

    An exception from here means that the unit may still be marked as running, so the caller must have it recovered.
    """
    with working_for(worker.repository, worker.owner):
        claimed = claims.claim(worker.repository, unit_id, attempt, worker.owner)
    return claimed and run_claimed(worker, *claimed)


def run_claimed(worker: WorkerContext, unit: Unit, stop_asked: bool) -> Report:
    with working_for(worker.repository, worker.owner):
        try:
            return _run(worker, unit, stop_asked)
        except Superseded as error:
            log.warning("%s", error)
            # If only the step's own database said so, the unit is still ours, and nobody else would ever move it.
            with suppress(Superseded, NotFound):
                worker.repository.transact(partial(recovery.lose, unit=unit, reason=str(error).rstrip(".")))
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


def _run(worker: WorkerContext, unit: Unit, stop_asked: bool) -> Report:
    job = worker.jobs[unit.job_name]
    try:
        params = _params(worker.repository, job, unit.execution_id)
        if not stop_asked:
            changed_files.check(
                worker.repository, _execution(worker.repository, unit.execution_id), unit, job.steps.get(unit.step_name)
            )
    except (InvalidParameters, InputError, ValueError) as error:
        # As a loss, so that no transition routes around it.
        outcome = Outcome.failed(replace(Failure.of(error, unit.step_name, unit.partition_name), lost=True))
        worker.repository.transact(lambda tx: advance.end_unit(tx, unit, outcome, began=unit.attempt > 1))
        return Report(unit, "ended", Counts(), outcome)

    run = ClaimedUnit(worker, unit, job, params, stop_asked=stop_asked)
    token = context.running.set(run.ctx)
    try:
        conclusion = _work(run)
    except BaseException as error:
        run.roll_back()
        if isinstance(error, Superseded) or worker.is_shutdown(error):
            raise
        if (conflict := _lost_conflict(run, error)) is not None:
            # A deadlock's victim has done nothing wrong, and work that may be repeated simply is.
            if unit.transferable:
                run.transaction.close()
                reason = f"its transaction lost out to another ({_first_line(conflict)})"
                log.warning("%s goes back to its last commit: %s.", unit, reason)
                worker.repository.transact(
                    partial(recovery.repeat, unit=unit, reason=reason, outcome=_failure(unit, conflict))
                )
                return Report(unit, "handed over", run.counts)
            error = conflict
        elif _is_loss(run, error):
            run.transaction.close()
            log.warning("%s was cut off from its database: %s", unit, describe(error))
            reason = f"its transaction was lost ({_first_line(error)})"
            worker.repository.transact(partial(recovery.lose, unit=unit, reason=reason))
            return Report(unit, "lost", run.counts)
        if run.in_doubt and not isinstance(error, DBAPIError):
            # As with a hard time limit, the next owner looks at what was committed before the step may fail.
            run.transaction.close()
            cut_off = partial(recovery.cut_off, unit=unit, outcome=_failure(unit, error), reason=describe(error))
            worker.repository.transact(cut_off)
            return Report(unit, "lost", run.counts)
        conclusion = _fail(run, error)
    finally:
        context.running.reset(token)
        run.close()
    if isinstance(conclusion, End):
        return Report(unit, "ended", run.counts, conclusion.outcome)
    return Report(unit, "handed over" if isinstance(conclusion, HandOver) else "opened", run.counts)


@lru_cache(maxsize=64)
def _execution(repository: Repository, execution_id: int) -> ExecutionRecord:
    record = execution_records.get(repository, execution_id)
    if record.started_at is None:
        claims.mark_started(repository, execution_id)
    return record


def _params(repository: Repository, job: JobDefinition, execution_id: int) -> Params:
    record = _execution(repository, execution_id)
    if record.params_checked:
        return job.params.restore(record.params)
    # Launched by name, from a process that could not run the job's validators.
    checked = job.params.check_stored(record.params, {})
    if not record.params_key.startswith(NEW_PREFIX) and not checked.agrees_with(record.params):
        raise InvalidParameters(
            f"Job {job.name!r} was launched by name with {record.params!r:.500}, which its own validators turn into "
            f"{checked.values!r:.500}. That is another instance, so launch it with those values."
        )
    return job.params.restore(checked.values)


def _work(run: ClaimedUnit) -> Conclusion | None:
    """Do the unit's work and end its claim. None if an extension has done both."""
    unit = run.unit
    conclusion = None if unit.kind == "listener" else run.bind(_find_step(run))
    if conclusion is not None:
        run.conclude(conclusion)
    elif run.stop_asked and unit.stage == RUN and unit.step_name != AFTER_JOB:
        run.conclude(conclusion := End(STOPPED, began=unit.attempt > 1), save=False)
    elif isinstance(run.step, ExtensionStep):
        run.step.run(unit)
    else:
        conclusion = _dispatch(run)
        if isinstance(conclusion, End):
            conclusion = End(_after_step(run, conclusion.outcome))
        run.conclude(conclusion)
    return conclusion


def _find_step(run: ClaimedUnit) -> Step:
    unit = run.unit
    step = run.job.steps.get(unit.step_name)
    if step is None or unit.offer.step_key not in step.unit_keys():
        raise DefinitionError(
            f"Job {unit.job_name!r} on {unit.node_name} has no {unit.kind} step named {unit.step_name!r}, which it had "
            "when this execution was launched. Deploy the same code to every worker, then restart the job."
        )
    return step


def _dispatch(run: ClaimedUnit) -> Conclusion:
    unit, step = run.unit, run.step
    if run.checkpoint.announced == unit.id and run.checkpoint.settings:
        run.transaction.repeat_settings(run.checkpoint.settings)
    if unit.stage in (CLOSE, SETTLE):
        assert unit.verdict is not None
        aggregates = unit.stage == CLOSE and isinstance(step, Partitioned)
        return steps.aggregate_partitions(run, step, unit.verdict) if aggregates else End(unit.verdict)  # type: ignore[arg-type]
    if step is None:
        return steps.run_job_listeners(run)
    if run.checkpoint.announced != unit.id and (hooks := run.hooks("before_step")):
        run.checkpoint.announced = unit.id
        with recording_settings() as made:
            for hook in hooks:
                hook(run.ctx)
        run.checkpoint.settings = with_values(run.transaction.live(), made) if made else []
    match step:
        case Tasklet():
            return steps.run_tasklet(run, step)
        case Chunk():
            return ChunkLoop(run, step).run()
        case Decider():
            return steps.run_decider(run, step)
        case Partitioned():
            return steps.plan_partitions(run, step)
        case JobStep():
            return steps.launch_child(run, step)
    return OpenFlow()


def _after_step(run: ClaimedUnit, outcome: Outcome) -> Outcome:
    if run.step is None:
        return outcome
    run.piece = "end"
    for hook in run.hooks("after_step"):
        if (exit_code := hook(run.ctx, outcome)) is not None:
            what = f"The exit code from after_step of step {run.unit.step_name!r}"
            outcome = replace(outcome, exit_code=str(check_name(exit_code, what, StepError)))
    return outcome


def _is_loss(run: ClaimedUnit, error: BaseException) -> bool:
    """Whether the step was cut off from its own database, as opposed to failing."""
    if any(isinstance(link, run.worker.time_limit_errors) for link in causes(error)):
        return False
    return run.transaction.broken or isinstance(error, RepositoryUnavailable)


def _lost_conflict(run: ClaimedUnit, error: BaseException) -> DBAPIError | None:
    """The deadlock or lock time-out that ended the step's transaction, if that is what happened."""
    # MySQL rolls everything back, so there the error that arrives is that of a savepoint which has gone.
    links = list(causes(error)) if run.transaction.broken else [error]
    if any(
        is_disconnect(link) or isinstance(link, (RepositoryUnavailable, *run.worker.time_limit_errors))
        for link in links
    ):
        return None
    return next((link for link in links if isinstance(link, DBAPIError) and is_contention(link)), None)


def _first_line(error: BaseException) -> str:
    return describe(error).partition("\n")[0].rstrip(".")


def _failure(unit: Unit, error: BaseException) -> Outcome:
    # A second error must not open the transitions that a loss has closed.
    lost = bool(unit.verdict and unit.verdict.error and unit.verdict.error.lost)
    return Outcome.failed(replace(Failure.of(error, unit.step_name, unit.partition_name), lost=lost))


def _fail(run: ClaimedUnit, error: BaseException) -> End:
    unit = run.unit
    outcome = _failure(unit, error)
    assert outcome.error is not None
    log.error("%s failed: %s", unit, outcome.error)
    try:
        if unit.kind == "chunk" and run.step is not None:
            for hook in run.hooks("on_chunk_error"):
                hook(run.ctx, error)
        # If an after_step hook is what failed, the others have already heard of the step's end.
        conclusion = End(outcome if run.piece == "end" else _after_step(run, outcome))
        if run.is_misplaced:
            run.roll_back()
        run.conclude(conclusion, save=False)
    except Exception as second:
        run.roll_back()
        # The fence in the step's own database may never have been raised, so the repository's decides, below.
        if not (is_disconnect(second) or isinstance(second, Superseded)):
            log.error("While %s was failing, this happened too: %s", unit, describe(second))
        run.transaction.close()
        conclusion = End(outcome)
        run.worker.repository.transact(lambda tx: advance.end_unit(tx, unit, outcome))
    return conclusion
