"""The world of a real run: the database's clock, the pipeline's code and the other runs in the repository."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from batch_celery.errors import RepositoryUnavailable
from batch_celery.model import codec, limits
from batch_celery.model.params import Params
from batch_celery.model.results import describe
from batch_celery.model.status import Status
from batch_celery.pipelines import inputs, profiles
from batch_celery.pipelines.ledger import MemberState, Node
from batch_celery.pipelines.plan import NeedSpec
from batch_celery.pipelines.storage import node_of
from batch_celery.pipelines.world import Candidate, Fault, Upstream
from batch_celery.repository import members, rounds, watching
from batch_celery.repository.members import Row

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline

DEPLOY = "Deploy the code that the pipeline was launched with, then rerun the member."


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

    def ask(self, key: tuple[str, ...], subject: Node, exit_state: str | None, asker: Node) -> bool:
        if (condition := self.pipeline.code.conditions.get(key)) is None:
            raise Fault(f"this process does not have the condition. {DEPLOY}")
        batch, execution_id = self.pipeline.batch, subject.execution_id
        upstream = Upstream(
            subject.name,
            Params(subject.params),
            exit_state,
            lambda: None if execution_id is None else batch.execution(execution_id),
        )
        try:
            answer = condition(upstream, Params(asker.params))
        except RepositoryUnavailable:
            raise
        except Exception as error:
            raise Fault(f"the condition raised {describe(error)}") from error
        if answer is None:
            raise Fault("the condition returned None, and not True or False")
        return bool(answer)

    def candidates(self, need: NeedSpec, since: datetime | None) -> Iterator[Candidate]:
        assert self.connection is not None
        for row in members.elsewhere(self.connection, need["target"], self.pipeline_id, since):
            if "details" not in row:
                where = f"{need['target']} (execution {row['id']})"
                yield Candidate(_alone(need, row), where, [row["instance_id"]])
            else:
                node = node_of(row)
                run = (
                    f"execution {node.execution_id}" if node.execution_id else f"pipeline instance {row['pipeline_id']}"
                )
                yield Candidate(
                    node, f"{node.label} ({run})", list(filter(None, (row["pipeline_id"], node.instance_id)))
                )

    def keep(self, candidate: Candidate) -> None:
        assert self.connection is not None
        for instance_id in candidate.instance_ids:
            members.watch(self.connection, self.pipeline_id, instance_id, watching.KEPT)


def _alone(need: NeedSpec, row: Row) -> Node:
    """A job that was launched on its own, as if it were a member. Its id is negative."""
    name, status = need["target"], Status(row["status"])
    node = Node(-1, None, name, name, name, row["created_at"], MemberState.RUNNING, execution_id=row["id"])
    node.params, node.states = codec.loads(row["params"]), need["profile"]
    if not status.is_running:
        profile = profiles.revive(need["profile"])
        node.state = MemberState.FINISHED
        node.exit_state = node.own_state = profile.state_of(status, row["exit_code"])
        if node.own_state is None:
            node.error = inputs.unmapped(status, row["exit_code"])
        elif profile.kind(node.own_state) == "final":
            node.state, node.closed_at, node.own_final_at = MemberState.FINAL, row["ended_at"], row["ended_at"]
    return node
