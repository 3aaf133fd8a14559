"""An evaluation: read the inbox, apply the rules, launch what is ready and store the result, in one transaction."""

from __future__ import annotations

import logging

from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.units import Unit
from batch_celery.model.results import STOPPED, Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.pipelines.coordinator import starting, unknown_names
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.read_only import MAX_LAUNCHES, ReadOnlyEvaluation
from batch_celery.pipelines.rules import standing, views
from batch_celery.pipelines.rules.notices import ChangedNotice
from batch_celery.pipelines.rules.records import Activity, MemberState
from batch_celery.pipelines.store import endings, evaluation_units, execution_rows, inbox, notifying, watch_rows
from batch_celery.pipelines.store.step_units import LatestStep

log = logging.getLogger("batch_celery")

HALTED = "PipelineHalted"
"""The type of a pipeline's error when members need a rerun or an operator, and nothing else can happen."""

_KEEPALIVE = 3600.0


class Evaluation(ReadOnlyEvaluation):
    """Its transaction holds the pipeline's lock. `step` is None if the execution has ended or has yet to open."""

    def __init__(
        self, pipeline: CompiledPipeline, execution: LockedExecution, step: Unit | None, cache: CallCache
    ) -> None:
        self.execution, self.step, self.tx = execution, step, execution.tx
        if step is not None:
            evaluation_units.delete_queued(self.tx, step)
        live = step is not None and not execution.stopping
        super().__init__(pipeline, self.tx.connection, execution, cache, live=live)

    def finish(self) -> None:
        """Launch the members that are ready and store the changes. Then end the execution, or leave it waiting."""
        left = MAX_LAUNCHES
        while ready := self.ready(left):
            left -= len(ready)
            # Launching locks an instance. With a fixed order, two pipelines that share jobs seldom deadlock.
            for member in sorted(ready, key=lambda member: member.definition):
                starting.start(self, self.execution, member)
        outcome = None if self.step is None else self._outcome()
        self._store()
        # Two runs may have begun to wait for each other at the same moment. Neither can see that until both have
        # committed.
        self.needs_verify |= self.rules.checker.may_deadlock and bool(self.watched)
        if self.step is not None and self.run.root.state is MemberState.CANCELLED:
            endings.end_cancelled(self.execution, self.step)
        elif self.step is not None and outcome is not None:
            endings.end(self.execution, self.step, outcome)
        elif self.step is not None:
            self._queue_next(self.step, at_once=not left)

    def _store(self) -> None:
        connection, changed = self.connection, self.rules.changed
        inbox.discard(connection, self.read_notice_ids)
        self.run.save()
        if self.opened:
            changed.update(watch_rows.withdraw_announcement(connection, self.id))
            if self.watched:
                # Tell the runs that wait for this pipeline. It may now wait for them too, which would be a deadlock.
                changed.add(self.run.root.definition)
            for hint in unknown_names.hints(connection, self.watched, self.pipeline.batch.jobs).values():
                log.warning("Pipeline %r has a dependency that may be mistyped. %s", self.pipeline.name, hint)
            for name in sorted(self.watched):
                watch_rows.add(connection, self.id, watch_rows.ANY, name)
        for instance_id in sorted(self.environment.kept):
            watch_rows.add(connection, self.id, instance_id, watch_rows.KEPT)
        if changed:
            notifying.members_changed(self.tx, self.id, changed)
        for pipeline_id, name in sorted(self.environment.alerts):
            notifying.send(self.tx, pipeline_id, ChangedNotice(name, self.id))

    def _outcome(self) -> Outcome | None:
        """How the execution ends, or None if it goes on."""
        root = self.run.root
        if root.state is MemberState.FINAL:
            return Outcome(Status.COMPLETED, str(root.exit_state))
        if self.execution.stopping:
            return None if Activity.JOB_RUNNING in root.activity_counts else STOPPED
        if root.activity_counts.keys() <= {Activity.STUCK}:
            return Outcome.failed(
                Failure(
                    HALTED,
                    f"{views.why_waiting(self.run)} {standing.advice(self.run)}",
                    self._root_cause(),
                )
            )
        return None

    def _root_cause(self) -> str | None:
        """Why the first of the failed jobs failed."""
        for member in self.run.subtree(self.run.root):
            if Activity.STUCK in member.activities and member.kind == "job" and member.instance_id is not None:
                last = execution_rows.latest(self.connection, member.instance_id)
                if last is not None and last.error is not None:
                    return f"{member.label}: {last.error.root_cause or last.error}"
        return None

    def _queue_next(self, step: Unit, *, at_once: bool) -> None:
        """Queue an evaluation for whatever no notice will announce."""
        latest = LatestStep(step, Status(self.execution.status), self.execution.runner, self.execution.definition_id)
        root = self.run.root
        if self.needs_verify or at_once:
            evaluation_units.add(
                self.tx, latest, evaluation_units.VERIFY if self.needs_verify else evaluation_units.READ
            )
        elif times := [*root.reruns_due.values(), *root.resumes_due.values()]:
            evaluation_units.add(
                self.tx, latest, delay=max(0.0, (min(times) - self.rules.environment.now).total_seconds())
            )
        elif self.execution.runner is not None:
            # Keep one unit queued for the process that called `run`. If that process dies, a sweep finds the unit.
            evaluation_units.add(self.tx, latest, delay=_KEEPALIVE)
            if Activity.BUSY not in root.activity_counts:
                # Whoever called `run` would otherwise see it hang.
                log.warning("Pipeline %r is waiting. %s", root.name, views.why_waiting(self.run))
