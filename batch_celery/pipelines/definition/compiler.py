"""Compiles members into a plan. The user's functions cannot be stored, so they go in `Code`, under the plan's keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from batch_celery.errors import DefinitionError
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.params import Params, ParamsModel
from batch_celery.model.settings import seconds
from batch_celery.pipelines.definition.dependencies import After, AnyOf, Requirements, as_dependencies, as_list, names
from batch_celery.pipelines.definition.members import Child, Member, Milestone, Rerun, Submit
from batch_celery.pipelines.definition.plan import (
    ROOT,
    DependencySpec,
    MemberSpec,
    Plan,
    TriggerSpec,
    condition_key,
    parent_of,
    path_of,
    subtree,
)
from batch_celery.pipelines.definition.profiles import DEFAULT_PROFILE, Profile


@dataclass(frozen=True)
class Contents:
    """What a pipeline was defined with. It is compiled again wherever the pipeline is nested."""

    members: Sequence[Child]
    after: Requirements
    triggers: Sequence[Submit]
    profile: Profile | None


@dataclass
class Code:
    """The jobs and functions of a pipeline. They exist only in a process that has defined it."""

    jobs: dict[str, JobDefinition] = field(default_factory=dict)
    params: dict[str, Callable[[Params], dict[str, Any]]] = field(default_factory=dict)
    derived: set[str] = field(default_factory=set)
    """The members whose parameters a function makes."""
    written: dict[str, set[str]] = field(default_factory=dict)
    """For the others, the names in their `params=`."""
    conditions: dict[tuple[str, ...], Callable[..., object]] = field(default_factory=dict)


def contents_of(job: object) -> Contents | None:
    """None if the job is not a pipeline."""
    return getattr(job, "contents", None)


def taken_by(model: ParamsModel, params: Mapping[str, Any]) -> dict[str, Any]:
    """The inherited parameters that a job has a use for."""
    return {name: value for name, value in params.items() if model.model is None or name in model.fields}


def files_of(children: Sequence[Child]) -> dict[str, bool]:
    """The parameters that reach a job unchanged and name its input, for a launch to make absolute."""
    members = [
        each if isinstance(each, Member) else Member(each) for each in children if not isinstance(each, Milestone)
    ]
    return {
        name: False
        for member in members
        for name in (*member.job.params.files, *files_of(as_list(member.children)))
        if not callable(member.params) and name not in member.params
    }


class Compiler:
    def __init__(self, pipeline: JobDefinition) -> None:
        self.name = pipeline.name
        self.plan: Plan = {}
        self.code = Code()
        self.open_ended: list[tuple[str, DependencySpec]] = []
        """The external dependencies on the latest run that have no `unresolved=`, each with its member's key."""
        self._add(ROOT, Member(pipeline, name="root"), DEFAULT_PROFILE)
        self.plan[ROOT]["name"] = pipeline.name
        # An external dependency on one of this pipeline's own jobs means another run of it, such as last night's. That
        # run has other parameters, so they must not be matched.
        own = {self.plan[key]["definition"] for key in subtree(self.plan, ROOT)}
        for dependency in (
            dependency for spec in self.plan.values() for dependency in spec["needs"] if dependency["target"] in own
        ):
            dependency.pop("implied", None)

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise DefinitionError(f"Pipeline {self.name!r}: {repr(key) if key else 'it'} {problem}.")

    def _child(self, parent: str, child: Child, profile: Profile) -> str:
        member = child if isinstance(child, Member | Milestone) else Member(child)
        if (key := path_of(parent, str(member.name))) in self.plan:
            self.refuse(key, "is there twice. Give one of them a name= of its own")
        self._add(key, member, profile)
        return key

    def _add(self, key: str, member: Member | Milestone, outer: Profile) -> None:
        with_job = member if isinstance(member, Member) else None
        inner = contents_of(with_job and with_job.job) or Contents((), (), (), None)
        profile = member.profile or inner.profile or outer
        if not isinstance(profile, Profile) or not isinstance(member.translate, Mapping):
            self.refuse(key, "takes a Profile for profile=, and a dict for translate=")
        groups = [after for after in (member.after, inner.after) if as_dependencies(after)]
        if len(groups) > 1 and any(isinstance(after, AnyOf) for after in groups):
            self.refuse(key, "has dependencies of its own and more from its place, with AnyOf. Use a Milestone")
        spec = self.plan[key] = MemberSpec(
            name=str(member.name),
            definition=with_job.job.name if with_job else str(member.name),
            kind="milestone" if with_job is None else "pipeline" if contents_of(with_job.job) else "job",
            profile=profile.describe(),
            any=any(isinstance(after, AnyOf) for after in groups),
            needs=[self._dependency(key, each) for after in groups for each in as_dependencies(after)],
            children=[],
            submits=[],
            triggers=[],
            ignore=names(member.ignore),
            translate=dict(member.translate),
            new=bool(with_job and with_job.new),
            shared=bool(with_job and with_job.shared),
        )
        self._check(key, spec)
        if spec["shared"] and with_job and with_job.submits:
            self.refuse(key, "has shared=True and submits=, but only one run could get its children. Keep one")
        if with_job is None:
            self.code.params[key] = dict
        else:
            self._keep_code(key, with_job)
            children = [*inner.members, *as_list(with_job.children)]
            spec["children"] = [self._child(key, child, profile) for child in children]
            spec["submits"] = [self._child(key, child, profile) for child in as_list(with_job.submits)]
            if spec["kind"] != "job" and (spec["submits"] or with_job.new or with_job.shared):
                self.refuse(key, "is a pipeline, but submits=, new= and shared= are for jobs")
        for trigger in [*inner.triggers, *as_list(member.triggers)]:
            child = None
            if isinstance(trigger, Submit) and trigger.at != "final":
                child = self._child(key, trigger.child, profile)
            elif isinstance(trigger, Submit):
                if key == ROOT:
                    self.refuse(key, 'has no siblings, so it cannot submit at="final". Use at="before_final"')
                child = self._child(parent_of(key), trigger.child, outer)
            spec["triggers"].append(self._trigger(key, trigger, child))

    def _check(self, key: str, spec: MemberSpec) -> None:
        own = [dependency["name"] for dependency in spec["needs"]]
        if len(set(own)) < len(own):
            twice = next(name for name in own if own.count(name) > 1)
            self.refuse(key, f"has two dependencies named {twice!r}. Keep one, or give each a name=")

    def _keep_code(self, key: str, member: Member) -> None:
        model, nested = member.job.params, contents_of(member.job) is not None
        submitting = any(isinstance(each, Submit) for each in as_list(member.triggers))
        is_leaf = not (nested or member.children or member.submits or submitting)
        if isinstance(member.params, Mapping) and is_leaf:
            model.check_names(member.params)

        def params(inherited: Params) -> dict[str, Any]:
            merged = dict(inherited) | dict(member.params(inherited) if callable(member.params) else member.params)
            if is_leaf:
                model.check_names({name: value for name, value in merged.items() if name not in inherited})
            # A job's parameters are checked only when it starts, because one may name a file that an earlier member has
            # yet to write.
            return merged | model.check(taken_by(model, merged)).values if nested else merged

        if key != ROOT:
            self.code.params[key] = params
            self.code.jobs[key] = member.job
        if callable(member.params):
            self.code.derived.add(key)
        else:
            self.code.written[key] = set(member.params)

    def _dependency(self, key: str, after: After) -> DependencySpec:
        name = after.name or after.target
        required = after.required.job if isinstance(after.required, Member) else after.required
        if after.wait == "job_final" and (isinstance(required, Milestone) or contents_of(required)):
            self.refuse(key, f'waits for "job_final" of {after.target!r}, which is not a job. Leave wait= out')
        if after.search == "external":
            model = getattr(required, "params", None)
            for param in names(after.same or ()) if isinstance(model, ParamsModel) and model.model else ():
                if param not in model.fields:  # type: ignore[union-attr]
                    self.refuse(key, f"needs the same {param!r} as {after.target!r}, which has no such parameter")
        functions = {"when": after.when, "where": after.where}
        functions |= {f"state {state}": function for state, function in after.conditions.items()}
        given = {role: function for role, function in functions.items() if function is not None}
        self.code.conditions |= {(key, name, role): function for role, function in given.items()}
        spec = DependencySpec(
            name=name,
            target=after.target,
            select=after.select or ("final" if after.states else "all_reachable"),
            states=names(after.conditions),
            conditions=sorted(given),
            wait=after.wait,
            search=after.search,
            unresolved=after.unresolved or "defer",
            same=names(after.same or ()),
            within=None if after.within is None else seconds(after.within, "within"),
            profile=after.profile.describe() if after.profile else None,
        )
        if after.search != "internal" and after.same is None and after.within is None and after.where is None:
            spec["implied"] = True
        if after.unresolved is None and after.search == "external" and after.within is None and after.where is None:
            self.open_ended.append((key, spec))
        return spec

    def _trigger(self, key: str, trigger: Rerun | Submit, child: str | None) -> TriggerSpec:
        spec = self.plan[key]
        if not isinstance(trigger, Rerun | Submit):
            self.refuse(key, f"has the trigger {trigger!r:.80}. Use Rerun or Submit")
        rerun = trigger if isinstance(trigger, Rerun) else None
        if rerun and spec["kind"] != "job":
            self.refuse(key, "has a Rerun, which is only for a job that ends in a restartable state")
        compiled = TriggerSpec(
            child=child,
            at=trigger.at if isinstance(trigger, Submit) else "ended",
            on=names(trigger.on),
            when=trigger.when is not None,
            limit=trigger.limit,
            delay=seconds(rerun.delay, "delay", zero=True) if rerun else 0.0,
            then=rerun.then if rerun else None,
        )
        if trigger.when is not None:
            self.code.conditions[condition_key(key, len(spec["triggers"]), compiled)] = trigger.when
        return compiled
