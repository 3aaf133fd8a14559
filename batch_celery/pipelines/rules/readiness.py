"""Whether a member's dependencies, its own and those that it inherits, let it start."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from batch_celery.pipelines.rules.records import DependencyRecord, DependencyState, MemberRecord
from batch_celery.pipelines.rules.run_state import RunState


class Readiness(Enum):
    """The result of a group of dependencies. If a member has several groups, the result that is listed first wins.

    A failure outranks a cancellation, so the result is the same in whichever order the two arrive.
    """

    BROKEN = auto()
    """A dependency could not be checked, as when its condition raised."""
    FAILED = auto()
    """A dependency has failed, so the member is skipped if it can be."""
    BLOCKED = auto()
    """A required member was cancelled."""
    WAITS_INSIDE = auto()
    """It waits for other members."""
    WAITS_OUTSIDE = auto()
    """It waits for a run outside the pipeline, and for nothing else."""
    MET = auto()


@dataclass
class DependencyGroup:
    """The dependencies that one member declared, without those that the member being checked ignores."""

    declarer: MemberRecord
    any: bool
    internal: Counter[str]
    external: list[DependencyRecord]
    awaits_repeat: bool
    """A member that it requires is being run again. It must not start on what another has done before."""


def groups_of(run: RunState, member: MemberRecord) -> list[DependencyGroup]:

    ignored = [run.dependencies[dependency_id] for dependency_id in run.ignored_by(member)]
    return [
        DependencyGroup(
            declarer,
            run.plan[declarer.key]["any"],
            Counter(declarer.waits.internal_counts)
            - Counter(each.state for each in ignored if each.member_id == declarer.id and not each.external),
            [run.dependencies[each] for each in declarer.waits.external_ids if run.dependencies[each] not in ignored],
            any(
                dependency.state in (DependencyState.OPEN, DependencyState.DEFERRED) and dependency not in ignored
                for each in declarer.waits.repeated_ids
                for dependency in run.dependencies.find("id", each)
            ),
        )
        for declarer in run.path_to(member)
        if declarer.waits.internal_counts or declarer.waits.external_ids
    ]


def decide(groups: list[DependencyGroup]) -> Readiness:
    """Combine the groups.

    A failed external run counts only when nothing else is open, as a later run may replace it.
    """
    decisions = [_any(group) if group.any else _all(group.internal) for group in groups]
    outside = Counter[str](dependency.state for group in groups if not group.any for dependency in group.external)
    if outside[DependencyState.BROKEN]:
        return Readiness.BROKEN
    if (decision := min(decisions, key=lambda each: each.value, default=Readiness.MET)) is not Readiness.MET:
        return decision
    if outside[DependencyState.OPEN]:
        return Readiness.WAITS_OUTSIDE
    return Readiness.WAITS_OUTSIDE if (decision := _all(outside)) is Readiness.WAITS_INSIDE else decision


def overdue(groups: list[DependencyGroup]) -> list[DependencyRecord]:
    """The external dependencies that have found no run, if they are all that the member still waits for."""
    strict = [dependency for group in groups if not group.any for dependency in group.external]
    waits_for_any_of = any(_any(group) is not Readiness.MET for group in groups if group.any)
    if waits_for_any_of or any(each.state is DependencyState.OPEN for each in strict):
        return []
    return [dependency for dependency in strict if dependency.state is DependencyState.DEFERRED]


def _all(states: Counter[str]) -> Readiness:
    order = (
        (DependencyState.BROKEN, Readiness.BROKEN),
        (DependencyState.FAILED, Readiness.FAILED),
        (DependencyState.CANCELLED, Readiness.BLOCKED),
    )
    waiting = ((DependencyState.OPEN, Readiness.WAITS_INSIDE), (DependencyState.DEFERRED, Readiness.WAITS_INSIDE))
    return next((decision for state, decision in (*order, *waiting) if states[state]), Readiness.MET)


def _any(group: DependencyGroup) -> Readiness:
    outside = Counter[str](dependency.state for dependency in group.external)
    states = group.internal + outside
    if states[DependencyState.BROKEN]:
        return Readiness.BROKEN
    if group.awaits_repeat:
        return Readiness.WAITS_INSIDE
    if states[DependencyState.FULFILLED]:
        return Readiness.MET
    for counts, decision in ((outside, Readiness.WAITS_OUTSIDE), (group.internal, Readiness.WAITS_INSIDE)):
        if counts[DependencyState.OPEN] or counts[DependencyState.DEFERRED] or counts[DependencyState.OPTIONAL]:
            return decision
    if states[DependencyState.CANCELLED]:
        return Readiness.BLOCKED
    return Readiness.FAILED if states[DependencyState.FAILED] else Readiness.MET
