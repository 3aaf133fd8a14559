"""What a step says when it has nothing to do for a while."""

import math
from dataclasses import dataclass
from datetime import timedelta

from batch_celery.errors import StepError
from batch_celery.model.limits import NO_TIME_LIMIT
from batch_celery.model.settings import Duration
from batch_celery.model.text import redact, storable

_REASON_CHARACTERS = 1_000


@dataclass(frozen=True, init=False)
class Wait:
    """Returned by a tasklet or a throttle: commit, free the slot, and go on after `seconds`.

    A time that has already passed counts as zero. `waiting_for` shows the `reason`.
    """

    seconds: float
    reason: str

    def __init__(self, seconds: Duration, reason: str = "") -> None:
        given: object = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        try:
            number = float(given)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            number = math.nan
        if isinstance(given, bool) or not -math.inf < number <= NO_TIME_LIMIT:
            raise StepError(
                f"A Wait takes a number of seconds or a timedelta, of at most a year, but got {seconds!r:.80}. "
                "To wait until a moment, give the time that is left until then."
            )
        object.__setattr__(self, "seconds", max(0.0, number))
        object.__setattr__(self, "reason", storable(" ".join(redact(str(reason)).split()), _REASON_CHARACTERS))


def refuse_wait(result: object, returned_by: str, step_name: str) -> None:
    """For user code that cannot step aside. Its Wait would be ignored, or be written as an item."""
    if isinstance(result, Wait):
        raise StepError(
            f"The {returned_by} of step {step_name!r} returned a Wait, which only a tasklet or a throttle may. To wait "
            "before a step, put a tasklet before it. To step aside between chunks, give the step throttle=. To try an "
            "item again later, raise and use retry=."
        )
