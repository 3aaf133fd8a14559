"""What becomes of a claim whose work has raised: it is repeated, it counts as lost, or its step fails."""

import logging
from dataclasses import replace
from functools import partial

from sqlalchemy.exc import DBAPIError

from batch_celery.db.faults import is_disconnect
from batch_celery.engine import advance, recovery
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Unit
from batch_celery.errors import RepositoryUnavailable, Superseded
from batch_celery.model.raising import add_note
from batch_celery.model.results import Counts, Failure, Outcome, causes, describe
from batch_celery.model.settings import LOCAL
from batch_celery.model.shown_errors import hide_passwords, shown
from batch_celery.runtime import steps
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import End
from batch_celery.runtime.report import Report
from batch_celery.runtime.transaction.django_errors import is_lock_conflict

log = logging.getLogger("batch_celery")
log.addFilter(hide_passwords)


def refuse_start(repository: Repository, unit: Unit, error: Exception) -> Report:
    """Fail a unit before its step has run. The failure counts as a loss, so that no transition can route around it."""
    outcome = Outcome.failed(replace(Failure.of(error, unit.step_name, unit.partition_name), lost=True))
    repository.transact(lambda tx: advance.end_unit(tx, unit, outcome, began=unit.attempt > 1))
    return Report(unit, "ended", Counts(), outcome, _log_failure(unit, outcome, error))


def end_claim(claim: ClaimedUnit, error: BaseException) -> Report:
    """End a claim whose work has raised `error` and has been rolled back."""
    if (conflict := _lock_conflict(claim, error)) is not None:
        # The victim of a deadlock has done nothing wrong, so its work is repeated if that is allowed.
        if claim.unit.transferable and claim.stalls < claim.worker.repository.settings.max_takeovers:
            return _repeat(claim, conflict)
        if claim.unit.transferable:
            add_note(
                conflict,
                f"The step had already gone back to its last commit {claim.stalls} times. Have steps that run side by "
                "side change shared rows in one order, or cut the partitions by the shared row's key. Then restart.",
            )
        error = conflict
    elif _is_loss(claim, error):
        return _lose(claim, error)
    if claim.in_doubt and not isinstance(error, DBAPIError):
        return _leave_to_next_owner(claim, error)
    outcome = _failure(claim.unit, error)
    error_shown = _log_failure(claim.unit, outcome, error)
    final = _fail(claim, outcome, error)
    return Report(claim.unit, "ended", claim.counts, final, error_shown)


def _log_failure(unit: Unit, outcome: Outcome, error: BaseException) -> BaseException:
    """Log a failure, and return its exception in a form that is safe to show."""
    error = shown(error)
    # Error trackers make an event of each ERROR. On a worker, the task's failure is that event.
    if unit.handler == LOCAL:
        log.error("%s failed: %s", str(unit), str(outcome.error), exc_info=error)
    else:
        log.warning("%s failed: %s", str(unit), str(outcome.error))
    return error


def _lock_conflict(claim: ClaimedUnit, error: BaseException) -> BaseException | None:
    """The deadlock or lock time-out that ended the step's transaction, if that is what happened."""
    # MySQL rolls everything back. The error that arrives here is then about a missing savepoint, so look at its causes.
    links = list(causes(error)) if claim.transaction.is_broken else [error]
    others: tuple[type[BaseException], ...] = (RepositoryUnavailable, *claim.worker.time_limit_errors)
    if any(is_disconnect(link) or isinstance(link, others) for link in links):
        return None
    return next(filter(is_lock_conflict, links), None)


def _is_loss(claim: ClaimedUnit, error: BaseException) -> bool:
    """Whether the step was cut off from its database, as opposed to failing."""
    if any(isinstance(link, claim.worker.time_limit_errors) for link in causes(error)):
        return False
    return claim.transaction.is_broken or isinstance(error, RepositoryUnavailable)


def _repeat(claim: ClaimedUnit, conflict: BaseException) -> Report:
    unit = claim.unit
    claim.transaction.disconnect()
    reason = f"its transaction lost out to another ({_first_line(conflict)})"
    log.warning("%s goes back to its last commit: %s.", unit, reason)
    claim.worker.repository.transact(partial(recovery.repeat, unit=unit, reason=reason))
    return Report(unit, "handed over", claim.counts)


def _lose(claim: ClaimedUnit, error: BaseException) -> Report:
    unit = claim.unit
    claim.transaction.disconnect()
    log.warning("%s was cut off from its database: %s", unit, describe(error))
    reason = f"its transaction was lost ({_first_line(error)})"
    claim.worker.repository.transact(partial(recovery.owner_lost, unit=unit, reason=reason))
    return Report(unit, "lost", claim.counts)


def _leave_to_next_owner(claim: ClaimedUnit, error: BaseException) -> Report:
    """The step's own database may have committed. The next owner finds that out before the step may fail."""
    unit = claim.unit
    claim.transaction.disconnect()
    outcome = _failure(unit, error)
    claim.worker.repository.transact(
        partial(recovery.end_from_outside, unit=unit, outcome=outcome, reason=describe(error))
    )
    return Report(unit, "lost", claim.counts)


def _fail(claim: ClaimedUnit, outcome: Outcome, error: BaseException) -> Outcome:
    """Tell the listeners, and end the unit as FAILED. The unit ends even if a listener raises too."""
    unit = claim.unit
    try:
        if unit.kind == "chunk" and claim.step is not None:
            for hook in claim.hooks("on_chunk_error"):
                hook(claim.ctx, error)
        # `after_step` is called only once, even if the error came from it or from the commit that followed.
        final = outcome if claim.key_suffix == steps.AFTER_STEP_SUFFIX else steps.call_after_step(claim, outcome)
        if claim.is_on_wrong_database:
            claim.roll_back()
        claim.conclude(End(final), save=False)
    except Exception as second:
        claim.roll_back()
        # `Superseded` may only mean that this claim never took the fence in the step's own database.
        # The repository's fence decides, below.
        if not (is_disconnect(second) or isinstance(second, Superseded)):
            log.error("While %s was failing, this happened too: %s", unit, describe(second))
        claim.transaction.disconnect()
        claim.worker.repository.transact(lambda tx: advance.end_unit(tx, unit, outcome))
        return outcome
    return final


def _failure(unit: Unit, error: BaseException) -> Outcome:
    # If the step had already been lost, it stays so. Otherwise a second error would let transitions route around it.
    lost = bool(unit.verdict and unit.verdict.error and unit.verdict.error.lost)
    return Outcome.failed(replace(Failure.of(error, unit.step_name, unit.partition_name), lost=lost))


def _first_line(error: BaseException) -> str:
    return describe(error).partition("\n")[0].rstrip(".")
