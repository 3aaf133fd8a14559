"""Keeps the calls of a `ForEach` going, and gives the chunk loop each chunk whose calls have all finished.

Calls finish in any order, but chunks commit in the order of the input. So what has become of a call is saved by itself,
in `batch_call`, when it has waited a second for its chunk and whenever the claim ends. The next claim reads the open
chunks again, and makes only the calls that are missing.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from batch_celery.engine import calls as stored_calls
from batch_celery.engine.calls import State, StoredCall
from batch_celery.errors import StepError, Superseded
from batch_celery.model.for_each import ForEach
from batch_celery.model.policies import LONG_PAUSE
from batch_celery.model.raising import add_note, contextmanager
from batch_celery.model.results import causes, describe
from batch_celery.model.waits import Wait
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.chunk import pacing
from batch_celery.runtime.chunk.calls.call import Call
from batch_celery.runtime.chunk.calls.call_chunk import CallChunk
from batch_celery.runtime.chunk.calls.read_ahead import ReadAhead
from batch_celery.runtime.chunk.calls.runners import Beside, InTransaction
from batch_celery.runtime.chunk.fault_policy import Rejected, StepAside
from batch_celery.runtime.chunk.parts import Parts
from batch_celery.runtime.interruptions import Interrupted
from batch_celery.runtime.undo.snapshots import Snapshot

log = logging.getLogger("batch_celery")

_LOOK_UP_EVERY = 0.1
_GRACE = 1.0
"""For how many seconds running calls are waited for, after a time limit or in a cold shutdown."""
_LONGEST_RATE_WAIT = 60.0
"""A step that waits for a rate looks again this often, since a deploy may have raised the rate."""


class Calls:
    """`commit` commits rows of `batch_call` and skips, and leaves the reader and the writer where they were."""

    def __init__(
        self, parts: Parts, step: ForEach, commit: Callable[[Sequence[StoredCall], Sequence[Rejected]], None]
    ) -> None:
        self._parts, self._step, self._commit = parts, step, commit
        self._claim, self._policy = parts.claim, parts.policy
        self._is_serial = step.concurrency == 1
        self.input = ReadAhead(parts, step, self._save)
        self._paused: list[Call] = []
        self._unsaved: deque[Call] = deque()
        self._has_called = False
        self._failure: BaseException | None = None
        self._aside: tuple[float, str] | None = None
        """Until when the step steps aside, and why."""

    @contextmanager
    def running(self) -> Iterator[None]:
        claim, step = self._claim, self._step
        self._runner = InTransaction(claim, step, self._parts.repeats) if self._is_serial else Beside(claim, step)
        try:
            yield
        except BaseException as error:
            self._rescue(error)
            raise
        finally:
            self._runner.close()

    def halt(self) -> None:
        """Start no more calls. `next_chunk` gives the chunks that still get finished, and then raises `Interrupted`."""
        self._runner.halt()

    def next_chunk(self, size: int) -> CallChunk:
        runner, chunks = self._runner, self.input.chunks
        while True:
            self._handle_ended()
            runner.check()
            if self._is_serial and self._unsaved:
                self._save()
            if not runner.is_halted:
                self._add_calls(size)
            if chunks and chunks[0].is_finished:
                return chunks[0]
            if not chunks and self.input.error is not None:
                raise self.input.error
            if not runner.is_halted and self._must_leave():
                runner.halt()
            if runner.is_halted and not runner.is_busy:
                raise self._leave()
            if self._claim.transaction.has_begun or self._has_waited_too_long():
                self._save()
            runner.advance(min([_LOOK_UP_EVERY, *(max(0.0, each.due - time.monotonic()) for each in self._due_next())]))

    def note_committed(self) -> None:
        """The chunk that `next_chunk` gave has committed."""
        for call in self.input.note_committed():
            call.unsaved_since = None
        self._unsaved = deque(call for call in self._unsaved if call.unsaved_since is not None)

    def _due_next(self) -> list[Call]:
        return [] if self._runner.is_halted else self._paused

    def _add_calls(self, size: int) -> None:
        runner, now = self._runner, time.monotonic()
        for call in sorted(self._paused, key=lambda each: -each.position):
            if call.due <= now:
                self._paused.remove(call)
                runner.add(call, first=True)
        while self.input.wants_more(len(runner.ready), size):
            for call in self.input.read(size):
                if self._step.retry is not None:
                    call.as_read = Snapshot((call.item,), self._parts.tables["process"])
                self._pause(call) if call.due > time.monotonic() else runner.add(call)

    def _pause(self, call: Call, *, holds_all: bool = False) -> None:
        self._paused.append(call)
        if holds_all or self._is_serial:
            self._runner.held_until = max(self._runner.held_until, call.due)

    def _handle_ended(self) -> None:
        for call in self._runner.ended():
            self._has_called = True
            try:
                if isinstance(call.error, Interrupted):  # It stays open, and the claim is about to end.
                    call.error = None
                elif call.error is not None:
                    self._handle_error(call, call.error)
                elif call.has_returned:
                    call.state = State.RETURNED
                if call.state != State.OPEN:
                    self.input.note_finished()
                self._note_unsaved(call)
            except Exception as error:
                self._runner.halt()
                self._failure = self._failure or error
                if self._is_urgent(error):
                    raise
            finally:
                self._runner.note_handled(call)

    def _handle_error(self, call: Call, error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise StepError(f"A call of step {self._step.name!r} raised {describe(error)}{call.place}.") from error
        if (pause := self._policy.pause_before(error, call.retries + 1)) is not None:
            call.retries += 1
            call.due = time.monotonic() + pause.seconds
            # A service that asks for a long pause would turn the other calls away too.
            self._pause(call, holds_all=pause.is_asked_for and pause.seconds > LONG_PAUSE)
            self._policy.announce_retry(error, call.retries)
            assert call.as_read is not None
            call.as_read.restore()
        elif self._policy.is_skippable(error):
            self._policy.count_skip(error, call.place)
            call.state, call.skip = State.SKIPPED, Rejected("process", call.position, call.item, error, call.origin)
        else:
            add_note(error, f"While handling the item{call.place}.")
            raise error

    def _note_unsaved(self, call: Call) -> None:
        if call.unsaved_since is None:
            call.unsaved_since = time.monotonic()
            self._unsaved.append(call)

    def _has_waited_too_long(self) -> bool:
        return bool(self._unsaved) and time.monotonic() - (self._unsaved[0].unsaved_since or 0) >= pacing.MOST_SECONDS

    def _save(self, resumes_at: float = 0.0) -> None:
        calls, unit, resumes_at = list(self._unsaved), self._claim.unit, max(resumes_at, time.monotonic())
        self._commit([call.stored(unit, resumes_at) for call in calls], [call.skip for call in calls if call.skip])
        self._unsaved.clear()
        for call in calls:
            call.unsaved_since = call.skip = None

    def _must_leave(self) -> bool:
        runner, interruptions = self._runner, self._claim.interruptions
        may_call = (
            runner.ready and not runner.is_busy and max(runner.held_until, runner.next_permit) <= time.monotonic()
        )
        is_first = may_call and not self._has_called
        if interruptions.poll_stop() or (interruptions.cannot_begin() if is_first else interruptions.conclusion()):
            return True
        if runner.is_busy or not self._policy.can_step_aside:
            return False
        retry_at = min((call.due for call in self._paused), default=0.0)
        until, reason = max(runner.held_until, 0.0 if runner.ready else retry_at), "a call is to be retried"
        if runner.ready and runner.next_permit > until:
            until = min(runner.next_permit, time.monotonic() + _LONGEST_RATE_WAIT)
            reason = f"{self._step.rate!r} allows no call yet"
        if until - time.monotonic() > LONG_PAUSE:
            self._aside = until, reason
        return self._aside is not None

    def _leave(self) -> BaseException:
        """No call is running, and no chunk is finished. Returns what the claim ends with."""
        if self._failure is not None:
            return self._failure
        # A call whose pause has just ended is saved too, or the next claim would wait for it again.
        for call in (*self._paused, *(each for each in self._runner.ready if each.retries)):
            self._note_unsaved(call)
        if self._unsaved or self._policy.retries or self._claim.transaction.has_begun:
            self._save(self._aside[0] if self._aside else 0.0)
        if self._aside is None:
            return Interrupted()
        return StepAside(Wait(self._aside[0] - time.monotonic(), self._aside[1]))

    def _is_urgent(self, error: BaseException) -> bool:
        worker = self._claim.worker
        return worker.is_shutdown(error) or any(isinstance(link, worker.time_limit_errors) for link in causes(error))

    def _rescue(self, error: BaseException) -> None:
        """The claim ends without the open chunks. Let the running calls finish, and save what can be saved."""
        claim, runner = self._claim, self._runner
        runner.halt()
        if isinstance(error, Superseded):
            return
        try:
            claim.roll_back()
            if claim.transaction.is_broken:
                claim.transaction.disconnect()
            # A call in the transaction is saved with its SQL, or not at all.
            if not self._is_serial:
                self._rescue_calls(time.monotonic() + _GRACE if self._is_urgent(error) else math.inf)
        except Exception as trouble:
            log.warning("%s could not save all of its finished calls: %s", claim.unit, describe(trouble))
            claim.roll_back()
            if self._is_urgent(trouble) and not self._is_urgent(error):
                raise
        finally:
            self.input.drop()

    def _rescue_calls(self, deadline: float) -> None:
        claim, runner = self._claim, self._runner
        try:
            while runner.is_busy and time.monotonic() < deadline:
                runner.advance(_LOOK_UP_EVERY)
                self._handle_ended()
                claim.roll_back()
        finally:
            calls = [call for chunk in self.input.chunks for call in chunk.calls if call.has_returned]
            rows = [replace(call, state=State.RETURNED).stored(claim.unit, 0.0) for call in calls]
            if calls or self._unsaved:
                stored = claim.worker.repository.transact(partial(stored_calls.rescue, unit=claim.unit, rows=rows))
        # Skips and retries need a commit. That is safe only if the claim knows its own last one.
        self._unsaved = deque(call for call in self._unsaved if not call.has_returned)
        may_commit = self._unsaved and not (claim.transaction.is_broken or claim.in_doubt)
        if may_commit and Checkpoint.load(stored).sequence == claim.checkpoint.sequence:
            self._save()
