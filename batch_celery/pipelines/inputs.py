"""What can happen to a run from outside: its jobs end, time passes and operators act."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from batch_celery.errors import InvalidAction, NotFound
from batch_celery.model.limits import check_name
from batch_celery.model.status import Status
from batch_celery.model.text import suggest
from batch_celery.pipelines import children
from batch_celery.pipelines.ledger import DependencyState, MemberState, Node
from batch_celery.pipelines.rules import Rules


def job_changed(rules: Rules, node: Node, execution_id: int, status: str, exit_code: str, lost: bool) -> bool:
    """An execution of the member's instance has started, ended or been abandoned. False if that is old news."""
    known = node.execution_id or 0
    if node.state.is_closed or node.own_final_at is not None or execution_id < known:
        return False
    if status == Status.ABANDONED:
        node.note = f"Its execution {execution_id} was abandoned."
        rules.move(node, MemberState.FINISHED)
        cancel(rules, node)
        return True
    if execution_id > known:
        # Someone has restarted it by hand.
        rules.rerun(node)
        rules.ledger.root.reruns_due.pop(str(node.id), None)
        node.execution_id, node.runs, node.passed = execution_id, node.runs + 1, True
        rules.move(node, MemberState.RUNNING)
    elif node.state is not MemberState.RUNNING:
        return False
    if not Status(status).is_running:
        state = node.state_after(status, exit_code, rules.world.warnings(execution_id, status))
        node.last_status = status
        node.afresh = status == Status.COMPLETED and state is not None and node.profile.kind(state) == "restartable"
        if state is None:
            node.error = unmapped(status, exit_code)
        elif node.unsent:
            node.error = node.unsent[0]["error"]
        # Work that lost its owner and is not transferable must never run again without somebody's say.
        rules.finish(node, state, reruns=not lost)
    return True


def unmapped(status: str, exit_code: str) -> str:
    return f"Its job ended {status} with the exit code {exit_code!r}, for which its profile has no state."


def elsewhere_changed(rules: Rules, name: str) -> None:
    for need in rules.ledger.needs.find("target", name):
        if need.external and not rules.ledger.nodes[need.member_id].state.is_closed:
            rules.search(need)


def time_passed(rules: Rules) -> None:
    ledger = rules.ledger
    for timers in (ledger.root.reruns_due, ledger.root.resumes_due):
        for node_id in [each for each, due in timers.items() if due <= rules.world.now]:
            del timers[node_id]
            rules.touch(node := ledger.nodes[int(node_id)])
            if timers is ledger.root.resumes_due:
                resume(rules, node)


def pass_down(rules: Rules, params: Mapping[str, Any]) -> None:
    """The pipeline has been launched again, perhaps with other parameters, or other `params=` for its members."""
    ledger, calls = rules.ledger, rules.world.calls
    nodes = list(ledger.subtree(ledger.root))
    before = {node.id: node.params for node in nodes}
    ledger.root.params = dict(params)
    for node in nodes[1:]:
        inherited = ledger.nodes[node.line[-1]].params | node.given
        kept = calls.unsteady(node, before[node.line[-1]] | node.given)
        node.params = calls.params(node.key, inherited) | kept | node.given


def suspend(rules: Rules, node: Node, *, recursive: bool = True) -> None:
    _check_open(node, "suspended")
    node.suspended = "subtree" if recursive else "alone"
    rules.ledger.root.resumes_due.pop(str(node.id), None)
    rules.touch(*rules.ledger.subtree(node))


def resume(rules: Rules, node: Node, *, at: datetime | None = None) -> None:
    if node.suspended is None:
        above = [each.label for each in rules.ledger.lineage(node) if each.suspended == "subtree"]
        raise InvalidAction(f"{node.label!r} is not suspended" + (f" itself. Resume {above[0]!r}." if above else "."))
    if at is not None and at > rules.world.now:
        rules.ledger.root.resumes_due[str(node.id)] = at
    else:
        rules.ledger.root.resumes_due.pop(str(node.id), None)
        node.suspended = None
        node.note = None if node.note and node.note.startswith("It was suspended") else node.note
        rules.touch(*rules.ledger.subtree(node))


