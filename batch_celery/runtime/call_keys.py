"""The idempotency keys of a tasklet's calls."""

from batch_celery.errors import StepError
from batch_celery.model.steps import Tasklet
from batch_celery.runtime.claim import ClaimedUnit


class CallKey:
    """The key of one call. It changes with each REPEAT.

    After a Wait, only the user knows whether the tasklet sends its request again or sends the next one. The wrong key
    would repeat the request or lose it. So a key that was used before a Wait is refused until the tasklet says which.
    """

    def __init__(self, claim: ClaimedUnit, step: Tasklet) -> None:
        self._claim, self._step = claim, step
        self.was_used = False
        self._refusal: StepError | None = None

    def call_tasklet(self) -> object:
        claim = self._claim
        if claim.checkpoint.waited_with_key and self._step.key_after_wait == "new":
            self.advance()
        claim.key_suffix, claim.name_items = str(claim.checkpoint.calls), self._name
        try:
            result = self._step.fn(claim.ctx)
        finally:
            claim.name_items = None
        if self._refusal is not None:  # A tasklet that waits after any error would otherwise do so for ever.
            raise self._refusal
        return result

    def advance(self) -> None:
        self._claim.checkpoint.calls += 1
        self._claim.checkpoint.waited_with_key = False

    def _name(self) -> str:
        checkpoint = self._claim.checkpoint
        if checkpoint.waited_with_key and self._step.key_after_wait is None:
            self._refusal = StepError(
                f"Step {self._step.name!r} used ctx.idempotency_key, returned a Wait, and now asks for the key again. "
                "Give the tasklet key_after_wait='same' if it sends the same request again, or key_after_wait='new' "
                "if it sends the next one. Then restart."
            )
            raise self._refusal
        self.was_used = True
        return self._claim.key_suffix
