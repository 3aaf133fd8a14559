"""One claim of one unit: its checkpoint, its transaction and its commits."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, TypeVar

from batch_celery.cluster import eviction
from batch_celery.db.database import reconnect_timeout
from batch_celery.db.faults import NoConnection
from batch_celery.engine import claims, shortcuts, step_database
from batch_celery.engine.claims import Commit
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.errors import StepError
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.listeners import hooks
from batch_celery.model.params import Params
from batch_celery.model.partitions import Partitioned
from batch_celery.model.results import STOPPED, Counts, SkippedItem
from batch_celery.model.settings import LOCAL
from batch_celery.model.status import Status
from batch_celery.model.steps import Step, Tasklet
from batch_celery.runtime import conclusions
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.conclusions import Conclusion, End, HandOver
from batch_celery.runtime.context import ClaimContext
from batch_celery.runtime.step_reads import StepReads
from batch_celery.runtime.transaction import StepTransaction
from batch_celery.runtime.worker_context import WorkerContext

T = TypeVar("T")

_STOP_CHECK_INTERVAL = 0.1
_STEP_HOOKS = ("before_step", "after_step")


class ClaimedUnit:
    def __init__(
        self, worker: WorkerContext, unit: Unit, job: JobDefinition, params: Params, *, stop_asked: bool
    ) -> None:
        self.worker, self.unit, self.job = worker, unit, job
        self.stop_asked = stop_asked
        self.told_to_stop = False
        """User code has seen `ctx.stopping`, so it may have returned early."""
        self.checkpoint = Checkpoint.load(unit.checkpoint)
        self.counts = Counts()
        """What this claim has committed."""
        self.piece = unit.stage
        """The part of `idempotency_key` that names the open chunk or call."""
        self.transaction = StepTransaction(worker.repository.main, unit.step_name)
        self.reads = StepReads(worker.repository, lambda: self.transaction)
        self.ctx = ClaimContext(self, params)
        self.step: Step | None = None
        self.is_misplaced = False
        """The step has a database of its own, but `transaction` is still on the repository's."""
        self.in_doubt = False
        """The step's own database may hold a commit that the repository does not."""
        self._outer: Step | None = None
        self._saved = unit.checkpoint
        self._fence: step_database.Fence | None = None
        self._watch = ExitStack()
        self._started = self._last_commit = time.monotonic()
        self._longest_piece, self._stop_checked = 0.0, float("-inf")

    def bind(self, step: Step) -> Conclusion | None:
        """Take up the step's code and database. Returns a conclusion if the last owner had already reached one."""
        self.step = step
        if self.unit.is_partition and isinstance(step, Partitioned):
            self._outer, self.step = step, step.step
        transactional = self.step.transactional if isinstance(self.step, Tasklet) else True
        repository = self.worker.repository
        database = repository.main
        if step.database is not None:
            self.is_misplaced = True
            url = step.database(self.ctx) if callable(step.database) else step.database
            database = self._reach(url)
        self.transaction.close()
        self.transaction = StepTransaction(database, step.name, transactional=transactional)
        self.is_misplaced = False
        if database is repository.main:
            return None
        self._fence = step_database.Fence(database, self.ctx.step_key, self.ctx.fence)
        if not database.is_sqlite:
            self._watch.enter_context(eviction.watching(repository, database, self.unit.id, self.unit.attempt))
            if self.unit.attempt > 1:
                eviction.evict_lost_owners(repository, database)
                eviction.evict_earlier_claims(repository, database, self.unit.id)
        return self._catch_up(self._fence)

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        """A partition hears the step hooks of its own step only; the rest of them belong to the step as a whole."""
        if self.step is None:
            return hooks(self.job.listeners, name)
        if self.unit.kind == "decider":
            return []
        shared = [*(self._outer.listeners if self._outer else ()), *self.job.listeners]
        return hooks([*self.step.listeners, *(() if self._outer and name in _STEP_HOOKS else shared)], name)

    def stop_seen(self) -> bool:
        """Between commits: whether the job is stopping. Cheap enough to ask in a tight loop."""
        if not self.stop_asked and time.monotonic() - self._stop_checked >= _STOP_CHECK_INTERVAL:
            with self.reads.read() as connection:
                self.stop_asked = claims.stop_asked(self.worker.repository, connection, self.unit.execution_id)
            self._stop_checked = time.monotonic()
        return self.stop_asked

    def reason_to_leave(self) -> str | None:
        own = (self.unit.time_limit, self.unit.soft_time_limit)
        inherited = [limit for limit, mine in zip(self.worker.app_time_limits, own, strict=True) if limit and not mine]
        limit = min(inherited, default=None)
        if limit is not None and time.monotonic() - self._started + 2 * self._longest_piece > 0.75 * limit:
            return f"the task was nearing the app's time limit of {limit:g} s"
        return self.worker.reason_to_leave()

    def interruption(self) -> Conclusion | None:
        """At a commit boundary: how this claim ends, if it should not go on."""
        if self.stop_asked:
            return End(STOPPED)
        reason = self.reason_to_leave() or ("the step was told to stop" if self.told_to_stop else None)
        return None if reason is None else HandOver(reason)

    def commit(
        self,
        counts: Counts,
        skipped: Sequence[SkippedItem] = (),
        progress: float | None = None,
        total_skip_limit: int | None = None,
        *,
        fenced: Callable[[], None] = lambda: None,
    ) -> None:
        """Commit user code's writes with the checkpoint. `fenced` runs when no other owner can take over."""
        work = Commit(self._dump(), counts, list(skipped), progress, total_skip_limit)

        def store(tx: RepositoryTransaction) -> bool:
            stop_asked = claims.commit(tx, self.unit, work)
            self.transaction.give_back()
            fenced()
            return stop_asked

        self.stop_asked |= self._transact(store, work)
        self._committed(work)

    def conclude(self, conclusion: Conclusion, *, save: bool = True) -> None:
        """End the claim. Without `save` the stored checkpoint stays as it is, whatever this process believes."""
        if isinstance(conclusion, End):
            self.checkpoint.settings = []  # No later owner needs them, and they may hold a secret.
        work = Commit(self._dump()) if save and not isinstance(conclusion, HandOver) else None
        finished = not isinstance(conclusion, End) or conclusion.outcome.status is Status.COMPLETED
        if not (work and finished and self._end_at_once(conclusion, work)):
            self._transact(
                lambda tx: conclusion.apply(tx, self, work, self.checkpoint),
                work,
                conclusion if finished else None,
            )
        if self._fence is not None and work and finished:
            self.transaction.close()
            self._fence.remove()

    def roll_back(self) -> None:
        """Go back to the last commit, in memory too."""
        self.transaction.no_attempts()
        self.transaction.rollback()
        self.checkpoint, self.ctx._job_state = Checkpoint.load(self._saved), None

    def close(self) -> None:
        with self._watch:
            self.transaction.close()

    def _end_at_once(self, conclusion: Conclusion, work: Commit) -> bool:
        """A partition that has nothing else to commit may need no transaction at all."""
        if not isinstance(conclusion, End) or not self.unit.is_partition or self._fence is not None:
            return False
        if self.transaction.is_used or not self.worker.repository.main.is_postgresql:
            return False
        self.transaction.close()  # Its connection serves for this too.
        return shortcuts.end_partition(self.worker.repository, self.unit, conclusion.outcome, work.checkpoint)

    def _dump(self) -> str:
        if self.ctx._job_state is not None:
            self.checkpoint.job_state = self.ctx._job_state.changes()
        self.checkpoint.sequence += 1
        return self.checkpoint.dump()

    def _committed(self, work: Commit) -> None:
        self._saved, self.counts = work.checkpoint, self.counts + work.counts
        moment = time.monotonic()
        self._longest_piece, self._last_commit = max(self._longest_piece, moment - self._last_commit), moment

    def _transact(
        self, store: Callable[[RepositoryTransaction], T], work: Commit | None, conclusion: Conclusion | None = None
    ) -> T:
        repository = self.worker.repository
        reserver = None if conclusion is None else self.worker.reserver
        if self._fence is None:
            tx = RepositoryTransaction(repository, self.transaction.take(), reserver=reserver)
            result = store(tx)
            tx.before_commit()
            self.transaction.commit()
        else:
            then = None if conclusion is None else conclusions.to_plain(conclusion)
            self._fence.record(self.transaction.take(), work and {"work": asdict(work), "then": then})
            # The step's database commits inside the repository's fence. If only it commits, `_catch_up` mends that.
            with repository.main.transaction() as connection:
                tx = RepositoryTransaction(repository, connection, reserver=reserver)
                result = store(tx)
                tx.before_commit()
                self.in_doubt = work is not None
                self.transaction.commit()
            self.in_doubt = False
        tx.after_commit()
        return result

    def _reach(self, url: Any) -> Any:
        # A database that cannot be reached at all may be misnamed. Someone is watching a job.run, so say it at once.
        token = reconnect_timeout.set(0.0 if self.unit.handler == LOCAL else reconnect_timeout.get())
        try:
            return self.worker.repository.other(
                url, f"the database= of step {self.unit.step_name!r}", step_database.prepare
            )
        except NoConnection as error:
            if self.unit.attempt > 1:
                raise
            raise StepError(str(error)) from None
        finally:
            reconnect_timeout.reset(token)

    def _catch_up(self, fence: step_database.Fence) -> Conclusion | None:
        repository, last = self.worker.repository, fence.take()
        if last is None or Checkpoint.load(last["work"]["checkpoint"]).sequence <= self.checkpoint.sequence:
            return None
        plain = last["work"]
        skipped = [SkippedItem(**each) for each in plain["skipped"]]
        work = Commit(plain["checkpoint"], Counts(**plain["counts"]), skipped, plain["progress"])
        self.checkpoint, self.ctx._job_state = Checkpoint.load(work.checkpoint), None
        if last["then"] is not None:
            return conclusions.from_plain(*last["then"])
        self.stop_asked |= repository.transact(lambda tx: claims.commit(tx, self.unit, work))
        self._committed(work)
        return None
