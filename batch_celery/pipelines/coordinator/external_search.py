"""The runs outside a pipeline that an external dependency can mean."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, cast

import sqlalchemy as sa

from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.results import Outcome
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.user_code import CachedUserCode
from batch_celery.pipelines.definition.plan import ROOT, DependencySpec, Plan, parent_of, subtree
from batch_celery.pipelines.rules import job_status, matching
from batch_celery.pipelines.rules.environment import Candidate, MemberError
from batch_celery.pipelines.rules.records import ROOT_ID, MemberRecord, MemberState, Ranking
from batch_celery.pipelines.store import execution_rows, formats, outside_runs, plans, step_units, stored_run
from batch_celery.pipelines.store.formats import Row
from batch_celery.repository.formats import load_status


class ExternalSearch:
    """Iterates over the runs that have the values in `same`, the latest launched first.

    `graph` is the required job's definition. It is given only if the parameters to match are implied.
    """

    def __init__(
        self,
        user_code: CachedUserCode,
        connection: sa.Connection,
        pipeline_id: int,
        dependency: DependencySpec,
        graph: Graph | None,
        since: datetime | None,
        same: Mapping[str, Any],
    ) -> None:
        self.user_code, self.connection, self.pipeline_id = user_code, connection, pipeline_id
        self.dependency, self.since, self.same = dependency, since, same
        self.name, self.batch = dependency["target"], user_code.pipeline.batch
        self.fields = graph and graph["params"]

    def __iter__(self) -> Iterator[Candidate]:
        # Unopened pipelines are read first. One that opens meanwhile is then found twice, rather than missed.
        coming = [each for row in outside_runs.coming(self.connection, self.name) for each in self._coming(row)]
        search_texts = {name: texts for name, value in self.same.items() if (texts := matching.search_texts(value))}
        rows = outside_runs.runs(self.connection, self.name, self.pipeline_id, self.since, search_texts)
        stored = filter(None, (self._member(row) if "details" in row else self._alone(row) for row in rows))
        return heapq.merge(
            coming, stored, key=lambda each: (each.member.created_at, each.pipeline_id or 0), reverse=True
        )

    def _matches(self, member: MemberRecord) -> bool:
        implied = self.dependency.get("implied", False)
        defaults = {name: field["default"] for name, field in (self.fields or {}).items() if "default" in field}
        theirs = defaults | self.user_code.typed(member, computed=implied) if self.same else {}
        # An implied parameter that a run lacks does not rule it out in two cases. A job with no model has only the
        # parameters that it was given. And a job that has yet to be launched may still compute the value.
        lenient = implied and (self.fields is None or (member.execution_id is None and not member.state.is_closed))
        return all(matching.same(v, theirs[name]) if name in theirs else lenient for name, v in self.same.items())

    def _alone(self, row: Row) -> Candidate | None:
        """A job that was launched on its own, as if it were a member. Its id is negative."""
        name, params = self.name, codec.loads(row["params"])
        member = MemberRecord(id=-1, name=name, definition=name, path="", created_at=row["created_at"])
        member.params.values, member.ranking = params, Ranking(self.dependency["profile"])
        member.execution_id = row["id"]
        if not self._matches(member):
            return None
        self._infer(member, row["id"], Outcome(load_status(row["status"]), row["exit_code"]), row["ended_at"])
        found = Candidate(member, f"{name} (execution {row['id']})", [row["instance_id"]])
        if not self._plan(row["definition_id"]):
            return found
        return found._replace(pipeline_id=row["instance_id"], pipeline_name=name, member_id=ROOT_ID)

    def _member(self, row: Row) -> Candidate | None:
        member, pipeline_id = formats.load_member(row), row["pipeline_id"]
        if not self._matches(member):
            return None
        self._bring_up_to_date(member, pipeline_id)
        where = f"execution {member.execution_id}" if member.execution_id else f"pipeline instance {pipeline_id}"
        kept = list(filter(None, (pipeline_id, member.instance_id)))
        return Candidate(member, f"{member.label} ({where})", kept, pipeline_id, row["pipeline_name"], member.id)

    def _coming(self, launch: Row) -> Iterator[Candidate]:
        """The members of a pipeline that has been launched, but that no worker has opened yet."""
        pipeline_id = launch["instance_id"]
        plan = self._plan(launch["definition_id"])
        if pipeline_id == self.pipeline_id or not plan:
            return
        for key in (each for each in subtree(plan, ROOT)[1:] if plan[each]["definition"] == self.name):
            if stored_run.member_at(self.connection, pipeline_id, key):
                continue
            params, spec = self._params(launch, plan, key), plan[key]
            member = MemberRecord(
                id=0,
                name=spec["name"],
                definition=self.name,
                kind=spec["kind"],
                path=key,
                created_at=launch["created_at"],
            )
            member.params.values = params or {}
            if params is None or self._matches(member):
                where = f"{key} of {launch['job_name']} (execution {launch['id']}, which no worker has opened yet)"
                yield Candidate(member, where, [pipeline_id], pipeline_id, launch["job_name"], unsure=params is None)

    def _params(self, launch: Row, plan: Plan, key: str) -> dict[str, Any] | None:
        """The parameters that a member of an unopened pipeline will get. None if this process cannot work them out."""
        if key == ROOT:
            return dict(codec.loads(launch["params"]))
        pipeline = cast(CompiledPipeline, self.batch.jobs.get(launch["job_name"]))
        if getattr(pipeline, "plan", None) != plan or (inherited := self._params(launch, plan, parent_of(key))) is None:
            return None
        try:
            return CachedUserCode(pipeline, self.user_code.cache).params(key, inherited)
        except MemberError:
            return None

    def _bring_up_to_date(self, member: MemberRecord, pipeline_id: int) -> None:
        """Take a member's state from its job, if its pipeline ended under `run`.

        Such a pipeline reads no notices until it is run again, so the stored state may be out of date.
        """
        begun = member.state in (MemberState.RUNNING, MemberState.FINISHED) and member.kind == "job"
        if not begun or member.instance_id is None or member.children.open or member.suspended or member.cancelling:
            return
        latest = step_units.latest(self.connection, pipeline_id)
        last = execution_rows.latest(self.connection, member.instance_id)
        if latest is None or latest.runner is None or latest.status.is_running or last is None:
            return
        spec = plans.of_members(self.batch.repository, self.connection, pipeline_id).get(member.key)
        may_grow = spec is None or spec["submits"] or any(each["child"] for each in spec["triggers"])
        if not may_grow and (last.id != member.execution_id or member.state is MemberState.RUNNING):
            self._infer(member, last.id, last.outcome, last.ended_at)

    def _infer(self, member: MemberRecord, execution_id: int, outcome: Outcome, ended_at: datetime | None) -> None:
        warnings = execution_rows.warnings_of(self.batch.repository, self.connection, execution_id, outcome.status)
        job_status.infer(member, execution_id, outcome, ended_at, warnings)

    def _plan(self, definition_id: str) -> Plan:
        return plans.load(self.batch.repository, self.connection, definition_id)
