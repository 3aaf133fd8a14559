"""Members as operators read them, with what each one waits for in sentences."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Any

from batch_celery.model.params import Params
from batch_celery.model.text import redact
from batch_celery.pipelines import gates
from batch_celery.pipelines.gates import Gate
from batch_celery.pipelines.ledger import DependencyState, MemberState, Need, Node
from batch_celery.pipelines.plan import NeedSpec
from batch_celery.pipelines.verdicts import Judge

_SETTLED = (DependencyState.FULFILLED, DependencyState.DROPPED)
_TROUBLED = (DependencyState.OPEN, DependencyState.FAILED, DependencyState.CANCELLED, DependencyState.BROKEN)
_SHOWN = 5


@dataclass(frozen=True)
class Dependency:
    name: str
    state: DependencyState
    required: str | None
    """The path of the member of this pipeline that it is bound to."""
    external: bool
    execution_id: int | None
    """Of the external run that it is bound to."""
    declared_by: str
    """The path of the member itself, or of the ancestor that it is inherited from."""
    any: bool
    """One of the declarer's dependencies is enough."""
    ignored: bool
    description: str


@dataclass(frozen=True)
class MemberExecution:
    """A member as it stood when it was read. The pipeline itself is the member whose path is empty."""

    path: str
    name: str
    parent: str | None
    depth: int
    kind: str
    """job, pipeline or milestone."""
    job_name: str | None
    state: MemberState
    exit_state: str | None
    skipped: bool
    suspended: bool
    runs: int
    execution_id: int | None
    params: Params
    cancelled: int
    """How many of its descendants were cancelled."""
    error: str | None
    note: str | None
    dependencies: list[Dependency]
    waiting_for: list[str]


def view(judge: Judge, node: Node) -> MemberExecution:
    ledger = judge.ledger
    cancelled = f"{node.cancelled} below it {'was' if node.cancelled == 1 else 'were'} cancelled."
    return MemberExecution(
        path=node.path,
        name=node.name,
        parent=None if node.parent_id is None else ledger.nodes[node.parent_id].path,
        depth=len(node.line),
        kind=node.kind,
        job_name=node.definition if node.kind == "job" else None,
        state=node.state,
        exit_state=node.exit_state,
        skipped=node.skipped,
        suspended=not node.state.is_closed and ledger.is_suspended(node),
        runs=node.runs,
        execution_id=node.execution_id,
        params=Params(node.params),
        cancelled=node.cancelled,
        error=node.error,
        note=" ".join(filter(None, (node.note, cancelled if node.cancelled else None))) or None,
        dependencies=[_dependency(judge, node, need) for need in _needs_of(judge, node)],
        waiting_for=list(waiting_for(judge, node)),
    )


def waiting_for(judge: Judge, node: Node) -> Iterator[str]:
    """What must happen before a member can go on, each phrased to follow "waits for"."""
    ledger, root = judge.ledger, judge.ledger.root
    if node.state.is_closed:
        return
    if node.cancelling:
        yield "its running jobs to end, and is then cancelled"
        return
    for holder in ledger.lineage(node):
        if holder.suspended == "subtree" or (holder is node and node.suspended):
            due = root.resumes_due.get(str(holder.id))
            yield "a resume" + ("" if holder is node else f" of {holder.label}") + (f" at {_time(due)}" if due else "")
    if due := root.reruns_due.get(str(node.id)):
        yield f"its rerun at {_time(due)}"
    if node.state is MemberState.ERROR:
        yield f"an operator. {node.error}"
    elif node.state is MemberState.FINISHED and node.own_state and node.profile.kind(node.own_state) != "final":
        remedy = "a rerun" if node.profile.kind(node.own_state) == "restartable" else "its state to be set"
        yield f"{remedy}, having ended {node.own_state}"
    elif not node.passed:
        ignored = ledger.ignored_by(node)
        for group in gates.groups_of(judge, node):
            needs = [each for each in ledger.needs.find("member_id", group.declarer.id) if each.id not in ignored]
            if gates.decide([group]) is not Gate.OPEN:
                left = [need for need in needs if need.state not in _SETTLED]
                texts = [_describe(judge, n) for n in left if group.any or n.state is not DependencyState.OPTIONAL]
                suffix = "" if group.declarer is node else f" (through {group.declarer.label})"
                yield from (text + suffix for text in ([", or ".join(texts)] if group.any else texts))


def why_waiting(judge: Judge) -> str:
    """For a pipeline with no job running."""
    ledger = judge.ledger
    nodes = list(ledger.subtree(ledger.root))
    stuck = [node for node in nodes if node.activities] or [node for node in nodes if not node.passed]
    told = [sentence for node in stuck[:_SHOWN] for sentence in islice(sentences(judge, node), _SHOWN)]
    more = [f"So do {len(stuck) - _SHOWN} more members."] if len(stuck) > _SHOWN else []
    return " ".join([*told, *more])


def sentences(judge: Judge, node: Node) -> Iterator[str]:
    run = f" (execution {node.execution_id})" if node.execution_id and node.kind == "job" else ""
    return (f"{node.label}{run} waits for {text.rstrip('.')}." for text in waiting_for(judge, node))


def wanted(spec: NeedSpec) -> str:
    """What a dependency asks of the required member."""
    states = " or ".join(
        state + " (with a condition)" * (f"state {state}" in spec["conditions"]) for state in spec["states"]
    )
    ways = {"all_reachable": "finish", "unreachable": "be skipped", "default": "end in a default state"}
    text = ways.get(spec["select"]) or (f"end {states}" if states else "finish or be skipped")
    text += " its own work" * (spec["wait"] == "job_final" and text == "finish")
    return text + " and pass a condition" * ("when" in spec["conditions"])


def _needs_of(judge: Judge, node: Node) -> list[Need]:
    return [need for each in judge.ledger.lineage(node) for need in judge.ledger.needs.find("member_id", each.id)]


def _dependency(judge: Judge, node: Node, need: Need) -> Dependency:
    ledger = judge.ledger
    declarer = ledger.nodes[need.member_id]
    required = None if need.required_id is None else ledger.nodes.known.get(need.required_id)
    return Dependency(
        name=judge.spec(need)["name"],
        state=need.state,
        required=required.path if required else None,
        external=need.external,
        execution_id=need.found_execution_id,
        declared_by=declarer.path,
        any=judge.plan[declarer.key]["any"],
        ignored=need.id in ledger.ignored_by(node),
        description=_describe(judge, need),
    )


def _describe(judge: Judge, need: Need) -> str:
    spec, params = judge.spec(need), judge.ledger.nodes[need.member_id].params
    subject = need.found or need.target
    if need.found is None and need.external:
        values = need.same | {name: f"{params.get(name)!s:.200}" for name in spec["same"]}
        same = redact(", ".join(f"{name}={value}" for name, value in values.items()))
        subject = f"a run of {need.target}" + (f" with {same}" if same else "")
        subject += " that its condition selects" * ("where" in spec["conditions"])
    text = f"{subject} to {wanted(spec)}"
    if need.found is None and need.external and spec["within"] is not None:
        text += f", no more than {timedelta(seconds=spec['within'])} earlier"
    if need.state in _TROUBLED and need.reason:
        return f"{text}, but {need.reason}"
    if need.state is DependencyState.DEFERRED:
        return f"{text}; " + ("there is none yet" if need.external else "it has not been submitted yet")
    return text


def _time(moment: Any) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
