"""Reading a chunk again when someone else has changed what it was about to overwrite.

No row is locked while the chunk is processed again, since a processor that calls the application could then wait for
itself. The chunk shrinks instead, until it fits between the others' changes.
"""

import random
import time

from batch_celery.errors import StepError

MOST_IN_A_ROW = 30
_AT_FULL_SIZE = 3
_LONGEST_PAUSE = 0.25


class Conflict(BaseException):
    """A row no longer holds what was read. It is no Exception, because a retry or a skip would keep the stale value."""

    def failure(self, step: str) -> StepError:
        return StepError(
            f"Step {step!r} would overwrite a change that it has not seen: {self}. The chunk was read "
            f"{MOST_IN_A_ROW} times, and none of it was saved. If the row is that busy, set the column to a SQL "
            "expression, such as Account.balance + 1. If the step itself changes it in two ways, keep to one. If "
            "the object comes from a cache, load it with ctx.session. If it comes from another database, call "
            "sqlalchemy.orm.make_transient() on it before merging it."
        )


def shrunk(size: int, conflicts: int) -> int:
    return max(1, size >> 2 * max(0, conflicts - _AT_FULL_SIZE))


def pause(conflicts: int) -> None:
    time.sleep(random.uniform(0, min(_LONGEST_PAUSE, 0.005 * 2**conflicts)))
