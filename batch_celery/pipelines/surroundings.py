"""The world of a real run: the database's clock, the pipeline's code and the other runs in the repository."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sa

from batch_celery.errors import RepositoryUnavailable
from batch_celery.model import codec, limits
from batch_celery.model.caching import cached_property
from batch_celery.model.params import Params
from batch_celery.model.results import describe
from batch_celery.model.status import Status
from batch_celery.pipelines import inputs
from batch_celery.pipelines.compiler import taken_by
from batch_celery.pipelines.ledger import MemberState, Node
from batch_celery.pipelines.plan import NeedSpec, Plan
from batch_celery.pipelines.storage import node_of
from batch_celery.pipelines.world import Candidate, Fault, Upstream
from batch_celery.repository import definitions, launching, members, rounds, watching
from batch_celery.repository.members import Row

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline

DEPLOY = "Deploy the code that the pipeline was launched with, then rerun the member."
_DAY = re.compile(r"\d{4}-\d\d-\d\d")


class Surroundings:
    """With no connection, it serves for trying out whether a pipeline's members can be made."""

    def __init__(self, pipeline: Pipeline, connection: sa.Connection | None = None, pipeline_id: int = 0) -> None:
        self.pipeline, self.connection, self.pipeline_id = pipeline, connection, pipeline_id

    @cached_property
    def now(self) -> datetime:
        return datetime.now(UTC) if self.connection is None else rounds.clock(self.connection)

    def params(self, key: str, inherited: Mapping[str, Any]) -> dict[str, Any]:
        if (function := self.pipeline.code.params.get(key)) is None:
            raise Fault(f"This process has no member {key!r}. {DEPLOY}")
        try:
            return dict(codec.loads(codec.dumps(function(Params(inherited)), "params", limits.PARAMS_BYTES)))
        except Exception as error:
            raise Fault(f"The parameters of {key!r} could not be made. {describe(error)}") from error

    def typed(self, node: Node) -> dict[str, Any]:
        job = self.pipeline.batch.jobs.get(node.definition)
        if job is not None and node.kind == "job" and node.execution_id is None:
            # Bad parameters are for the job's launch to report, and a computed default is not known before then.
            with suppress(Exception):
                values, fields = job.params.check(taken_by(job.params, node.params)).values, job.params.fields
                return node.params | {k: v for k, v in values.items() if k in node.params or not fields[k].factory}
        return node.params | node.typed

    def ask(self, key: tuple[str, ...], subject: Node, exit_state: str | None, asker: Node) -> bool:
        if (condition := self.pipeline.code.conditions.get(key)) is None:
            raise Fault(f"this process does not have the condition. {DEPLOY}")
        batch, execution_id = self.pipeline.batch, subject.execution_id
        upstream = Upstream(
            subject.name,
            Params(self.typed(subject)),
            exit_state,
            lambda: None if execution_id is None else batch.execution(execution_id),
        )
        try:
            answer = condition(upstream, Params(self.typed(asker)))
        except RepositoryUnavailable:
            raise
        except Exception as error:
            raise Fault(f"the condition raised {describe(error)}") from error
        if answer is None:
            raise Fault("the condition returned None, and not True or False")
        return bool(answer)

    def candidates(self, need: NeedSpec, since: datetime | None, same: Iterable[Any]) -> Iterator[Candidate]:
        assert self.connection is not None
        # A day is stored in one spelling, as a date or as text, so the database can pass over the other days.
        days = [text for text in map(str, same) if _DAY.fullmatch(text)]
        for row in members.elsewhere(self.connection, need["target"], self.pipeline_id, since, days):
            if "details" not in row:
                where = f"{need['target']} (execution {row['id']})"
                yield Candidate(_alone(need, row), where, [row["instance_id"]])
            else:
                node = self._up_to_date(node_of(row), row["pipeline_id"])
                run = (
                    f"execution {node.execution_id}" if node.execution_id else f"pipeline instance {row['pipeline_id']}"
                )
                yield Candidate(
                    node, f"{node.label} ({run})", list(filter(None, (row["pipeline_id"], node.instance_id)))
                )

    def _up_to_date(self, node: Node, pipeline_id: int) -> Node:
        """A pipeline that ended under `run` hears no news until it is run again, so its member's job is asked."""
        assert self.connection is not None
        begun = node.state in (MemberState.RUNNING, MemberState.FINISHED) and node.kind == "job"
        if not begun or node.instance_id is None or node.open_children or node.suspended or node.cancelling:
            return node
        at = watching.anchor(self.connection, pipeline_id)
        last = launching.latest_execution(self.connection, node.instance_id)
        if at is None or at.runner is None or at.status.is_running or last is None:
            return node
        plan = cast(
            Plan, definitions.load(self.pipeline.batch.repository, self.connection, at.definition_id)["pipeline"]
        )
        may_grow = plan[node.key]["submits"] or any(each["child"] for each in plan[node.key]["triggers"])
        if not may_grow and (last.id != node.execution_id or node.state is MemberState.RUNNING):
            _follow(node, last._asdict())
        return node

    def keep(self, candidate: Candidate) -> None:
        assert self.connection is not None
        for instance_id in candidate.instance_ids:
            members.watch(self.connection, self.pipeline_id, instance_id, watching.KEPT)


def _alone(need: NeedSpec, row: Row) -> Node:
    """A job that was launched on its own, as if it were a member. Its id is negative."""
    name = need["target"]
    node = Node(
        -1, None, name, name, name, row["created_at"], params=codec.loads(row["params"]), states=need["profile"]
    )
    _follow(node, row)
    return node


def _follow(node: Node, execution: Row) -> None:
    status, exit_code = Status(execution["status"]), execution["exit_code"]
    node.state, node.execution_id, node.exit_state, node.own_state = MemberState.RUNNING, execution["id"], None, None
    if not status.is_running:
        node.state = MemberState.FINISHED
        node.exit_state = node.own_state = node.profile.state_of(status, exit_code)
        if node.own_state is None:
            node.error = inputs.unmapped(status, exit_code)
        elif node.profile.kind(node.own_state) == "final":
            node.state = MemberState.FINAL
            node.closed_at = node.own_final_at = execution["ended_at"]
