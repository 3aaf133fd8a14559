"""The environment of a real run: the database's clock, the pipeline's code and the other runs in the repository."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.model.caching import cached_property
from batch_celery.model.graph import Graph
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.coordinator.external_search import ExternalSearch
from batch_celery.pipelines.coordinator.user_code import CachedUserCode
from batch_celery.pipelines.definition.declared_states import DeclaredStates
from batch_celery.pipelines.definition.plan import DependencySpec
from batch_celery.pipelines.rules.environment import Candidate
from batch_celery.pipelines.rules.records import MemberRecord
from batch_celery.pipelines.rules.run_state import RunState
from batch_celery.pipelines.store import execution_rows, outside_runs, plans, step_units, stored_run
from batch_celery.repository.columns import clock
from batch_celery.runtime.checkpoint import Checkpoint


class SqlEnvironment:
    """It only reads. What the rules want written is collected in `kept` and `alerts`, for the evaluation to store."""

    def __init__(
        self, pipeline: CompiledPipeline, connection: sa.Connection, pipeline_id: int, cache: CallCache
    ) -> None:
        self.pipeline, self.connection, self.pipeline_id = pipeline, connection, pipeline_id
        self.repository, self.user_code = pipeline.batch.repository, CachedUserCode(pipeline, cache)
        self.verifying = False
        self.kept: set[int] = set()
        self.alerts: set[tuple[int, str]] = set()
        self._others: dict[int, RunState] = {}

    @cached_property
    def now(self) -> datetime:
        return clock(self.connection)

    def warnings(self, execution_id: int, status: str) -> set[str]:
        return execution_rows.warnings_of(self.repository, self.connection, execution_id, status)

    def submitted(self, instance_id: int) -> dict[str, int]:
        counts: dict[str, int] = {}
        for text in execution_rows.checkpoints_with_submissions(self.connection, instance_id):
            for claim, number in Checkpoint.load(text).extensions.get(execution_rows.SUBMITTED, {}).items():
                counts[claim] = max(number, counts.get(claim, 0))
        return counts

    def graph_of(self, name: str) -> Graph | None:
        if (job := self.pipeline.batch.jobs.get(name)) is not None:
            return job.graph
        definition_id = outside_runs.latest_definition(self.connection, name)
        return None if definition_id is None else definitions.load(self.repository, self.connection, definition_id)

    def candidates(
        self, dependency: DependencySpec, since: datetime | None, same: Mapping[str, Any]
    ) -> Iterable[Candidate]:
        graph = self.graph_of(dependency["target"]) if dependency.get("implied") else None
        return ExternalSearch(self.user_code, self.connection, self.pipeline_id, dependency, graph, since, same)

    def states(self, dependency: DependencySpec, candidate: Candidate) -> set[str]:
        theirs = (
            []
            if candidate.pipeline_id is None
            else [plans.of_members(self.repository, self.connection, candidate.pipeline_id)]
        )
        return DeclaredStates(self.graph_of).outside(dependency, [*self.pipeline.known_plans(), *theirs])

    def other(self, pipeline_id: int) -> RunState:
        if pipeline_id not in self._others:
            self._others[pipeline_id] = stored_run.whole_run(self.repository, self.connection, pipeline_id)
        return self._others[pipeline_id]

    def member_of(self, pipeline_id: int, path: str) -> MemberRecord | None:
        return stored_run.member_at(self.connection, pipeline_id, path)

    @cached_property
    def step_pipelines(self) -> Mapping[int, list[int]]:
        return step_units.launched_by_steps(self.connection)

    def keep(self, candidate: Candidate) -> None:
        self.kept.update(candidate.instance_ids)

    def alert(self, pipeline_id: int, names: Iterable[str]) -> None:
        self.alerts.update((pipeline_id, name) for name in names)
