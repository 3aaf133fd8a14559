"""Takes each member from waiting to final.

A change does not act on the members that it may affect. It only queues a visit to each. `Rules.apply` then visits the
queued members, and a visit may queue more. So the work grows with the dependents and ancestors of what changed, and not
with the size of the pipeline.
"""

from collections.abc import Iterable

from batch_celery.pipelines.rules import readiness, submissions, triggers
from batch_celery.pipelines.rules.changes import Changes
from batch_celery.pipelines.rules.readiness import DependencyGroup, Readiness
from batch_celery.pipelines.rules.records import (
    Activity,
    DependencyRecord,
    DependencyState,
    MemberRecord,
    MemberState,
    count,
)


class Rules(Changes):
    """Make the changes first, and then call `apply`."""

    def apply(self) -> None:
        """Visit members until nothing more changes."""
        while True:
            while self._to_visit:
                member = self._to_visit.popleft()
                self._queued.discard(member.id)
                if not member.state.is_closed:
                    self._visit(member)
            if not self._give_up_on_missing():
                return

    def finish(self, member: MemberRecord, own_state: str | None, *, reruns: bool = True) -> None:
        """Record that a member's own work has ended, or counts as ended, and fire its `ended` triggers."""
        member.own.state, member.waits.passed = own_state, True
        self.move(member, MemberState.FINISHED if member.error is None else MemberState.ERROR)
        if member.kind == "job" and member.error is None and not member.cancelling:
            then = triggers.fire(self, member, "ended", own_state, reruns=reruns)
            if then is not None:
                self.finish(member, then, reruns=False)

    def _visit(self, member: MemberRecord) -> None:
        suspended = self.run.is_suspended(member)
        if member.cancelling:
            if member.state is not MemberState.RUNNING and not member.children.open:
                self._close(member, MemberState.CANCELLED)
        elif not member.waits.passed:
            self._check_dependencies(member, acts=self.live and not suspended)
        elif member.state is MemberState.READY and suspended:
            self.move(member, MemberState.WAITING)
        elif member.state is MemberState.WAITING and self.live and not suspended:
            if member.kind != "job":
                self.finish(member, None)
            elif str(member.id) not in self.run.root.reruns_due:
                self.move(member, MemberState.READY)
        self._merge_exit_state(member)
        if member.state is MemberState.FINISHED and not suspended and not member.cancelling:
            self._try_to_close(member)
        self._count_activities(member)

    def _check_dependencies(self, member: MemberRecord, *, acts: bool) -> None:
        """Let a member pass, skip it, block it or leave it waiting. Unless `acts`, it neither passes nor is skipped."""
        groups = readiness.groups_of(self.run, member)
        for group in groups:
            for dependency in group.external:
                self.search(dependency)
        decision = readiness.decide(groups)
        member.waits.only_external, member.error = decision is Readiness.WAITS_OUTSIDE, None
        state = MemberState.WAITING
        if decision is Readiness.BROKEN:
            state, member.error = MemberState.ERROR, self._first_reason(member, groups, DependencyState.BROKEN)
        elif decision is Readiness.BLOCKED or (
            decision is Readiness.FAILED and (member.profile.unreachable is None or member.own.runs)
        ):
            # A job that has already run may have done part of its work, so it must not be reported as skipped.
            state = MemberState.BLOCKED
        elif acts and decision is Readiness.WAITS_OUTSIDE:
            self._give_up_on(readiness.overdue(groups))
        elif acts and decision in (Readiness.MET, Readiness.FAILED):
            for dependency in (dependency for group in groups for dependency in group.external):
                dependency.fixed |= dependency.state not in (DependencyState.OPEN, DependencyState.DEFERRED)
            member.waits.passed = True
            if decision is Readiness.FAILED:
                member.note = f"It was skipped. {self._first_reason(member, groups, DependencyState.FAILED)}"
                return self.finish(member, member.profile.unreachable)
            self.queue_visit(member)
        return self.move(member, state) if state is not member.state else None

    def _first_reason(self, member: MemberRecord, groups: list[DependencyGroup], state: DependencyState) -> str:
        ignored = self.run.ignored_by(member)
        dependencies = (
            dependency for group in groups for dependency in self.run.dependencies.find("member_id", group.declarer.id)
        )
        dependency = next(each for each in dependencies if each.state is state and each.id not in ignored)
        return f"It requires {dependency.found or dependency.target}: {str(dependency.reason).rstrip('.')}."

    def _give_up_on(self, dependencies: Iterable[DependencyRecord]) -> None:
        """Apply `unresolved=` to external dependencies that have found no run."""
        for dependency in dependencies:
            handling, member = self.run.spec(dependency)["unresolved"], self.run.members[dependency.member_id]
            if handling != "defer":
                state = DependencyState.BROKEN if handling == "error" else DependencyState.DROPPED
                self.run.set_status(dependency, state, dependency.reason)
                if handling == "suspend":
                    member.suspended, member.note = (
                        "subtree",
                        f"It was suspended because {dependency.target!r} has no such run.",
                    )
                self.revisit_dependents(dependency)

    def _merge_exit_state(self, member: MemberRecord) -> None:
        """Set a member's exit state from its own and its children's, and pass any change on to its parent."""
        merged = member.profile.highest([*member.children.states, *([member.own.state] if member.own.state else [])])
        if merged is None and member.kind != "job" and member.waits.passed and not member.children.open:
            merged = member.profile.batch_default
        member.exit_state = None if member.state is MemberState.CANCELLED else merged
        translated = member.exit_state and self.plan[member.key]["translate"].get(member.exit_state, member.exit_state)
        if member.parent_id is not None and translated != member.ranking.given_to_parent:
            parent = self.run.members[member.parent_id]
            count(parent.children.states, member.ranking.given_to_parent, -1)
            count(parent.children.states, translated, 1)
            member.ranking.given_to_parent = translated
            if translated in member.ranking.warnings:
                parent.ranking.warn(translated)
            self.queue_visit(parent)

    def _try_to_close(self, member: MemberRecord) -> None:
        """Fire the remaining triggers of a finished member, and make it final if nothing is left to wait for."""
        if member.kind != "job":
            # A pipeline or milestone has ended when its last child has, or as soon as its merged state is not a final
            # one.
            failing = member.exit_state is not None and member.profile.kind(member.exit_state) != "final"
            ended, before = (
                member.exit_state if failing or not member.children.open else None,
                member.triggers.last_ended,
            )
            member.triggers.last_ended = ended or (
                None if before is None or member.profile.kind(before) != "final" else before
            )
            if ended not in (None, before):
                triggers.fire(self, member, "ended", ended)
        elif member.profile.kind(str(member.own.state)) != "final":
            return
        elif member.submissions.staged:
            submissions.release(self, member)
            self.queue_visit(member)
            return
        elif member.own.final_at is None:
            member.own.final_at = self.environment.now
            self._tell_dependents(member)
        for moment in ("before_final", "final"):
            if member.children.open or member.state is not MemberState.FINISHED:
                return
            triggers.fire(self, member, moment, member.exit_state)
        if member.state is MemberState.FINISHED:
            self._close(member, MemberState.FINAL)

    def _close(self, member: MemberRecord, state: MemberState) -> None:
        self.move(member, state)
        member.closed_at, member.suspended = self.environment.now, None
        for timers in (self.run.root.reruns_due, self.run.root.resumes_due):
            timers.pop(str(member.id), None)
        for ancestor in self.run.path_to(member)[:-1]:
            ancestor.children.cancelled += state is MemberState.CANCELLED
        if member.parent_id is not None:
            parent = self.run.members[member.parent_id]
            parent.children.open -= 1
            parent.adopt_extras(member, self.plan[member.key]["translate"])
            self.queue_visit(parent)
        self._tell_dependents(member)

    def _tell_dependents(self, member: MemberRecord) -> None:
        self.changed.add(member.definition)
        for dependency in self.run.dependencies.find("required_id", member.id):
            if dependency.state is DependencyState.OPEN and self.checker.update(dependency):
                self.revisit_dependents(dependency)

    def _count_activities(self, member: MemberRecord) -> None:
        root, state = self.run.root, member.state
        kind = member.profile.kind(member.own.state) if state is MemberState.FINISHED and member.own.state else None
        applies = {
            Activity.BUSY: state in (MemberState.READY, MemberState.RUNNING) or str(member.id) in root.reruns_due,
            Activity.JOB_RUNNING: state is MemberState.RUNNING,
            Activity.SUSPENDED: member.suspended is not None,
            Activity.PENDING: kind == "pending",
            Activity.WAITS_OUTSIDE: state is MemberState.WAITING and member.waits.only_external,
            Activity.STUCK: state in (MemberState.BLOCKED, MemberState.ERROR) or kind == "restartable",
        }
        for activity, holds in applies.items():
            count(root.activity_counts, activity, holds - (activity in member.activities))
        member.activities = [activity for activity, holds in applies.items() if holds]

    def _give_up_on_missing(self) -> bool:
        """Stop waiting for members that were never submitted, once nothing could submit them.

        True if that changed any.
        """
        run = self.run
        if not self.live or run.root.state.is_closed or run.root.activity_counts.keys() - {Activity.PENDING}:
            return False
        for state in (DependencyState.DEFERRED, DependencyState.OPTIONAL):
            for dependency in run.dependencies.find("state", state):
                member = run.members[dependency.member_id]
                if not (
                    dependency.external
                    or member.waits.passed
                    or member.state.is_closed
                    or DependencyState.OPEN in member.waits.internal_counts
                ):
                    given_up = (
                        DependencyState.CANCELLED if state is DependencyState.DEFERRED else DependencyState.DROPPED
                    )
                    run.set_status(dependency, given_up, "it was never submitted")
                    self.revisit_dependents(dependency)
        return bool(self._to_visit)
