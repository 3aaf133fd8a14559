"""Why a claim may have to end before its work does: a stop, a worker that is leaving, or a time limit."""

import time

from batch_celery.engine import stopping
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Unit
from batch_celery.model.results import STOPPED
from batch_celery.runtime.conclusions import Conclusion, End, HandOver
from batch_celery.runtime.worker_context import WorkerContext

_STOP_CHECK_INTERVAL = 0.1
_SHARE_OF_TIME_LIMIT = 0.75
"""A claim is handed over when two more of its slowest commits would take it past this share of the limit."""


class Interrupted(BaseException):
    """The claim must end while it waits, as for a stop during a retry's pause. The open chunk or call is dropped."""


class Interruptions:
    def __init__(self, worker: WorkerContext, unit: Unit, reads: Repository, *, stop_asked: bool) -> None:
        self._worker, self._unit, self._reads = worker, unit, reads
        self.stop_asked = stop_asked
        """The job was stopping when the repository was last asked."""
        self.told_to_stop = False
        """`ctx.stopping` has been True, so user code may have returned before it had finished."""
        self._started = self._last_commit = time.monotonic()
        self._longest_between_commits = 0.0
        self._stop_checked = float("-inf")
        self._reason: str | None = None

    def note_commit(self, *, stop_asked: bool) -> None:
        self.stop_asked |= stop_asked
        now = time.monotonic()
        self._longest_between_commits = max(self._longest_between_commits, now - self._last_commit)
        self._last_commit = now

    def poll_stop(self) -> bool:
        """Whether the job is stopping. It is cheap enough for a tight loop, because it rarely asks the repository."""
        if not self.stop_asked and time.monotonic() - self._stop_checked >= _STOP_CHECK_INTERVAL:
            with self._reads.read() as connection:
                self.stop_asked = stopping.stop_asked(self._worker.repository, connection, self._unit.execution_id)
            self._stop_checked = time.monotonic()
        return self.stop_asked

    def tell_user_code(self) -> bool:
        """The value of `ctx.stopping`. Once it is True it stays so."""
        self.told_to_stop = self.told_to_stop or self.poll_stop() or self._reason_to_leave() is not None
        return self.told_to_stop

    def conclusion(self) -> Conclusion | None:
        """After a commit: how the claim ends, or None if it may go on."""
        if self.stop_asked:
            return End(STOPPED)
        reason = self._reason_to_leave() or ("the step was told to stop" if self.told_to_stop else None)
        return None if reason is None else HandOver(reason)

    def ending(self) -> Conclusion:
        """How the claim ends after `Interrupted`."""
        conclusion = self.conclusion()
        assert conclusion is not None
        return conclusion

    def cannot_begin(self) -> bool:
        """Whether a claim that has done no work must end. A near time limit is no reason: the next has it too."""
        self._reason = self._reason or self._worker.reason_to_leave()
        return self._reason is not None

    def end_wait(self, *, has_sent: bool) -> None:
        """Raise `Interrupted` in user code that is waiting, if the claim must end. That code then runs again.

        Only a transferable step has allowed that. Another is cut short only by a stop, and before its first request.
        """
        if self.conclusion() is not None if self._unit.transferable else self.stop_asked and not has_sent:
            self.told_to_stop = True  # Even if the code catches it, it has not finished.
            raise Interrupted

    def _reason_to_leave(self) -> str | None:
        """A reason may pass, as a late heartbeat does. It is kept, since the claim may have dropped work for it."""
        self._reason = self._reason or self._present_reason()
        return self._reason

    def _present_reason(self) -> str | None:
        # Only a limit that the step inherits from the app counts. The step's own limit is meant to end it.
        own = (self._unit.time_limit, self._unit.soft_time_limit)
        inherited = [limit for limit, mine in zip(self._worker.app_time_limits, own, strict=True) if limit and not mine]
        limit = min(inherited, default=None)
        expected = time.monotonic() - self._started + 2 * self._longest_between_commits
        if limit is not None and expected > _SHARE_OF_TIME_LIMIT * limit:
            return f"the task was nearing the app's time limit of {limit:g} s"
        return self._worker.reason_to_leave()
