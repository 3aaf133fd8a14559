"""Adding members to a run, and binding each dependency to the nearest member that it can mean."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from batch_celery.errors import LaunchRefused
from batch_celery.model.text import suggest
from batch_celery.pipelines.definition.plan import DependencySpec, Plan, path_of
from batch_celery.pipelines.definition.resolution import by_name, nearest
from batch_celery.pipelines.rules.environment import UserCode
from batch_celery.pipelines.rules.records import (
    Children,
    DependencyRecord,
    DependencyState,
    MemberParams,
    MemberRecord,
    Ranking,
    RootRecord,
    count,
)
from batch_celery.pipelines.rules.run_state import RunState

_UNBOUND = {
    "ignore": DependencyState.DROPPED,
    "suspend": DependencyState.DROPPED,
    "defer": DependencyState.DEFERRED,
    "defer_ignore": DependencyState.OPTIONAL,
}


class UnresolvedDependency(LaunchRefused):
    """A dependency matches no member of the pipeline, or several that are equally near."""


@dataclass
class Expansion:
    members: list[MemberRecord]
    bound: list[DependencyRecord]
    """The dependencies, new or old, that now have another required member."""


def resolve(
    plan: Plan, member: MemberRecord, spec: DependencySpec, candidates: Iterable[MemberRecord], *, strict: bool
) -> MemberRecord | None:
    """The member that a dependency means, if any. With `strict`, finding none raises if `unresolved` is "error"."""
    found = [] if spec["search"] == "external" else nearest(member, candidates)
    if len(found) > 1:
        raise UnresolvedDependency(
            f"{member.label!r} requires {spec['target']!r}, which is ambiguous: {found[0].label!r} and "
            f"{found[1].label!r} are equally near. Give them names of their own, or require their parent."
        )
    if strict and not found and spec["search"] == "internal" and spec["unresolved"] == "error":
        raise UnresolvedDependency(
            f"{member.label!r} requires {spec['target']!r}, which is not in the pipeline."
            f"{suggest(spec['target'], (each['name'] for each in plan.values()))} Add it, use External if it "
            'is launched elsewhere, or say unresolved="defer" if it is submitted later.'
        )
    return found[0] if found else None


def expand(
    plan: Plan,
    run: RunState,
    user_code: UserCode,
    now: datetime,
    parent: MemberRecord | None,
    key: str,
    path: str,
    params: Mapping[str, Any],
) -> Expansion:
    """Add a member with its static descendants. If it raises, it has changed nothing."""
    members = make_members(
        plan, user_code, now, parent, key, path, params, 0 if parent is None else run.root.member_count
    )
    new = by_name(members)

    def called(spec: DependencySpec) -> list[MemberRecord]:
        return [*run.called(spec["target"]), *new.get(spec["target"], ())]

    fresh = [
        (member, position, resolve(plan, member, spec, called(spec), strict=True))
        for member in members
        for position, spec in enumerate(plan[member.key]["needs"])
    ]
    rebound = []
    for dependency in [dependency for name in new for dependency in run.dependencies.find("target", name)]:
        member = run.members[dependency.member_id]
        spec = plan[member.key]["needs"][dependency.position]
        if spec["search"] != "external" and not member.waits.passed and not member.state.is_closed:
            required = resolve(plan, member, spec, called(spec), strict=False)
            if required is not None and required.id != dependency.required_id:
                rebound.append((dependency, required))

    attach(run, parent, members)
    bound = [add_dependency(plan, run, *each) for each in fresh]
    for dependency, required in rebound:
        _bind(run, dependency, required)
    for member in members:
        ignore_by_name(plan, run, member)
    return Expansion(
        members,
        [dependency for dependency in bound if dependency.required_id is not None]
        + [dependency for dependency, _ in rebound],
    )


def make_members(
    plan: Plan,
    user_code: UserCode,
    now: datetime,
    parent: MemberRecord | None,
    key: str,
    path: str,
    params: Mapping[str, Any],
    first_id: int,
) -> list[MemberRecord]:
    """Make a member and its static descendants, parents first. `params` override what the member would inherit."""
    members: list[MemberRecord] = []
    pending = [(parent, key, path)]
    for above, own_key, own_path in pending:
        spec, given = plan[own_key], {} if members else dict(params)
        values = user_code.params(own_key, above.params.values | given) | given if above else given
        member = (MemberRecord if above else RootRecord)(
            id=first_id + len(members),
            name=spec["name"],
            definition=spec["definition"],
            kind=spec["kind"],
            key=own_key,
            path=own_path,
            ancestor_ids=[*above.ancestor_ids, above.id] if above else [],
            created_at=now,
            params=MemberParams(values, submitted=given if above else {}),
            children=Children(total=len(spec["children"]), open=len(spec["children"])),
            ranking=Ranking(spec["profile"]),
        )
        members.append(member)
        pending += [(member, child, path_of(own_path, plan[child]["name"])) for child in spec["children"]]
    return members


def attach(run: RunState, parent: MemberRecord | None, members: list[MemberRecord]) -> None:
    for member in members:
        run.members.track(member)
    run.root.member_count += len(members)
    if parent is not None:
        parent.children.total += 1
        parent.children.open += 1


def add_dependency(
    plan: Plan,
    run: RunState,
    member: MemberRecord,
    position: int,
    required: MemberRecord | None,
    dependency_id: int | None = None,
) -> DependencyRecord:
    spec = plan[member.key]["needs"][position]
    dependency = DependencyRecord(
        run.root.dependency_count if dependency_id is None else dependency_id,
        member.id,
        spec["target"],
        position=position,
    )
    dependency.external = required is None and spec["search"] != "internal"
    run.root.dependency_count += dependency_id is None
    run.dependencies.track(dependency)
    run.register(dependency)
    if dependency.external:
        return dependency
    if required is not None:
        _bind(run, dependency, required)
    else:
        run.set_status(dependency, _UNBOUND[spec["unresolved"]], "it is not in the pipeline")
        if spec["unresolved"] == "suspend" and not member.state.is_closed:
            member.suspended, member.note = "subtree", f"It was suspended because there is no {dependency.target!r}."
    return dependency


def _bind(run: RunState, dependency: DependencyRecord, required: MemberRecord) -> None:
    if dependency.external:
        member = run.members[dependency.member_id]
        member.waits.external_ids.remove(dependency.id)
        dependency.external = False
        count(member.waits.internal_counts, dependency.state, 1)
    dependency.required_id, dependency.found, dependency.found_execution_id = required.id, required.label, None
    dependency.found_pipeline_id = dependency.found_member_id = None
    run.set_status(dependency, DependencyState.OPEN)


def ignore_by_name(plan: Plan, run: RunState, member: MemberRecord) -> None:
    for dependency_id in ignored_by_name(plan, run, member):
        member.waits.ignored_in_subtree.append(dependency_id)
        run.members[run.dependencies[dependency_id].member_id].waits.ignore_count += 1


def ignored_by_name(plan: Plan, run: RunState, member: MemberRecord) -> list[int]:
    """The inherited dependencies that a member's `ignore=` names."""
    ignored = plan[member.key]["ignore"]
    return [
        dependency.id
        for ancestor in (run.path_to(member)[:-1] if ignored else ())
        for dependency in run.dependencies.find("member_id", ancestor.id)
        if plan[ancestor.key]["needs"][dependency.position]["name"] in ignored
    ]
