"""Running a member again from its start, with everything that depends on it."""

from collections.abc import Iterator

from batch_celery.errors import InvalidAction
from batch_celery.pipelines.definition.plan import TriggerSpec, path_of
from batch_celery.pipelines.rules import revising, rewiring
from batch_celery.pipelines.rules.lifecycle import Rules
from batch_celery.pipelines.rules.records import (
    DependencyRecord,
    DependencyState,
    MemberRecord,
    MemberState,
    OwnWork,
    TriggerHistory,
)
from batch_celery.pipelines.rules.run_state import RunState


def repeated(run: RunState, member: MemberRecord, *, recursive: bool) -> list[MemberRecord]:
    """The members that a rerun would start again or drop. It raises what the rerun would."""
    found = _checked(run, member, recursive)
    return list(found.again | found.dropped)


def can_rerun(run: RunState, member: MemberRecord) -> bool:
    try:
        _checked(run, member, recursive=False)
    except InvalidAction:
        return False
    return True


def _checked(run: RunState, member: MemberRecord, recursive: bool) -> "_Downstream":
    if _is_cancelled(member):
        raise InvalidAction(f"{member.label!r} was cancelled, so it cannot be run again.")
    found = _Downstream(run, list(_tree(run, member)) if recursive or member.kind != "job" else [member])
    if running := [each for each in (*found.again, *found.dropped) if each.state is MemberState.RUNNING]:
        raise InvalidAction(
            f"{running[0].label!r} is running, as execution {running[0].execution_id}, and would have to run again. "
            "Let it end, or stop that execution, and then repeat this."
        )
    if not member.waits.passed or member.state in (MemberState.WAITING, MemberState.READY):
        raise InvalidAction(f"{member.label!r} has yet to run, so there is nothing to repeat.")
    return found


def rerun(rules: Rules, member: MemberRecord, *, recursive: bool) -> None:
    """The whole run must be loaded. If this raises, it has changed nothing."""
    run = rules.run
    found = _checked(run, member, recursive)
    for each in found.dropped:
        _drop(run, each, is_topmost=run.members[each.ancestor_ids[-1]] not in found.dropped)
    for each in found.dropped:
        run.members.forget(each)
    kept = [each for each in found.reopened if each not in found.dropped]
    for each in kept:
        rewiring.reopen(rules, each)
    for each, number in found.triggers:
        each.triggers.fired.pop(str(number), None)
        if run.plan[each.key]["triggers"][number]["at"] == "ended":
            each.triggers.last_ended = None
    for each in kept:
        if each in found.again:
            cause = "a rerun" if each is member else f"the rerun of {member.label}"
            _reset(rules, each, f"It was reset for {cause}.")
    for dependency in found.dependencies:
        if dependency.id in run.dependencies.known:
            _open(run, dependency)
    revising.recount(run.plan, run)
    rules.queue_visit(*run.subtree(run.root))
    rules.changed.update(each.definition for each in found.reopened)


