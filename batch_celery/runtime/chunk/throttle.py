"""Asks a chunk step's `throttle=` whether to step aside."""

import logging

from batch_celery.errors import StepError
from batch_celery.model.steps import Chunk
from batch_celery.model.waits import Wait
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Sleep

log = logging.getLogger("batch_celery")

_WAITS_BEFORE_A_HINT = 3
_HINT = (
    "its throttle has let no chunk run yet. A function is asked again after each wait, until it returns None. "
    "For a pause between chunks, write throttle=Wait(seconds)"
)


def before_opening(claim: ClaimedUnit, step: Chunk) -> Sleep | None:
    """Call it before the reader is made. A wait that goes on then opens nothing."""
    if isinstance(step.throttle, Wait) or (sleep := between_chunks(claim, step)) is None:
        return None
    # Until its first chunk, each commit of the step is a wait.
    waits = 0 if claim.checkpoint.consumed else claim.checkpoint.sequence
    if sleep.wait.reason or waits < _WAITS_BEFORE_A_HINT:
        return sleep
    if waits == _WAITS_BEFORE_A_HINT:
        log.warning("%s is waiting: %s.", claim.unit, _HINT)
    return Sleep(Wait(sleep.wait.seconds, _HINT))


def between_chunks(claim: ClaimedUnit, step: Chunk) -> Sleep | None:
    if isinstance(step.throttle, Wait):
        return Sleep(Wait(step.throttle.seconds, step.throttle.reason or "its throttle pauses it after each chunk"))
    answer: object = None if step.throttle is None else step.throttle(claim.ctx)
    if isinstance(answer, Wait):
        return Sleep(answer)
    if answer is not None:
        raise StepError(
            f"The throttle of step {step.name!r} must return None to go on, or Wait(seconds), "
            f"but returned {answer!r:.80}."
        )
    return None


def check_position(step: Chunk, position: object) -> None:
    """Refuse, before its first commit, a reader that would begin again after each wait."""
    if step.throttle is not None and position is None:
        raise StepError(
            f"Step {step.name!r} has a throttle, so its reader is opened again after each wait. But the reader's "
            "checkpoint() returned None, so it would begin again. Return its position. If the source forgets what "
            "has been read, return anything but None."
        )
