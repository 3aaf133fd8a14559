"""Adding the children that steps submit."""

from __future__ import annotations

from dataclasses import replace

from batch_celery.errors import InvalidAction
from batch_celery.pipelines.definition.plan import path_of
from batch_celery.pipelines.rules.changes import Changes
from batch_celery.pipelines.rules.environment import MemberError
from batch_celery.pipelines.rules.expansion import UnresolvedDependency
from batch_celery.pipelines.rules.notices import SubmitNotice
from batch_celery.pipelines.rules.records import MemberRecord, Submission


def submit(changes: Changes, parent: MemberRecord, submission: Submission) -> None:
    """Add a dynamic child, unless it is there already."""
    key, tag, params = submission.key, submission.tag, submission.params
    if key not in changes.plan:
        raise InvalidAction("The pipeline no longer has it. Put it back, or set this member's state to go on without.")
    path = path_of(parent.path, changes.plan[key]["name"]) + (f"[{tag}]" if tag else "")
    if (known := changes.run.at(path)) is not None:
        if any(known.params.values.get(name) != value for name, value in params.items()):
            raise InvalidAction(f"{path!r} was already submitted, with other parameters. Give each child its own tag.")
    elif parent.state.is_closed or parent.cancelling:
        raise InvalidAction(f"{parent.label!r} is final or was cancelled, so it takes no more children.")
    else:
        changes.add(parent, key, path, params)


def receive(changes: Changes, notice: SubmitNotice) -> None:
    """Take a submission from the inbox. A restart with a changed definition may have removed its member since."""
    for parent in changes.run.members.find("id", notice.parent_id):
        if notice.staged and parent.own.final_at is None:
            parent.submissions.staged.append(notice.submission)
        else:
            _add_committed(changes, parent, [notice.submission])


def add_or_keep(changes: Changes, parent: MemberRecord, submission: Submission) -> None:
    """Add a submitted child. If that fails, put the parent in ERROR and keep the submission for its rerun.

    The step has already checked the submission, but the pipeline may have changed since.
    """
    try:
        submit(changes, parent, submission)
    except (MemberError, InvalidAction, UnresolvedDependency) as error:
        if not parent.state.is_closed and not parent.cancelling:
            problem = f"It could not submit {submission.key.rpartition('/')[2]!r}. {error}"
            parent.submissions.unsent.append(replace(submission, receipt=None, error=problem))
            changes.fail(parent, problem)


def release(changes: Changes, parent: MemberRecord) -> None:
    """The parent's job has ended in a final state, so its staged submissions take effect."""
    staged, parent.submissions.staged = parent.submissions.staged, []
    _add_committed(changes, parent, staged)


def _add_committed(changes: Changes, parent: MemberRecord, submissions: list[Submission]) -> None:
    """Add the children, but not those whose step rolled back. Only a submission with a receipt can outlive that."""
    # After a rollback the step numbers on from its last commit, so a receipt can come twice. The later one counts.
    latest = {each.receipt: each for each in submissions if each.receipt is not None}
    committed = {each: changes.environment.submitted(each) for each in {receipt.instance_id for receipt in latest}}
    for each in submissions:
        receipt = each.receipt
        if receipt is None or (
            latest[receipt] is each and receipt.number <= committed[receipt.instance_id].get(receipt.claim_id, 0)
        ):
            add_or_keep(changes, parent, each)
