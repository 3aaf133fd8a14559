"""A member's life. Pure: changes to the ledger go in, and what follows from them is written to the ledger.

Whatever may have affected a member only *touches* it. `settle` then visits the touched members until none is left,
so the work follows the dependents and ancestors of what changed.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from batch_celery.pipelines import children, gates, growth, triggers
from batch_celery.pipelines.gates import Gate, Group
from batch_celery.pipelines.ledger import DependencyState, Ledger, MemberState, Need, Node, count
from batch_celery.pipelines.plan import Plan
from batch_celery.pipelines.verdicts import Judge
from batch_celery.pipelines.world import World

# What a member adds to the root's census.
BUSY = "busy"
RUNNING = "running"
SUSPENDED = "suspended"
PENDING = "pending"
OUTSIDE = "outside"
STUCK = "stuck"

_SEARCHED = (DependencyState.BROKEN, DependencyState.DROPPED)
_LOST = (DependencyState.FAILED, DependencyState.CANCELLED)


class Rules:
    """While not `live`, ends are recorded but no member starts or is skipped."""

    def __init__(self, plan: Plan, ledger: Ledger, world: World, *, live: bool) -> None:
        self.plan, self.ledger, self.world, self.live = plan, ledger, world, live
        self.judge = Judge(plan, ledger, world)
        self.changed: set[str] = set()
        """The definitions of members that other pipelines may now judge differently."""
        self._touched: deque[Node] = deque()
        self._queued: set[int] = set()
        self._searched: set[int] = set()

    def touch(self, *nodes: Node) -> None:
        for node in nodes:
            if node.id not in self._queued:
                self._queued.add(node.id)
                self._touched.append(node)

    def settle(self) -> None:
        while True:
            while self._touched:
                node = self._touched.popleft()
                self._queued.discard(node.id)
                if not node.state.is_closed:
                    self._visit(node)
            if not self._break_stall():
                return

    def add(self, parent: Node | None, key: str, path: str, params: Mapping[str, Any]) -> None:
        grown = growth.grow(self.plan, self.ledger, self.world.calls, self.world.now, parent, key, path, params)
        self.judge.may_deadlock |= parent is not None and bool(grown.bound)
        self.touch(*grown.nodes)
        for need in grown.bound:
            self.judge.judge(need)
            self.reconsider(need)

    def move(self, node: Node, state: MemberState) -> None:
        node.state = state
        self.ledger.nodes.track(node)
        self.touch(node)

    def fail(self, node: Node, error: str) -> None:
        node.error = error
        if node.state is not MemberState.RUNNING:
            self.move(node, MemberState.ERROR)

    def finish(self, node: Node, own_state: str | None, *, reruns: bool = True) -> None:
        """A member's own work has ended, or is to be taken as ended."""
        node.own_state, node.passed = own_state, True
        self.move(node, MemberState.FINISHED if node.error is None else MemberState.ERROR)
        if node.kind == "job" and node.error is None and not node.cancelling:
            triggers.fire(self, node, "ended", own_state, reruns=reruns)

    def rerun(self, node: Node) -> None:
        node.own_state = node.error = None
        self.move(node, MemberState.WAITING)

    def search(self, need: Need) -> None:
        """Look for an external dependency's run, once for each set of rules."""
        if not need.fixed and need.state not in _SEARCHED and need.id not in self._searched:
            self._searched.add(need.id)
            if self.judge.judge(need):
                self.reconsider(need)

    def reconsider(self, need: Need) -> None:
        """Touch those that a dependency holds back."""
        node = self.ledger.nodes[need.member_id]
        self.judge.may_deadlock |= self.plan[node.key]["any"] and need.state in _LOST
        # While more are open than anyone below can be ignoring, one more that is met frees nobody.
        frees_nobody = node.tally.get(DependencyState.OPEN, 0) > node.waivers and not self.plan[node.key]["any"]
        if need.state is not DependencyState.FULFILLED or not frees_nobody or node.state is not MemberState.WAITING:
            self.touch(*self.ledger.subtree(node))

    def _visit(self, node: Node) -> None:
        held = self.ledger.is_suspended(node)
        if node.cancelling:
            if node.state is not MemberState.RUNNING and not node.open_children:
                self._close(node, MemberState.CANCELLED)
        elif not node.passed:
            self._test(node, acts=self.live and not held)
        elif node.state is MemberState.READY and held:
            self.move(node, MemberState.WAITING)
        elif node.state is MemberState.WAITING and self.live and not held:
            if node.kind != "job":
                self.finish(node, None)
            elif str(node.id) not in self.ledger.root.reruns_due:
                self.move(node, MemberState.READY)
        self._merge(node)
        if node.state is MemberState.FINISHED and not held and not node.cancelling:
            self._finalise(node)
        self._take_census(node)

    def _test(self, node: Node, *, acts: bool) -> None:
        groups = gates.groups_of(self.judge, node)
        for group in groups:
            for need in group.outside:
                self.search(need)
        gate = gates.decide(groups)
        node.waits_outside, node.error = gate is Gate.OUTSIDE, None
        state = MemberState.WAITING
        if gate is Gate.BROKEN:
            state, node.error = MemberState.ERROR, self._first_reason(node, groups, DependencyState.BROKEN)
        elif gate is Gate.BLOCKED or (gate is Gate.LOST and (node.profile.unreachable is None or node.runs)):
            # A job that has done a part of its work cannot pass for skipped.
            state = MemberState.BLOCKED
        elif acts and gate is Gate.OUTSIDE:
            self._give_up_on(gates.overdue(groups))
        elif acts and gate in (Gate.OPEN, Gate.LOST):
            for need in (need for group in groups for need in group.outside):
                need.fixed |= need.state not in (DependencyState.OPEN, DependencyState.DEFERRED)
            node.passed = True
            if gate is Gate.LOST:
                node.note = f"It was skipped. {self._first_reason(node, groups, DependencyState.FAILED)}"
                return self.finish(node, node.profile.unreachable)
            self.touch(node)
        return self.move(node, state) if state is not node.state else None

    def _first_reason(self, node: Node, groups: list[Group], state: DependencyState) -> str:
        ignored = self.ledger.ignored_by(node)
        needs = (need for group in groups for need in self.ledger.needs.find("member_id", group.declarer.id))
        need = next(each for each in needs if each.state is state and each.id not in ignored)
        return f"It requires {need.found or need.target}: {str(need.reason).rstrip('.')}."

    def _give_up_on(self, needs: Iterable[Need]) -> None:
        for need in needs:
            handling, node = self.judge.spec(need)["unresolved"], self.ledger.nodes[need.member_id]
            if handling != "defer":
                state = DependencyState.BROKEN if handling == "error" else DependencyState.DROPPED
                self.ledger.mark(need, state, need.reason)
                if handling == "suspend":
                    node.suspended, node.note = "subtree", f"It was suspended because {need.target!r} has no such run."
                self.reconsider(need)

    def _merge(self, node: Node) -> None:
        merged = node.profile.highest([*node.child_states, *([node.own_state] if node.own_state else [])])
        if merged is None and node.kind != "job" and node.passed and not node.open_children:
            merged = node.profile.batch_default
        node.exit_state = None if node.state is MemberState.CANCELLED else merged
        shown = node.exit_state and self.plan[node.key]["translate"].get(node.exit_state, node.exit_state)
        if node.parent_id is not None and shown != node.contributes:
            parent = self.ledger.nodes[node.parent_id]
            count(parent.child_states, node.contributes, -1)
            count(parent.child_states, shown, 1)
            node.contributes = shown
            if shown in node.warnings:
                parent.warn(shown)
            self.touch(parent)

    def _finalise(self, node: Node) -> None:
        if node.kind != "job":
            # Its children's first results are not its end, but a failure among them is.
            failing = node.exit_state is not None and node.profile.kind(node.exit_state) != "final"
            ended, before = node.exit_state if failing or not node.open_children else None, node.reported
            node.reported = ended or (None if before is None or node.profile.kind(before) != "final" else before)
            if ended not in (None, before):
                triggers.fire(self, node, "ended", ended)
        elif node.profile.kind(str(node.own_state)) != "final":
            return
        elif node.staged:
            children.release(self, node)
            self.touch(node)
            return
        elif node.own_final_at is None:
            node.own_final_at = self.world.now
            self._tell_dependents(node)
        for moment in ("before_final", "final"):
            if node.open_children or node.state is not MemberState.FINISHED:
                return
            triggers.fire(self, node, moment, node.exit_state)
        if node.state is MemberState.FINISHED:
            self._close(node, MemberState.FINAL)

    def _close(self, node: Node, state: MemberState) -> None:
        self.move(node, state)
        node.closed_at, node.suspended = self.world.now, None
        for timers in (self.ledger.root.reruns_due, self.ledger.root.resumes_due):
            timers.pop(str(node.id), None)
        for ancestor in self.ledger.lineage(node)[:-1]:
            ancestor.cancelled += state is MemberState.CANCELLED
        if node.parent_id is not None:
            parent = self.ledger.nodes[node.parent_id]
            parent.open_children -= 1
            parent.adopt_extras(node, self.plan[node.key]["translate"])
            self.touch(parent)
        self._tell_dependents(node)

    def _tell_dependents(self, node: Node) -> None:
        self.changed.add(node.definition)
        for need in self.ledger.needs.find("required_id", node.id):
            if need.state is DependencyState.OPEN and self.judge.judge(need):
                self.reconsider(need)

    def _take_census(self, node: Node) -> None:
        root, state = self.ledger.root, node.state
        kind = node.profile.kind(node.own_state) if state is MemberState.FINISHED and node.own_state else None
        applies = {
            BUSY: state in (MemberState.READY, MemberState.RUNNING) or str(node.id) in root.reruns_due,
            RUNNING: state is MemberState.RUNNING,
            SUSPENDED: node.suspended is not None,
            PENDING: kind == "pending",
            OUTSIDE: state is MemberState.WAITING and node.waits_outside,
            STUCK: state in (MemberState.BLOCKED, MemberState.ERROR) or kind == "restartable",
        }
        for activity, holds in applies.items():
            count(root.census, activity, holds - (activity in node.activities))
        node.activities = [activity for activity, holds in applies.items() if holds]

    def _break_stall(self) -> bool:
        """When nothing is left that could submit a missing member, stop waiting for it."""
        ledger = self.ledger
        if not self.live or ledger.root.state.is_closed or ledger.root.census.keys() - {PENDING}:
            return False
        for state in (DependencyState.DEFERRED, DependencyState.OPTIONAL):
            for need in ledger.needs.find("state", state):
                node = ledger.nodes[need.member_id]
                if not (need.external or node.passed or node.state.is_closed or DependencyState.OPEN in node.tally):
                    lost = DependencyState.CANCELLED if state is DependencyState.DEFERRED else DependencyState.DROPPED
                    ledger.mark(need, lost, "it was never submitted")
                    self.reconsider(need)
        return bool(self._touched)
