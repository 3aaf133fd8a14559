"""Bringing the dependencies of a restarted pipeline into line with a changed definition."""

from collections import Counter
from collections.abc import Collection

from batch_celery.pipelines.definition.plan import DependencySpec, Plan
from batch_celery.pipelines.rules import expansion
from batch_celery.pipelines.rules.lifecycle import Rules
from batch_celery.pipelines.rules.records import DependencyRecord, DependencyState, MemberRecord, MemberState


def reopen(rules: Rules, member: MemberRecord) -> list[MemberRecord]:
    """Make a member and its ancestors wait for their children again. Return those that had been final."""
    final = [each for each in rules.run.path_to(member) if each.state is MemberState.FINAL]
    for each in final:
        each.closed_at = None
        rules.move(each, MemberState.FINISHED)
        for number, trigger in enumerate(rules.plan[each.key]["triggers"]):
            if trigger["at"] != "ended" and str(number) in each.triggers.fired:
                each.triggers.fired[str(number)] = trigger["limit"]
    return final


def rewire(rules: Rules, earlier: Plan, kept: Collection[str], reopened: set[MemberRecord]) -> None:
    """Call this once the members follow the new plan. Those with a key in `kept` were in the earlier plan too."""
    plan, run = rules.plan, rules.run
    members = sorted(run.members.known.values(), key=lambda member: member.id)
    for dependency in [each for each in run.dependencies.known.values() if each.member_id not in run.members.known]:
        run.dependencies.forget(dependency)
    # Take out what the earlier definition ignored. What is left was ignored by an operator.
    for member in (each for each in members if each.key in kept):
        named = expansion.ignored_by_name(earlier, run, member)
        member.waits.ignored_in_subtree = list((Counter(member.waits.ignored_in_subtree) - Counter(named)).elements())
    changed = set()
    for member in members:
        was = earlier[member.key] if member.key in kept else None
        _rewire(rules, member, was["needs"] if was else [])
        if was and any(dict(was)[part] != dict(plan[member.key])[part] for part in ("needs", "any", "ignore")):
            changed.add(member.id)
    for member in members:
        member.waits.ignored = [each for each in member.waits.ignored if each in run.dependencies.known]
        member.waits.ignored_in_subtree = [
            each for each in member.waits.ignored_in_subtree if each in run.dependencies.known
        ]
        expansion.ignore_by_name(plan, run, member)
    reopened |= _undo_skips(
        rules, [member for member in members if not changed.isdisjoint([*member.ancestor_ids, member.id])]
    )
    for dependency in run.dependencies.known.values():
        # A closed member's dependencies no longer matter, so their conditions are not called again.
        if dependency.required_id is None or run.members[dependency.member_id].state.is_closed:
            continue
        if dependency.state is DependencyState.OPEN or run.members[dependency.required_id] in reopened:
            rules.checker.update(dependency)


def _rewire(rules: Rules, member: MemberRecord, were: list[DependencySpec]) -> None:
    """Give a member the dependencies that the plan has for it."""
    plan, run = rules.plan, rules.run
    old = {
        were[dependency.position]["name"]: dependency for dependency in run.dependencies.find("member_id", member.id)
    }
    member.waits.internal_counts, member.waits.external_ids = {}, []
    for position, spec in enumerate(plan[member.key]["needs"]):
        dependency = old.pop(spec["name"], None)
        required = expansion.resolve(plan, member, spec, run.called(spec["target"]), strict=not member.state.is_closed)
        if dependency is not None and _still_holds(dependency, were[dependency.position], spec, required):
            dependency.position = position
            run.register(dependency)
            continue
        if dependency is not None:
            run.dependencies.forget(dependency)
        # It keeps its id, so that an operator's `ignore` of it still holds.
        expansion.add_dependency(plan, run, member, position, required, None if dependency is None else dependency.id)
    for dependency in old.values():
        run.dependencies.forget(dependency)


def _still_holds(
    dependency: DependencyRecord, was: DependencySpec, spec: DependencySpec, required: MemberRecord | None
) -> bool:
    if dependency.fixed:
        # A member has acted on the run that was found, so how runs are matched no longer matters.
        return {**was, "implied": False} == {**spec, "implied": False}
    return was == spec and dependency.required_id == (None if required is None else required.id)


def _undo_skips(rules: Rules, members: list[MemberRecord]) -> set[MemberRecord]:
    """Have the skipped ones among `members` wait again, and also the members that were skipped because of them."""
    run, reopened = rules.run, set()
    for member in members:
        if not member.skipped or member.cancelling:
            continue
        dependencies = run.dependencies.find("required_id", member.id)
        dependents = [run.members[each.member_id] for each in dependencies if each.state is DependencyState.FULFILLED]
        if any(each.waits.passed and not each.skipped for each in dependents):
            # Another member has gone ahead because of the skip, so it stands.
            continue
        for each in reopen(rules, member):
            reopened.add(each)
            lost = {
                n.member_id for n in run.dependencies.find("required_id", each.id) if n.state is DependencyState.FAILED
            }
            members += [
                other for other in run.members.known.values() if not lost.isdisjoint([*other.ancestor_ids, other.id])
            ]
        member.waits.passed, member.own.final_at, member.exit_state, member.note, member.triggers.last_ended = (
            False,
            None,
            None,
            None,
            None,
        )
        rules.rerun(member)
        for dependency in run.dependencies.find("member_id", member.id):
            dependency.fixed = False
    return reopened
