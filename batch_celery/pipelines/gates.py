"""Whether a member's dependencies, its own and those that it inherits, let it start."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from batch_celery.pipelines.ledger import DependencyState as S
from batch_celery.pipelines.ledger import Need, Node
from batch_celery.pipelines.verdicts import Judge


class Gate(Enum):
    """What a group of dependencies says. Of several groups, the one that is first here decides.

    A failure outranks a cancellation, so the outcome is the same in whichever order the two arrive.
    """

    BROKEN = auto()
    LOST = auto()
    BLOCKED = auto()
    INSIDE = auto()
    """It waits for other members."""
    OUTSIDE = auto()
    """It waits for a run outside the pipeline, and for nothing else."""
    OPEN = auto()


@dataclass
class Group:
    """The dependencies that one member declared, without those that the member under test ignores."""

    declarer: Node
    any: bool
    inside: Counter[str]
    outside: list[Need]


def groups_of(judge: Judge, node: Node) -> list[Group]:
    ledger = judge.ledger
    ignored = [ledger.needs[need_id] for need_id in ledger.ignored_by(node)]
    return [
        Group(
            declarer,
            judge.plan[declarer.key]["any"],
            Counter(declarer.tally)
            - Counter(need.state for need in ignored if need.member_id == declarer.id and not need.external),
            [ledger.needs[each] for each in declarer.externals if ledger.needs[each] not in ignored],
        )
        for declarer in ledger.lineage(node)
        if declarer.tally or declarer.externals
    ]


def decide(groups: list[Group]) -> Gate:
    """An external run that failed counts only once nothing else is open, since a later run may take its place."""
    gates = [_any(group) if group.any else _all(group.inside) for group in groups]
    outside = Counter[str](need.state for group in groups if not group.any for need in group.outside)
    if outside[S.BROKEN]:
        return Gate.BROKEN
    if (gate := min(gates, key=lambda each: each.value, default=Gate.OPEN)) is not Gate.OPEN:
        return gate
    if outside[S.OPEN]:
        return Gate.OUTSIDE
    return Gate.OUTSIDE if (gate := _all(outside)) is Gate.INSIDE else gate


def overdue(groups: list[Group]) -> list[Need]:
    """For a member that waits outside: the dependencies that have found nothing, now that nothing else is open."""
    strict = [need for group in groups if not group.any for need in group.outside]
    if any(_any(group) is not Gate.OPEN for group in groups if group.any) or any(n.state is S.OPEN for n in strict):
        return []
    return [need for need in strict if need.state is S.DEFERRED]


def _all(states: Counter[str]) -> Gate:
    order = ((S.BROKEN, Gate.BROKEN), (S.FAILED, Gate.LOST), (S.CANCELLED, Gate.BLOCKED))
    waiting = ((S.OPEN, Gate.INSIDE), (S.DEFERRED, Gate.INSIDE))
    return next((gate for state, gate in (*order, *waiting) if states[state]), Gate.OPEN)


def _any(group: Group) -> Gate:
    outside = Counter[str](need.state for need in group.outside)
    states = group.inside + outside
    if states[S.BROKEN]:
        return Gate.BROKEN
    if states[S.FULFILLED]:
        return Gate.OPEN
    for counts, gate in ((outside, Gate.OUTSIDE), (group.inside, Gate.INSIDE)):
        if counts[S.OPEN] or counts[S.DEFERRED] or counts[S.OPTIONAL]:
            return gate
    return Gate.BLOCKED if states[S.CANCELLED] else Gate.LOST if states[S.FAILED] else Gate.OPEN
