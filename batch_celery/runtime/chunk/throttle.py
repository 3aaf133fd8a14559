"""Asks a chunk step's `throttle=` whether to step aside."""

from batch_celery.errors import StepError
from batch_celery.model.steps import Chunk
from batch_celery.model.waits import Wait
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import Sleep


def ask(claim: ClaimedUnit, step: Chunk) -> Sleep | None:
    """Call it between chunks, and before the reader is made. A wait that goes on then opens nothing."""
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
