"""`Pipeline`: a job whose work is to run other jobs in the order of their dependencies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from batch_celery.api.batch import BaseBatch
from batch_celery.api.job import Job
from batch_celery.api.launcher import Transaction
from batch_celery.engine.launching import Launch
from batch_celery.errors import DefinitionError, InvalidParameters
from batch_celery.model.job_limits import Limit, Limited
from batch_celery.model.settings import Duration
from batch_celery.model.text import suggest
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.step import PipelineStep
from batch_celery.pipelines.coordinator.user_code import CachedUserCode
from batch_celery.pipelines.definition import cycles, state_checks
from batch_celery.pipelines.definition.compiler import Compiler, Contents, files_of
from batch_celery.pipelines.definition.dependencies import Requirements, as_list
from batch_celery.pipelines.definition.members import Child, Submit
from batch_celery.pipelines.definition.plan import ROOT, STEP, Plan, dump_plan, external_names, member_keys
from batch_celery.pipelines.definition.profiles import Profile
from batch_celery.pipelines.execution import PipelineExecution
from batch_celery.pipelines.rules import expansion
from batch_celery.pipelines.rules.environment import MemberError
from batch_celery.pipelines.rules.records import MemberRecord
from batch_celery.pipelines.rules.run_state import RunState


class Pipeline(Job):
    """Launched, restarted and stopped like any job. Its members inherit its parameters, dependencies and profile.

    `queue` is for the short tasks that apply its rules.
    """

    def __init__(
        self,
        batch: BaseBatch,
        name: str,
        members: Sequence[Child],
        *,
        params: type | None = None,
        after: Requirements = (),
        triggers: Sequence[Submit] = (),
        profile: Profile | None = None,
        queue: str | None = None,
        deadline: Duration | None = None,
        limits: Sequence[Limit] = (),
    ) -> None:
        step = PipelineStep(self, transferable=True, queue=queue)
        super().__init__(batch, name, step, params=params, deadline=deadline, limits=limits)
        self.contents = Contents(as_list(members), after, as_list(triggers), profile)
        compiled = Compiler(self)
        self.plan, self.code = compiled.plan, compiled.code
        for key, job in self.code.jobs.items():
            if batch.jobs.get(job.name) is not job:
                raise DefinitionError(
                    f"Pipeline {name!r}: {key!r} belongs to another Batch. Define both on the same one."
                )
            if isinstance(job, Pipeline) and job.limits:
                raise DefinitionError(
                    f"Pipeline {name!r}: {key!r} has limits, but a nested pipeline has no execution of its own to "
                    "count. Put the limits on its jobs, or launch it with a JobStep."
                )
        cycles.check(compiled)
        cycles.allow_first_run(compiled)
        state_checks.check(compiled, batch.jobs, self.known_plans())
        self.graph["steps"][STEP]["details"] = dump_plan(self.plan)
        if files := files_of(self.contents.members):
            self.params.files = self.graph["files"] = files
        self._watched: dict[str, set[str]] = {}
        batch.add(self, PipelineExecution)

    def __repr__(self) -> str:
        return f"<Pipeline {self.name}>"

    def launch(
        self,
        params: Any = None,
        *,
        connection: Transaction | None = None,
        new: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> PipelineExecution:
        return PipelineExecution(
            self.batch, super().launch(params, connection=connection, new=new, by=by, reason=reason).id
        )

    def run(
        self, params: Any = None, *, new: bool = False, by: str | None = None, reason: str | None = None
    ) -> PipelineExecution:
        """Run it to its end in this thread, one job at a time. It waits for external runs and operators if it must."""
        return cast(PipelineExecution, super().run(params, new=new, by=by, reason=reason))

    def request(self, params: Any, *, new: bool) -> Launch:
        request = super().request(params, new=new)
        user_code = CachedUserCode(self, CallCache())
        try:
            # A worker makes the real members later. Making them here too reports their errors to the caller at once.
            added = expansion.expand(
                self.plan, RunState(self.plan), user_code, datetime.now(UTC), None, ROOT, "", request.params.values
            )
        except MemberError as error:
            raise InvalidParameters(f"Pipeline {self.name!r}: {error}") from error.__cause__
        self._check_ignores()
        if self.params.model is None:
            self._check_spelling(added.members)
        return request

    def children(self) -> Iterable[Limited]:
        return self.code.jobs.values()

    def version_keys(self) -> list[str]:
        return sorted(member_keys(self.plan))

    def known_plans(self) -> list[Plan]:
        """The plans of all pipelines of its batch."""
        return [job.plan for job in self.batch.jobs.values() if isinstance(job, Pipeline)]

    def _check_ignores(self) -> None:
        """Refuse an `ignore=` that names no dependency.

        This waits for the launch, because the dependency may belong to an outer pipeline that is defined later.
        """
        known = {
            dependency["name"] for plan in self.known_plans() for spec in plan.values() for dependency in spec["needs"]
        }
        for key, spec in self.plan.items():
            for name in (each for each in spec["ignore"] if each not in known):
                raise expansion.UnresolvedDependency(
                    f"Pipeline {self.name!r}: {key!r} ignores {name!r}, but no pipeline has a dependency of that "
                    f"name.{suggest(name, known)} Correct it, or leave it out."
                )

    def _check_spelling(self, members: list[MemberRecord]) -> None:
        """Refuse a parameter that looks misspelt. With no model to catch it, a job would silently use its default."""
        models = {key: job.params for key, job in self.code.jobs.items()}
        taken = {name for model in models.values() for name in model.fields}
        defaulted = {
            name
            for member in members
            if member.key in models
            for name in models[member.key].fields.keys() - member.params.values
        }
        for name in members[0].params.values.keys() - taken:
            if hint := suggest(name, defaulted):
                raise InvalidParameters(
                    f"Pipeline {self.name!r}: no job declares the parameter {name!r}.{hint} If it is right, put it "
                    "in the pipeline's params=."
                )

    def watched(self, definition_id: str, plan: Plan) -> set[str]:
        """The names that a stored plan's external dependencies require."""
        if definition_id not in self._watched:
            self._watched[definition_id] = external_names(plan)
        return self._watched[definition_id]
