"""Firing a member's triggers."""

from __future__ import annotations

from datetime import timedelta

from batch_celery.model.status import Status
from batch_celery.pipelines.definition.plan import Moment, TriggerSpec, condition_key, path_of
from batch_celery.pipelines.rules.changes import Changes
from batch_celery.pipelines.rules.environment import MemberError
from batch_celery.pipelines.rules.expansion import UnresolvedDependency
from batch_celery.pipelines.rules.records import MemberRecord, MemberState, count


def fire(
    changes: Changes, member: MemberRecord, moment: Moment, state: str | None, *, reruns: bool = True
) -> str | None:
    """Fire the triggers for this moment and exit state. One that fails puts the member in ERROR.

    If a Rerun has reached its limit, return its `then` state, which the member must take.
    """
    for number, trigger in enumerate(changes.plan[member.key]["triggers"]):
        is_rerun, used_up = trigger["child"] is None, member.triggers.fired.get(str(number), 0) >= trigger["limit"]
        if trigger["at"] != moment or (used_up and trigger["then"] is None):
            continue
        if not _applies(member, trigger, str(state)):
            continue
        if is_rerun and not (reruns and member.state is MemberState.FINISHED):
            continue
        try:
            if trigger["when"] and not changes.environment.user_code.ask(
                condition_key(member.key, number, trigger), member, state, member
            ):
                continue
            if used_up:
                member.note = f"It ended {state} after {trigger['limit']} reruns."
                return trigger["then"]
            if is_rerun:
                _rerun(changes, member, trigger["delay"])
            else:
                _submit(changes, member, trigger, member.triggers.fired.get(str(number), 0) + 1)
        except (MemberError, UnresolvedDependency) as error:
            changes.fail(member, f"Its trigger failed. {error}")
            return None
        count(member.triggers.fired, str(number), 1)
    return None


def _applies(member: MemberRecord, trigger: TriggerSpec, state: str) -> bool:
    # A stop is deliberate, so a Rerun undoes it only if it names STOPPED. That holds even if the profile maps a stop to
    # a failure.
    if trigger["child"] is None and member.own.last_status == Status.STOPPED and Status.STOPPED not in trigger["on"]:
        return False
    if trigger["on"]:
        alone = member.kind == "job" and trigger["at"] == "ended"
        return any(each in trigger["on"] for each in member.with_extras(state, alone=alone))
    if trigger["child"] is None:
        return member.profile.kind(state) == "restartable"
    return member.profile.kind(state) == "final" and state != member.profile.unreachable


def _rerun(changes: Changes, member: MemberRecord, delay: float) -> None:
    changes.rerun(member)
    if delay:
        changes.run.root.reruns_due[str(member.id)] = changes.environment.now + timedelta(seconds=delay)


def _submit(changes: Changes, member: MemberRecord, trigger: TriggerSpec, firing: int) -> None:
    key = str(trigger["child"])
    parent = changes.run.members[member.ancestor_ids[-1]] if trigger["at"] == "final" else member

    def path(number: int) -> str:
        # Members that were submitted from one definition differ only in their tags. A sibling takes the tag too, so
        # that each of them gets its own.
        tag = member.path.removeprefix(path_of(parent.path, member.name)) if parent is not member else ""
        return path_of(parent.path, changes.plan[key]["name"]) + tag + (f"[{number}]" if number > 1 else "")

    if earlier := firing > 1 and changes.run.at(path(firing - 1)):
        earlier.replaced = True
    # It may exist already, if another member's trigger added it before a restart changed the definition.
    if changes.run.at(path(firing)) is None:
        changes.add(parent, key, path(firing), {})
