"""Calls a pipeline's parameter functions, validators and conditions, always through a `CallCache`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from batch_celery.errors import RepositoryUnavailable
from batch_celery.model import codec, limits
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.params import CheckedParams, Params
from batch_celery.model.results import describe
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.compiled import CompiledPipeline
from batch_celery.pipelines.definition.compiler import taken_by
from batch_celery.pipelines.definition.upstream import Upstream
from batch_celery.pipelines.rules.environment import MemberError
from batch_celery.pipelines.rules.records import MemberRecord

DEPLOY = "Deploy the same code to every worker, then restart the pipeline."


class CachedUserCode:
    """Implements the rules' `UserCode`, which describes the methods."""

    def __init__(self, pipeline: CompiledPipeline, cache: CallCache) -> None:
        self.pipeline, self.cache = pipeline, cache

    def params(self, key: str, inherited: Mapping[str, Any]) -> dict[str, Any]:
        if (function := self.pipeline.code.params.get(key)) is None:
            raise MemberError(f"This process has no member {key!r}. {DEPLOY}")
        text = codec.dumps(inherited)

        def call() -> str:
            try:
                return codec.dumps(function(Params(codec.loads(text))), "params", limits.PARAMS_BYTES)
            except Exception as error:
                raise MemberError(f"The parameters of {key!r} could not be made. {describe(error)}") from error

        return dict(codec.loads(self.cache.get(("params", self.pipeline.name, key, text), call)))

    def time_dependent(self, member: MemberRecord, inherited: Mapping[str, Any]) -> dict[str, Any]:
        code = self.pipeline.code
        written = () if member.key in code.derived else {*inherited, *code.written.get(member.key, ())}
        with suppress(MemberError):
            again = self.params(member.key, inherited)
            return {k: v for k, v in member.params.values.items() if k not in written and again.get(k, v) != v}
        return {}

    def for_launch(self, member: MemberRecord) -> tuple[JobDefinition, CheckedParams]:
        if (job := self.pipeline.code.jobs.get(member.key)) is None or job.name != member.definition:
            raise MemberError(f"This process has no member {member.key!r} that runs {member.definition!r}. {DEPLOY}")
        return job, self._checked(job, member, "launch")

    def typed(self, member: MemberRecord, *, computed: bool = False) -> dict[str, Any]:
        job = self.pipeline.batch.jobs.get(member.definition)
        if job is not None and member.kind == "job" and member.execution_id is None:
            # If the parameters are invalid, the job's launch reports it.
            with suppress(MemberError):
                values, fields = self._checked(job, member, "preview").values, job.params.fields
                known = {
                    k: v for k, v in values.items() if computed or k in member.params.values or not fields[k].factory
                }
                return member.params.values | known
        return member.params.values | member.params.converted

    def identifying(self, member: MemberRecord) -> tuple[dict[str, Any], dict[str, Any]]:
        job = None if member.kind == "milestone" else self.pipeline.batch.jobs.get(member.definition)
        own = {} if job is None else job.params.fields
        fields = self.pipeline.params.fields | own
        values = {
            k: v for k, v in self.typed(member, computed=True).items() if k not in fields or fields[k].identifying
        }
        if job is None or job.params.model is None:
            return values, {}
        return {k: v for k, v in values.items() if k in own}, {k: v for k, v in values.items() if k not in own}

    def ask(self, key: tuple[str, ...], subject: MemberRecord, exit_state: str | None, dependent: MemberRecord) -> bool:
        if (condition := self.pipeline.code.conditions.get(key)) is None:
            raise MemberError(f"this process does not have the condition. {DEPLOY}")
        batch, name, execution_id = self.pipeline.batch, subject.name, subject.execution_id
        both = codec.dumps([self.typed(subject), self.typed(dependent)])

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
                raise MemberError(f"the condition raised {describe(error)}") from error
            raise MemberError("the condition returned None, and not True or False")

        cache_key = ("ask", key, dependent.path, subject.path, execution_id, subject.own.state, exit_state, both)
        return self.cache.get(cache_key, call)

    def _checked(self, job: JobDefinition, member: MemberRecord, purpose: str) -> CheckedParams:
        """Validate a member's parameters.

        `purpose` keeps a launch from reusing an earlier result. A validator may look for a file that is there only now.
        """
        text = codec.dumps(taken_by(job.params, member.params.values))

        def call() -> CheckedParams:
            try:
                return job.params.check(codec.loads(text))
            except Exception as error:
                raise MemberError(describe(error)) from error

        return self.cache.get((purpose, job.name, member.path, text), call)
