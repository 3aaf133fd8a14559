"""What the status of a job means for its member.

An evaluation applies a status with `inputs.job_changed`, which also works out what follows for other members. Readers
cannot wait for an evaluation, so `show` and `infer` give the member's own state at once. They change only a copy that
is never stored.
"""

from collections.abc import Collection
from datetime import datetime

from batch_celery.model.results import Outcome
from batch_celery.model.status import NOOP, Status
from batch_celery.pipelines.rules import readiness
from batch_celery.pipelines.rules.notices import StatusNotice
from batch_celery.pipelines.rules.readiness import Readiness
from batch_celery.pipelines.rules.records import DependencyState, MemberRecord, MemberState
from batch_celery.pipelines.rules.run_state import RunState

AFTER_ABANDON = MemberState.CANCELLED
"""The state of every member that was not closed when its pipeline was abandoned. No evaluation follows that."""


def is_affected(member: MemberRecord, execution_id: int) -> bool:
    """Whether the status of this execution can still change the member."""
    is_settled = member.state.is_closed or member.own.final_at is not None or member.own.needs_new_instance
    return member.kind == "job" and not is_settled and execution_id >= (member.execution_id or 0)


def exit_state_after(member: MemberRecord, status: str, exit_code: str, warnings: Collection[str]) -> str | None:
    """The exit state that its job's end gives a member, if the profile has one. Also records the extra states."""
    own = member.profile.state_of(status, exit_code)
    warned = member.profile.warning_states(warnings)
    is_plain, member.own.extra_states = exit_code in (Status.COMPLETED, NOOP), []
    # If the job's ending needs an operator, a warning must not replace it and let the dependents start.
    if not warned or (not is_plain if own is None else member.profile.kind(own) != "final"):
        return own
    for state in warned:
        if member.profile.kind(state) in (None, "final"):
            member.ranking.warn(state)
            member.own.extra_states.append(state)
    # No profile says whether a warning outranks the exit code that the flow chose, so dependencies see both.
    if member.ranking.profile_spec is None and not is_plain:
        member.own.extra_states.append(exit_code)
    return member.profile.highest(warned if is_plain or own is None else [*warned, own])


def unmapped(status: str, exit_code: str) -> str:
    return f"Its job ended {status} with the exit code {exit_code!r}, for which its profile has no state."


def show(member: MemberRecord, notice: StatusNotice, warnings: Collection[str]) -> None:
    """For operators: show a job as ended or restarted while the notice of that is still unread."""
    if not is_affected(member, notice.execution_id):
        return
    if notice.execution_id != member.execution_id:
        _set_running(member, notice.execution_id)
        member.own.runs, member.error = member.own.runs + 1, None
    if member.state is MemberState.RUNNING and not Status(notice.status).is_running:
        _set_finished(member, notice.status, notice.exit_code, warnings)


def show_abandoned(run: RunState, member: MemberRecord, execution_id: int) -> None:
    """The same for an abandoned job. A pipeline that ended under `run` reads that only at its restart."""
    if not is_affected(member, execution_id) or member.children.open:
        return
    member.state, member.exit_state = MemberState.CANCELLED, None
    member.note = f"Its execution {execution_id} was abandoned."
    for dependency in run.dependencies.find("required_id", member.id):
        run.set_status(dependency, DependencyState.CANCELLED, "it was cancelled")
        for each in run.subtree(run.members[dependency.member_id]):
            if not each.waits.passed and readiness.decide(readiness.groups_of(run, each)) is Readiness.BLOCKED:
                each.state = MemberState.BLOCKED


def infer(
    member: MemberRecord, execution_id: int, outcome: Outcome, ended_at: datetime | None, warnings: Collection[str]
) -> None:
    """For external dependencies: set the state of a member with no children from its job's latest execution."""
    _set_running(member, execution_id)
    if outcome.status.is_running:
        return
    _set_finished(member, outcome.status, outcome.exit_code, warnings)
    if member.own.state is None:
        member.error = unmapped(outcome.status, outcome.exit_code)
    elif member.profile.kind(member.own.state) == "final":
        member.state = MemberState.FINAL
        member.closed_at = member.own.final_at = ended_at


def _set_running(member: MemberRecord, execution_id: int) -> None:
    member.state, member.execution_id = MemberState.RUNNING, execution_id
    member.exit_state = member.own.state = None


def _set_finished(member: MemberRecord, status: str, exit_code: str, warnings: Collection[str]) -> None:
    member.state = MemberState.FINISHED
    member.exit_state = member.own.state = exit_state_after(member, status, exit_code, warnings)
