"""Deciding whether an item's error is retried, skipped or the end of the step."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from batch_celery.errors import SkipLimitExceeded, StepError
from batch_celery.model import limits
from batch_celery.model.item_protocols import BadRecord, Origin
from batch_celery.model.policies import SkipLimit
from batch_celery.model.results import SkippedItem, causes, describe, message_of
from batch_celery.model.steps import Chunk
from batch_celery.model.text import redact, storable
from batch_celery.runtime.chunk.identity import digest
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.transaction.django_errors import is_environmental, is_one_of

Phase = Literal["read", "process", "write"]

_STOP_POLL_INTERVAL = 0.1
_MOST_REMEMBERED = 10_000
"""The limit for `Checkpoint.skipped_items`, which every commit writes in full."""


class Interrupted(BaseException):
    """A stop came during a retry's wait. The open chunk is dropped."""


class ReadAgain(BaseException):
    """The open chunk is dropped, and the next claim reads it again with these changes to the checkpoint."""

    def __init__(self, reason: str, **changes: object) -> None:
        self.reason, self.changes = reason, changes


@dataclass(frozen=True)
class Rejected:
    phase: Phase
    position: int
    item: object
    error: Exception
    origin: Origin | None
    is_repeat: bool = False
    """An earlier claim has skipped and counted this item. With resume="start", the reader has given it again."""


class FaultPolicy:
    def __init__(self, claim: ClaimedUnit, step: Chunk, skipped_before: int) -> None:
        self.claim, self.step, self.skipped = claim, step, skipped_before
        self.retries = 0
        self.total_limit = SkipLimit.of(step.skip.total_limit if step.skip else None, claim.ctx)
        own_limit = SkipLimit.of(step.skip.limit if step.skip else None, claim.ctx)
        self._limit = own_limit or self.total_limit
        checkpoint = claim.checkpoint
        self._skipped_earlier = Counter(checkpoint.skipped_items if checkpoint.skipped_in == claim.unit.id else ())

    def retries_after(self, error: Exception, retry: int) -> bool:
        """If the policy allows retry number `retry` after `error`, wait for it and return True."""
        policy = self.step.retry
        if policy is None or retry > policy.limit or not is_one_of(error, policy.errors) or self._is_fatal(error):
            return False
        self.retries += 1
        for hook in self.claim.hooks("on_retry"):
            hook(self.claim.ctx, error, retry)
        self.claim.transaction.scopes.keep()
        until = time.monotonic() + policy.delay(retry)
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _STOP_POLL_INTERVAL))
            if self.claim.interruptions.poll_stop():
                raise Interrupted
        return True

    def is_skippable(self, error: Exception) -> bool:
        policy = self.step.skip
        return policy is not None and is_one_of(error, policy.errors) and self.may_be_about_an_item(error)

    def may_be_about_an_item(self, error: Exception) -> bool:
        """False for an error that good items would meet too, such as a lost connection."""
        return not (self._is_fatal(error) or is_environmental(error))

    def was_skipped(self, item: object) -> bool:
        """Whether an earlier claim of this unit skipped the item. If not, the next commit remembers it."""
        checkpoint, name = self.claim.checkpoint, digest(item)[:12]
        if self._skipped_earlier[name]:
            self._skipped_earlier[name] -= 1
            return True
        if checkpoint.skipped_in != self.claim.unit.id:
            checkpoint.skipped_in, checkpoint.skipped_items = self.claim.unit.id, []
        if len(checkpoint.skipped_items) < _MOST_REMEMBERED:
            checkpoint.skipped_items.append(name)
        return False

    def count_skip(self, error: Exception, where: str) -> None:
        self.skipped += 1
        if (limit := self._limit) is not None and self.skipped > limit.count:
            allowed = f"{limit.count} items, and one more" if limit.count else "no items, and one"
            raise SkipLimitExceeded(
                f"Step {self.step.name!r} may skip {allowed} has failed{where}: "
                f"{describe(error).strip().rstrip('.')}. {limit.remedy}"
            ) from error
        # The error is kept until the commit. Thousands of tracebacks would keep all of their frames alive too.
        if not self.claim.hooks("on_skip"):
            for link in causes(error):
                link.__traceback__ = None

    def record(self, rejected: Rejected) -> SkippedItem:
        origin, error = rejected.origin or Origin(), rejected.error
        item = None if rejected.phase == "read" else storable(redact(_repr(rejected.item)), limits.ERROR_CHARACTERS)
        source, record, header = (
            text and storable(text, limits.RECORD_CHARACTERS) for text in (origin.source, origin.record, origin.header)
        )
        # SQLAlchemy's own message would add the whole statement, and the item again.
        return SkippedItem(
            step=self.step.name,
            partition=self.claim.unit.partition_name,
            phase=rejected.phase,
            position=rejected.position,
            error_type=type(error).__name__[: limits.NAME_LENGTH],
            error=message_of(getattr(error, "orig", None) or error),
            item=item,
            source=source,
            line=origin.line,
            record=record,
            header=header,
        )

    def _is_fatal(self, error: Exception) -> bool:
        fatal: tuple[type[BaseException], ...] = (StepError, *self.claim.worker.time_limit_errors)
        return self.claim.transaction.is_broken or any(isinstance(link, fatal) for link in causes(error))


def origin_of(error: Exception) -> Origin | None:
    return error.origin if isinstance(error, BadRecord) else None


def _repr(item: object) -> str:
    try:
        return repr(item)
    except Exception:
        return f"<{type(item).__name__}>"
