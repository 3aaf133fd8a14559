"""What can happen to a run from outside: its jobs end, time passes and operators act."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from batch_celery.errors import InvalidAction, NotFound
from batch_celery.model.limits import check_name
from batch_celery.model.status import Status
from batch_celery.model.text import suggest
from batch_celery.pipelines.rules import job_status, submissions
from batch_celery.pipelines.rules.lifecycle import Rules
from batch_celery.pipelines.rules.notices import StatusNotice
from batch_celery.pipelines.rules.records import DependencyState, MemberRecord, MemberState

_DOWNSTREAM = "To repeat work that has completed, and all that depends on it, add --downstream (downstream=True)."


def job_changed(rules: Rules, member: MemberRecord, notice: StatusNotice) -> bool:
    """An execution of the member's instance has started, ended or been abandoned. False if that is already known."""
    execution_id, status, exit_code = notice.execution_id, notice.status, notice.exit_code
    if not job_status.is_affected(member, execution_id):
        return False
    if status == Status.ABANDONED:
        member.note = f"Its execution {execution_id} was abandoned."
        rules.move(member, MemberState.FINISHED)
        cancel(rules, member)
        return True
    if execution_id != member.execution_id:
        # Someone has restarted it by hand.
        rules.rerun(member)
        rules.run.root.reruns_due.pop(str(member.id), None)
        member.execution_id, member.own.runs, member.waits.passed = execution_id, member.own.runs + 1, True
        rules.move(member, MemberState.RUNNING)
    elif member.state is not MemberState.RUNNING:
        return False
    if not Status(status).is_running:
        state = job_status.exit_state_after(member, status, exit_code, rules.environment.warnings(execution_id, status))
        member.own.last_status = status
        member.own.needs_new_instance = (
            status == Status.COMPLETED and state is not None and member.profile.kind(state) == "restartable"
        )
        if state is None:
            member.error = job_status.unmapped(status, exit_code)
        elif member.submissions.unsent:
            member.error = member.submissions.unsent[0].error
        # A step that is not transferable fails when its owner is lost. Only an operator may run it again, so no Rerun
        # fires.
        rules.finish(member, state, reruns=not notice.lost)
    return True


def external_changed(rules: Rules, name: str) -> None:
    """A run of this name has changed outside the pipeline, so the dependencies on it search again."""
    for dependency in rules.run.dependencies.find("target", name):
        if dependency.external and not rules.run.members[dependency.member_id].state.is_closed:
            rules.search(dependency)


def time_passed(rules: Rules) -> None:
    """Carry out the reruns and resumes that are due."""
    run = rules.run
    for timers in (run.root.reruns_due, run.root.resumes_due):
        for member_id in [each for each, due in timers.items() if due <= rules.environment.now]:
            del timers[member_id]
            rules.queue_visit(member := run.members[int(member_id)])
            if timers is run.root.resumes_due:
                resume(rules, member)


def pass_down(rules: Rules, params: Mapping[str, Any]) -> None:
    """Work out every open member's parameters again after a restart, which may have changed them or their `params=`."""
    run, user_code = rules.run, rules.environment.user_code
    members = list(run.subtree(run.root))
    before = {member.id: member.params.values for member in members}
    run.root.params.values = dict(params)
    for member in members[1:]:
        inherited = run.members[member.ancestor_ids[-1]].params.values | member.params.submitted
        kept = user_code.time_dependent(member, before[member.ancestor_ids[-1]] | member.params.submitted)
        member.params.values = user_code.params(member.key, inherited) | kept | member.params.submitted


def suspend(rules: Rules, member: MemberRecord, *, recursive: bool = True) -> None:
    _check_open(member, "suspended")
    member.suspended = "subtree" if recursive else "alone"
    rules.run.root.resumes_due.pop(str(member.id), None)
    rules.queue_visit(*rules.run.subtree(member))


def resume(rules: Rules, member: MemberRecord, *, at: datetime | None = None) -> None:
    if member.suspended is None:
        above = [each.label for each in rules.run.path_to(member) if each.suspended == "subtree"]
        raise InvalidAction(f"{member.label!r} is not suspended" + (f" itself. Resume {above[0]!r}." if above else "."))
    if at is not None and at > rules.environment.now:
        rules.run.root.resumes_due[str(member.id)] = at
    else:
        rules.run.root.resumes_due.pop(str(member.id), None)
        member.suspended = None
        member.note = None if member.note and member.note.startswith("It was suspended") else member.note
        rules.queue_visit(*rules.run.subtree(member))


