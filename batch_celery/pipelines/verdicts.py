"""Judging one dependency, and finding the run that an external one means."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter, ValidationError

from batch_celery.model import codec
from batch_celery.pipelines.ledger import DependencyState, Ledger, MemberState, Need, Node
from batch_celery.pipelines.plan import NeedSpec, Plan
from batch_celery.pipelines.world import Candidate, Fault, World

Verdict = tuple[DependencyState, str | None]


class Judge:
    def __init__(self, plan: Plan, ledger: Ledger, world: World) -> None:
        self.plan, self.ledger, self.world = plan, ledger, world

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
        if not _selects(spec, required, state):
            return DependencyState.FAILED, f"it ended {state}"
        if not self._allows(need, f"state {state}", required, state):
            return DependencyState.FAILED, f"it ended {state}, but the condition on that state said no"
        return DependencyState.FULFILLED, f"it ended {state}"

    def _allows(self, need: Need, role: str, subject: Node, state: str | None) -> bool:
        spec, asker = self.spec(need), self.ledger.nodes[need.member_id]
        return role not in spec["conditions"] or self.world.ask((asker.key, spec["name"], role), subject, state, asker)

    def _search(self, need: Need) -> Verdict:
        found = self._latest(need)
        description = found and found.description
        if found is not None and description != need.found:
            self.world.keep(found)
        need.found, need.found_execution_id = description, found and found.node.execution_id
        if found is None:
            optional = self.spec(need)["unresolved"] == "defer_ignore"
            return DependencyState.OPTIONAL if optional else DependencyState.DEFERRED, "there is no such run"
        if found.node.error is not None and found.node.id < 0:
            raise Fault(found.node.error)
        return self._verdict(need, found.node)

    def _latest(self, need: Need) -> Candidate | None:
        spec, params = self.spec(need), self.world.typed(self.ledger.nodes[need.member_id])
        if missing := [name for name in spec["same"] if name not in params]:
            raise Fault(f"It needs the same {missing[0]!r} as {need.target!r}, but has no such parameter itself.")
        since = None if spec["within"] is None else self.world.now - timedelta(seconds=spec["within"])
        for candidate in self.world.candidates(spec, since, [params[name] for name in spec["same"]]):
            node = candidate.node
            final_at = node.own_final_at if spec["wait"] == "job_final" and node.kind == "job" else node.closed_at
            if since is not None and final_at is not None and final_at < since:
                continue
            theirs = self.world.typed(node)
            alike = all(name in theirs and _same(params[name], theirs[name]) for name in spec["same"])
            if alike and self._allows(need, "where", node, node.exit_state):
                return candidate
        return None


def _selects(spec: NeedSpec, required: Node, state: str | None) -> bool:
    if spec["select"] == "final":
        return not spec["states"] or state in spec["states"]
    if spec["select"] == "default":
        return state in required.profile.dependency_defaults
    return (state == required.profile.unreachable) == (spec["select"] == "unreachable")


def _same(one: Any, other: Any) -> bool:
    # A job with no model for its parameters has a day as the text that was typed, and one with a model has a date.
    if isinstance(other, str):
        one, other = other, one
    if isinstance(one, str) and not isinstance(other, str):
        with suppress(ValidationError):
            one = TypeAdapter(type(other)).validate_python(one)
    return codec.canonical({"": one}) == codec.canonical({"": other})
