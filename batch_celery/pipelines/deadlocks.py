"""Runs that would wait for each other through their external dependencies.

The run that was launched first gives way: it passes over the run that waits for it, and takes the one before.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from batch_celery.pipelines.ledger import DependencyState, MemberState, Need, Node

if TYPE_CHECKING:
    from batch_celery.pipelines.verdicts import Judge
    from batch_celery.pipelines.world import Candidate

_COULD_BE_MET = (DependencyState.FULFILLED, DependencyState.DEFERRED, DependencyState.OPTIONAL)


class _Event(NamedTuple):
    """Something that can be waited for: a member's start or end, a dependency, or one dependency of an AnyOf."""

    pipeline_id: int
    kind: Literal["start", "end", "need", "any"]
    id: int
    declarer_id: int = 0


def gives_way(judge: Judge, need: Need, candidate: Candidate, behind: set[str]) -> bool:
    """Whether a dependency must pass over a run. If it is for another pipeline to give way, that one is told.

    `behind` collects, over one search, the paths of this pipeline's members that wait for the dependency.
    """
    own_id, other_id, node = judge.world.pipeline_id, candidate.pipeline_id, candidate.node
    if other_id is None or node.state.is_closed:
        return False
    if _is_queued_behind(judge, need, candidate):
        twin = judge.ledger.at(node.path)
        if node.path in behind or (twin is not None and _Waits(judge, need, own_id, twin.id).cycle()):
            behind.add(node.path)
            return True
    if candidate.member_id is None or (other_id < own_id and not judge.world.verifying):
        return False
    waits = _Waits(judge, need, other_id, candidate.member_id)
    cycle = waits.cycle()
    needs = [(run, waits.run(run).ledger.needs[need_id]) for run, kind, need_id, _ in cycle if kind == "need"]
    first = min((run for run, each in needs if each.external), default=None)
    if first is not None and first != own_id:
        judge.world.alert(first, {each.target for run, each in needs if run == first and each.external})
    return first == own_id


def _is_queued_behind(judge: Judge, need: Need, candidate: Candidate) -> bool:
    """Whether a later run of this pipeline waits for this one by the same dependency, or will once it has opened."""
    other_id, dependent = candidate.pipeline_id or 0, judge.ledger.nodes[need.member_id]
    if other_id < judge.world.pipeline_id or candidate.pipeline_name != judge.ledger.root.name:
        return False
    # A condition may choose another run for it, such as that of the day before.
    if "where" in judge.spec(need)["conditions"]:
        return False
    # It may have gone ahead before this run's launch committed, or because an operator let it.
    twin = candidate.node if candidate.node.path == dependent.path and candidate.node.id >= 0 else None
    twin = twin or judge.world.member_of(other_id, dependent.path)
    return twin is None or not twin.passed


class _Waits:
    """Who waits for whom, across pipelines, if `need` were bound to the given member."""

    def __init__(self, judge: Judge, need: Need, pipeline_id: int, member_id: int) -> None:
        self.judge, self.need, self.bound = judge, need, (pipeline_id, member_id)

    def run(self, pipeline_id: int) -> Judge:
        return self.judge if pipeline_id == self.judge.world.pipeline_id else self.judge.world.other(pipeline_id)

    def cycle(self) -> set[_Event]:
        """The events that can never happen, and that both wait for the dependency and are waited for by it."""
        origin = _Event(self.judge.world.pipeline_id, "need", self.need.id)
        awaited: dict[_Event, set[_Event]] = {}
        waiting: dict[_Event, set[_Event]] = defaultdict(set)
        pending = [origin]
        for event in pending:
            if event not in awaited:
                awaited[event] = set(self._awaited(event))
                pending += awaited[event]
                for each in awaited[event]:
                    waiting[each].add(event)
        left = {event: min(len(found), 1) if event.kind == "any" else len(found) for event, found in awaited.items()}
        possible = [event for event, count in left.items() if not count]
        for event in possible:
            for each in waiting[event]:
                left[each] -= 1
                possible += [each] if left[each] == 0 else []
        stuck = awaited.keys() - possible
        return _reached(origin, awaited, stuck) & _reached(origin, waiting, stuck)

    def _awaited(self, event: _Event) -> Iterable[_Event]:
        run = self.run(event.pipeline_id)
        if event.kind == "need":
            return self._required(run, event.pipeline_id, run.ledger.needs[event.id])
        # A pipeline that has yet to open has no members, and one that was restarted may have lost some.
        node = next(iter(run.ledger.nodes.find("id", event.id)), None)
        if node is None or node.state.is_closed or node.cancelling:
            return []
        if event.kind == "end":
            children = run.ledger.nodes.find("parent_id", node.id) if node.open_children else []
            return [event._replace(kind="start"), *(event._replace(id=child.id) for child in children)]
        if event.kind == "any":
            needs = self._needs(run, node, event.declarer_id)
            can_be_met = any(each is not self.need and each.state in _COULD_BE_MET for each in needs)
            return [] if can_be_met else self._open(event.pipeline_id, needs)
        if node.state is MemberState.RUNNING:
            return [_Event(each, "end", 0) for each in run.world.step_pipelines.get(node.execution_id or 0, ())]
        found = []
        for declarer in () if node.passed else run.ledger.lineage(node):
            if run.plan[declarer.key]["any"]:
                found.append(event._replace(kind="any", declarer_id=declarer.id))
            elif declarer.tally or declarer.externals:
                found += self._open(event.pipeline_id, self._needs(run, node, declarer.id))
        return found

    def _required(self, run: Judge, own_id: int, need: Need) -> list[_Event]:
        outside = self.bound if need is self.need else (need.found_pipeline_id, need.found_member_id)
        pipeline_id, member_id = outside if need.external else (own_id, need.required_id)
        if pipeline_id is None or member_id is None:
            return []
        is_job = any(each.kind == "job" for each in self.run(pipeline_id).ledger.nodes.find("id", member_id))
        return [_Event(pipeline_id, "start" if is_job and run.spec(need)["wait"] == "job_final" else "end", member_id)]

    def _needs(self, run: Judge, node: Node, declarer_id: int) -> list[Need]:
        ignored = run.ledger.ignored_by(node)
        return [each for each in run.ledger.needs.find("member_id", declarer_id) if each.id not in ignored]

    def _open(self, pipeline_id: int, needs: list[Need]) -> list[_Event]:
        chosen = (each for each in needs if each is self.need or each.state is DependencyState.OPEN)
        return [_Event(pipeline_id, "need", each.id) for each in chosen]


def _reached(origin: _Event, edges: Mapping[_Event, set[_Event]], within: set[_Event]) -> set[_Event]:
    found: set[_Event] = set()
    pending = [origin] if origin in within else []
    for event in pending:
        new = (edges[event] & within) - found
        found |= new
        pending += new
    return found