def cancel(rules: Rules, member: MemberRecord) -> None:
    _check_open(member, "cancelled")
    for each in rules.run.subtree(member):
        each.cancelling = True
        rules.queue_visit(each)


def rerun(rules: Rules, member: MemberRecord, *, recursive: bool = False) -> None:
    if member.state is MemberState.FINAL:
        raise InvalidAction(f"{member.label!r} is FINAL, so it cannot be run again like that. {_DOWNSTREAM}")
    _check_open(member, "run again")
    if not rerun_all(rules, list(rules.run.subtree(member)) if recursive or member.kind != "job" else [member]):
        state = f"{member.state}" + (f" as {member.exit_state}" if member.exit_state else "")
        raise InvalidAction(f"{member.label!r} is {state}. Only a restartable state or an ERROR can be run again.")


def rerun_all(rules: Rules, members: list[MemberRecord]) -> bool:
    """Rerun each member that is in ERROR or in a restartable state. False if there is none."""
    chosen = [member for member in members if is_rerunnable(member)]
    for member in (each for each in chosen if not each.cancelling):
        for declarer in rules.run.path_to(member):
            may_be_broken = declarer.waits.external_ids or DependencyState.BROKEN in declarer.waits.internal_counts
            if member.waits.passed or not may_be_broken:
                continue
            for dependency in rules.run.dependencies.find("member_id", declarer.id):
                if dependency.state is DependencyState.BROKEN:
                    rules.checker.update(dependency)
                    rules.revisit_dependents(dependency)
        # A member that already has a final or pending exit state is in ERROR because a trigger or a submission failed.
        # Only that is repeated, and not its job.
        kept, unsent = member.own.state, member.submissions.unsent
        rules.rerun(member)
        member.submissions.unsent, member.triggers.last_ended = [], None
        if kept is not None and member.profile.kind(kept) != "restartable":
            rules.finish(member, kept)
        for each in unsent:
            submissions.add_or_keep(rules, member, each)
    return bool(chosen)


def ignore(rules: Rules, member: MemberRecord, name: str, *, recursive: bool = True) -> None:
    _check_open(member, "freed of a dependency")
    dependencies = [
        dependency
        for each in rules.run.path_to(member)
        for dependency in rules.run.dependencies.find("member_id", each.id)
    ]
    names = [rules.run.spec(dependency)["name"] for dependency in dependencies]
    if name not in names:
        raise NotFound(f"{member.label!r} has no dependency named {name!r}.{suggest(name, names)} It has {names[:20]}.")
    for dependency in (dependency for dependency, each in zip(dependencies, names, strict=True) if each == name):
        (member.waits.ignored_in_subtree if recursive else member.waits.ignored).append(dependency.id)
        rules.run.members[dependency.member_id].waits.ignore_count += 1
    rules.queue_visit(*rules.run.subtree(member))


def set_state(rules: Rules, member: MemberRecord, state: str) -> None:
    _check_open(member, "given another state")
    if member.kind != "job":
        raise InvalidAction(
            f"{member.label!r} is a {member.kind}, which takes its state from its children. Set theirs."
        )
    if not member.profile.knows(check_name(state, "An exit state", InvalidAction)):
        raise InvalidAction(f"{member.label!r} has no exit state {state!r}. It has {list(member.profile.states)}.")
    ended = member.state in (MemberState.FINISHED, MemberState.ERROR)
    if not ended and (member.state is MemberState.RUNNING or not rules.run.is_suspended(member)):
        remedy = "Stop its job, or let it end" if member.state is MemberState.RUNNING else "Suspend it first"
        raise InvalidAction(f"{member.label!r} is {member.state}, so its state cannot be set. {remedy}.")
    if member.own.final_at is not None and state != member.own.state:
        raise InvalidAction(f"{member.label!r} has ended {member.own.state} for good, and only waits for its children.")
    rules.run.root.reruns_due.pop(str(member.id), None)
    if state != member.own.state:
        member.own.extra_states = []
    member.error, member.submissions.unsent, member.note = None, [], f"Its state was set to {state} by hand."
    rules.finish(member, state, reruns=False)


def is_rerunnable(member: MemberRecord) -> bool:
    is_restartable = member.profile.kind(str(member.own.state)) == "restartable"
    return member.state is MemberState.ERROR or (member.state is MemberState.FINISHED and is_restartable)


def _check_open(member: MemberRecord, action: str) -> None:
    if member.state.is_closed:
        raise InvalidAction(f"{member.label!r} is {member.state}, so it cannot be {action}.")
