"""Finds runs that would wait for each other through their external dependencies.

The run that was launched first gives way. Its dependency passes over the run that waits for it, and takes the run
before that one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from batch_celery.pipelines.rules.environment import Candidate, Environment
from batch_celery.pipelines.rules.records import ROOT_ID, DependencyRecord, DependencyState, MemberRecord, MemberState
from batch_celery.pipelines.rules.run_state import RunState

_COULD_BE_MET = (DependencyState.FULFILLED, DependencyState.DEFERRED, DependencyState.OPTIONAL)


class _Event(NamedTuple):
    """Something that can be waited for: a member's start or end, a dependency, or one dependency of an AnyOf."""

    pipeline_id: int
    kind: Literal["start", "end", "dependency", "any"]
    id: int
    declarer_id: int = 0


def gives_way(
    own: RunState, environment: Environment, dependency: DependencyRecord, candidate: Candidate, behind: set[str]
) -> bool:
    """Whether a dependency must pass over a candidate. If another pipeline must give way instead, it is alerted.

    One search shares `behind` between its candidates. It holds the paths of the members that are already known to wait
    for this dependency, so that the cycle is looked for only once.
    """
    own_id, other_id, member = environment.pipeline_id, candidate.pipeline_id, candidate.member
    if other_id is None or member.state.is_closed:
        return False
    if _is_queued_behind(own, environment, dependency, candidate):
        counterpart = own.at(member.path)
        if member.path in behind or (
            counterpart is not None and _Waits(own, environment, dependency, own_id, counterpart.id).cycle()
        ):
            behind.add(member.path)
            return True
    if candidate.member_id is None or (other_id < own_id and not environment.verifying):
        return False
    waits = _Waits(own, environment, dependency, other_id, candidate.member_id)
    cycle = waits.cycle()
    found = [(e.pipeline_id, waits.run(e.pipeline_id).dependencies[e.id]) for e in cycle if e.kind == "dependency"]
    external = [(pipeline_id, each.target) for pipeline_id, each in found if each.external]
    first = min((pipeline_id for pipeline_id, _ in external), default=None)
    if first is not None and first != own_id:
        environment.alert(first, {target for pipeline_id, target in external if pipeline_id == first})
    return first == own_id


def _is_queued_behind(
    own: RunState, environment: Environment, dependency: DependencyRecord, candidate: Candidate
) -> bool:
    """Whether the candidate is in a later run of this pipeline, which waits for this run by the same dependency."""
    other_id, dependent = candidate.pipeline_id or 0, own.members[dependency.member_id]
    if other_id < environment.pipeline_id or candidate.pipeline_name != own.root.name:
        return False
    # A `where` condition may bind the later run to some other run, such as that of the day before.
    if "where" in own.spec(dependency)["conditions"]:
        return False
    # The later run may have started already, before this run's launch committed or because an operator let it.
    counterpart = candidate.member if candidate.member.path == dependent.path and candidate.member.id >= 0 else None
    counterpart = counterpart or environment.member_of(other_id, dependent.path)
    return counterpart is None or not counterpart.waits.passed


class _Waits:
    """The graph of what waits for what, across pipelines, if `dependency` were bound to the given member."""

    def __init__(
        self, own: RunState, environment: Environment, dependency: DependencyRecord, pipeline_id: int, member_id: int
    ) -> None:
        self.own, self.environment = own, environment
        self.dependency, self.bound = dependency, (pipeline_id, member_id)

    def run(self, pipeline_id: int) -> RunState:
        return self.own if pipeline_id == self.environment.pipeline_id else self.environment.other(pipeline_id)

    def cycle(self) -> set[_Event]:
        """The events that are deadlocked with the dependency. It waits for each of them, and each waits for it."""
        origin = _Event(self.environment.pipeline_id, "dependency", self.dependency.id)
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
        """The events that must happen before this one. For an AnyOf, one of them is enough."""
        run = self.run(event.pipeline_id)
        if event.kind == "dependency":
            return self._required(run, event.pipeline_id, run.dependencies[event.id])
        # A pipeline that has yet to open has no members, and one that was restarted may have lost some.
        member = next(iter(run.members.find("id", event.id)), None)
        if member is None or member.state.is_closed or member.cancelling:
            return []
        if event.kind == "end":
            children = run.members.find("parent_id", member.id) if member.children.open else []
            return [event._replace(kind="start"), *(event._replace(id=child.id) for child in children)]
        if event.kind == "any":
            dependencies = self._dependencies(run, member, event.declarer_id)
            can_be_met = any(each is not self.dependency and each.state in _COULD_BE_MET for each in dependencies)
            return [] if can_be_met else self._open(event.pipeline_id, dependencies)
        if member.state is MemberState.RUNNING:
            return [
                _Event(each, "end", ROOT_ID)
                for each in self.environment.step_pipelines.get(member.execution_id or 0, ())
            ]
        found = []
        for declarer in () if member.waits.passed else run.path_to(member):
            if run.plan[declarer.key]["any"]:
                found.append(event._replace(kind="any", declarer_id=declarer.id))
            elif declarer.waits.internal_counts or declarer.waits.external_ids:
                found += self._open(event.pipeline_id, self._dependencies(run, member, declarer.id))
        return found

    def _required(self, run: RunState, own_id: int, dependency: DependencyRecord) -> list[_Event]:
        outside = (
            self.bound if dependency is self.dependency else (dependency.found_pipeline_id, dependency.found_member_id)
        )
        pipeline_id, member_id = outside if dependency.external else (own_id, dependency.required_id)
        if pipeline_id is None or member_id is None:
            return []
        is_job = any(each.kind == "job" for each in self.run(pipeline_id).members.find("id", member_id))
        return [
            _Event(pipeline_id, "start" if is_job and run.spec(dependency)["wait"] == "job_final" else "end", member_id)
        ]

    def _dependencies(self, run: RunState, member: MemberRecord, declarer_id: int) -> list[DependencyRecord]:
        ignored = run.ignored_by(member)
        return [each for each in run.dependencies.find("member_id", declarer_id) if each.id not in ignored]

    def _open(self, pipeline_id: int, dependencies: list[DependencyRecord]) -> list[_Event]:
        chosen = (each for each in dependencies if each is self.dependency or each.state is DependencyState.OPEN)
        return [_Event(pipeline_id, "dependency", each.id) for each in chosen]


def _reached(origin: _Event, edges: Mapping[_Event, set[_Event]], within: set[_Event]) -> set[_Event]:
    """The events in `within` that the edges lead to from `origin`."""
    found: set[_Event] = set()
    pending = [origin] if origin in within else []
    for event in pending:
        new = (edges[event] & within) - found
        found |= new
        pending += new
    return found