class _Downstream:
    """What follows from running some members again. The dicts serve as ordered sets."""

    def __init__(self, run: RunState, first: list[MemberRecord]) -> None:
        self.run = run
        self.again: dict[MemberRecord, None] = {}
        self.dropped: dict[MemberRecord, None] = {}
        """The members that a job or a trigger has added. It adds them again if they are still needed."""
        self.reopened: dict[MemberRecord, None] = {}
        """All of those, and their ancestors."""
        self.triggers: set[tuple[MemberRecord, int]] = set()
        self.dependencies: dict[DependencyRecord, None] = {}
        self._pending = [(member, self.again) for member in first]
        for member, group in self._pending:
            if member not in group and not _is_cancelled(member):
                group[member] = None
                self._follow(member)

    def _follow(self, member: MemberRecord) -> None:
        run = self.run
        self.reopened[member] = None
        self._follow_dependents(member, own_work=True)
        self._follow_triggers(member, own_work=True)
        offered = run.plan[member.key]["submits"]
        self._drop_all([child for child in run.members.find("parent_id", member.id) if child.key in offered])
        child = member
        for parent in reversed(run.path_to(member)[:-1]):
            # A child that one trigger has added is no cause for the other triggers.
            if all(child.key != trigger["child"] for trigger in run.plan[parent.key]["triggers"]):
                self._follow_triggers(parent, own_work=False)
            if parent in self.reopened:
                return
            self.reopened[parent] = None
            self._follow_dependents(parent, own_work=False)
            child = parent

    def _follow_dependents(self, member: MemberRecord, *, own_work: bool) -> None:
        run = self.run
        for dependency in run.dependencies.find("required_id", member.id):
            wants_own_work = member.kind == "job" and run.spec(dependency)["wait"] == "job_final"
            if dependency not in self.dependencies and (own_work or not wants_own_work):
                self.dependencies[dependency] = None
                heirs = _tree(run, run.members[dependency.member_id])
                self._pending += [(each, self.again) for each in heirs if dependency.id not in run.ignored_by(each)]

    def _follow_triggers(self, member: MemberRecord, *, own_work: bool) -> None:
        ended = member.triggers.last_ended
        has_ended = own_work or (ended is not None and member.profile.kind(ended) == "final")
        for number, trigger in enumerate(self.run.plan[member.key]["triggers"]):
            if trigger["child"] and (has_ended or trigger["at"] != "ended") and (member, number) not in self.triggers:
                self.triggers.add((member, number))
                self._drop_all(_added_by(self.run, member, trigger))

    def _drop_all(self, members: list[MemberRecord]) -> None:
        """One that was cancelled stays, so that it is not added again. Its cancelled descendants go with a member."""
        for each in (each for member in members if not _is_cancelled(member) for each in _tree(self.run, member)):
            if _is_cancelled(each):
                self.dropped[each] = None
            else:
                self._pending.append((each, self.dropped))


def _added_by(run: RunState, member: MemberRecord, trigger: TriggerSpec) -> list[MemberRecord]:
    key = str(trigger["child"])
    if trigger["at"] != "final":
        return [child for child in run.members.find("parent_id", member.id) if child.key == key]
    parent = run.members[member.ancestor_ids[-1]]
    tag = member.path.removeprefix(path_of(parent.path, member.name))
    start = path_of(parent.path, run.plan[key]["name"]) + tag
    return [
        each for each in run.members.find("parent_id", parent.id) if each.key == key and each.path.startswith(start)
    ]


def _tree(run: RunState, member: MemberRecord) -> Iterator[MemberRecord]:
    """A member and all its descendants, also those that are closed."""
    pending = [member]
    for each in pending:
        yield each
        pending += run.members.find("parent_id", each.id)


def _is_cancelled(member: MemberRecord) -> bool:
    return member.cancelling or member.state is MemberState.CANCELLED


def _drop(run: RunState, member: MemberRecord, *, is_topmost: bool) -> None:
    if is_topmost and member.path not in (paths := run.members[member.ancestor_ids[-1]].dropped):
        paths.append(member.path)
    for dependency in run.dependencies.find("member_id", member.id):
        run.dependencies.forget(dependency)
    for timers in (run.root.reruns_due, run.root.resumes_due):
        timers.pop(str(member.id), None)


def _reset(rules: Rules, member: MemberRecord, note: str) -> None:
    has_run = member.kind == "job" and member.instance_id is not None
    member.own, member.triggers = OwnWork(runs=member.own.runs, needs_new_instance=has_run), TriggerHistory()
    member.exit_state, member.closed_at, member.note = None, None, note if has_run else None
    member.waits.passed, member.submissions.staged, member.submissions.unsent = False, [], []
    rules.run.root.reruns_due.pop(str(member.id), None)
    rules.rerun(member)


def _open(run: RunState, dependency: DependencyRecord) -> None:
    if dependency.required_id in run.members.known:
        run.set_status(dependency, DependencyState.OPEN)
    else:
        dependency.required_id = dependency.found = None
        run.set_status(dependency, DependencyState.DEFERRED)
    declarer = run.members[dependency.member_id]
    if run.plan[declarer.key]["any"] and dependency.id not in declarer.waits.repeated_ids:
        declarer.waits.repeated_ids.append(dependency.id)
