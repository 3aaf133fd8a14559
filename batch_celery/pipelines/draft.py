"""What follows from a pipeline's news, worked out in memory. A draft only reads, so it can be made without a lock."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sa

from batch_celery.engine import launching
from batch_celery.model import codec
from batch_celery.model.caching import cached_property
from batch_celery.model.results import Outcome
from batch_celery.model.status import Status
from batch_celery.pipelines import children, inputs, revising
from batch_celery.pipelines.answers import Answers
from batch_celery.pipelines.ledger import MemberState, Node
from batch_celery.pipelines.plan import ROOT, plan_of
from batch_celery.pipelines.rules import Rules
from batch_celery.pipelines.storage import StoredLedger
from batch_celery.pipelines.store import evaluation_units, member_rows, watching
from batch_celery.pipelines.store.watching import Notice
from batch_celery.pipelines.surroundings import Surroundings

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline

LAUNCHES = 100
"""For each round, so that its transaction stays short."""


class Draft:
    """`execution` is the pipeline's latest, as a row or locked."""

    def __init__(
        self, pipeline: Pipeline, connection: sa.Connection, execution: Any, answers: Answers, *, live: bool
    ) -> None:
        self.pipeline, self.connection, self.id = pipeline, connection, cast(int, execution.instance_id)
        self._execution, self._live = execution, live
        self.ledger = StoredLedger(connection, self.id)
        self.world = Surroundings(pipeline, connection, self.id, answers)
        self.verifies = False
        """A watch is new, so a round must look for news that it came too late for."""
        self.members_moved = False
        self.opened = self.ledger.is_new
        """The members now follow the plan of `execution`, and did not before."""
        self.heard: list[int] = []
        # Until a restart has opened, the members follow the plan of the execution before it.
        is_current = self.ledger.is_new or self.ledger.root.execution_id == execution.id
        earlier = None if is_current else member_rows.definition_id(connection, self.id)
        self._follow(earlier or execution.definition_id)
        if self.ledger.is_new:
            self.rules.add(None, ROOT, "", self._params)
            self.ledger.root.instance_id, self.ledger.root.execution_id = self.id, execution.id
            for node in self.ledger.nodes.known.values():
                node.created_at = self._launch.created_at

    @cached_property
    def instance(self) -> Any:
        return evaluation_units.instance(self.connection, self.id)

    @cached_property
    def identified(self) -> bool:
        return bool(codec.loads(self.instance.params))

    def open(self) -> None:
        """The first turn of an execution."""
        root, earlier = self.ledger.root, self.plan
        restarts = root.execution_id != self._execution.id
        if restarts:
            root.execution_id = self._execution.id
            self._follow(self._execution.definition_id)
            if self.plan == earlier:
                inputs.pass_down(self.rules, self._params)
            else:
                self.ledger.load_all()
                revising.revise(self.rules, earlier, self._params, self._launch.created_at)
        self.read_inbox()
        if restarts:
            inputs.rerun_all(self.rules, list(self.ledger.subtree(root)))
            if self.plan != earlier:
                revising.test_again(self.rules)
        self.rules.touch(*self.ledger.subtree(root))
        self.opened, self.verifies = True, not self.ledger.is_new or bool(self.watched)

    def read_inbox(self, *, verify: bool = False) -> None:
        self.world.verifying = verify
        # Before the inbox is read, so that it has whatever a job that has ended submitted.
        missed = self._missed() if verify else []
        inbox = member_rows.inbox(self.connection, self.id, None)
        self.heard += inbox
        for notice in [*inbox.values(), *missed]:
            self._hear(notice)
        inputs.time_passed(self.rules)

    def ready(self, limit: int = LAUNCHES) -> list[Node]:
        """Apply the rules, and give the members whose jobs are to be launched."""
        self.rules.settle()
        return self.ledger.nodes.find("state", MemberState.READY)[:limit] if self._live and limit else []

    @cached_property
    def _launch(self) -> Any:
        return evaluation_units.find_execution(self.connection, self._execution.id)

    @property
    def _params(self) -> dict[str, Any]:
        text, model = self._launch.params, self.pipeline.params
        if self._launch.params_checked:
            return dict(codec.loads(text))
        return self.world.calls.answers.get(("root", text), lambda: model.check(codec.loads(text)).values)

    def _follow(self, definition_id: str) -> None:
        self.plan = plan_of(self.world.graph(definition_id))
        self.watched = self.pipeline.watched(definition_id, self.plan)
        self.rules = Rules(self.plan, self.ledger, self.world, live=self._live)

    def _missed(self) -> list[Notice]:
        notices = [Notice(watching.CHANGED, name, 0, {}) for name in sorted(self.watched)]
        for node in self.ledger.nodes.find("state", MemberState.RUNNING):
            last = launching.latest_execution(self.connection, node.instance_id or 0)
            if last is not None:
                outcome = Outcome(Status(last.status), last.exit_code, last.error)
                notices.append(watching.status_notice(node.definition, last.instance_id, last.id, outcome))
        return notices

    def _hear(self, notice: Notice) -> None:
        if notice.kind == watching.SUBMIT:
            return children.heard(self.rules, **notice.details)
        if notice.kind == watching.STATUS:
            for node in self.ledger.nodes.find("instance_id", notice.instance_id):
                if node.kind == "job":
                    self.members_moved |= inputs.job_changed(self.rules, node, **notice.details)
        if notice.name in self.watched:
            inputs.elsewhere_changed(self.rules, notice.name)
        return None
