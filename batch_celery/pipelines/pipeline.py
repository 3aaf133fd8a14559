"""`Pipeline`: a job whose work is to run other jobs in the order of their dependencies."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, cast

from batch_celery.api.batch import BaseBatch
from batch_celery.api.job import Job
from batch_celery.api.launcher import Transaction
from batch_celery.engine.launching import Launch
from batch_celery.errors import DefinitionError, InvalidParameters
from batch_celery.model.text import suggest
from batch_celery.pipelines import checks, driving, growth, state_checks
from batch_celery.pipelines.answers import Answers
from batch_celery.pipelines.calls import Calls
from batch_celery.pipelines.compiler import Compiler, Contents, files_of
from batch_celery.pipelines.dependencies import Requirements, as_list
from batch_celery.pipelines.execution import PipelineExecution
from batch_celery.pipelines.ledger import Ledger, Node
from batch_celery.pipelines.members import Child, Submit
from batch_celery.pipelines.plan import ROOT, STEP, Plan, external_names, member_keys
from batch_celery.pipelines.profiles import Profile
from batch_celery.pipelines.world import Fault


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
    ) -> None:
        step = driving.PipelineStep(self, transferable=True, queue=queue)
        super().__init__(batch, name, step, params=params)
        self.contents = Contents(as_list(members), after, as_list(triggers), profile)
        compiled = Compiler(self)
        self.plan, self.code = compiled.plan, compiled.code
        for key, job in self.code.jobs.items():
            if batch.jobs.get(job.name) is not job:
                raise DefinitionError(
                    f"Pipeline {name!r}: {key!r} belongs to another Batch. Define both on the same one."
                )
        checks.check(compiled)
        checks.let_first_run_go(compiled)
        state_checks.check(compiled, batch.jobs, self.known_plans())
        self.graph["steps"][STEP]["details"] = cast(dict[str, Any], self.plan)
        if files := files_of(self.contents.members):
            self.params.files = self.graph["files"] = files
        self._watched: dict[str, set[str]] = {}
        batch.add(self, PipelineExecution)

    def __repr__(self) -> str:
        return f"<Pipeline {self.name}>"

    def launch(
        self, params: Any = None, *, connection: Transaction | None = None, new: bool = False
    ) -> PipelineExecution:
        return PipelineExecution(self.batch, super().launch(params, connection=connection, new=new).id)

    def run(self, params: Any = None, *, new: bool = False) -> PipelineExecution:
        """Run it to its end in this thread, one job at a time. It waits for external runs and operators if it must."""
        return cast(PipelineExecution, super().run(params, new=new))

    def request(self, params: Any, *, new: bool) -> Launch:
        request = super().request(params, new=new)
        calls = Calls(self, Answers())
        try:
            # A worker makes the members. This refuses at once what it would fail on.
            grown = growth.grow(self.plan, Ledger(), calls, datetime.now(UTC), None, ROOT, "", request.params.values)
        except Fault as fault:
            raise InvalidParameters(f"Pipeline {self.name!r}: {fault}") from fault.__cause__
        self._check_ignores()
        if self.params.model is None:
            self._check_spelling(grown.nodes)
        return request

    def version_keys(self) -> list[str]:
        return sorted(member_keys(self.plan))

    def known_plans(self) -> list[Plan]:
        """The plans of all pipelines of its batch."""
        return [job.plan for job in self.batch.jobs.values() if isinstance(job, Pipeline)]

    def _check_ignores(self) -> None:
        """Not at definition, since the dependency may come from a pipeline that is yet to be put around this one."""
        known = {need["name"] for plan in self.known_plans() for spec in plan.values() for need in spec["needs"]}
        for key, spec in self.plan.items():
            for name in (each for each in spec["ignore"] if each not in known):
                raise growth.UnresolvedDependency(
                    f"Pipeline {self.name!r}: {key!r} ignores {name!r}, but no pipeline has a dependency of that "
                    f"name.{suggest(name, known)} Correct it, or leave it out."
                )

    def _check_spelling(self, nodes: list[Node]) -> None:
        """With no model to refuse it, a misspelt parameter would leave a job with its default in silence."""
        models = {key: job.params for key, job in self.code.jobs.items()}
        taken = {name for model in models.values() for name in model.fields}
        defaulted = {
            name for node in nodes if node.key in models for name in models[node.key].fields.keys() - node.params
        }
        for name in nodes[0].params.keys() - taken:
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
