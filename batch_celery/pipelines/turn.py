"""One transaction under a pipeline's lock: read the inbox, apply the rules, launch what is ready and store the rest."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, cast

from batch_celery.model import codec
from batch_celery.model.caching import cached_property
from batch_celery.model.results import STOPPED, Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.pipelines import children, inputs, starting, views
from batch_celery.pipelines.ledger import MemberState
from batch_celery.pipelines.plan import ROOT, Plan, external_names
from batch_celery.pipelines.rules import BUSY, RUNNING, STUCK, Rules
from batch_celery.pipelines.storage import StoredLedger
from batch_celery.pipelines.surroundings import Surroundings
from batch_celery.repository import launching, members, rounds, watching
from batch_celery.repository.executions import Locked
from batch_celery.repository.units import Unit
from batch_celery.repository.watching import Anchor, Notice

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline

log = logging.getLogger("batch_celery")

HALTED = "PipelineHalted"
"""The type of a pipeline's error when members need a rerun or an operator, and nothing else can happen."""

_LAUNCHES = 100
"""For each round, so that its transaction stays short."""
_KEEPALIVE = 3600.0


class Turn:
    """`step` is the pipeline's waiting step. Without one the execution has ended or has yet to open."""

    def __init__(self, pipeline: Pipeline, execution: Locked, step: Unit | None) -> None:
        self.pipeline, self.execution, self.step = pipeline, execution, step
        self.change, self.connection, self.id = execution.change, execution.change.connection, execution.instance_id
        self.plan = cast(Plan, execution.graph["pipeline"])
        self.ledger = StoredLedger(self.connection, self.id)
        world = Surroundings(pipeline, self.connection, self.id)
        self.rules = Rules(self.plan, self.ledger, world, live=step is not None and not execution.stopping)
        self.verifies = False
        """A watch is new, so a round must look for news that it came too late for."""
        self.members_moved = False
        if step is not None:
            rounds.absorb(self.change, step)
        if self.ledger.is_new:
            self.rules.add(None, ROOT, "", self._params)
            self.ledger.root.instance_id, self.ledger.root.execution_id = self.id, execution.id
            for name in sorted(external_names(self.plan)):
                members.watch(self.connection, self.id, watching.ANY, name)

    @cached_property
    def instance(self) -> Any:
        return rounds.instance(self.connection, self.id)

    @cached_property
    def identified(self) -> bool:
        return bool(codec.loads(self.instance.params))

    @property
    def _params(self) -> dict[str, Any]:
        latest = launching.latest_execution(self.connection, self.id)
        assert latest is not None
        stored = codec.loads(latest.params)
        return dict(stored) if latest.params_checked else self.pipeline.params.check(stored).values

    def open(self) -> None:
        """The first turn of an execution."""
        root = self.ledger.root
        self.read_inbox()
        if root.execution_id != self.execution.id:
            root.execution_id = self.execution.id
            inputs.restarted(self.rules, self._params)
        self.rules.touch(*self.ledger.subtree(root))
        self.verifies = not self.ledger.is_new or bool(external_names(self.plan))

    def read_inbox(self, *, verify: bool = False) -> None:
        # Before the inbox is read, so that it has whatever a job that has ended submitted.
        missed = self._missed() if verify else []
        inbox = members.inbox(self.connection, self.id, None)
        members.discard(self.connection, inbox)
        for notice in [*inbox.values(), *missed]:
            self._hear(notice)
        inputs.time_passed(self.rules)

    def finish(self) -> None:
        self.rules.settle()
        left = _LAUNCHES if self.rules.live else 0
        while left and (ready := self.ledger.nodes.find("state", MemberState.READY)[:left]):
            left -= len(ready)
            # In one order, so that two pipelines with the same jobs seldom wait for each other's instances.
            for node in sorted(ready, key=lambda node: node.definition):
                starting.start(self, node)
            self.rules.settle()
        more = self.rules.live and not left
        outcome = None if self.step is None else self._outcome()
        self.ledger.save()
        if self.rules.changed:
            watching.tell_changed(self.change, self.id, self.rules.changed)
        if self.step is not None and self.ledger.root.state is MemberState.CANCELLED:
            rounds.give_up(self.execution, self.step)
        elif self.step is not None and outcome is not None:
            rounds.end(self.execution, self.step, outcome)
        elif self.step is not None:
            self._call_again(self.step, at_once=more)

    def _missed(self) -> list[Notice]:
        notices = [Notice(watching.CHANGED, name, 0, {}) for name in sorted(external_names(self.plan))]
        for node in self.ledger.nodes.find("state", MemberState.RUNNING):
            last = launching.latest_execution(self.connection, node.instance_id or 0)
            if last is not None:
                outcome = Outcome(Status(last.status), last.exit_code, last.error)
                notices.append(watching.status_notice(node.definition, last.instance_id, last.id, outcome))
        return notices

    def _hear(self, notice: Notice) -> None:
        if notice.kind == watching.SUBMIT:
            details = dict(notice.details)
            return children.submitted(self.rules, self.ledger.nodes[details.pop("parent")], **details)
        if notice.kind == watching.STATUS:
            for node in self.ledger.nodes.find("instance_id", notice.instance_id):
                if node.kind == "job":
                    self.members_moved |= inputs.job_changed(self.rules, node, **notice.details)
        if notice.name in self.pipeline.watched(self.execution.definition_id, self.plan):
            inputs.elsewhere_changed(self.rules, notice.name)
        return None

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
            watching.add_round(self.change, at, watching.VERIFY if self.verifies else watching.READ)
        elif times := [*root.reruns_due.values(), *root.resumes_due.values()]:
            watching.add_round(self.change, at, delay=max(0.0, (min(times) - self.rules.world.now).total_seconds()))
        elif self.execution.runner is not None:
            # If the process of a waiting `run` dies, this is the unit by which a sweep finds that out.
            watching.add_round(self.change, at, delay=_KEEPALIVE)
            if BUSY not in root.census:
                # Whoever called `run` would otherwise see it hang.
                log.warning("Pipeline %r is waiting. %s", root.name, views.why_waiting(self.rules.judge))
