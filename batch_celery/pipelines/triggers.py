"""Firing a member's triggers."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

from batch_celery.model.status import Status
from batch_celery.pipelines.growth import UnresolvedDependency
from batch_celery.pipelines.ledger import MemberState, Node, count
from batch_celery.pipelines.plan import TriggerSpec, condition_key, path_of
from batch_celery.pipelines.world import Fault

if TYPE_CHECKING:
    from batch_celery.pipelines.rules import Rules


def fire(rules: Rules, node: Node, moment: str, state: str | None, *, reruns: bool = True) -> None:
    """A trigger that cannot do its work puts the member in ERROR."""
    for number, trigger in enumerate(rules.plan[node.key]["triggers"]):
        is_rerun, spent = trigger["child"] is None, node.fired.get(str(number), 0) >= trigger["limit"]
        if trigger["at"] != moment or (spent and trigger["then"] is None):
            continue
        if not _listens(node, trigger, str(state)):
            continue
        if is_rerun and not (reruns and node.state is MemberState.FINISHED):
            continue
        try:
            if trigger["when"] and not rules.world.calls.ask(
                condition_key(node.key, number, trigger), node, state, node
            ):
                continue
            if spent:
                node.note = f"It ended {state} after {trigger['limit']} reruns."
                return rules.finish(node, trigger["then"], reruns=False)
            if is_rerun:
                _rerun(rules, node, trigger["delay"])
            else:
                _submit(rules, node, trigger, node.fired.get(str(number), 0) + 1)
        except (Fault, UnresolvedDependency) as error:
            return rules.fail(node, f"Its trigger failed. {error}")
        count(node.fired, str(number), 1)
    return None


def _listens(node: Node, trigger: TriggerSpec, state: str) -> bool:
    # Somebody asked for the stop, even if the profile files it under a failure.
    if trigger["child"] is None and node.last_status == Status.STOPPED and Status.STOPPED not in trigger["on"]:
        return False
    if trigger["on"]:
        alone = node.kind == "job" and trigger["at"] == "ended"
        return any(each in trigger["on"] for each in node.with_extras(state, alone=alone))
    if trigger["child"] is None:
        return node.profile.kind(state) == "restartable"
    return node.profile.kind(state) == "final" and state != node.profile.unreachable


def _rerun(rules: Rules, node: Node, delay: float) -> None:
    rules.rerun(node)
    if delay:
        rules.ledger.root.reruns_due[str(node.id)] = rules.world.now + timedelta(seconds=delay)


def _submit(rules: Rules, node: Node, trigger: TriggerSpec, firing: int) -> None:
    key = str(trigger["child"])
    parent = rules.ledger.nodes[node.line[-1]] if trigger["at"] == "final" else node

    def path(number: int) -> str:
        # Each of several members that were submitted from one definition has siblings of its own.
        owner = node.path.removeprefix(path_of(parent.path, node.name)) if parent is not node else ""
        return path_of(parent.path, rules.plan[key]["name"]) + owner + (f"[{number}]" if number > 1 else "")

    if earlier := firing > 1 and rules.ledger.at(path(firing - 1)):
        earlier.replaced = True
    # Another member's trigger may have added it, under the definition before a restart.
    if rules.ledger.at(path(firing)) is None:
        rules.add(parent, key, path(firing), {})