def cancel(rules: Rules, node: Node) -> None:
    _check_open(node, "cancelled")
    for each in rules.ledger.subtree(node):
        each.cancelling = True
        rules.touch(each)


def rerun(rules: Rules, node: Node, *, recursive: bool = False) -> None:
    _check_open(node, "run again")
    if not rerun_all(rules, list(rules.ledger.subtree(node)) if recursive or node.kind != "job" else [node]):
        state = f"{node.state}" + (f" as {node.exit_state}" if node.exit_state else "")
        raise InvalidAction(f"{node.label!r} is {state}. Only a restartable state or an ERROR can be run again.")


def rerun_all(rules: Rules, nodes: list[Node]) -> bool:
    """Run those again that can be, and say whether there were any."""
    chosen = [node for node in nodes if node.state is MemberState.ERROR or _is_restartable(node)]
    for node in (each for each in chosen if not each.cancelling):
        for declarer in rules.ledger.lineage(node):
            broken = declarer.externals or DependencyState.BROKEN in declarer.tally
            for need in rules.ledger.needs.find("member_id", declarer.id) if broken and not node.passed else ():
                if need.state is DependencyState.BROKEN:
                    rules.judge.judge(need)
                    rules.reconsider(need)
        # A job that was never launched or has a final state is in ERROR over a trigger, and only that is repeated.
        kept, unsent = node.own_state, node.unsent
        rules.rerun(node)
        node.unsent, node.reported = [], None
        if kept is not None and node.profile.kind(kept) != "restartable":
            rules.finish(node, kept)
        for each in unsent:
            children.submitted(rules, node, each["key"], each["tag"], each["params"])
    return bool(chosen)


def ignore(rules: Rules, node: Node, name: str, *, recursive: bool = True) -> None:
    _check_open(node, "freed of a dependency")
    needs = [need for each in rules.ledger.lineage(node) for need in rules.ledger.needs.find("member_id", each.id)]
    names = [rules.judge.spec(need)["name"] for need in needs]
    if name not in names:
        raise NotFound(f"{node.label!r} has no dependency named {name!r}.{suggest(name, names)} It has {names[:20]}.")
    for need in (need for need, each in zip(needs, names, strict=True) if each == name):
        (node.subtree_ignores if recursive else node.ignores).append(need.id)
        rules.ledger.nodes[need.member_id].waivers += 1
    rules.touch(*rules.ledger.subtree(node))


def set_state(rules: Rules, node: Node, state: str) -> None:
    _check_open(node, "given another state")
    if node.kind != "job":
        raise InvalidAction(f"{node.label!r} is a {node.kind}, which takes its state from its children. Set theirs.")
    if not node.profile.knows(check_name(state, "An exit state", InvalidAction)):
        raise InvalidAction(f"{node.label!r} has no exit state {state!r}. It has {list(node.profile.states)}.")
    ended = node.state in (MemberState.FINISHED, MemberState.ERROR)
    if not ended and (node.state is MemberState.RUNNING or not rules.ledger.is_suspended(node)):
        remedy = "Stop its job, or let it end" if node.state is MemberState.RUNNING else "Suspend it first"
        raise InvalidAction(f"{node.label!r} is {node.state}, so its state cannot be set. {remedy}.")
    if node.own_final_at is not None and state != node.own_state:
        raise InvalidAction(f"{node.label!r} has ended {node.own_state} for good, and only waits for its children.")
    rules.ledger.root.reruns_due.pop(str(node.id), None)
    if state != node.own_state:
        node.own_extras = []
    node.error, node.unsent, node.note = None, [], f"Its state was set to {state} by hand."
    rules.finish(node, state, reruns=False)


def _is_restartable(node: Node) -> bool:
    return node.state is MemberState.FINISHED and node.profile.kind(str(node.own_state)) == "restartable"


def _check_open(node: Node, deed: str) -> None:
    if node.state.is_closed:
        raise InvalidAction(f"{node.label!r} is {node.state}, so it cannot be {deed}.")
