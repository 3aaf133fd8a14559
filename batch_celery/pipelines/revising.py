"""Bringing the members of a restarted pipeline into line with a changed definition.

Work that is done stays done. Whatever has yet to run, or to run again, follows the new definition.
`repository.replanning` has already refused the changes whose right result is not clear.
"""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from batch_celery.pipelines import growth, inputs, matching, rewiring
from batch_celery.pipelines.ledger import Ledger, MemberState, Node, count
from batch_celery.pipelines.plan import MemberSpec, Plan, path_of
from batch_celery.pipelines.profiles import revive
from batch_celery.pipelines.rules import Rules
from batch_celery.pipelines.store.plan_changes import survivors

# What a member keeps when it is renamed or moved.
_HISTORY = (
    *("state", "exit_state", "instance_id", "execution_id", "created_at", "closed_at", "typed", "warnings", "runs"),
    *("own_state", "own_final_at", "passed", "last_status", "afresh", "suspended", "cancelling", "error", "fired"),
    "own_extras",
)


def revise(rules: Rules, earlier: Plan, params: Mapping[str, Any], launched_at: datetime) -> None:
    """`rules` has the new plan, and the whole ledger is loaded."""
    plan, ledger = rules.plan, rules.ledger
    kept = survivors(earlier, plan)
    removed = [node for node in ledger.nodes.known.values() if node.key not in kept]
    for node in removed:
        # If it moves out from under a suspended parent, it stays suspended.
        if any(each.suspended == "subtree" and each.key not in kept for each in ledger.lineage(node)):
            node.suspended = None if node.state.is_closed else "subtree"
    for node in removed:
        ledger.nodes.forget(node)
        for timers in (ledger.root.reruns_due, ledger.root.resumes_due):
            timers.pop(str(node.id), None)
    for node in ledger.nodes.known.values():
        _adapt(rules, node, earlier[node.key])
    missing = [
        (node, key)
        for node in ledger.nodes.known.values()
        for key in plan[node.key]["children"]
        if key not in kept and not any(each.cancelling for each in ledger.lineage(node))
    ]
    reopened = {each for parent, _ in missing for each in rewiring.reopen(rules, parent)}
    _recount(plan, ledger)
    inputs.pass_down(rules, params)
    for parent, key in missing:
        path = path_of(parent.path, plan[key]["name"])
        nodes = growth.sprout(plan, rules.world.calls, launched_at, parent, key, path, {}, ledger.root.member_count)
        for node in nodes:
            if (former := next((each for each in removed if _is_same_work(rules, each, node)), None)) is not None:
                removed.remove(former)
                _take_over(rules, node, former, earlier[former.key])
        growth.attach(ledger, parent, nodes)
    rewiring.rewire(rules, earlier, kept, reopened)
    _recount(plan, ledger)


def test_again(rules: Rules) -> None:
    """A job that is about to run again first waits for the dependencies that it has now."""
    for node in rules.ledger.subtree(rules.ledger.root):
        if node.kind == "job" and node.state in (MemberState.WAITING, MemberState.READY):
            node.passed = False


def _adapt(rules: Rules, node: Node, was: MemberSpec) -> None:
    spec = rules.plan[node.key]
    before, after = _trigger_names(was), _trigger_names(spec)
    node.fired = {
        str(after.index(before[int(number)])): times
        for number, times in node.fired.items()
        if before[int(number)] in after
    }
    if spec["profile"] != was["profile"]:
        failed = node.own_state is not None and revive(was["profile"]).kind(node.own_state) == "restartable"
        if failed and not node.state.is_closed:
            # The restart would run it again anyway, and the new profile may not know its state.
            rules.rerun(node)
        node.use_profile(spec["profile"])


def _trigger_names(spec: MemberSpec) -> list[tuple[str, int]]:
    """What tells a trigger from the others when some have been added or removed."""
    names = [(each["child"] or "").rpartition("/")[2] for each in spec["triggers"]]
    return [(name, names[:number].count(name)) for number, name in enumerate(names)]


def _is_same_work(rules: Rules, former: Node, node: Node) -> bool:
    if not (former.kind == node.kind == "job" and former.definition == node.definition) or former.skipped:
        return False
    (theirs, _), (mine, _) = rules.world.calls.identifying(former), rules.world.calls.identifying(node)
    # A default that the job computes, such as today's date, is whatever it was at the first launch.
    return all(matching.same(theirs[name], mine[name]) for name in theirs.keys() & mine.keys() & node.params.keys())


def _take_over(rules: Rules, node: Node, former: Node, was: MemberSpec) -> None:
    for name in _HISTORY:
        setattr(node, name, getattr(former, name))
    _adapt(rules, node, was)
    if node.state.is_closed and node.children:
        node.state, node.closed_at = MemberState.FINISHED, None
    if node.instance_id is not None:
        node.note = f"It was {former.path!r} in an earlier execution."


def _recount(plan: Plan, ledger: Ledger) -> None:
    """Set all that members keep count of, from the members themselves."""
    nodes = sorted(ledger.nodes.known.values(), key=lambda node: node.id)
    for node in nodes:
        node.children, node.open_children, node.cancelled, node.child_states = 0, 0, 0, {}
        node.child_extras = []
    for node in reversed(nodes[1:]):
        ledger.nodes[node.line[-1]].adopt_extras(node, plan[node.key]["translate"])
    for node in nodes[1:]:
        *_, parent = ancestors = ledger.lineage(node)[:-1]
        parent.children += 1
        parent.open_children += not node.state.is_closed
        node.contributes = node.exit_state and plan[node.key]["translate"].get(node.exit_state, node.exit_state)
        count(parent.child_states, node.contributes, 1)
        if node.contributes in node.warnings:
            parent.warn(node.contributes)
        for ancestor in ancestors:
            ancestor.cancelled += node.state is MemberState.CANCELLED
    ledger.root.census = dict(Counter(activity for node in nodes for activity in node.activities))
