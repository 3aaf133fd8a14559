"""Reads a chunk again after a `Conflict`.

A step that is not transferable has not allowed its work to be rerun. So when its code runs again, it is stopped before
any effect that a rollback cannot undo; see `effects`.

Rows are not locked while the chunk is processed. A processor that calls the application could then wait for its own
lock. Instead the chunk shrinks with each conflict, until it is done before someone else changes one of its rows.
"""

import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from batch_celery.errors import StepError
from batch_celery.runtime.chunk.effects import OutsideEffect, no_outside_effects
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import HandOver
from batch_celery.runtime.orm.conflicts import Conflict

_MOST_IN_A_ROW = 30
_AT_FULL_SIZE = 3
_STALLS_AT_FULL_SIZE = 2
_LONGEST_PAUSE = 0.25


class Repeats:
    """Keeps `checkpoint.repeat`, which describes the dropped chunk.

    Its key "calls" names the user code that had run, "until" is the position reached, and "reason" is the conflict.
    """

    def __init__(self, claim: ClaimedUnit, save: Callable[[dict[str, object]], None]) -> None:
        self._claim, self._save = claim, save
        self._calls: set[str] = set()
        self.end = 0
        """The position that the dropped chunk had reached."""

    def start_chunk(self) -> None:
        checkpoint = self._claim.checkpoint
        self._calls.clear()
        if checkpoint.repeat and checkpoint.consumed >= checkpoint.repeat["until"]:
            checkpoint.repeat = {}

    def size(self, usual: int) -> int:
        checkpoint = self._claim.checkpoint
        # A smaller chunk locks fewer rows and needs less memory, so it may commit where the last claims could not.
        stalls = self._claim.stalls
        size = max(1, usual >> 2 * max(0, checkpoint.conflicts - _AT_FULL_SIZE, stalls - _STALLS_AT_FULL_SIZE))
        return min(size, checkpoint.repeat["until"] - checkpoint.consumed) if checkpoint.repeat else size

    def calling(self, name: str) -> AbstractContextManager[None]:
        """Around the processor, the writer or a listener."""
        self._calls.add(name)
        if self._claim.unit.transferable or name not in self._claim.checkpoint.repeat.get("calls", ()):
            return nullcontext()
        return no_outside_effects(self._claim.transaction.owns)

    def after_conflict(self, conflict: Conflict) -> HandOver:
        checkpoint = self._claim.checkpoint
        if checkpoint.conflicts + 1 >= _MOST_IN_A_ROW:
            raise self._failure(
                f"would overwrite a change that it has not seen: {conflict}. The chunk was read {_MOST_IN_A_ROW} "
                "times, and none of it was saved. If the row is that busy, set the column to a SQL expression, such as "
                'Account.balance + 1, or F("balance") + 1 in Django. If the step itself changes it in two ways, keep '
                "to one. If a SQLAlchemy object comes from a cache, load it with ctx.session. If it comes from another "
                "database, call sqlalchemy.orm.make_transient() on it before merging it."
            ) from None
        repeat = {
            "calls": sorted(self._calls.union(checkpoint.repeat.get("calls", ()))),
            "until": max(self.end, checkpoint.repeat.get("until", 0), checkpoint.consumed + 1),
            "reason": str(conflict),
        }
        item_by_item = checkpoint.item_by_item or conflict.item_by_item
        self._save({"conflicts": checkpoint.conflicts + 1, "repeat": repeat, "item_by_item": item_by_item})
        time.sleep(random.uniform(0, min(_LONGEST_PAUSE, 0.005 * 2**checkpoint.conflicts)))
        return HandOver(f"the chunk is read again, because {conflict}")

    def refusal(self, effect: OutsideEffect) -> StepError:
        return self._failure(
            f"must process a chunk again, because {self._claim.checkpoint.repeat['reason']}. It was stopped before "
            f"repeating a call to {effect}, which a rollback cannot undo. A restart processes the unsaved items "
            "again, with their calls. If those are safe to repeat, as with ctx.idempotency_key, give the step "
            "transferable=True. Partitions avoid such conflicts if they are cut by the shared row's key, as in "
            "key_ranges(Order.customer_id)."
        )

    def _failure(self, text: str) -> StepError:
        """Forget the conflicts, because a restart is the user's permission to run the chunk again."""
        self._save({"conflicts": 0, "repeat": {}})
        return StepError(f"Step {self._claim.unit.step_name!r} {text}")
