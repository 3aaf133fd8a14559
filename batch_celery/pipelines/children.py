"""Adding the children that steps submit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from batch_celery.errors import InvalidAction
from batch_celery.pipelines.growth import UnresolvedDependency
from batch_celery.pipelines.ledger import Node
from batch_celery.pipelines.plan import path_of
from batch_celery.pipelines.world import Fault

if TYPE_CHECKING:
    from batch_celery.pipelines.rules import Rules


def submit(rules: Rules, parent: Node, key: str, tag: str, params: Mapping[str, Any]) -> None:
    """Add a dynamic child, unless it is there already."""
    if key not in rules.plan:
        raise InvalidAction("The pipeline no longer has it. Put it back, or set this member's state to go on without.")
    path = path_of(parent.path, rules.plan[key]["name"]) + (f"[{tag}]" if tag else "")
    if (known := rules.ledger.at(path)) is not None:
        if any(known.params.get(name) != value for name, value in params.items()):
            raise InvalidAction(f"{path!r} was already submitted, with other parameters. Give each child its own tag.")
    elif parent.state.is_closed or parent.cancelling:
        raise InvalidAction(f"{parent.label!r} is final or was cancelled, so it takes no more children.")
    else:
        rules.add(parent, key, path, params)


def heard(rules: Rules, parent: int, staged: bool, **submission: Any) -> None:
    """Take a submission from the inbox. A restart with a changed definition may have removed its member since."""
    for node in rules.ledger.nodes.find("id", parent):
        if staged and node.own_final_at is None:
            node.staged.append(submission)
        else:
            _keep_committed(rules, node, [submission])


def submitted(rules: Rules, parent: Node, key: str, tag: str, params: Mapping[str, Any]) -> None:
    """A step has committed a submission. It was checked then, but the pipeline may have moved on since."""
    try:
        submit(rules, parent, key, tag, params)
    except (Fault, InvalidAction, UnresolvedDependency) as error:
        if not parent.state.is_closed and not parent.cancelling:
            problem = f"It could not submit {key.rpartition('/')[2]!r}. {error}"
            parent.unsent.append({"key": key, "tag": tag, "params": dict(params), "error": problem})
            rules.fail(parent, problem)


def release(rules: Rules, parent: Node) -> None:
    staged, parent.staged = parent.staged, []
    _keep_committed(rules, parent, staged)


def _keep_committed(rules: Rules, parent: Node, submissions: list[dict[str, Any]]) -> None:
    """A submission with a receipt was made outside its step's transaction, which may have rolled back since."""
    # After a rollback the step counts on from its last commit, so of two with one receipt the later one stands.
    latest = {tuple(each["receipt"]): each for each in submissions if "receipt" in each}
    counts = {instance_id: rules.world.submitted(instance_id) for instance_id in {each[0] for each in latest}}
    for each in submissions:
        if "receipt" in each:
            instance_id, claim, number = each["receipt"]
            if latest[instance_id, claim, number] is not each or number > counts[instance_id].get(claim, 0):
                continue
        submitted(rules, parent, each["key"], each["tag"], each["params"])
