"""The changes of definition that a restart refuses. Each answer completes the refusal, and says what to do."""

from collections.abc import Iterable

from batch_celery.model.graph import Graph
from batch_celery.pipelines.definition.plan import ROOT, Kind, Plan, ProfileSpec, is_pipeline, parent_of
from batch_celery.pipelines.rules.records import MemberRecord, MemberState

_WITHOUT_PROFILE: dict[str, Kind] = {"COMPLETED": "final", "SKIPPED": "final"}


def kind_problem(earlier: Graph, graph: Graph) -> str | None:
    if is_pipeline(earlier) == is_pipeline(graph):
        return None
    was = "was a job, and is now a pipeline" if is_pipeline(graph) else "was a pipeline, and is now a job"
    return f"it {was}, so its finished work would be repeated. Put it back until this instance has completed."


def member_problem(old: Plan, new: Plan, members: Iterable[MemberRecord]) -> str | None:
    """Why members that follow the `old` plan cannot go on with the `new` one."""
    kept = kept_keys(old, new)
    added = [key for key, spec in new.items() if key not in kept and spec["kind"] == "job"]
    for member in members:
        key = member.key
        if member.state is MemberState.CANCELLED:
            continue
        places = [key] if key in kept else [each for each in added if _can_move(old, key, new, each)]
        # A submitted child counts even before it has started, because nothing would submit it again.
        has_work = old[key]["kind"] == "job" and (member.instance_id is not None or not _is_static(old, key))
        if has_work and added and not places:
            return _perhaps_renamed(member, added)
        for place in places:
            if problem := _lost_state(member, old[key]["profile"], new[place]["profile"]):
                return problem
    return None


def kept_keys(old: Plan, new: Plan) -> set[str]:
    """The keys that stand for the same member in both plans. A plan has parents before children."""
    kept = {ROOT}
    for key in (each for each in old if each and each in new):
        parent = parent_of(key)
        alike = all(old[key][part] == new[key][part] for part in ("definition", "kind"))
        if parent in kept and alike and (key in old[parent]["children"]) == (key in new[parent]["children"]):
            kept.add(key)
    return kept


def _is_static(plan: Plan, key: str) -> bool:
    parent = parent_of(key)
    return not key or (key in plan[parent]["children"] and _is_static(plan, parent))


def _can_move(old: Plan, key: str, new: Plan, place: str) -> bool:
    """Whether a new member can carry on a removed one's work. The children that a step submitted cannot follow."""
    is_static = _is_static(old, key) and _is_static(new, place)
    return old[key]["definition"] == new[place]["definition"] and is_static and not old[key]["submits"]


def _perhaps_renamed(member: MemberRecord, added: list[str]) -> str:
    return (
        f"its member {member.path!r} has begun its work, but the pipeline no longer has it, and has gained "
        f"{', '.join(map(repr, added[:5]))}. If that is the same work under another name, it would be done twice: put "
        f"the old name back until this instance has completed. If it is other work, keep {member.path!r} as well until "
        "then. It is not run again once it has finished, and can be cancelled otherwise."
    )


def _lost_state(member: MemberRecord, was: ProfileSpec, profile: ProfileSpec) -> str | None:
    """Refuse a new profile that lacks the member's exit state or changes its kind, as dependents would misread it."""
    before, after = (_WITHOUT_PROFILE if p is None else {s["name"]: s["kind"] for s in p} for p in (was, profile))
    state = member.own.state or (member.exit_state if member.closed_at else None)
    if was == profile or state is None or state in member.ranking.warnings:
        return None
    kind = before.get(state, "restartable" if was is None and state in ("FAILED", "STOPPED") else "final")
    if kind == "restartable" or after.get(state) == kind:
        return None
    return (
        f"its member {member.path!r} has ended {state}, which is not a {kind} state of its new profile. Keep that "
        "state in the profile until this instance has completed."
    )
