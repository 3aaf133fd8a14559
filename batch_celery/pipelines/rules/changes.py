"""The basic changes to a run. Each queues a visit to the members that it may affect; see `lifecycle`."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from batch_celery.pipelines.rules import expansion
from batch_celery.pipelines.rules.dependency_status import DependencyChecker
from batch_celery.pipelines.rules.environment import Environment
from batch_celery.pipelines.rules.records import DependencyRecord, DependencyState, MemberRecord, MemberState
from batch_celery.pipelines.rules.run_state import RunState

_NOT_SEARCHED_AGAIN = (DependencyState.BROKEN, DependencyState.DROPPED)
_UNMET = (DependencyState.FAILED, DependencyState.CANCELLED)


class Changes:
    """Unless `live`, the ends of jobs are recorded but no member starts or is skipped."""

    def __init__(self, run: RunState, environment: Environment, *, live: bool) -> None:
        self.plan, self.run, self.environment, self.live = run.plan, run, environment, live
        self.checker = DependencyChecker(run, environment)
        self.changed: set[str] = set()
        """The job names of the members that have become final or been cancelled. Other pipelines may wait for them."""
        self._to_visit: deque[MemberRecord] = deque()
        self._queued: set[int] = set()
        self._searched: set[int] = set()

    def queue_visit(self, *members: MemberRecord) -> None:
        for member in members:
            if member.id not in self._queued:
                self._queued.add(member.id)
                self._to_visit.append(member)

    def add(self, parent: MemberRecord | None, key: str, path: str, params: Mapping[str, Any]) -> None:
        added = expansion.expand(
            self.plan, self.run, self.environment.user_code, self.environment.now, parent, key, path, params
        )
        self.checker.may_deadlock |= parent is not None and bool(added.bound)
        self.queue_visit(*added.members)
        for dependency in added.bound:
            self.checker.update(dependency)
            self.revisit_dependents(dependency)

    def move(self, member: MemberRecord, state: MemberState) -> None:
        member.state = state
        self.run.members.track(member)
        self.queue_visit(member)

    def fail(self, member: MemberRecord, error: str) -> None:
        member.error = error
        if member.state is not MemberState.RUNNING:
            self.move(member, MemberState.ERROR)

    def rerun(self, member: MemberRecord) -> None:
        member.own.state = member.error = None
        self.move(member, MemberState.WAITING)

    def search(self, dependency: DependencyRecord) -> None:
        """Look for the run that an external dependency means, at most once in an evaluation."""
        if not dependency.fixed and dependency.state not in _NOT_SEARCHED_AGAIN and dependency.id not in self._searched:
            self._searched.add(dependency.id)
            if self.checker.update(dependency):
                self.revisit_dependents(dependency)

    def revisit_dependents(self, dependency: DependencyRecord) -> None:
        """A dependency has changed. Queue a visit to the members that it applies to."""
        member = self.run.members[dependency.member_id]
        self.checker.may_deadlock |= self.plan[member.key]["any"] and dependency.state in _UNMET
        # This saves visiting a whole subtree each time that one of many dependencies is met. If more are still open
        # than have been ignored, every member in the subtree still waits for at least one.
        frees_nobody = (
            member.waits.internal_counts.get(DependencyState.OPEN, 0) > member.waits.ignore_count
            and not self.plan[member.key]["any"]
        )
        if (
            dependency.state is not DependencyState.FULFILLED
            or not frees_nobody
            or member.state is not MemberState.WAITING
        ):
            self.queue_visit(*self.run.subtree(member))
