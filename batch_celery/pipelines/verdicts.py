"""Judging one dependency, and finding the run that an external one means."""

from datetime import timedelta
from typing import Any

from batch_celery.pipelines import deadlocks
from batch_celery.pipelines.declared import undeclared
from batch_celery.pipelines.ledger import DependencyState, Ledger, MemberState, Need, Node
from batch_celery.pipelines.plan import NeedSpec, Plan
from batch_celery.pipelines.world import Candidate, Fault, World

Verdict = tuple[DependencyState, str | None]


class Judge:
    def __init__(self, plan: Plan, ledger: Ledger, world: World) -> None:
        self.plan, self.ledger, self.world = plan, ledger, world
        self.may_deadlock = False
        """Members wait for something else than before, which may close a circle of runs that wait for each other."""

    def spec(self, need: Need) -> NeedSpec:
        return self.plan[self.ledger.nodes[need.member_id].key]["needs"][need.position]

    def judge(self, need: Need) -> bool:
        """Bring a dependency up to date with what it requires. True if its state has changed."""
        before = need.state
        try:
            if need.external:
                verdict = self._search(need)
            else:
                assert need.required_id is not None
                verdict = self._verdict(need, self.ledger.nodes[need.required_id])
        except Fault as fault:
            verdict = DependencyState.BROKEN, str(fault)
        self.ledger.mark(need, *verdict)
        return need.state is not before

    def _verdict(self, need: Need, required: Node) -> Verdict:
        spec = self.spec(need)
        own = spec["wait"] == "job_final" and required.kind == "job"
        if (required.own_final_at is None) if own else (required.state is not MemberState.FINAL):
            if required.state is MemberState.CANCELLED:
                return DependencyState.CANCELLED, "it was cancelled"
            # Outside, nothing else shows that it needs help.
            ended = required.own_state if need.external and not required.open_children else None
            return DependencyState.OPEN, ended and f"it has ended {ended} and is not final"
        state = required.own_state if own else required.exit_state
        if not self._allows(need, "when", required, state):
            return DependencyState.FAILED, f"it ended {state}, but the condition said no"
        states = required.with_extras(str(state), alone=own) if spec["states"] else [str(state)]
        reason = f"it ended {' and '.join(states)}"
        # Beside a clean run, `states` lists the warnings that are tolerated. Otherwise it lists those to act on.
        enough = all if required.profile.clean in spec["states"] else any
        selected = {each: _selects(spec, required, each) for each in states}
        if not enough(selected.values()):
            return DependencyState.FAILED, reason
        if not enough(self._allows(need, f"state {each}", required, each) for each in states if selected[each]):
            return DependencyState.FAILED, f"{reason}, but the condition on that state said no"
        return DependencyState.FULFILLED, reason

    def _allows(self, need: Need, role: str, subject: Node, state: str | None) -> bool:
        spec, asker = self.spec(need), self.ledger.nodes[need.member_id]
        key = (asker.key, spec["name"], role)
        return role not in spec["conditions"] or self.world.calls.ask(key, subject, state, asker)

    def _search(self, need: Need) -> Verdict:
        spec, (found, passed_over) = self.spec(need), self._latest(need)
        self._bind(need, found)
        if found is None and passed_over is not None and spec["unresolved"] in ("defer", "error"):
            raise Fault(
                f"the only such run is {passed_over.description}, which waits for this one. To let this one go first, "
                f'ignore the dependency {spec["name"]!r}, or give it unresolved="ignore"'
            )
        if found is None:
            optional = spec["unresolved"] == "defer_ignore"
            return DependencyState.OPTIONAL if optional else DependencyState.DEFERRED, "there is no such run"
        if found.node.error is not None and found.node.id < 0:
            raise Fault(found.node.error)
        verdict = self._verdict(need, found.node)
        if verdict[0] is DependencyState.FAILED and spec["states"]:
            # A job that is given by name may be unknown until now.
            known = self.world.states(spec, found) | {str(found.node.exit_state)}
            if strange := [state for state in spec["states"] if state not in known]:
                raise Fault(f"it is to end {strange[0]!r}, {undeclared(strange[0], known)}")
        return verdict

    def _bind(self, need: Need, found: Candidate | None) -> None:
        place = (found.pipeline_id, found.member_id) if found else (None, None)
        if found is not None and found.description != need.found:
            self.world.keep(found)
        if found is not None and found.member_id is not None and not found.node.state.is_closed:
            self.may_deadlock |= place != (need.found_pipeline_id, need.found_member_id)
        need.found, need.found_execution_id = found and found.description, found and found.node.execution_id
        need.found_pipeline_id, need.found_member_id = place

    def _latest(self, need: Need) -> tuple[Candidate | None, Candidate | None]:
        """The run that a dependency means, and the last one that it passed over because that waits for this one."""
        spec, passed_over, behind = self.spec(need), None, set[str]()
        since = None if spec["within"] is None else self.world.now - timedelta(seconds=spec["within"])
        for candidate in self.world.candidates(spec, since, self._to_match(need)):
            node = candidate.node
            final_at = node.own_final_at if spec["wait"] == "job_final" and node.kind == "job" else node.closed_at
            if since is not None and final_at is not None and final_at < since:
                continue
            if candidate.unsure or self._allows(need, "where", node, node.exit_state):
                if not deadlocks.gives_way(self, need, candidate, behind):
                    return candidate, passed_over
                passed_over = candidate
        return None, passed_over

    def _to_match(self, need: Need) -> dict[str, Any]:
        """The parameters that an external run must share with the dependent."""
        spec, node = self.spec(need), self.ledger.nodes[need.member_id]
        if not spec.get("implied"):
            params = self.world.calls.typed(node) if spec["same"] else {}
            if missing := [name for name in spec["same"] if name not in params]:
                raise Fault(f"It needs the same {missing[0]!r} as {need.target!r}, but has no such parameter itself.")
            return {name: params[name] for name in spec["same"]}
        graph, (declared, inherited) = self.world.graph_of(need.target), self.world.calls.identifying(node)
        if graph is not None and graph["params"] is not None:
            theirs = {name for name, field in graph["params"].items() if field["identifying"]}
            declared, inherited = ({k: v for k, v in each.items() if k in theirs} for each in (declared, inherited))
        # A job that has no use for the day still runs as a part of that day's pipeline.
        values = declared or inherited
        need.same = {name: f"{value!s:.200}" for name, value in values.items()}
        return values


def _selects(spec: NeedSpec, required: Node, state: str) -> bool:
    if spec["select"] == "final":
        return not spec["states"] or state in spec["states"]
    if spec["select"] == "default":
        return state in required.profile.dependency_defaults
    return (state == required.profile.unreachable) == (spec["select"] == "unreachable")
