"""One transaction under a pipeline's lock: read the inbox, apply the rules, launch what is ready and store the rest."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from batch_celery.engine import launching
from batch_celery.engine.executions import LockedExecution
from batch_celery.engine.units import Unit
from batch_celery.model.results import STOPPED, Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.pipelines import starting, views
from batch_celery.pipelines.answers import Answers
from batch_celery.pipelines.draft import LAUNCHES, Draft
from batch_celery.pipelines.ledger import MemberState
from batch_celery.pipelines.rules import BUSY, RUNNING, STUCK
from batch_celery.pipelines.store import evaluation_units, member_rows, watching
from batch_celery.pipelines.store.watching import Anchor, Notice

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline

log = logging.getLogger("batch_celery")

HALTED = "PipelineHalted"
"""The type of a pipeline's error when members need a rerun or an operator, and nothing else can happen."""

_KEEPALIVE = 3600.0


class Turn(Draft):
    """`step` is the pipeline's waiting step. Without one the execution has ended or has yet to open."""

    def __init__(self, pipeline: Pipeline, execution: LockedExecution, step: Unit | None, answers: Answers) -> None:
        self.execution, self.step, self.tx = execution, step, execution.tx
        if step is not None:
            evaluation_units.absorb(self.tx, step)
        live = step is not None and not execution.stopping
        super().__init__(pipeline, self.tx.connection, execution, answers, live=live)

    def finish(self) -> None:
        left = LAUNCHES
        while ready := self.ready(left):
            left -= len(ready)
            # In one order, so that two pipelines with the same jobs seldom wait for each other's instances.
            for node in sorted(ready, key=lambda node: node.definition):
                starting.start(self, node)
        outcome = None if self.step is None else self._outcome()
        self._store()
        # Two runs may have begun to wait for each other at the same moment. That shows once both have committed.
        self.verifies |= self.rules.judge.may_deadlock and bool(self.watched)
        if self.step is not None and self.ledger.root.state is MemberState.CANCELLED:
            evaluation_units.give_up(self.execution, self.step)
        elif self.step is not None and outcome is not None:
            evaluation_units.end(self.execution, self.step, outcome)
        elif self.step is not None:
            self._call_again(self.step, at_once=not left)

    def _store(self) -> None:
        connection, changed = self.connection, self.rules.changed
        member_rows.discard(connection, self.heard)
        self.ledger.save()
        if self.opened:
            changed.update(member_rows.arrived(connection, self.id))
            if self.watched:
                # A run that is waiting for this one to be launched may now be waited for in turn.
                changed.add(self.ledger.root.definition)
            for name in sorted(self.watched):
                member_rows.watch(connection, self.id, watching.ANY, name)
        for instance_id in sorted(self.world.kept):
            member_rows.watch(connection, self.id, instance_id, watching.KEPT)
        if changed:
            watching.tell_changed(self.tx, self.id, changed)
        for pipeline_id, name in sorted(self.world.alerts):
            watching.post(self.tx, pipeline_id, Notice(watching.CHANGED, name, self.id, {}))
            watching.wake(self.tx, pipeline_id)

    def _outcome(self) -> Outcome | None:
        root = self.ledger.root
        if root.state is MemberState.FINAL:
            return Outcome(Status.COMPLETED, str(root.exit_state))
        if self.execution.stopping:
            return None if RUNNING in root.census else STOPPED
        if root.census.keys() <= {STUCK}:
            return Outcome.failed(
                Failure(
                    HALTED,
                    f"{views.why_waiting(self.rules.judge)} A restart runs the failed members again.",
                    self._root_cause(),
                )
            )
        return None

    def _root_cause(self) -> str | None:
        """Why the first of the failed jobs failed."""
        for node in self.ledger.subtree(self.ledger.root):
            if STUCK in node.activities and node.kind == "job" and node.instance_id is not None:
                last = launching.latest_execution(self.connection, node.instance_id)
                if last is not None and last.error is not None:
                    return f"{node.label}: {last.error.root_cause or last.error}"
        return None

    def _call_again(self, step: Unit, *, at_once: bool) -> None:
        at = Anchor(step, Status(self.execution.status), self.execution.runner, self.execution.definition_id)
        root = self.ledger.root
        if self.verifies or at_once:
            watching.add_round(self.tx, at, watching.VERIFY if self.verifies else watching.READ)
        elif times := [*root.reruns_due.values(), *root.resumes_due.values()]:
            watching.add_round(self.tx, at, delay=max(0.0, (min(times) - self.rules.world.now).total_seconds()))
        elif self.execution.runner is not None:
            # If the process of a waiting `run` dies, this is the unit by which a sweep finds that out.
            watching.add_round(self.tx, at, delay=_KEEPALIVE)
            if BUSY not in root.census:
                # Whoever called `run` would otherwise see it hang.
                log.warning("Pipeline %r is waiting. %s", root.name, views.why_waiting(self.rules.judge))
