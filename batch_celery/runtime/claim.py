"""One claim of one unit: its step, its checkpoint, its transaction and its commits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from batch_celery.db.database import Database
from batch_celery.engine import claims, commits, step_database
from batch_celery.engine.calls import StoredCall
from batch_celery.engine.commits import Commit, Pace
from batch_celery.engine.repository import RepositoryTransaction, Reserver
from batch_celery.engine.units import RESUME, RUN, Unit
from batch_celery.model.context import StepContext
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.listeners import hooks
from batch_celery.model.partitions import Partitioned
from batch_celery.model.results import Counts, SkippedItem
from batch_celery.model.status import Status
from batch_celery.model.steps import Step, Tasklet
from batch_celery.queries import execution_records
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.committers import Committer, RepositoryCommitter, StepDatabaseCommitter, open_step_database
from batch_celery.runtime.conclusions import Conclusion, End, HandOver, Sleep
from batch_celery.runtime.extension_steps import ExtensionStep
from batch_celery.runtime.interruptions import Interruptions
from batch_celery.runtime.job_state import JobState
from batch_celery.runtime.orm.loaded import LoadedObjects
from batch_celery.runtime.orm.participant import SessionParticipant
from batch_celery.runtime.step_reads import StepReads
from batch_celery.runtime.stored_commits import StepCommit
from batch_celery.runtime.transaction.step_transaction import StepTransaction
from batch_celery.runtime.worker_context import WorkerContext

_STEP_HOOKS = ("before_step", "after_step")


class UnsavedChange(NamedTuple):
    field: str
    writer: str
    """How to write a writer that saves it."""
    holder: int | None
    """The `id` of the object, if the field is a column that a `ChangedRow` can hold."""


class ClaimedUnit:
    transaction: StepTransaction
    orm: SessionParticipant

    def __init__(
        self,
        worker: WorkerContext,
        unit: Unit,
        job: JobDefinition,
        make_context: Callable[[ClaimedUnit], StepContext],
        *,
        stop_asked: bool,
    ) -> None:
        self.worker, self.unit, self.job = worker, unit, job
        self.step: Step | None = None
        """Set by `bind`, so a unit that calls the job's listeners has none. For a partition it is the inner step."""
        self.checkpoint = Checkpoint.load(unit.checkpoint)
        self.counts = Counts()
        """What this claim has committed."""
        self.key_suffix = RUN if unit.stage == RESUME else unit.stage
        """The end of `ctx.idempotency_key`. It names the open chunk or the current call."""
        self.name_items: Callable[[], str] | None = None
        """Set while a processor, a writer or a tasklet runs. It names their work, and replaces `key_suffix`."""
        self.processor_wrappers: list[Callable[[Callable[[Any], Any]], Callable[[Any], Any]]] = []
        """A writer adds one in `open` if it must know which item each result was made from."""
        self.change_finders: set[Callable[[object], list[UnsavedChange]]] = set()
        """A framework adds one if a `ForEach` could not see changes to its items otherwise."""
        self.as_changed_row: Callable[[object], object | None] = lambda item: None
        """A writer that saves loaded objects sets this in `open`. It gives a `ChangedRow` for such an item."""
        self.is_on_wrong_database = False
        """The step has a database of its own, but `transaction` is still on the repository's."""
        self._partitioned: Partitioned | None = None
        self._committed_checkpoint = unit.checkpoint
        self._job_state: JobState | None = None
        self._new_transaction(worker.repository.main, transactional=True)
        self._committer: Committer = RepositoryCommitter(worker.repository, unit, self.transaction)
        self.reads = StepReads(worker.repository, lambda: self.transaction)
        self.interruptions = Interruptions(worker, unit, self.reads, stop_asked=stop_asked)
        try:
            self.ctx = make_context(self)
        except BaseException:
            self.close()  # Participants have changed this thread's ORM.
            raise

    @property
    def objects(self) -> LoadedObjects:
        return self.orm.objects

    @property
    def stalls(self) -> int:
        """How many earlier claims were lost or repeated since the unit last made progress."""
        return 0 if self.counts.commits else self.unit.stalls

    @property
    def in_doubt(self) -> bool:
        """Whether the step's own database may hold a commit that the repository lacks."""
        return self._committer.in_doubt

    def bind(self, step: Step) -> Conclusion | None:
        """Take up the step's code and database. Returns a conclusion if an earlier owner had already reached one."""
        self.step = step
        if self.unit.is_partition and isinstance(step, Partitioned):
            self._partitioned, self.step = step, step.step
        transactional = self.step.transactional if isinstance(self.step, Tasklet) else True
        repository = self.worker.repository
        if step.database is not None:
            self.is_on_wrong_database = True
            url = step.database(self.ctx) if callable(step.database) else step.database
            self._move_to(open_step_database(repository, self.unit, url), transactional=transactional)
            self.is_on_wrong_database = False
        elif not transactional:
            self._move_to(repository.main, transactional=False)
        if isinstance(step, ExtensionStep):  # It commits by itself, and never through `transaction`.
            self.transaction.suspend_participants()
        last = self._committer.open()
        return None if last is None else self._catch_up(last)

    def hooks(self, name: str) -> list[Callable[..., object]]:
        """The listeners' methods to call for a hook.

        For `before_step` and `after_step`, a partition calls only the listeners of the inner step. Those of the job
        and of the `Partitioned` are called once, for the step as a whole.
        """
        if self.step is None:
            return hooks(self.job.listeners, name)
        if self.unit.kind == "decider":
            return []
        if self._partitioned is None:
            return hooks([*self.step.listeners, *self.job.listeners], name)
        outer = () if name in _STEP_HOOKS else (*self._partitioned.listeners, *self.job.listeners)
        return hooks([*self.step.listeners, *outer], name)

    def job_state(self) -> JobState:
        """The job's state with this step's changes. It is read on first use, and again after a rollback."""
        if self._job_state is None:
            stored = execution_records.job_state(self.reads, self.unit.execution_id)
            self._job_state = JobState(stored, self.checkpoint.job_state, self.unit.partition_name)
        return self._job_state

    def commit(
        self,
        counts: Counts,
        skipped: Sequence[SkippedItem] = (),
        progress: float | None = None,
        total_skip_limit: int | None = None,
        *,
        pace: Pace | None = None,
        calls: Sequence[StoredCall] = (),
        while_fenced: Callable[[], None] | None = None,
    ) -> None:
        """Commit user code's writes with the checkpoint. `while_fenced` runs when no other owner can take over."""
        work = Commit(self._next_checkpoint(), counts, list(skipped), progress, total_skip_limit, pace or Pace())
        work.calls += calls

        def store(tx: RepositoryTransaction) -> Callable[[], bool]:
            is_stopping = commits.send_commit(tx, self.unit, work)
            if while_fenced is not None:
                is_stopping()  # This passes the fence, and locks the unit.
            self.transaction.restore_step_settings()
            if while_fenced is not None:
                while_fenced()
            return is_stopping

        self._note_commit(work, stop_asked=self._committer.commit(store, StepCommit(work))())
        self.transaction.after_commit()

    def conclude(self, conclusion: Conclusion, *, save: bool = True) -> None:
        """End the claim. Without `save`, the stored checkpoint stays as it is."""
        if isinstance(conclusion, End):
            self.checkpoint.settings = []  # No later owner needs them, and they may hold a secret.
        if isinstance(conclusion, Sleep):
            conclusion = replace(conclusion, has_listeners=bool(self.hooks("after_step")))
            if self.unit.kind == "chunk":
                self.checkpoint.waited += conclusion.wait.seconds
        work = Commit(self._next_checkpoint()) if save and not isinstance(conclusion, HandOver) else None
        # A step that failed or was stopped is not finished: a restart goes on with its work.
        is_finished = not isinstance(conclusion, End) or conclusion.outcome.status is Status.COMPLETED
        # The next unit is not claimed while callbacks are to come. They may take long, or end the process.
        reserver = self.worker.reserver if is_finished and not self.transaction.commit_callbacks else None
        if work and is_finished and self._end_at_once(conclusion, work, reserver):
            return

        def store(tx: RepositoryTransaction) -> Callable[[], claims.Claimed | None] | None:
            tx.reserver = reserver
            conclusion.apply(tx, self.unit, self.step, self.checkpoint, work)
            return claims.claim_ahead(tx, self.unit)

        record = None if work is None else StepCommit(work, conclusion if is_finished else None)
        if (claimed := self._committer.commit_last(store, record)) and reserver:
            reserver.reserve(claimed())
        with suppress(*self.worker.time_limit_errors):  # The claim has ended, so nothing is left to fail.
            self.transaction.after_commit()
        if work and is_finished and not isinstance(conclusion, Sleep):
            self._committer.work_finished()

    def roll_back(self) -> None:
        """Go back to the last commit, in memory too."""
        self.transaction.scopes.stop()
        self.transaction.rollback()
        self._load_checkpoint(self._committed_checkpoint)

    def close(self) -> None:
        self._committer.close()

    def _new_transaction(self, database: Database, *, transactional: bool) -> None:
        self.transaction = StepTransaction(database, self.unit.step_name, transactional=transactional)
        self.orm = SessionParticipant(self.transaction)
        self.transaction.join(self.orm)
        for make_participant in self.worker.participants:
            if (participant := make_participant(self.transaction)) is not None:
                self.transaction.join(participant)

    def _move_to(self, database: Database, *, transactional: bool) -> None:
        repository = self.worker.repository
        fence = (
            None if database is repository.main else step_database.Fence(database, self.ctx.step_key, self.ctx.fence)
        )
        self._committer.close()
        self._new_transaction(database, transactional=transactional)
        if fence is None:
            self._committer = RepositoryCommitter(repository, self.unit, self.transaction)
        else:
            self._committer = StepDatabaseCommitter(repository, self.unit, self.transaction, fence)

    def _catch_up(self, last: StepCommit) -> Conclusion | None:
        """Bring the repository up to the last commit in the step's own database."""
        if Checkpoint.load(last.work.checkpoint).sequence <= self.checkpoint.sequence:
            return None
        self._load_checkpoint(last.work.checkpoint)
        if last.conclusion is None:
            stop_asked = self.worker.repository.transact(lambda tx: commits.commit(tx, self.unit, last.work))
            self._note_commit(last.work, stop_asked=stop_asked)
        return last.conclusion

    def _end_at_once(self, conclusion: Conclusion, work: Commit, reserver: Reserver | None) -> bool:
        if not (isinstance(conclusion, End) and self.unit.is_partition):
            return False
        return self._committer.end_partition_at_once(conclusion.outcome, work.checkpoint, reserver)

    def _load_checkpoint(self, text: str | None) -> None:
        self.checkpoint, self._job_state = Checkpoint.load(text), None

    def _next_checkpoint(self) -> str:
        if self._job_state is not None:
            self.checkpoint.job_state = self._job_state.changes()
        self.checkpoint.sequence += 1
        return self.checkpoint.dump()

    def _note_commit(self, work: Commit, *, stop_asked: bool) -> None:
        self._committed_checkpoint, self.counts = work.checkpoint, self.counts + work.counts
        self.interruptions.note_commit(stop_asked=stop_asked)
