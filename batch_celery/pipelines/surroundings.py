"""The world of a real run: the database's clock, the pipeline's code and the other runs in the repository."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.model.caching import cached_property
from batch_celery.model.graph import Graph
from batch_celery.model.status import Status
from batch_celery.pipelines.answers import Answers
from batch_celery.pipelines.calls import Calls
from batch_celery.pipelines.declared import Declared
from batch_celery.pipelines.elsewhere import Search
from batch_celery.pipelines.ledger import Node, key_of
from batch_celery.pipelines.plan import NeedSpec, Plan, plan_of
from batch_celery.pipelines.storage import node_of, whole_run
from batch_celery.pipelines.store import evaluation_units, member_rows, outside_runs, tables
from batch_celery.pipelines.verdicts import Judge
from batch_celery.pipelines.world import Candidate
from batch_celery.queries import warnings
from batch_celery.runtime.checkpoint import Checkpoint

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline


class Surroundings:
    """It only reads. What the rules want written is collected here, for the turn to store."""

    def __init__(self, pipeline: Pipeline, connection: sa.Connection, pipeline_id: int, answers: Answers) -> None:
        self.pipeline, self.connection, self.pipeline_id = pipeline, connection, pipeline_id
        self.repository, self.calls = pipeline.batch.repository, Calls(pipeline, answers)
        self.verifying = False
        self.kept: set[int] = set()
        self.alerts: set[tuple[int, str]] = set()
        self._others: dict[int, Judge] = {}

    @cached_property
    def now(self) -> datetime:
        return evaluation_units.clock(self.connection)

    def warnings(self, execution_id: int, status: str) -> set[str]:
        completed = status == Status.COMPLETED
        return warnings.of_execution(self.repository, self.connection, execution_id) if completed else set()

    def submitted(self, instance_id: int) -> dict[str, int]:
        counts: dict[str, int] = {}
        for text in member_rows.checkpoints_with_submissions(self.connection, instance_id):
            for claim, number in Checkpoint.load(text).extensions.get(member_rows.SUBMITTED, {}).items():
                counts[claim] = max(number, counts.get(claim, 0))
        return counts

    def graph(self, definition_id: str) -> Graph:
        return definitions.load(self.repository, self.connection, definition_id)

    def graph_of(self, name: str) -> Graph | None:
        if (job := self.pipeline.batch.jobs.get(name)) is not None:
            return job.graph
        definition_id = outside_runs.latest_definition(self.connection, name)
        return None if definition_id is None else self.graph(definition_id)

    def plan_of(self, pipeline_id: int) -> Plan:
        """The plan that a pipeline's stored members follow. It is empty if there are none."""
        definition_id = member_rows.definition_id(self.connection, pipeline_id)
        return {} if definition_id is None else plan_of(self.graph(definition_id))

    def candidates(self, need: NeedSpec, since: datetime | None, same: Mapping[str, Any]) -> Iterable[Candidate]:
        return Search(self, need, since, same)

    def states(self, need: NeedSpec, candidate: Candidate) -> set[str]:
        plans = [] if candidate.pipeline_id is None else [self.plan_of(candidate.pipeline_id)]
        return Declared(self.graph_of).outside(need, [*self.pipeline.known_plans(), *plans])

    def other(self, pipeline_id: int) -> Judge:
        if pipeline_id not in self._others:
            self._others[pipeline_id] = Judge(*whole_run(self.repository, self.connection, pipeline_id), self)
        return self._others[pipeline_id]

    def member_of(self, pipeline_id: int, path: str) -> Node | None:
        rows = member_rows.find(self.connection, tables.members, pipeline_id, path_key=key_of(path))
        return node_of(rows[0]) if rows else None

    @cached_property
    def step_pipelines(self) -> Mapping[int, list[int]]:
        return member_rows.launched_by_steps(self.connection)

    def keep(self, candidate: Candidate) -> None:
        self.kept.update(candidate.instance_ids)

    def alert(self, pipeline_id: int, names: Iterable[str]) -> None:
        self.alerts.update((pipeline_id, name) for name in names)
