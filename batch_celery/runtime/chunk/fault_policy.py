"""Deciding whether an item's error is retried, skipped or the end of the step."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from batch_celery.errors import SkipLimitExceeded, StepError
from batch_celery.model import limits
from batch_celery.model.for_each import ForEach
from batch_celery.model.item_protocols import BadRecord, Origin
from batch_celery.model.policies import LONG_PAUSE, Pause, SkipLimit
from batch_celery.model.results import SkippedItem, causes, describe, message_of
from batch_celery.model.steps import Chunk, forgetful
from batch_celery.model.text import redact, storable
from batch_celery.model.waits import Wait
from batch_celery.runtime.chunk.identity import digest
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.interruptions import Interrupted
from batch_celery.runtime.transaction.django_errors import is_environmental, is_one_of

Phase = Literal["read", "process", "write"]

_STOP_POLL_INTERVAL = 0.1
_MOST_REMEMBERED = 10_000
"""The limit for `Checkpoint.skipped_items`, which every commit writes in full."""


class Retried(NamedTuple):
    error: Exception
    retry: int
    counts: dict[str, int]
    """The new `Checkpoint.retried`."""


class StepAside(BaseException):
    """A pause is too long to hold a slot for. The open chunk is dropped, and is read again after the wait."""

    def __init__(self, wait: Wait, retried: Retried | None = None) -> None:
        self.wait, self.retried = wait, retried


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
        self.has_finished_calls = False
        """The user's processor or writer has handled items of the open chunk."""
        self._limit = own_limit or self.total_limit
        checkpoint = claim.checkpoint
        self._skipped_earlier = Counter(checkpoint.skipped_items if checkpoint.skipped_in == claim.unit.id else ())

    @property
    def can_step_aside(self) -> bool:
        """Whether the reader and the writer go on where they were, if they are closed and opened again."""
        checkpoint, step = self.claim.checkpoint, self.step
        # A ForEach passes over the items that a reader with resume="start" gives again.
        reader_goes_on = checkpoint.reader is not None and (step.resume != "start" or isinstance(step, ForEach))
        return (reader_goes_on or not checkpoint.consumed) and forgetful(step.writer) is None

    def pause_before(self, error: Exception, retry: int) -> Pause | None:
        """The pause before retry number `retry` after `error`, or None if the policy allows no such retry."""
        policy = self.step.retry
        if policy is None or retry > policy.limit or not is_one_of(error, policy.errors) or self._is_fatal(error):
            return None
        return policy.pause(error, retry)

    def announce_retry(self, error: Exception, retry: int) -> None:
        self.retries += 1
        for hook in self.claim.hooks("on_retry"):
            hook(self.claim.ctx, error, retry)

    def retries_after(self, error: Exception, retry: int, work: str, position: int) -> bool:
        """If the policy allows this claim's retry number `retry` after `error`, wait for it and return True.

        `work` and the `position` of its first item name what has failed, so that a later claim can go on counting.
        """
        checkpoint, name = self.claim.checkpoint, f"{position} {work}"
        earlier = checkpoint.retried if checkpoint.retried_in == self.claim.unit.id else {}
        retry += earlier.get(name, 0)
        if (pause := self.pause_before(error, retry)) is None:
            return False
        # Stepping aside drops the chunk. That must not repeat calls of a step that has not allowed it.
        may_drop = self.claim.unit.transferable or not self.has_finished_calls
        if pause.seconds > LONG_PAUSE and may_drop and self.can_step_aside:
            still_open = {each: count for each, count in earlier.items() if int(each.split()[0]) > checkpoint.consumed}
            wait = Wait(pause.seconds, f"retry {retry} is due then, after {type(error).__name__}")
            raise StepAside(wait, Retried(error, retry, still_open | {name: retry}))
        self.announce_retry(error, retry)
        self.claim.transaction.scopes.keep()
        until = time.monotonic() + pause.seconds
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
                link.with_traceback(None)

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


def place_of(origin: Origin | None, position: int) -> str:
    if origin is None or origin.source is None:
        return f" at position {position}"
    return f" in {origin.source}" + ("" if origin.line is None else f", line {origin.line}")


def _repr(item: object) -> str:
    try:
        return repr(item)
    except Exception:
        return f"<{type(item).__name__}>"
