"""Bringing the members of a restarted pipeline into line with a changed definition.

Work that is done stays done. Whatever has yet to run, or to run again, follows the new definition. `restart_checks` has
already refused the changes whose right result is not clear.
"""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from batch_celery.pipelines.definition.plan import MemberSpec, Plan, path_of
from batch_celery.pipelines.definition.profiles import load_profile
from batch_celery.pipelines.rules import expansion, inputs, matching, rewiring
from batch_celery.pipelines.rules.lifecycle import Rules
from batch_celery.pipelines.rules.records import Children, MemberRecord, MemberState, count
from batch_celery.pipelines.rules.restart_checks import kept_keys
from batch_celery.pipelines.rules.run_state import RunState


def revise(rules: Rules, earlier: Plan, params: Mapping[str, Any], launched_at: datetime) -> None:
    """Remove, adapt and add members. `rules` must have the new plan, and the whole run must be loaded."""
    plan, run = rules.plan, rules.run
    kept = kept_keys(earlier, plan)
    removed = [member for member in run.members.known.values() if member.key not in kept]
    for member in removed:
        # If it moves out from under a suspended parent, it stays suspended.
        if any(each.suspended == "subtree" and each.key not in kept for each in run.path_to(member)):
            member.suspended = None if member.state.is_closed else "subtree"
    for member in removed:
        run.members.forget(member)
        for timers in (run.root.reruns_due, run.root.resumes_due):
            timers.pop(str(member.id), None)
    for member in run.members.known.values():
        _adapt(rules, member, earlier[member.key])
    missing = [
        (member, key)
        for member in run.members.known.values()
        for key in plan[member.key]["children"]
        if key not in kept and not any(each.cancelling for each in run.path_to(member))
    ]
    reopened = {each for parent, _ in missing for each in rewiring.reopen(rules, parent)}
    recount(plan, run)
    inputs.pass_down(rules, params)
    for parent, key in missing:
        path = path_of(parent.path, plan[key]["name"])
        members = expansion.make_members(
            plan, rules.environment.user_code, launched_at, parent, key, path, {}, run.root.member_count
        )
        for member in members:
            if (former := next((each for each in removed if _is_same_work(rules, each, member)), None)) is not None:
                removed.remove(former)
                _inherit_history(rules, member, former, earlier[former.key])
        expansion.attach(run, parent, members)
    rewiring.rewire(rules, earlier, kept, reopened)
    recount(plan, run)


def wait_again(rules: Rules) -> None:
    """A job that is about to run again first waits for the dependencies that it has now."""
    for member in rules.run.subtree(rules.run.root):
        if member.kind == "job" and member.state in (MemberState.WAITING, MemberState.READY):
            member.waits.passed = False


def _adapt(rules: Rules, member: MemberRecord, was: MemberSpec) -> None:
    """Carry a member over to the new plan's triggers and profile."""
    spec = rules.plan[member.key]
    before, after = _trigger_names(was), _trigger_names(spec)
    member.triggers.fired = {
        str(after.index(before[int(number)])): times
        for number, times in member.triggers.fired.items()
        if before[int(number)] in after
    }
    if spec["profile"] != was["profile"]:
        failed = member.own.state is not None and load_profile(was["profile"]).kind(member.own.state) == "restartable"
        if failed and not member.state.is_closed:
            # The restart would run it again anyway, and the new profile may not know its state.
            rules.rerun(member)
        member.ranking.use_profile(spec["profile"])


def _trigger_names(spec: MemberSpec) -> list[tuple[str, int]]:
    """A name for each trigger that stays the same when other triggers are added or removed."""
    names = [(each["child"] or "").rpartition("/")[2] for each in spec["triggers"]]
    return [(name, names[:number].count(name)) for number, name in enumerate(names)]


def _is_same_work(rules: Rules, former: MemberRecord, member: MemberRecord) -> bool:
    if not (former.kind == member.kind == "job" and former.definition == member.definition) or former.skipped:
        return False
    (theirs, _), (mine, _) = (
        rules.environment.user_code.identifying(former),
        rules.environment.user_code.identifying(member),
    )
    # Only parameters that the member is given are compared. A computed default, such as today's date, keeps its first
    # value.
    return all(
        matching.same(theirs[name], mine[name]) for name in theirs.keys() & mine.keys() & member.params.values.keys()
    )


def _inherit_history(rules: Rules, member: MemberRecord, former: MemberRecord, was: MemberSpec) -> None:
    """`member` is `former` under another name or parent, so it carries on from where that stood."""
    member.state, member.exit_state, member.error = former.state, former.exit_state, former.error
    member.instance_id, member.execution_id, member.own = former.instance_id, former.execution_id, former.own
    member.created_at, member.closed_at = former.created_at, former.closed_at
    member.suspended, member.cancelling = former.suspended, former.cancelling
    member.params.converted, member.ranking.warnings = former.params.converted, former.ranking.warnings
    member.waits.passed, member.triggers.fired = former.waits.passed, former.triggers.fired
    _adapt(rules, member, was)
    if member.state.is_closed and member.children.total:
        member.state, member.closed_at = MemberState.FINISHED, None
    if member.instance_id is not None:
        member.note = f"It was {former.path!r} in an earlier execution."


def recount(plan: Plan, run: RunState) -> None:
    """Work out every member's counts again, from the members themselves."""
    members = sorted(run.members.known.values(), key=lambda member: member.id)
    for member in members:
        member.children = Children()
    for member in reversed(members[1:]):
        run.members[member.ancestor_ids[-1]].adopt_extras(member, plan[member.key]["translate"])
    for member in members[1:]:
        *_, parent = ancestors = run.path_to(member)[:-1]
        parent.children.total += 1
        parent.children.open += not member.state.is_closed
        member.ranking.given_to_parent = member.exit_state and plan[member.key]["translate"].get(
            member.exit_state, member.exit_state
        )
        count(parent.children.states, member.ranking.given_to_parent, 1)
        if member.ranking.given_to_parent in member.ranking.warnings:
            parent.ranking.warn(member.ranking.given_to_parent)
        for ancestor in ancestors:
            ancestor.children.cancelled += member.state is MemberState.CANCELLED
    run.root.activity_counts = dict(Counter(activity for member in members for activity in member.activities))
