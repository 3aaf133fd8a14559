"""The runs outside a pipeline that an external dependency can mean."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from batch_celery.engine import launching
from batch_celery.model import codec
from batch_celery.model.status import Status
from batch_celery.pipelines import inputs, matching
from batch_celery.pipelines.calls import Calls
from batch_celery.pipelines.ledger import MemberState, Node
from batch_celery.pipelines.plan import ROOT, NeedSpec, Plan, parent_of, plan_of, subtree
from batch_celery.pipelines.storage import node_of
from batch_celery.pipelines.store import outside_runs, watching
from batch_celery.pipelines.store.member_rows import Row
from batch_celery.pipelines.world import Candidate, Fault

if TYPE_CHECKING:
    from batch_celery.pipelines.surroundings import Surroundings


class Search:
    """Iterates over the runs that have the values in `same`, the latest launched first."""

    def __init__(self, world: Surroundings, need: NeedSpec, since: datetime | None, same: Mapping[str, Any]) -> None:
        self.world, self.need, self.since, self.same = world, need, since, same
        self.connection, self.name = world.connection, need["target"]
        graph = world.graph_of(self.name) if need.get("implied") else None
        self.fields = graph and graph["params"]

    def __iter__(self) -> Iterator[Candidate]:
        # These are read first. A pipeline that opens meanwhile is then found twice, and not missed.
        coming = [each for row in outside_runs.coming(self.connection, self.name) for each in self._coming(row)]
        clues = {name: texts for name, value in self.same.items() if (texts := matching.clues(value))}
        rows = outside_runs.runs(self.connection, self.name, self.world.pipeline_id, self.since, clues)
        stored = filter(None, (self._member(row) if "details" in row else self._alone(row) for row in rows))
        return heapq.merge(coming, stored, key=lambda each: (each.node.created_at, each.pipeline_id or 0), reverse=True)

    def _matches(self, node: Node) -> bool:
        implied = self.need.get("implied", False)
        defaults = {name: field["default"] for name, field in (self.fields or {}).items() if "default" in field}
        theirs = defaults | self.world.calls.typed(node, computed=implied) if self.same else {}
        # A job with no model declares what it was given. What a job computes is not known here before its launch.
        lenient = implied and (self.fields is None or (node.execution_id is None and not node.state.is_closed))
        return all(matching.same(v, theirs[name]) if name in theirs else lenient for name, v in self.same.items())

    def _alone(self, row: Row) -> Candidate | None:
        """A job that was launched on its own, as if it were a member. Its id is negative."""
        name, params = self.name, codec.loads(row["params"])
        node = Node(-1, None, name, name, "", row["created_at"], params=params, states=self.need["profile"])
        node.execution_id = row["id"]
        if not self._matches(node):
            return None
        self._follow(node, row)
        found = Candidate(node, f"{name} (execution {row['id']})", [row["instance_id"]])
        if not plan_of(self.world.graph(row["definition_id"])):
            return found
        return found._replace(pipeline_id=row["instance_id"], pipeline_name=name, member_id=0)

    def _member(self, row: Row) -> Candidate | None:
        node, pipeline_id = node_of(row), row["pipeline_id"]
        if not self._matches(node):
            return None
        self._bring_up_to_date(node, pipeline_id)
        run = f"execution {node.execution_id}" if node.execution_id else f"pipeline instance {pipeline_id}"
        kept = list(filter(None, (pipeline_id, node.instance_id)))
        return Candidate(node, f"{node.label} ({run})", kept, pipeline_id, row["pipeline_name"], node.id)

    def _coming(self, launch: Row) -> Iterator[Candidate]:
        """The members of a pipeline that has been launched, but that no worker has opened yet."""
        pipeline_id = launch["instance_id"]
        plan = plan_of(self.world.graph(launch["definition_id"]))
        if pipeline_id == self.world.pipeline_id or not plan:
            return
        for key in (each for each in subtree(plan, ROOT)[1:] if plan[each]["definition"] == self.name):
            if self.world.member_of(pipeline_id, key):
                continue
            params, spec = self._params(launch, plan, key), plan[key]
            node = Node(0, None, spec["name"], self.name, key, launch["created_at"], kind=spec["kind"])
            node.params = params or {}
            if params is None or self._matches(node):
                where = f"{key} of {launch['job_name']} (execution {launch['id']}, which no worker has opened yet)"
                yield Candidate(node, where, [pipeline_id], pipeline_id, launch["job_name"], unsure=params is None)

    def _params(self, launch: Row, plan: Plan, key: str) -> dict[str, Any] | None:
        """What such a member will get. None if only another app's code can tell."""
        if key == ROOT:
            return dict(codec.loads(launch["params"]))
        pipeline: Any = self.world.pipeline.batch.jobs.get(launch["job_name"])
        if getattr(pipeline, "plan", None) != plan or (inherited := self._params(launch, plan, parent_of(key))) is None:
            return None
        try:
            return Calls(pipeline, self.world.calls.answers).params(key, inherited)
        except Fault:
            return None

    def _bring_up_to_date(self, node: Node, pipeline_id: int) -> None:
        """A pipeline that ended under `run` hears no news until it is run again, so its member's job is asked."""
        begun = node.state in (MemberState.RUNNING, MemberState.FINISHED) and node.kind == "job"
        if not begun or node.instance_id is None or node.open_children or node.suspended or node.cancelling:
            return
        at = watching.anchor(self.connection, pipeline_id)
        last = launching.latest_execution(self.connection, node.instance_id)
        if at is None or at.runner is None or at.status.is_running or last is None:
            return
        spec = self.world.plan_of(pipeline_id).get(node.key)
        may_grow = spec is None or spec["submits"] or any(each["child"] for each in spec["triggers"])
        if not may_grow and (last.id != node.execution_id or node.state is MemberState.RUNNING):
            self._follow(node, last._asdict())

    def _follow(self, node: Node, execution: Row) -> None:
        status, exit_code = Status(execution["status"]), execution["exit_code"]
        node.state, node.execution_id = MemberState.RUNNING, execution["id"]
        node.exit_state = node.own_state = None
        if not status.is_running:
            node.state = MemberState.FINISHED
            warnings = self.world.warnings(execution["id"], status)
            node.exit_state = node.own_state = node.state_after(status, exit_code, warnings)
            if node.own_state is None:
                node.error = inputs.unmapped(status, exit_code)
            elif node.profile.kind(node.own_state) == "final":
                node.state = MemberState.FINAL
                node.closed_at = node.own_final_at = execution["ended_at"]
