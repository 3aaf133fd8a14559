"""Bringing the dependencies of a restarted pipeline into line with a changed definition."""

from collections import Counter
from collections.abc import Collection

from batch_celery.pipelines import growth
from batch_celery.pipelines.ledger import DependencyState, MemberState, Need, Node
from batch_celery.pipelines.plan import NeedSpec, Plan
from batch_celery.pipelines.rules import Rules


def reopen(rules: Rules, node: Node) -> list[Node]:
    """Make a member and its ancestors wait for their children again. Gives those that had been final."""
    final = [each for each in rules.ledger.lineage(node) if each.state is MemberState.FINAL]
    for each in final:
        each.closed_at = None
        rules.move(each, MemberState.FINISHED)
        for number, trigger in enumerate(rules.plan[each.key]["triggers"]):
            if trigger["at"] != "ended" and str(number) in each.fired:
                each.fired[str(number)] = trigger["limit"]
    return final


def rewire(rules: Rules, earlier: Plan, kept: Collection[str], reopened: set[Node]) -> None:
    """The members are as the new plan has them, and those with a key in `kept` were in the earlier one too."""
    plan, ledger = rules.plan, rules.ledger
    nodes = sorted(ledger.nodes.known.values(), key=lambda node: node.id)
    for need in [each for each in ledger.needs.known.values() if each.member_id not in ledger.nodes.known]:
        ledger.needs.forget(need)
    # Take out what the earlier definition ignored. What is left was ignored by an operator.
    for node in (each for each in nodes if each.key in kept):
        named = growth.ignored_by_name(earlier, ledger, node)
        node.subtree_ignores = list((Counter(node.subtree_ignores) - Counter(named)).elements())
    changed = set()
    for node in nodes:
        was = earlier[node.key] if node.key in kept else None
        _rewire(rules, node, was["needs"] if was else [])
        if was and any(dict(was)[part] != dict(plan[node.key])[part] for part in ("needs", "any", "ignore")):
            changed.add(node.id)
    for node in nodes:
        node.ignores = [each for each in node.ignores if each in ledger.needs.known]
        node.subtree_ignores = [each for each in node.subtree_ignores if each in ledger.needs.known]
        growth.ignore_by_name(plan, ledger, node)
    reopened |= _undo_skips(rules, [node for node in nodes if not changed.isdisjoint([*node.line, node.id])])
    for need in ledger.needs.known.values():
        # What a finished member required is history, and its conditions are not asked again.
        if need.required_id is None or ledger.nodes[need.member_id].state.is_closed:
            continue
        if need.state is DependencyState.OPEN or ledger.nodes[need.required_id] in reopened:
            rules.judge.judge(need)


def _rewire(rules: Rules, node: Node, were: list[NeedSpec]) -> None:
    """Give a member the dependencies that the plan has for it."""
    plan, ledger = rules.plan, rules.ledger
    old = {were[need.position]["name"]: need for need in ledger.needs.find("member_id", node.id)}
    node.tally, node.externals = {}, []
    for position, spec in enumerate(plan[node.key]["needs"]):
        need = old.pop(spec["name"], None)
        required = growth.resolve(plan, node, spec, ledger.called(spec["target"]), strict=not node.state.is_closed)
        if need is not None and _still_holds(need, were[need.position], spec, required):
            need.position = position
            ledger.enlist(need)
            continue
        if need is not None:
            ledger.needs.forget(need)
        # Under the same id, so that an operator's `ignore` of it still holds.
        growth.add_need(plan, ledger, node, position, required, None if need is None else need.id)
    for need in old.values():
        ledger.needs.forget(need)


def _still_holds(need: Need, was: NeedSpec, spec: NeedSpec, required: Node | None) -> bool:
    if need.fixed:
        # A member has acted on the run that was found, so how runs are matched no longer matters.
        return {**was, "implied": False} == {**spec, "implied": False}
    return was == spec and need.required_id == (None if required is None else required.id)


def _undo_skips(rules: Rules, nodes: list[Node]) -> set[Node]:
    """Let skipped members among `nodes` be judged anew, and those that were skipped because they were."""
    ledger, reopened = rules.ledger, set()
    for node in nodes:
        if not node.skipped or node.cancelling:
            continue
        needs = ledger.needs.find("required_id", node.id)
        askers = [ledger.nodes[each.member_id] for each in needs if each.state is DependencyState.FULFILLED]
        if any(each.passed and not each.skipped for each in askers):
            # Another member has gone ahead because of the skip, so it stands.
            continue
        for each in reopen(rules, node):
            reopened.add(each)
            lost = {n.member_id for n in ledger.needs.find("required_id", each.id) if n.state is DependencyState.FAILED}
            nodes += [other for other in ledger.nodes.known.values() if not lost.isdisjoint([*other.line, other.id])]
        node.passed, node.own_final_at, node.exit_state, node.note, node.reported = False, None, None, None, None
        rules.rerun(node)
        for need in ledger.needs.find("member_id", node.id):
            need.fixed = False
    return reopened
