"""Calls to a pipeline's code: parameter functions, validators and conditions. All of them go through `Answers`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from batch_celery.errors import RepositoryUnavailable
from batch_celery.model import codec, limits
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.params import CheckedParams, Params
from batch_celery.model.results import describe
from batch_celery.pipelines.answers import Answers
from batch_celery.pipelines.compiler import taken_by
from batch_celery.pipelines.ledger import Node
from batch_celery.pipelines.world import Fault, Upstream

if TYPE_CHECKING:
    from batch_celery.pipelines.pipeline import Pipeline

DEPLOY = "Deploy the same code to every worker, then restart the pipeline."


class Calls:
    def __init__(self, pipeline: Pipeline, answers: Answers) -> None:
        self.pipeline, self.answers = pipeline, answers

    def params(self, key: str, inherited: Mapping[str, Any]) -> dict[str, Any]:
        if (function := self.pipeline.code.params.get(key)) is None:
            raise Fault(f"This process has no member {key!r}. {DEPLOY}")
        text = codec.dumps(inherited)

        def call() -> str:
            try:
                return codec.dumps(function(Params(codec.loads(text))), "params", limits.PARAMS_BYTES)
            except Exception as error:
                raise Fault(f"The parameters of {key!r} could not be made. {describe(error)}") from error

        return dict(codec.loads(self.answers.get(("params", self.pipeline.name, key, text), call)))

    def unsteady(self, node: Node, inherited: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a member's parameters that code would now compute differently, such as today's date."""
        code = self.pipeline.code
        written = () if node.key in code.derived else {*inherited, *code.written.get(node.key, ())}
        with suppress(Fault):
            again = self.params(node.key, inherited)
            return {k: v for k, v in node.params.items() if k not in written and again.get(k, v) != v}
        return {}

    def for_launch(self, node: Node) -> tuple[JobDefinition, CheckedParams]:
        if (job := self.pipeline.code.jobs.get(node.key)) is None or job.name != node.definition:
            raise Fault(f"This process has no member {node.key!r} that runs {node.definition!r}. {DEPLOY}")
        return job, self._checked(job, node, "launch")

    def typed(self, node: Node, *, computed: bool = False) -> dict[str, Any]:
        """With `computed`, a job that has yet to be launched also has the defaults that it would compute now."""
        job = self.pipeline.batch.jobs.get(node.definition)
        if job is not None and node.kind == "job" and node.execution_id is None:
            # Bad parameters are for the job's launch to report.
            with suppress(Fault):
                values, fields = self._checked(job, node, "preview").values, job.params.fields
                known = {k: v for k, v in values.items() if computed or k in node.params or not fields[k].factory}
                return node.params | known
        return node.params | node.typed

    def identifying(self, node: Node) -> tuple[dict[str, Any], dict[str, Any]]:
        job = None if node.kind == "milestone" else self.pipeline.batch.jobs.get(node.definition)
        own = {} if job is None else job.params.fields
        fields = self.pipeline.params.fields | own
        values = {k: v for k, v in self.typed(node, computed=True).items() if k not in fields or fields[k].identifying}
        if job is None or job.params.model is None:
            return values, {}
        return {k: v for k, v in values.items() if k in own}, {k: v for k, v in values.items() if k not in own}

    def ask(self, key: tuple[str, ...], subject: Node, exit_state: str | None, asker: Node) -> bool:
        if (condition := self.pipeline.code.conditions.get(key)) is None:
            raise Fault(f"this process does not have the condition. {DEPLOY}")
        batch, name, execution_id = self.pipeline.batch, subject.name, subject.execution_id
        both = codec.dumps([self.typed(subject), self.typed(asker)])

        def call() -> bool:
            theirs, mine = map(Params, codec.loads(both))
            upstream = Upstream(
                name, theirs, exit_state, lambda: None if execution_id is None else batch.execution(execution_id)
            )
            try:
                if (answer := condition(upstream, mine)) is not None:
                    return bool(answer)
            except RepositoryUnavailable:
                raise
            except Exception as error:
                raise Fault(f"the condition raised {describe(error)}") from error
            raise Fault("the condition returned None, and not True or False")

        question = ("ask", key, asker.path, subject.path, execution_id, subject.own_state, exit_state, both)
        return self.answers.get(question, call)

    def _checked(self, job: JobDefinition, node: Node, purpose: str) -> CheckedParams:
        """A launch does not use a preview's result, since a validator may look for a file that was not there yet."""
        text = codec.dumps(taken_by(job.params, node.params))

        def call() -> CheckedParams:
            try:
                return job.params.check(codec.loads(text))
            except Exception as error:
                raise Fault(describe(error)) from error

        return self.answers.get((purpose, job.name, node.path, text), call)
