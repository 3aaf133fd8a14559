"""How a member stands in one word, and what an operator can do to it.

A member's state is the rules' own. A nested pipeline is FINISHED all the while that its members run, and a job is
RUNNING from its launch, even if no worker has a slot for it.
"""

from typing import Final

from batch_celery.pipelines.rules import downstream, inputs
from batch_celery.pipelines.rules.records import DependencyState, MemberRecord, MemberState
from batch_celery.pipelines.rules.run_state import JobFacts, RunState

RUNNING: Final = "RUNNING"
QUEUED: Final = "QUEUED"
WAITING: Final = "WAITING"


def job_of(run: RunState, member: MemberRecord) -> JobFacts:
    return run.jobs.get(member.execution_id or 0, JobFacts()) if member.kind == "job" else JobFacts()


def needs_help(member: MemberRecord) -> bool:
    """Whether the member itself cannot go on without an operator."""
    unsettled = member.own.state is not None and member.profile.kind(member.own.state) != "final"
    is_stuck = member.state in (MemberState.ERROR, MemberState.BLOCKED)
    return not member.cancelling and (is_stuck or (member.state is MemberState.FINISHED and unsettled))


def ended(run: RunState, member: MemberRecord) -> str | None:
    """How its job has ended, if that has not settled it."""
    if str(member.id) in run.root.reruns_due:
        return job_of(run, member).ended or member.own.last_status
    return member.own.state if member.state is MemberState.FINISHED else None


def own_status(run: RunState, member: MemberRecord) -> str:
    """Without regard to its open descendants."""
    if member.state is MemberState.RUNNING:
        return {None: RUNNING, "slot": QUEUED}.get(job_of(run, member).waits, WAITING)
    if member.state is MemberState.READY:
        return QUEUED
    if member.state is MemberState.FINAL:
        return str(member.exit_state)
    if member.state is MemberState.FINISHED:
        done = None if member.children.open else member.exit_state
        return (member.own.state if needs_help(member) else done) or WAITING
    return member.state.value


def status(run: RunState, member: MemberRecord) -> str:
    own = own_status(run, member)
    if own != WAITING or not member.children.open:
        return own
    below = list(run.subtree(member))[1:]
    statuses = {own_status(run, each) for each in below}
    troubles = (own_status(run, each) for each in sorted(filter(needs_help, below), key=_is_blocked))
    return next((each for each in (RUNNING, QUEUED) if each in statuses), None) or next(troubles, WAITING)


def _is_blocked(member: MemberRecord) -> bool:
    return member.state is MemberState.BLOCKED


def ignorable(run: RunState, member: MemberRecord) -> list[str]:
    """The names of the dependencies that still hold a member back."""
    if member.waits.passed or member.state.is_closed:
        return []
    ignored = run.ignored_by(member)
    names = (
        run.spec(dependency)["name"]
        for declarer in run.path_to(member)
        for dependency in run.dependencies.find("member_id", declarer.id)
        if dependency.id not in ignored and dependency.state not in (DependencyState.FULFILLED, DependencyState.DROPPED)
    )
    return list(dict.fromkeys(names))


def can_rerun(run: RunState, member: MemberRecord) -> bool:
    return any(inputs.is_rerunnable(each) and not each.cancelling for each in run.subtree(member))


def actions(run: RunState, member: MemberRecord) -> list[str]:
    """The actions that apply to a member, by their commands' names and the likeliest first. The run must be loaded."""
    if member.cancelling or member.state is MemberState.CANCELLED or run.root.state is MemberState.CANCELLED:
        return []
    is_open, is_suspended = not member.state.is_closed, run.is_suspended(member)
    has_ended = member.state in (MemberState.FINISHED, MemberState.ERROR)
    is_settable = has_ended or (is_suspended and member.state is not MemberState.RUNNING)
    applies = {
        "resume": is_open and member.suspended is not None,
        "rerun": can_rerun(run, member),
        "ignore": bool(ignorable(run, member)),
        "set-state": is_open and member.kind == "job" and is_settable and member.own.final_at is None,
        "rerun-downstream": downstream.can_rerun(run, member),
        "suspend": is_open and not is_suspended,
        "cancel": is_open,
    }
    return [name for name, does in applies.items() if does]


def advice(run: RunState) -> str:
    """What gets a halted pipeline going again."""
    is_blocked = any(map(_is_blocked, run.subtree(run.root)))
    unblock = "A blocked member goes on only if you `ignore` its dependency. Or `cancel` it."
    if not is_blocked:
        return "A restart runs the failed members again."
    return f"A restart runs the failed members again. {unblock}" if can_rerun(run, run.root) else unblock
