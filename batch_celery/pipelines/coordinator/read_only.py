"""The part of an evaluation that only reads. It works in memory, so it can also run without the lock as a dry run."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from batch_celery.engine.executions import LockedExecution
from batch_celery.model import codec
from batch_celery.model.caching import cached_property
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.sql_environment import SqlEnvironment
from batch_celery.pipelines.definition.plan import ROOT
from batch_celery.pipelines.rules import inputs, revising, submissions
from batch_celery.pipelines.rules.lifecycle import Rules
from batch_celery.pipelines.rules.notices import ChangedNotice, Notice, StatusNotice, SubmitNotice
from batch_celery.pipelines.rules.records import MemberRecord, MemberState
from batch_celery.pipelines.store import execution_rows, inbox, member_rows, plans
from batch_celery.pipelines.store.execution_rows import ExecutionRow, InstanceRow
from batch_celery.pipelines.store.stored_run import StoredRunState

MAX_LAUNCHES = 100
"""The most jobs that one evaluation launches, so that its transaction stays short."""


class ReadOnlyEvaluation:
    """`execution` is the pipeline's latest. Unless `live`, no member starts or is skipped."""

    def __init__(
        self,
        pipeline: CompiledPipeline,
        connection: sa.Connection,
        execution: ExecutionRow | LockedExecution,
        cache: CallCache,
        *,
        live: bool,
    ) -> None:
        self.pipeline, self.connection, self.id = pipeline, connection, execution.instance_id
        self._execution, self._live = execution, live
        self.run = StoredRunState(connection, self.id, {})
        self.environment = SqlEnvironment(pipeline, connection, self.id, cache)
        self.needs_verify = False
        """A watch was added, so a VERIFY evaluation must look for changes that were committed too early to see it."""
        self.jobs_changed = False
        """A notice has changed a member: its job has ended, been restarted or been abandoned."""
        self.opened = self.run.is_new
        """This evaluation has opened `execution`: it made the members, or brought them into line with its plan."""
        self.read_notice_ids: list[int] = []
        # Until a restart has opened, the members follow the plan of the execution before it.
        is_current = self.run.is_new or self.run.root.execution_id == execution.id
        earlier = None if is_current else member_rows.definition_id(connection, self.id)
        self._use_plan(earlier or execution.definition_id)
        if self.run.is_new:
            self.rules.add(None, ROOT, "", self._params)
            self.run.root.instance_id, self.run.root.execution_id = self.id, execution.id
            for member in self.run.members.known.values():
                member.created_at = self._launch.created_at

    @cached_property
    def instance(self) -> InstanceRow:
        return execution_rows.instance(self.connection, self.id)

    @cached_property
    def has_identifying_params(self) -> bool:
        return bool(codec.loads(self.instance.params))

    def open(self) -> None:
        """The first evaluation of an execution. After a restart, it applies the new plan and reruns failed members."""
        root, earlier = self.run.root, self.plan
        restarts = root.execution_id != self._execution.id
        if restarts:
            root.execution_id = self._execution.id
            self._use_plan(self._execution.definition_id)
            if self.plan == earlier:
                inputs.pass_down(self.rules, self._params)
            else:
                self.run.load_all()
                revising.revise(self.rules, earlier, self._params, self._launch.created_at)
        self.read_inbox()
        if restarts:
            inputs.rerun_all(self.rules, list(self.run.subtree(root)))
            if self.plan != earlier:
                revising.wait_again(self.rules)
        self.rules.queue_visit(*self.run.subtree(root))
        self.opened, self.needs_verify = True, not self.run.is_new or bool(self.watched)

    def read_inbox(self, *, verify: bool = False) -> None:
        self.environment.verifying = verify
        # Look at the jobs before reading the inbox. If one has ended, the inbox then has all that it submitted.
        missed = self._missed() if verify else []
        unread = inbox.read(self.connection, self.id)
        self.read_notice_ids += unread
        for notice in [*unread.values(), *missed]:
            self._apply_notice(notice)
        inputs.time_passed(self.rules)

    def ready(self, limit: int = MAX_LAUNCHES) -> list[MemberRecord]:
        """Apply the rules, and give the members whose jobs are to be launched."""
        self.rules.apply()
        return self.run.members.find("state", MemberState.READY)[:limit] if self._live and limit else []

    @cached_property
    def _launch(self) -> ExecutionRow:
        return execution_rows.get(self.connection, self._execution.id)

    @property
    def _params(self) -> dict[str, Any]:
        text, model = self._launch.params, self.pipeline.params
        if self._launch.params_checked:
            return dict(codec.loads(text))
        return self.environment.user_code.cache.get(("root", text), lambda: model.check(codec.loads(text)).values)

    def _use_plan(self, definition_id: str) -> None:
        self.plan = self.run.plan = plans.load(self.pipeline.batch.repository, self.connection, definition_id)
        self.watched = self.pipeline.watched(definition_id, self.plan)
        self.rules = Rules(self.run, self.environment, live=self._live)

    def _missed(self) -> list[Notice]:
        """A notice for everything that is watched, in case a real one was never sent. Old news does no harm."""
        notices: list[Notice] = [ChangedNotice(name, 0) for name in sorted(self.watched)]
        for member in self.run.members.find("state", MemberState.RUNNING):
            if (last := execution_rows.latest(self.connection, member.instance_id or 0)) is not None:
                notices.append(StatusNotice.of(member.definition, last.instance_id, last.id, last.outcome))
        return notices

    def _apply_notice(self, notice: Notice) -> None:
        if isinstance(notice, SubmitNotice):
            submissions.receive(self.rules, notice)
            return
        if isinstance(notice, StatusNotice):
            for member in self.run.members.find("instance_id", notice.instance_id):
                self.jobs_changed |= inputs.job_changed(self.rules, member, notice)
        if notice.name in self.watched:
            inputs.external_changed(self.rules, notice.name)
